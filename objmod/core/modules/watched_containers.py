"""The lists and dicts that are read from a view, which pass each edit on to the view's source."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.tree_util as jtu

from objmod.core.base.errors import BadTypeError
from objmod.core.trees.tree import arrays_of, is_immutable, map_children, open_container

Edit: TypeAlias = Callable[[Any], Any]  # takes a fresh copy of a container, and gives it edited
Store: TypeAlias = Callable[[Edit], None]


def _passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
    def edit_both(self: Any, *args: Any, **kwargs: Any) -> Any:
        args = tuple([*x] if hasattr(x, "__next__") else x for x in args)  # each is read twice

        def edit(fresh: Any) -> Any:
            method(fresh, *args, **kwargs)
            return fresh

        self.store(edit)
        return method(self, *args, **kwargs)

    return edit_both


def _watched_type(plain: type, edits: str) -> type:
    methods = {name: _passing_on(getattr(plain, name)) for name in edits.split()}
    methods["__reduce_ex__"] = lambda self, _: (plain, (plain(self),))
    cls = type(f"{plain.__name__}_in_a_block", (plain,), {"_objmod_plain_type": plain, **methods})

    def flatten(container: Any) -> tuple[Any, Any]:
        return [(jtu.GetAttrKey(""), plain(container))], None

    jtu.register_pytree_with_keys(cls, flatten, lambda _, children: next(iter(children)))
    return cls


_EDITS = "__setitem__ __delitem__ clear pop"
_WATCHED = {
    list: _watched_type(
        list, f"{_EDITS} __iadd__ __imul__ append extend insert remove reverse sort"
    ),
    dict: _watched_type(dict, f"{_EDITS} __ior__ popitem setdefault update"),
}


def watched(tree: Any, field: str, store: Store) -> Any:
    """`tree`, with lists and dicts that give their edits to `store`."""
    if open_container(tree) is None:
        return tree

    def watch_child(key: Any, child: Any) -> Any:
        def store_child(edit: Edit) -> None:
            store(lambda fresh: map_children(lambda k, x: edit(x) if k == key else x, fresh))

        return watched(child, field, store_child)

    shown = map_children(watch_child, tree)
    if type(tree) in _WATCHED:
        shown = _WATCHED[type(tree)](shown)
        shown.store = store
    elif not is_immutable(tree) and arrays_of(tree):
        raise BadTypeError(
            f"{field} holds a mutable {type(tree).__name__}, whose edits in one block would not "
            "reach the Stack.\nCall the stack itself, or read a copy: om.take(stack.blocks, i)."
        )
    return shown
