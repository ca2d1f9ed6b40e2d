"""Reading optax's states, which an optimizer keeps as a flat dict by path.

Flat, so that warm calls are fast and checkpoints and sharding rules see plain paths.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, KeyPath

# optax keys these dicts by labels and by options, which may be spelt like a parameter's path.
_NOT_BY_PARAMETER = {GetAttrKey(x) for x in ("inner_states", "hyperparams", "hyperparams_states")}


def name_of(keys: KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def nodes_of(opt_state: Any, cls: type) -> list[tuple[KeyPath, Any]]:
    """The outermost instances of `cls` in a state."""
    pairs = jax.tree.leaves_with_path(opt_state, is_leaf=lambda node: isinstance(node, cls))
    return [(keys, node) for keys, node in pairs if isinstance(node, cls)]


def parameters_of(opt_state: Any, params: Collection[str]) -> dict[KeyPath, str]:
    """For each entry that belongs to one parameter, as a moment does, that parameter's path."""
    entries = [keys for keys, _ in jax.tree.leaves_with_path(opt_state)]
    steps = [(keys, n) for keys in entries for n, key in enumerate(keys) if type(key) is DictKey]
    dicts: dict[KeyPath, set[Any]] = defaultdict(set)
    for keys, n in steps:
        dicts[keys[:n]].add(keys[n].key)
    # The links of a named chain may be spelt so too, but then the parameters' dicts are below.
    outer = {keys[:n] for keys in dicts for n in range(len(keys))}
    by_parameter = {
        keys
        for keys, names in dicts.items()
        if names.issubset(params) and keys not in outer and _NOT_BY_PARAMETER.isdisjoint(keys[-1:])
    }
    return {keys: keys[n].key for keys, n in steps if keys[:n] in by_parameter}


def counted_parameters(opt_state: Any, params: Collection[str]) -> set[str]:
    """The parameters whose moments stand beside one count for all, which corrects their bias."""
    entries = [keys for keys, _ in jax.tree.leaves_with_path(opt_state)]
    counted = {keys[:-1] for keys in entries if keys[-1:] == (GetAttrKey("count"),)}
    return {path for keys, path in parameters_of(opt_state, params).items() if keys[:-2] in counted}
