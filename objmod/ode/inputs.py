"""The arrays that a solve is given."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int

from objmod.ode.step import State


class Limits(NamedTuple):
    rtol: Float[Array, "*lanes"]
    atol: Float[Array, "*lanes"]  # the least, if it differs between the parts of `y`
    hmax: Float[Array, "*lanes"]
    mxstep: Int[Array, "*lanes"]


class Inputs(NamedTuple):
    y0: State
    ts: Float[Array, "*lanes times"]
    limits: Limits
    args: list[Any]  # every array that the equation uses: given, captured or constant

    def with_args(self, chosen: dict[int, Any]) -> "Inputs":
        return self._replace(args=[chosen.get(position, x) for position, x in enumerate(self.args)])
