"""A controlled differential equation as a layer."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from objmod.inspecting.capturing import record
from objmod.nn.checks import checked_input, describe, mismatch
from objmod.nn.ode import NeuralODE
from objmod.nn.parameters import floating, widened
from objmod.ode.failure import are_in_order
from objmod.ode.options import KNOTS, checked_times
from objmod.ode.system import read_row

_NOT_OPTIONS = "autonomous", "breaks", "at_break", "event", "hmax", "dt0"
_MOST_KNOTS = 128  # that get a checkpoint each; a longer tape takes long to search


def _filled(
    ts: Float[Array, " time"], xs: Float[Array, " time *channels"]
) -> Float[Array, " time *channels"]:
    """`xs`, with each NaN on the line between its neighbours, or beyond them equal to the nearest.

    A channel that is missing throughout stays NaN.
    """
    count = xs.shape[0]
    is_seen, rows = ~jnp.isnan(xs), jax.lax.broadcasted_iota(jnp.int32, xs.shape, 0)
    earlier = jax.lax.cummax(jnp.where(is_seen, rows, -1))
    later = jax.lax.cummin(jnp.where(is_seen, rows, count), reverse=True)
    earlier, later = (
        jnp.where(earlier < 0, later, earlier),
        jnp.where(later == count, earlier, later),
    )
    earlier, later = (jnp.clip(index, 0, count - 1) for index in (earlier, later))
    first, last = (jnp.take_along_axis(xs, index, 0) for index in (earlier, later))
    gap = ts[later] - ts[earlier]
    share = jnp.where(gap == 0, 0, (ts[rows] - ts[earlier]) / jnp.where(gap == 0, 1, gap))
    return first + share.astype(xs.dtype) * (last - first)


def _rates(ts: Float[Array, " time"], xs: Float[Array, " time *channels"], is_cubic: bool) -> Any:
    """For each interval, as if of length 1: the path's rise, and how much steeper it starts."""
    rows = (-1, *[1] * (xs.ndim - 1))
    is_padding = (ts[:-1] == ts[-1]).reshape(rows)
    xs = _filled(ts, jnp.concatenate([xs[:1], jnp.where(is_padding, jnp.nan, xs[1:])]))
    rises = xs[1:] - xs[:-1]
    if not is_cubic:
        return rises, None
    lengths = (ts[1:] - ts[:-1]).astype(xs.dtype).reshape(rows)
    is_bent = (lengths[:-1] != 0) & (lengths[1:] != 0)
    starts = rises[:-1] * lengths[1:] / jnp.where(is_bent, lengths[:-1], 1)
    return rises, jnp.concatenate([0 * rises[:1], jnp.where(is_bent, starts - rises[1:], 0)])


