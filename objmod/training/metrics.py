"""Streaming metrics. They are modules, so they can be updated inside any transform."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from objmod.core.base.errors import BadTypeError, BadValueError
from objmod.core.modules.fields import buffer
from objmod.core.modules.module import Module
from objmod.core.scopes.scope import write_all
from objmod.core.trees.messages import describe
from objmod.lifting.lift import atomically


class Mean(Module):
    """The mean of every value given to `update` since the last `reset`.

    Attributes:
        total: The weighted sum of the values.
        count: The sum of the weights.

    Examples:
        >>> mean = om.metrics.Mean()
        >>> mean.update(jnp.array([1.0, 2.0]))
        >>> mean.update(6.0)
        >>> print(mean.compute())
        3.0
    """

    total: Float[Array, "*replicas"] = buffer()
    count: Float[Array, "*replicas"] = buffer()
    # What rounding has left out of each sum. A plain float32 stops counting at 2**24.
    _total_rest: Float[Array, "*replicas"] = buffer(repr=False)
    _count_rest: Float[Array, "*replicas"] = buffer(repr=False)

    def __init__(self) -> None:
        self._clear((), float)

    def _clear(self, shape: tuple[int, ...], dtype: Any) -> None:
        zeros = [jnp.zeros(shape, dtype) for _ in range(4)]
        self.total, self.count, self._total_rest, self._count_rest = zeros

    def update(
        self,
        values: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        axis_name: Hashable | None = None,
    ) -> None:
        """Add every element of `values`.

        Args:
            values: An array of any shape, or a number.
            weights: Weights or a boolean mask, of the shape of `values` or a scalar. A value of
                weight zero is left out, even if it is NaN.
            axis_name: An axis of `filter_vmap` or `filter_shard_map`, or a tuple of them, whose
                lanes all add to this one metric.

        Examples:
            >>> mean = om.metrics.Mean()
            >>> mean.update(jnp.array([1.0, 9.0]), weights=jnp.array([True, False]))
            >>> print(mean.compute())
            1.0
        """
        name, dtype = type(self).__name__, self.total.dtype
        if self.total.ndim:
            raise BadValueError(
                f"{name} is a stack of metrics, of shape {self.total.shape}.\n"
                "Update it as a mapped argument of om.filter_vmap."
            )
        values = jnp.asarray(values, dtype)
        weights = jnp.asarray(1 if weights is None else weights, dtype)
        if weights.shape not in ((), values.shape):
            raise BadValueError(
                f"{name}.update was given weights of shape {weights.shape} for values of shape "
                f"{values.shape}.\nGive one weight for each value, or one for all."
            )
        weights = jnp.broadcast_to(weights, values.shape)
        sums = jnp.sum(jnp.where(weights == 0, 0, values) * weights), jnp.sum(weights)
        sums = jax.lax.stop_gradient(sums)
        total, count = sums if axis_name is None else jax.lax.psum(sums, axis_name)
        new = *_add(self.total, self._total_rest, total), *_add(self.count, self._count_rest, count)
        names = "total", "_total_rest", "count", "_count_rest"
        # One write, so that neither Ctrl-C nor another thread finds a total without its count.
        write_all((self, name, array) for name, array in zip(names, new, strict=True))

    def compute(self) -> Float[Array, "*replicas"]:
        """The mean so far, or NaN if nothing has been added.

        Examples:
            >>> print(om.metrics.Mean().compute())
            nan
        """
        return self.total / self.count

    def reset(self) -> None:
        """Forget every value.

        Examples:
            >>> mean = om.metrics.Mean()
            >>> mean.update(2.0)
            >>> mean.reset()
            >>> print(mean.count)
            0.0
        """
        self._clear(self.total.shape, self.total.dtype)


def _add(total: Any, rest: Any, value: Any) -> tuple[Any, Any]:
    """One step of Kahan's summation."""
    value = value + rest
    new = total + value
    finite = jnp.isfinite(new)
    return new, jnp.where(finite, value - (jnp.where(finite, new, 0) - total), 0)


