"""Errors and warnings. Each message says what happened, to which path, and the fix."""

from objmod.core.base.pickling import pickled_as


class ObjmodError(Exception):
    """The base of every error that objmod raises.

    Examples:
        >>> try:
        ...     om.Rng(0.5)
        ... except om.ObjmodError as error:
        ...     print(error)
        om.Rng takes one JAX key...
    """


class MutationError(ObjmodError):
    """A module was written where the write could not take effect as in eager Python.

    Examples:
        >>> rng = om.Rng(jax.random.key(0))
        >>> try:
        ...     jax.jit(lambda: rng())()
        ... except om.MutationError as error:
        ...     print(error)
        Rng.key was assigned inside a plain JAX transform, ...
    """


class StructureError(ObjmodError):
    """Fields, paths, shapes or dtypes are not what the operation needs.

    Examples:
        >>> try:
        ...     om.update(om.Shared(1.0), {"value": jnp.ones(2)})
        ... except om.StructureError as error:
        ...     print(error)
        om.update cannot write:
          value: has shape (), but was given float32[2] ...
    """


class CheckpointError(ObjmodError):
    """A checkpoint could not be written, could not be read, or does not fit its target.

    Examples:
        >>> try:
        ...     om.load("missing.safetensors", om.Shared(1.0))
        ... except om.CheckpointError as error:
        ...     print(error)
        om.load could not open missing.safetensors: ...
    """


@pickled_as("FieldError")
class FieldError(StructureError, AttributeError):
    """A field is undeclared or unset."""


@pickled_as("BadTypeError")
class BadTypeError(StructureError, TypeError):
    """A value is of a type that cannot be used there."""


@pickled_as("BadValueError")
class BadValueError(StructureError, ValueError):
    """A value has the right type but cannot be used there."""


class LostUpdateWarning(UserWarning):
    """A copy made by a plain JAX transform was written and then dropped.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     key = jax.jit(lambda rng: rng())(om.Rng(jax.random.key(0)))
        >>> caught[0].category.__name__
        'LostUpdateWarning'
    """


class RecompileWarning(UserWarning):
    """A jitted function keeps being traced because the same thing keeps changing.

    Examples:
        >>> import warnings
        >>> show = om.filter_jit(lambda step: None)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     for step in range(11):  # a Python int is static, so each is traced anew
        ...         show(step)
        >>> caught[0].category.__name__
        'RecompileWarning'
    """


class StaleWarning(UserWarning):
    """A module was written while a plain JAX transform still holds a trace with its old arrays.

    Examples:
        >>> import warnings
        >>> gain = om.Shared(2.0)
        >>> scale = jax.jit(lambda x: gain.value * x)  # om.filter_jit would see the write
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     before = scale(1.0)
        ...     gain.value += 1
        >>> print(before, scale(1.0), caught[0].category.__name__)
        2.0 2.0 StaleWarning
    """


class SolveError(ObjmodError):
    """A solve with `throw=True` failed. The message gives the cause and the time.

    Examples:
        >>> try:
        ...     om.filter_odeint(lambda y, t: -y, 1.0, [0, 10], mxstep=3, throw=True)
        ... except om.SolveError as error:
        ...     print(error)
        filter_odeint failed at t = ...: it took mxstep steps without reaching the next time. ...
    """


class SolveWarning(UserWarning):
    """A solve outside every transform failed, and gave NaN for the times that it did not reach.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     ys = om.filter_odeint(lambda y, t: -y, 1.0, [0, 10], mxstep=3)
        >>> print(ys, caught[0].category.__name__)
        [ 1. nan] SolveWarning
    """
