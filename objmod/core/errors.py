"""Errors and warnings. Each message says what happened, to which path, and the fix."""


class ObjmodError(Exception):
    """The base of every error that objmod raises."""


class MutationError(ObjmodError):
    """A module was written where the write could not take effect as in eager Python."""


class StructureError(ObjmodError):
    """Fields, paths, shapes or dtypes are not what the operation needs."""


class CheckpointError(ObjmodError):
    """A checkpoint could not be written, could not be read, or does not fit its target."""


class FieldError(StructureError, AttributeError):
    """A field is undeclared or unset."""


class BadTypeError(StructureError, TypeError):
    """A value is of a type that cannot be used there."""


class BadValueError(StructureError, ValueError):
    """A value has the right type but cannot be used there."""


class LostUpdateWarning(UserWarning):
    """A copy made by a plain JAX transform was written and then dropped."""


class RecompileWarning(UserWarning):
    """A jitted function keeps being traced because the same thing keeps changing."""
