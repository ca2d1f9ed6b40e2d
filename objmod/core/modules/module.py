"""The `Module` base class, and how its instances are constructed."""

import abc
import dataclasses
import inspect
import sys
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self, dataclass_transform

from objmod.core.base.node import MARKS, Node, blank, set_settings
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs import display, method_trees, pytree
from objmod.core.modules import classes, copying, reloading, untrained
from objmod.core.modules.declarations import UNEVALUATED
from objmod.core.modules.fields import assign, buffer, field, set_attribute
from objmod.core.modules.modes import set_training
from objmod.core.scopes.scope import fields_of, here, write_all
from objmod.core.scopes.settings import constructing, note_settings
from objmod.core.trees.methods import adopt_methods, as_attribute

if TYPE_CHECKING:
    _AbstractMeta = abc.ABCMeta
else:  # a subclass of `ABCMeta`, with which a module may also inherit from a protocol
    _AbstractMeta = type(Protocol)


@pickled_as("ModuleMeta")
class _ModuleMeta(_AbstractMeta):
    if not TYPE_CHECKING:  # type checkers would take these signatures for every constructor's
        # No module is itself a protocol, and these are quicker than a protocol's checks.
        __instancecheck__ = abc.ABCMeta.__instancecheck__
        __subclasscheck__ = abc.ABCMeta.__subclasscheck__

        def __init__(cls, name: str, bases: Any, namespace: Any, /, **options: Any):
            super().__init__(name, bases, namespace, **options)
            # A base's own `__init_subclass__` may not have called `Module`'s.
            if bases != (Node,) and "_objmod_fields" not in vars(cls):
                _set_up(cls, options.get("kw_only", False), options.get("init", True))
                abc.update_abstractmethods(cls)

        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            module = cls.__new__(cls, *args, **kwargs)
            caller = sys._getframe().f_back
            if caller is not None and caller.f_globals is vars(dataclasses):
                # `dataclasses.replace` has no hook, and tells a constructor nothing.
                original = caller.f_locals[caller.f_code.co_varnames[0]]
                _initialize_from(original, module, kwargs)
            else:
                _initialize(module, args, kwargs)
            return module

        def __setattr__(cls, name: str, value: Any) -> None:
            classes.before_setting(cls, name, value)
            reloading.refuse_patch(cls, name, value, sys._getframe(1))
            before = vars(cls).get(name)
            super().__setattr__(name, as_attribute(name, value))
            if name == "_objmod_fields" and before is not None and reloading.is_outdated(cls):
                reloading.take_fields(cls, before)

        def __delattr__(cls, name: str) -> None:
            reloading.refuse_patch(cls, name, None, sys._getframe(1))
            classes.before_setting(cls, name, None)
            super().__delattr__(name)

    @property
    def __signature__(cls) -> inspect.Signature:
        options = {f"annotation_{name}": value for name, value in UNEVALUATED.items()}
        signature = inspect.signature(cls.__init__, **options)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


@dataclass_transform(eq_default=False, field_specifiers=(field, buffer, dataclasses.field))
class Module(Node, metaclass=_ModuleMeta):
    """A mutable dataclass that is also a pytree. Subclass it and declare its fields.

    Fields hold arrays, modules, static Python values, and containers of those. Modules are
    compared by identity, and one module held in two places is shared.

    Examples:
        >>> class Counter(om.Module):
        ...     weight: jax.Array
        ...     calls: jax.Array = om.buffer(default=0)
        ...     def __call__(self, x):
        ...         self.calls += 1
        ...         return self.weight * x
        >>> counter = Counter(jnp.array(2.0))
        >>> print(om.filter_jit(counter)(3.0), counter.calls)
        6.0 1
    """

    def __init_subclass__(cls, *, kw_only: bool = False, init: bool = True, **options: Any):
        super().__init_subclass__(**options)
        _set_up(cls, kw_only, init)

    def __post_init__(self, *init_vars: Any) -> None:
        """Runs once after `__init__`. An override may call `super().__post_init__()`."""
        if following := getattr(super(), "__post_init__", None):
            following(*init_vars)

    if not TYPE_CHECKING:  # with these in sight, type checkers would accept a misspelt field

        def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
            return blank(cls, here())

        __setattr__ = set_attribute

        @property
        def __dict__(self) -> dict[str, Any]:
            # Through the scope, or a trace of `vars(module)` would keep old weights.
            return fields_of(self)

    def __hash__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} is mutable and so unhashable: JAX caches traces by hash, and "
            "would run old weights.\nUse om.filter_jit, om.filter_scan, om.filter_odeint or "
            "another om.filter_*, or pass om.pure(module). For a dict key or a set, use "
            'id(module).\nSee "TypeError: unhashable" in the manual, docs/errors.md.'
        )

    def __repr__(self) -> str:
        return display.render(self)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return display.render_treescope(self, path, subtree_renderer)

    def __reduce__(self) -> Any:
        return copying.reduce(self)

    def __copy__(self) -> Any:
        return copying.shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copying.deep_copy(self, memo)

    def train(self) -> Self:
        """Set `training` on this module and all below it. Equinox and NNX layers follow."""
        set_training(self, True)
        return self

    def eval(self) -> Self:
        """Clear `training` on this module and all below it. Equinox and NNX layers follow."""
        set_training(self, False)
        return self


pytree.register(Module)
method_trees.register()


def _set_up(cls: type[Any], kw_only: bool, init: bool) -> None:
    classes.make_dataclass(cls, kw_only, init)
    adopt_methods(cls)
    pytree.register(cls)


def _initialize_from(original: Node, module: Node, kwargs: Any) -> None:
    """The fields that `module` takes over are converted already, and stay frozen or assigned."""
    fields = fields_of(original)
    carried = {name: x for name, x in kwargs.items() if name in fields and fields[name] is x}
    constructing.carried[id(module)] = carried
    try:
        _initialize(module, (), kwargs)
    finally:
        del constructing.carried[id(module)]
    if MARKS in fields:
        write_all([(module, MARKS, fields[MARKS])])
    new = {name: x for name, x in module._objmod_settings.items() if name not in carried}
    set_settings(module, new | {n: x for n, x in original._objmod_settings.items() if n in carried})


def _initialize(module: Any, args: Any, kwargs: Any) -> None:
    cls, running = type(module), constructing.modules
    running[id(module)] = False
    try:
        module.__init__(*args, **kwargs)
        # A generated `__init__` calls `__post_init__` itself; a hand-written one may not have.
        if not running[id(module)] and not classes.has_generated_init(cls):
            module.__post_init__()
        for name in cls._objmod_fields:
            getattr(module, name)  # sets a default, or raises
    finally:
        del running[id(module)]
        sources = constructing.sources.pop(id(module), {})
    for name, (source, copy) in sources.items():
        untrained.refuse_left_behind(module, name, source, copy)
    fields = module._objmod_values
    for name, rule in cls._objmod_rules.items():
        if rule.converts_last:
            assign(module, name, fields[name])
        elif rule.is_unlike(fields[name]):  # only now, since `__post_init__` may convert a value
            untrained.refuse_numbers(module, name, fields[name])
        fields[name] = fields.pop(name)  # inserting anew puts the fields in declaration order
    if MARKS in fields:
        fields[MARKS] = fields.pop(MARKS)
    note_settings(module, fields)
    for base in cls.__mro__ if hasattr(cls, "__check_init__") else ():
        if check := vars(base).get("__check_init__"):  # as in Equinox, no override can skip one
            check(module)
