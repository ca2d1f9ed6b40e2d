"""A *group* is the arrays that one optax transformation trains, with one state and one count.

An optimizer begins with one group, and `add` gives it another. An array is *idle* in a group that
has state for it but does not move it, because it is frozen or a later group has taken it over.
"""

import hashlib
import numbers
import weakref
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import optax

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.base.origins import is_library
from objmod.core.base.pickling import pickled_as
from objmod.core.closures.fingerprints import fingerprint, parts_within
from objmod.core.modules.state import State
from objmod.core.trees.messages import abridge, describe
from objmod.core.trees.tree import is_array
from objmod.training.masks import refuse_bare_filters
from objmod.training.optax_states import name_of, nodes_of, parameters_of

# The `init` that goes with each `update`. It cannot be a field: it holds starting values, such as
# an injected rate, and optimizers that differ only in those must share a trace and be stackable.
_inits: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# Injected settings from which optax's usual optimizers start no state.
_READ_BY_STEPS = {"learning_rate", "b1", "b2", "eps", "eps_root", "momentum", "weight_decay"}


@pickled_as("Group")
class Group(NamedTuple):
    update: Callable[..., Any]
    paths: tuple[str, ...]  # of its parameters
    structure: Any  # of optax's state
    number: int

    @property
    def prefix(self) -> str:
        """What its entries in the optimizer's state begin with."""
        return f"group{self.number}." if self.number else ""

    def entries(self) -> list[str]:
        numbered = self.structure.unflatten(range(self.structure.num_leaves))
        return [self.prefix + name_of(keys) for keys, _ in jax.tree.leaves_with_path(numbered)]

    def optax_state(self, state: Mapping[str, Any]) -> Any:
        return self.structure.unflatten([state[path] for path in self.entries()])

    def holding(self, opt_state: Any) -> tuple["Group", State]:
        """This group with the structure of `opt_state`, and that state's entries."""
        pairs, structure = jax.tree.flatten_with_path(opt_state)
        entries = {self.prefix + name_of(keys): jnp.asarray(leaf) for keys, leaf in pairs}
        return self._replace(structure=structure), entries

    def step(
        self, state: State, params: State, grads: State, idle: Collection[str], extra: Any
    ) -> tuple["Group", State, State]:
        """The group, its entries and its parameters after one step."""
        updates, after = self.update(descent(grads), self.optax_state(state), params, **extra)
        group, entries = self.holding(after)
        for keys, param in parameters_of(after, self.paths).items() if idle else ():
            if param in idle and (path := self.prefix + name_of(keys)) in state:
                entries[path] = state[path]
        stepped: Any = optax.apply_updates(params, updates)
        return group, entries, stepped

    def has_moments(self, state: State) -> bool:
        """Whether any of its state depends on which array is where."""
        entries = [state[path] for path in self.entries()]
        return any(x.ndim for x in entries) or bool(
            parameters_of(self.optax_state(state), self.paths)
        )

    def misfits(self, state: State, params: State) -> list[str]:
        """The parameters that were resized: their moments all have another shape of that rank."""
        shapes: dict[str, set[tuple[int, ...]]] = {}
        for keys, path in parameters_of(self.optax_state(state), self.paths).items():
            shapes.setdefault(path, set()).add(state[self.prefix + name_of(keys)].shape)
        return [
            path
            for path, (shape, *others) in shapes.items()
            if path in params and not others
            if len(shape) == params[path].ndim and shape != params[path].shape
        ]

    def renamed(self, state: State, names: Mapping[str, str | None]) -> tuple["Group", State]:
        """The group and its entries with a new path for each parameter, or without it."""
        opt_state = self.optax_state(state)
        if all(names[path] == path for path in self.paths):
            return self.holding(opt_state)
        owned = parameters_of(opt_state, self.paths)
        others = [x for keys, x in jax.tree.leaves_with_path(opt_state) if keys not in owned]
        dicts = [part for part in parts_within(self.update) if isinstance(part, dict)]
        if (
            nodes_of(opt_state, optax.MaskedState)
            or any(x.ndim for x in others)
            or any(part.keys() == set(self.paths) for part in dicts)
        ):
            raise BadValueError(
                "Arrays of the model have moved or gone, and this optimizer's masks, labels or "
                "joint state cannot follow.\nMake a new om.Optimizer(model, tx)."
            )
        above = {keys[:count] for keys in owned for count in range(len(keys))}

        def rename(keys: Any, node: Any) -> Any:
            is_renamed = keys in above and is_by_path(node)
            return {names[p]: x for p, x in node.items() if names[p]} if is_renamed else node

        def is_by_path(node: Any) -> bool:
            return type(node) is dict and node.keys() == set(self.paths)

        paths = tuple(filter(None, map(names.get, self.paths)))
        renamed = jax.tree.map_with_path(rename, opt_state, is_leaf=is_by_path)
        return self._replace(paths=paths).holding(renamed)

    def transformation(self, is_original: bool) -> optax.GradientTransformation:
        """Unless `is_original`, a shared trace may have swapped `update` for a look-alike."""
        if (init := _inits.get(self.update)) is None:
            raise BadValueError(
                "This optimizer cannot start its transformation again, as it was unpickled or "
                "made from traced values.\nPass one: optimizer.add(model, wrt, optax.adam(1e-3))."
            )
        if not is_original and _has_starting_values(init, self.update):
            raise BadValueError(
                "This optimizer's transformation has starting values, which a copy or a transform "
                "does not keep.\nPass one: optimizer.add(model, wrt, optax.adam(1e-3))."
            )
        return optax.GradientTransformation(init, self.update)


