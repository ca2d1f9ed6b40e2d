"""Annotations that tell type checkers what a field accepts. At run time they are the plain ones.

`Assignable[Array, float]` is read as an array, and may also be assigned a number. `X | MaybeNone`
is `X | None` for a field, such as a bias, whose user knows that it is set and need not check.
"""

from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

Held = TypeVar("Held")
Other = TypeVar("Other")

if TYPE_CHECKING:
    MaybeNone: TypeAlias = Any

    class Assignable(Generic[Held, Other]):
        def __get__(self, module: object, cls: type | None = None) -> Held: ...
        def __set__(self, module: object, value: Held | Other) -> None: ...

else:
    MaybeNone = None

    class Assignable:
        def __class_getitem__(cls, types):
            return types[0]
