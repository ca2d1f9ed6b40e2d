"""Which parameter each array of an optimizer or a moving average is for.

An optimizer does not hold its model, so paths must tell: `optimizer.state.0.mu.head.weight` is for
`model.head.weight`. A wrong match, between models that are built alike, changes no result.
"""

from objmod.core.base.kinds import OptState, Param
from objmod.core.graphs.graph import Flat
from objmod.training.averaging import MovingAverage
from objmod.training.optimizer import Optimizer, trained_paths

NO_MODEL = -1


def parameters_followed(flat: Flat) -> dict[int, int | None]:
    """By the index of each array of each optimizer, that of its parameter.

    It is `None` for an array such as a count, and `NO_MODEL` if the model is not in the graph.
    """
    layout = flat.layout
    followed: dict[int, int | None] = {}
    for node in layout.module_paths:
        if isinstance(optimizer := flat.modules[node], Optimizer):
            known = trained_paths(optimizer)
            ends = {x.target: _ending(x.path, known) for x in layout.members[node] if x.is_array}
            params = {index: path for index, path in ends.items() if path is not None}
            found = _in_best_model(params, flat, taken=set(followed.values()))
            followed |= dict.fromkeys(ends) | (found or dict.fromkeys(params, NO_MODEL))
    return followed


def parameters_averaged(flat: Flat) -> dict[int, int]:
    """Likewise for the arrays of each moving average whose model is in the graph."""
    averaged: dict[int, int] = {}
    for node in flat.layout.module_paths:
        if isinstance(flat.modules[node], MovingAverage):
            members = [x for x in flat.layout.members[node] if x.path.startswith("average.")]
            params = {x.target: x.path.removeprefix("average.") for x in members}
            averaged |= _in_best_model(params, flat, taken=set(averaged.values())) or {}
    return averaged


def _ending(path: str, known: set[str]) -> str | None:
    """The longest of `known` with which `path` ends."""
    parts = path.split(".")
    endings = (".".join(parts[start:]) for start in range(1, len(parts)))
    return next((ending for ending in endings if ending in known), None)


def _in_best_model(
    params: dict[int, str], flat: Flat, taken: set[int | None]
) -> dict[int, int] | None:
    """`params` with indices for paths, from the part of the graph that fits them best."""
    if not params:
        return None
    layout, arrays, sample = flat.layout, flat.arrays, max(params.values(), key=len)
    index_of = {
        path: index
        for index in layout.order
        if not issubclass(flat.kind(index), OptState) and index not in params
        for path in layout.all_paths[index]
    }
    prefixes = [path.removesuffix(sample) for path in index_of if f".{path}".endswith(f".{sample}")]
    models = [
        {index: index_of[prefix + path] for index, path in params.items()}
        for prefix in prefixes
        if all(prefix + path in index_of for path in params.values())
    ]

    def fit(model: dict[int, int]) -> tuple[int, int, bool]:
        same_shape = sum(arrays[i].shape == arrays[j].shape for i, j in model.items())
        trained = sum(issubclass(flat.kind(j), Param) for j in model.values())
        return same_shape, trained, taken.isdisjoint(model.values())

    return max(models, key=fit, default=None)