class NeuralCDE(NeuralODE):
    """Solves `dy = field(y) dX` along a path `X` through the samples of a series.

    The solution does not depend on the speed along the path, so add the time as a channel of `xs`
    if the field is to know it. A batch is one system with one vector of times; map the layer to
    give each series its own times and steps.

    Args:
        field: It maps `y` of shape `(*batch, hidden)` to `(*batch, hidden, channels)`, or to that
            with its last two axes flattened, as an `MLP` does.
        interpolation: "linear", or "cubic" for the Hermite path whose slope at each sample is that
            of the line from the sample before. So it needs no later sample.
        **options: Those of `nn.NeuralODE`, but for its events, breaks and lengths of time. Each
            sample takes a step, so a gradient stores up to 128 states besides its `checkpoints`.

    Examples:
        >>> layer = nn.NeuralCDE(lambda y: y[:, None])  # dy = y dX, so y = exp(X)
        >>> xs = jnp.array([[0.0], [jnp.nan], [2.0]])
        >>> print(*[f"{y:.2f}" for y in layer(jnp.ones(1), [0, 1, 2], xs)[:, 0]])
        1.00 2.72 7.39
    """

    interpolation: Literal["linear", "cubic"] = "linear"

    def __init__(
        self,
        field: Callable[..., Any],
        interpolation: Literal["linear", "cubic"] = "linear",
        **options: Any,
    ):
        if interpolation not in ("linear", "cubic"):
            raise mismatch(self, 'interpolation to be "linear" or "cubic"', describe(interpolation))
        for name in filter(options.__contains__, _NOT_OPTIONS):
            raise mismatch(self, "an option of its own", name, "For that, use nn.NeuralODE.")
        super().__init__(field, autonomous=True, **options)
        self.interpolation = interpolation

    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        y0: Float[Array, "*batch hidden"],
        ts: ArrayLike | list[float],
        xs: Float[Array, "*batch time channels"],
        *,
        stats: bool = False,
    ) -> Any:
        """Give `y` at each of the times, with shape `(*batch, time, hidden)`.

        Args:
            y0: The state at `ts[0]`.
            ts: The times of the samples, in order. To pad a series, repeat its last time: the
                samples there are ignored.
            xs: The samples. NaN is a missing value, which is taken from the line between its
                neighbours, or at either end from the nearest one.
            stats: Return `(ys, stats)`, with the `om.SolveStats` of the solve.
        """
        y0 = checked_input(self, y0, "hidden", name="y0")
        samples = widened(floating(checked_input(self, xs, "time", "channels", name="xs")))
        times = checked_times(ts, [samples], may_be_endless=False)
        count, channels = times.shape[0], samples.shape[-1]
        if samples.shape[:-1] != (*y0.shape[:-1], count):
            shape = (*y0.shape[:-1], count, channels)
            raise mismatch(self, f"xs of shape {shape}, to go with y0 and ts", describe(samples))
        if not isinstance(xs, jax.core.Tracer):
            self._check_channels(np.asarray(xs))
        samples = jnp.moveaxis(samples, -2, 0)
        if isinstance(count, int) and count == 1:  # no interval, but the field still needs a row
            times, samples = jnp.tile(times, 2), jnp.concatenate([samples, samples])
        rises, bends = _rates(times, samples, self.interpolation == "cubic")

        def slope(y: Any, place: Any) -> Any:
            index = jnp.clip(place.astype(jnp.int32), 0, rises.shape[0] - 1)
            rate = read_row(rises, index)
            share = (place - index.astype(place.dtype)).astype(rises.dtype)
            if bends is not None:
                rate += read_row(bends, index) * (1 - share) * (1 - 3 * share)
            matrix = self._matrix(y, channels)
            return jnp.sum(matrix * rate[..., None, :].astype(matrix.dtype), -1)

        # The solver's time counts the samples, so it is never too coarse, however close they are.
        places = jnp.arange(count, dtype=times.dtype)
        places = jnp.where(are_in_order(times), places, jnp.nan)
        changes: dict[str, Any] = (
            {} if self.method else {"breaks": places if self.solver else KNOTS}
        )
        if not (self.method or self.solver) and isinstance(count, int):
            changes["checkpoints"] = self.checkpoints + min(count, _MOST_KNOTS)
        ys, counts = self._solve(slope, y0, places, **changes)
        last = jnp.minimum(counts.t.astype(jnp.int32), times.shape[0] - 2)
        share = counts.t - last.astype(times.dtype)
        counts = counts._replace(t=(1 - share) * times[last] + share * times[last + 1])
        record(self, "stats", counts)
        ys = jnp.moveaxis(ys, 0, -2)
        return (ys, counts) if stats else ys

    def _check_channels(self, xs: np.ndarray) -> None:
        if len(missing := np.argwhere(np.isnan(xs).all(-2))):
            *series, channel = missing[0].tolist()
            received = f"only NaN in channel {channel}" + f" of series {series}" * bool(series)
            fix = "Drop that channel, or give it one value, such as 0."
            raise mismatch(self, "a sample in each channel of xs", received, fix)

    def _matrix(self, y: Float[Array, "*batch hidden"], channels: int) -> Any:
        matrix, shape = jnp.asarray(self.field(y)), (*y.shape, channels)
        if matrix.shape not in (shape, (*y.shape[:-1], y.shape[-1] * channels)):
            raise mismatch(self, f"field(y) of shape {shape}", describe(matrix))
        return widened(matrix).reshape(shape)