class Accuracy(Mean, init=False):
    """The share of examples whose largest logit is at their label.

    Examples:
        >>> accuracy = om.metrics.Accuracy()
        >>> accuracy.update(jnp.array([[2.0, 1.0], [3.0, 1.0]]), jnp.array([0, 1]))
        >>> print(accuracy.compute())
        0.5
    """

    def update(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        logits: ArrayLike,
        labels: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        axis_name: Hashable | None = None,
    ) -> None:
        """Add a batch.

        Args:
            logits: Scores of shape `(*batch, classes)`, for at least two classes.
            labels: Integers of shape `(*batch,)`. One that is no class, such as -100, makes the
                result NaN unless its weight is zero. So does a logit that is NaN.
            weights: As for `Mean.update`, one for each label.
            axis_name: As for `Mean.update`.

        Examples:
            >>> accuracy, labels = om.metrics.Accuracy(), jnp.array([0, -100])
            >>> accuracy.update(jnp.eye(2), labels, weights=labels != -100)
            >>> print(accuracy.compute())
            1.0
        """
        logits, labels = jnp.asarray(logits), jnp.asarray(labels)
        fits = logits.ndim and logits.shape[:-1] == labels.shape and logits.shape[-1] > 1
        if not fits or jnp.issubdtype(labels.dtype, jnp.inexact):
            raise BadValueError(
                f"Accuracy.update was given logits {describe(logits)} and labels "
                f"{describe(labels)}.\nIt takes logits (*batch, classes) and integer labels "
                "(*batch). For one binary logit, give (logit > 0) == label to a Mean."
            )
        labels = labels.astype(int)  # a narrow dtype may not hold the number of classes
        is_known = (labels >= 0) & (labels < logits.shape[-1]) & ~jnp.isnan(logits).any(-1)
        scores = jnp.where(is_known, jnp.argmax(logits, axis=-1) == labels, jnp.nan)
        super().update(scores, weights=weights, axis_name=axis_name)


class Collection(Module):
    """Named metrics that are updated, computed and reset together.

    Args:
        **metrics: Modules with the methods `update`, `compute` and `reset`.

    Examples:
        >>> metrics = om.metrics.Collection(loss=om.metrics.Mean())
        >>> metrics.update(loss=2.0)
        >>> print(metrics["loss"].compute())
        2.0
    """

    metrics: dict[str, Any]

    def __init__(self, **metrics: Module):
        for name, metric in metrics.items():
            if not isinstance(metric, Module) or not hasattr(metric, "compute"):
                raise BadTypeError(
                    f"Collection was given {describe(metric)} for {name!r}.\n"
                    f"Pass an instance of a metric, such as {name}=om.metrics.Mean()."
                )
            if name in ("weights", "axis_name"):
                raise BadValueError(
                    f"{name!r} is an option of update. Give the metric another name."
                )
        self.metrics = metrics

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]

    def update(
        self,
        *,
        weights: ArrayLike | None = None,
        axis_name: Hashable | None = None,
        **inputs: Any,
    ) -> None:
        """Update the metrics that are named, as in `update(loss=loss, accuracy=(logits, labels))`.

        If one update raises, no metric changes.

        Args:
            weights: Passed to each metric that is named; see `Mean.update`.
            axis_name: Likewise.
            **inputs: What to give each metric. A tuple holds several positional arguments.

        Examples:
            >>> metrics = om.metrics.Collection(accuracy=om.metrics.Accuracy())
            >>> metrics.update(accuracy=(jnp.eye(2), jnp.array([0, 0])))
            >>> print(metrics.compute()["accuracy"])
            0.5
        """
        if unknown := [name for name in inputs if name not in self.metrics]:
            raise BadValueError(
                f"This Collection has no metric {unknown[0]!r}.\n"
                f"Choose among: {', '.join(self.metrics)}."
            )
        options = {"weights": weights, "axis_name": axis_name}
        options = {name: value for name, value in options.items() if value is not None}

        def update_each() -> None:
            for name, given in inputs.items():
                arguments = given if isinstance(given, tuple) else (given,)
                self.metrics[name].update(*arguments, **options)

        atomically(update_each)

    def compute(self) -> dict[str, Any]:
        """Each metric's value, by name.

        Examples:
            >>> list(om.metrics.Collection(loss=om.metrics.Mean()).compute())
            ['loss']
        """
        return {name: metric.compute() for name, metric in self.metrics.items()}

    def reset(self) -> None:
        """Reset every metric.

        Examples:
            >>> metrics = om.metrics.Collection(loss=om.metrics.Mean())
            >>> metrics.update(loss=2.0)
            >>> metrics.reset()
            >>> print(metrics["loss"].count)
            0.0
        """
        for metric in self.metrics.values():
            metric.reset()