def new_group(tx: Any, params: State, number: int) -> tuple[Group, State]:
    """A group that has taken no step, and its entries."""
    refuse_bare_filters(tx)
    opt_state = tx.init(params)
    if nodes_of(opt_state, optax.LookaheadState):
        raise BadValueError(
            "optax.lookahead needs a fast and a slow copy of each parameter, and a model holds "
            "one.\nUse it directly, on optax.LookaheadParams.init_synced(om.state(model, "
            "om.Param)), and write the result with om.update."
        )
    update = tx.update if isinstance(tx.update, FunctionType) else _hidden(tx)
    _remember(update, tx.init)
    return Group(update, tuple(params), None, number).holding(opt_state)


def digest(init: Callable[..., Any]) -> str:
    """Of the user's code in `init` and the texts that it holds, alike in every process."""
    own = [
        x for x in parts_within(init) if type(x) is FunctionType and not is_library(x.__module__)
    ]
    parts = [part for function in own for part in parts_within(function)]
    codes = [part.__code__ for part in parts if type(part) is FunctionType]
    found: list[Any] = [part for part in parts if isinstance(part, str | type | np.dtype)]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
        constants = [x for x in code.co_consts if not isinstance(x, CodeType | frozenset)]
        found.append((code.co_code, code.co_names, constants))
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16] if own else ""


def _remember(update: Callable[..., Any], init: Callable[..., Any]) -> None:
    # One function may be the `update` of two transformations, and then neither `init` is sure.
    is_sure = fingerprint(_inits.get(update, init)) == fingerprint(init)
    is_lasting = not any(isinstance(part, jax.core.Tracer) for part in parts_within(init))
    _inits[update] = init if is_sure and is_lasting else None


def _has_starting_values(init: Callable[..., Any], update: Callable[..., Any]) -> bool:
    """Whether `init` holds numbers that neither `update` nor the present settings determine."""
    parts, known = parts_within(init), parts_within(update)
    for part in parts:
        if isinstance(part, dict) and part.keys() <= _READ_BY_STEPS:
            known += part.values()
    ids = set(map(id, known))
    return any(id(x) not in ids and (isinstance(x, numbers.Number) or is_array(x)) for x in parts)


def _hidden(tx: Any) -> Callable[..., Any]:
    """`tx.update` as a function, since a field refuses the methods of plain objects."""
    return lambda *args, **kwargs: tx.update(*args, **kwargs)


def check_transformation(tx: Any, caller: str, example: str) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise BadTypeError(
            f"{caller} takes an optax transformation as `tx`, not {describe(tx)}.\n"
            f"Write {caller}({example}, optax.adam(1e-3))."
        )


def descent(grads: Any) -> Any:
    """JAX's gradient for a complex array is the conjugate of the direction that is uphill."""
    return jax.tree.map(lambda x: x.conj() if jnp.iscomplexobj(x) else x, grads)


def check_entries(state: Mapping[str, Any], groups: Collection[Group]) -> None:
    expected = [path for group in groups for path in group.entries()]
    if unknown := sorted(state.keys() - expected, key=str):
        advice = f"Choose among: {abridge(expected)}. Only optax.inject_hyperparams adds settings."
        raise BadValueError(f"optimizer.state has no entry {unknown[0]!r}.\n{advice}")
    if lost := [path for path in expected if path not in state]:
        raise BadValueError(f"optimizer.state has lost its entry {lost[0]!r}.\nAssign it an array.")
