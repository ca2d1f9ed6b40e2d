"""A class that is edited while it has instances, as by IPython's `%autoreload`.

The reloader runs the file again, copies each attribute of the new class to the old one, and then
gives the instances the new class. The old class's table of fields is among those attributes.
"""

import dataclasses
import functools
import gc
import sys
from typing import Any

from objmod.core.base.errors import ObjmodError
from objmod.core.base.node import MARKS
from objmod.core.graphs.layout import layout_for
from objmod.core.modules.fields import FieldDescriptor
from objmod.core.scopes.scope import marks_written
from objmod.core.scopes.settings import note_settings

_TABLES = "_objmod_rules", "_objmod_kinds", "__dataclass_fields__", "_objmod_fields"
_SETS = "_objmod_kindless", "_objmod_takes_atoms", "_objmod_for_numbers", "_objmod_opaque"


def refuse_patch(cls: type, name: str, value: Any, setter: Any) -> None:
    """IPython first tries to set a new constant alone, which drops a field's annotation.

    If that or a deletion raises an error that it does not expect, it runs the whole file again.
    """
    if "deduperreload" in str(setter.f_globals.get("__name__")) and not callable(value):
        raise ObjmodError(f"{cls.__name__}.{name} may be a field. Reload the whole class.")


def is_outdated(cls: type) -> bool:
    """Whether another class now has the name of `cls`."""
    names = cls.__qualname__.split(".")
    found = functools.reduce(
        lambda x, name: getattr(x, name, None), names, sys.modules.get(cls.__module__)
    )
    return isinstance(found, type) and found is not cls


def take_fields(cls: Any, before: dict[str, Any]) -> None:
    """The tables of `cls` have been replaced. Its fields were those of `before`."""
    layout_for.cache_clear()
    marks_written[0] += 1  # so that a warm call checks the classes and the fields of its modules
    declared = cls._objmod_fields
    for name in before.keys() - declared.keys():
        if type(vars(cls).get(name)) is FieldDescriptor:
            type.__delattr__(cls, name)
    for name, declaration in declared.items():
        type.__setattr__(cls, name, FieldDescriptor(declaration))
    if [*before] != [*declared]:
        for module in gc.get_referrers(cls):
            if type(module) is cls:
                _refit(module)
    for subclass in cls.__subclasses__():
        if not is_outdated(subclass):  # or else the reloader comes to it by itself
            _inherit(subclass, cls, before)


def _refit(module: Any) -> None:
    """Give an instance the fields of its class, in their order."""
    fields, declared = module._objmod_values, module._objmod_fields
    for name in fields.keys() - declared.keys() - {MARKS}:
        del fields[name]
    for name, declaration in declared.items():
        options = declaration.default, declaration.default_factory
        if name not in fields and any(x is not dataclasses.MISSING for x in options):
            getattr(module, name)  # sets the default
            note_settings(module, [name])
    for name in [*declared, MARKS]:
        if name in fields:
            fields[name] = fields.pop(name)


def _inherit(cls: Any, base: Any, before: dict[str, Any]) -> None:
    """Pass the base's new fields on to a subclass that was not edited, as in a notebook's cell."""
    old = cls._objmod_fields
    own = {name for name, declaration in old.items() if before.get(name) is not declaration}
    for table in _TABLES:
        ours, theirs = getattr(cls, table), getattr(base, table)
        kept = {name: x for name, x in ours.items() if name in own or name not in old}
        type.__setattr__(cls, table, theirs | kept)
    for names in _SETS:
        type.__setattr__(cls, names, getattr(base, names) - own | getattr(cls, names) & own)
    take_fields(cls, old)
