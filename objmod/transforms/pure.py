"""`pure`: the bridge from modules to libraries that expect immutable pytrees."""

from typing import Any, Generic, Literal, TypeVar

import equinox as eqx
from jaxtyping import Array, Shaped

from objmod.core.base.errors import BadValueError
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import GraphDef, flatten_unchecked, survey, unflatten
from objmod.core.graphs.running import adopt_sources
from objmod.core.modules.rng import Rng, fork
from objmod.core.scopes.tokens import watch_notes
from objmod.core.trees.storable import refuse_unstorable
from objmod.lifting.changes import refuse_writes
from objmod.lifting.lift import LiftedCall
from objmod.lifting.tracebacks import explained

T = TypeVar("T")


@pickled_as("Snapshot")
class Snapshot(eqx.Module, Generic[T]):
    """What `pure` returns. `arrays` holds the module's arrays by path."""

    arrays: dict[str, Shaped[Array, "..."]]
    graph: GraphDef = eqx.field(static=True)
    writes: str = eqx.field(static=True, default="raise")

    def __hash__(self) -> int:
        """JAX files a function's traces by its hash. That is safe here, as nothing can change."""
        return object.__hash__(self)

    def unwrap(self) -> T:
        """A new, mutable module with the snapshot's arrays."""
        return unflatten(self.graph, [self.arrays[path] for path in self.graph.layout.paths])

    @explained
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn: Any = self.unwrap()
        copies = flatten_unchecked(fn).modules
        streams = {id(x) for x in copies if isinstance(x, Rng)}
        if (notes := watch_notes()) and (source := notes.snapshots.get(id(self.graph))):
            adopt_sources(copies, source.modules)  # so that they keep their paths

        def body(call: LiftedCall) -> list[Any]:
            result = fn(*args, **kwargs)
            if self.writes != "discard":
                fix = 'Make the write outside it, or pass writes="discard" to om.pure to drop it.'
                when = "in a call of om.pure(...), which cannot hand writes back"
                refuse_writes(call.scope, when, fix, lambda module: id(module) in streams)
            return call.finish(result)

        call = LiftedCall(body)
        outputs = call.run()
        if self.writes == "discard":
            call.outcome.pass_records_on(outputs)
            return call.outcome.effects(outputs)[0]
        return call.commit(outputs)


def pure(module: T, *, writes: Literal["raise", "discard"] = "raise") -> Snapshot[T]:
    """An immutable, differentiable and callable `eqx.Module` snapshot, for other libraries.

    Each `Rng` inside gets one fresh key: every call of the snapshot draws the same noise, and the
    original moves on. `snapshot.unwrap()` gives a new module.

    Args:
        module: A module, or a bound method or a partial of one.
        writes: Whether any other write in a call should "raise", or the call should "discard" it
            when it ends. A `BatchNorm` in training mode then uses the batch's statistics.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> snapshot = om.pure(model)
        >>> jax.jit(lambda f, x: f(x))(snapshot, jnp.ones(2)).shape
        (3,)
    """
    if writes not in ("raise", "discard"):
        raise BadValueError(f'writes is "raise" or "discard" for om.pure, not {writes!r}.')
    refuse_unstorable(module, "om.pure")
    flat = survey(module)
    arrays, following = list(flat.arrays), {}
    for index, slot in enumerate(flat.slots):
        if isinstance(slot.module, Rng) and slot.field == "key":
            following[index], arrays[index] = fork(arrays[index])
    flat.write(following)
    if notes := watch_notes():
        notes.snapshots[id(flat.graph)] = flat.with_arrays(())
    return Snapshot(dict(zip(flat.layout.paths, arrays, strict=True)), flat.graph, writes)
