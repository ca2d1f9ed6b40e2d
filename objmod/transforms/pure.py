"""`pure`: the bridge from modules to libraries that expect immutable pytrees."""

from typing import Any, Generic, TypeVar

import equinox as eqx
from jaxtyping import Array, Shaped

from objmod.core.graph import GraphDef, flatten, refusal, unflatten, write_slots
from objmod.core.paths import layout_of, survey
from objmod.core.rng import Rng, fork
from objmod.core.scope import Scope
from objmod.core.static import Refused, stored_key
from objmod.core.tree import Leaves
from objmod.lifting.lift import finish, refuse_writes
from objmod.lifting.tracebacks import explained

T = TypeVar("T")


class Snapshot(eqx.Module, Generic[T]):
    """What `pure` returns. `arrays` holds the module's arrays by path."""

    arrays: dict[str, Shaped[Array, "..."]]
    graph: GraphDef = eqx.field(static=True)

    def unwrap(self) -> T:
        """A new, mutable module with the snapshot's arrays."""
        return unflatten(self.graph, [self.arrays[path] for path in layout_of(self.graph).paths])

    @explained
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn: Any = self.unwrap()
        streams = {id(module) for module in flatten(fn).modules if isinstance(module, Rng)}
        with Scope() as scope:
            result = fn(*args, **kwargs)
            fix = "Make the write outside it, or call .eval() first to stop running statistics."
            place = "in a call of om.pure(...), which cannot hand writes back"
            refuse_writes(scope, place, fix, lambda module: id(module) in streams)
            finished = finish(scope, result)
        return finished.outcome.commit(finished.arrays)


def pure(module: T) -> Snapshot[T]:
    """An immutable, differentiable and callable `eqx.Module` snapshot, for other libraries.

    `module` may also be a bound method or a partial of a module. Each `Rng` inside gets one fresh
    key: every call of the snapshot draws the same noise, and the original moves on. Any other
    write raises. `snapshot.unwrap()` gives a new module.
    """
    try:
        Leaves().add(module, stored_key)
    except Refused as reason:
        raise refusal("om.pure", reason) from None
    flat, layout = survey(module)
    arrays = list(flat.arrays)
    moved = []
    for index, slot in enumerate(flat.slots()):
        if slot and isinstance(slot.module, Rng) and slot.field == "key":
            following, arrays[index] = fork(arrays[index])
            moved.append((slot, following))
    write_slots([slot for slot, _ in moved], [key for _, key in moved])
    return Snapshot(dict(zip(layout.paths, arrays, strict=True)), flat.graph)
