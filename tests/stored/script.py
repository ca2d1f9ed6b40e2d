"""Classes and functions as a script defines them, which cloudpickle stores by value."""

SOURCE = """
import dataclasses

import equinox as eqx
import jax
from jaxtyping import Array, Float

import objmod as om
from objmod import nn


class Tally(om.Kind): ...


class Twice:
    def twice(self, x):
        return self(self(x))


class Abstract(om.Module):
    w: eqx.AbstractVar[jax.Array]


class Model(Twice, Abstract):
    w: Float[Array, ""] = om.field(converter=jax.numpy.asarray)
    shift: dataclasses.InitVar[float] = 0.0
    rate: float = 0.5
    calls: jax.Array = om.field(kind=Tally, default=0)

    def __post_init__(self, shift):
        self.w += shift

    def __call__(self, x):
        self.calls += 1
        return self.w * x

    @om.filter_jit
    def compiled(self, x):
        return self(x)


class Scaled(nn.PReLU):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Kept(nn.Dropout):
    note: str = "kept"


@om.filter_jit
def step(model):
    return model.twice(1.0)


model = Model(2.0, 1.0)
objects = {
    "model": model,
    "method": model.twice,
    "step": step,
    "kind": Tally,
    "scaled": Scaled(),
    "kept": Kept(0.25, key=jax.random.key(0)),
    "mapped": om.filter_vmap(lambda x: 2 * x),
}
"""


def script_objects():
    namespace = {"__name__": "__main__"}
    exec(compile(SOURCE, "script", "exec"), namespace)
    return namespace["objects"]
