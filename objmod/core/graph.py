"""Graphs: a tree together with all the modules that it reaches, each of them once.

`flatten` takes a graph apart into a `GraphDef`, its arrays and its modules, breadth first and
without recursion. Modules that the caller asks to *keep* are not entered, and come back as the
same objects. A *slot* is the place of one array in one module.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from objmod.core.errors import BadTypeError
from objmod.core.node import MARKS, Fields, Node, blank, label, values_of
from objmod.core.scope import Hidden, fields_of, here, write_all
from objmod.core.static import Identity, Refused, argument_key, stored_key
from objmod.core.tree import (
    ARRAY,
    Leaves,
    Spec,
    array_types,
    build,
    is_array,
    leaves_of,
    spec_leaves,
    with_arrays,
)

NodeDef: TypeAlias = tuple[type[Node], tuple[str, ...], tuple[Spec, ...]]
SlotKey: TypeAlias = tuple[int, str, int]


@jax.tree_util.register_static
class GraphDef:
    """The structure of an object: its classes, static values and sharing, without its arrays.

    It is immutable and hashable, equal for equal structure, and a pytree with no leaves.
    """

    __slots__ = ("_hash", "key", "layout", "statics")

    # The root's spec, the nodes, and for each module leaf its node's index (`~index` if kept).
    key: tuple[Spec, tuple[NodeDef, ...], tuple[int, ...]]
    statics: tuple[Any, ...]
    layout: Any  # `layout_of` keeps its answer here
    _hash: int

    def __init__(self, key: Any, statics: tuple[Any, ...]):
        object.__setattr__(self, "key", key)
        object.__setattr__(self, "statics", statics)
        object.__setattr__(self, "layout", None)
        object.__setattr__(self, "_hash", 0)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A GraphDef is immutable. Merge it, edit the result, and split that.")

    def __hash__(self) -> int:
        if not self._hash:
            object.__setattr__(self, "_hash", hash(self.key))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphDef) and self.key == other.key

    def __repr__(self) -> str:
        nodes = self.key[1]
        return f"GraphDef({nodes[0][0].__name__ + ', ' if nodes else ''}{len(nodes)} modules)"

    def __deepcopy__(self, memo: Any) -> "GraphDef":
        return self

    def __reduce__(self) -> Any:
        # Keys hold code objects and weak references, so they are made anew on loading.
        root, nodes, _ = self.key
        specs = [root, *(spec for _, _, specs in nodes for spec in specs)]
        return _graph_of, (unflatten(self, [np.zeros(0)] * sum(map(count_arrays, specs))),)


class Slot(NamedTuple):
    module: Any
    field: str
    position: int  # among the field's arrays

    @property
    def key(self) -> SlotKey:
        return id(self.module), self.field, self.position


class Flat(NamedTuple):
    graph: GraphDef
    arrays: list[Any]
    modules: list[Any]
    kept: list[Any]

    def slots(self) -> list[Slot | None]:
        """The slot of each array, or `None` for one outside any module."""
        root, nodes, _ = self.graph.key
        slots: list[Slot | None] = [None] * count_arrays(root)
        for module, (_, names, specs) in zip(self.modules, nodes, strict=True):
            for name, spec in zip(names, specs, strict=True):
                slots += [Slot(module, name, i) for i in range(count_arrays(spec))]
        return slots

    def refuse_hidden(self) -> None:
        for value in self.graph.statics:
            if type(value) is Hidden:
                value.fail()


def count_arrays(spec: Spec) -> int:
    return 1 if spec is ARRAY else sum(leaf is ARRAY for _, leaf in spec_leaves(spec, ""))


def key_function(fields: Fields) -> Callable[[Any], Hashable]:
    # What `jax.tree.map` put in the place of an array can be anything.
    return argument_key if MARKS in fields and fields[MARKS].places else stored_key


def refusal(path: str, reason: Exception) -> BadTypeError:
    if isinstance(reason, RecursionError):
        reason = Refused("a container that holds itself. Only modules can form cycles")
    return BadTypeError(f"{path} cannot hold {reason}.")


def add_field(leaves: Leaves, module: Node, fields: Fields, name: str) -> Spec:
    value = fields[name]
    if name in module._objmod_opaque or type(value) is Hidden:
        leaves.statics.append(value)
        return None, Identity(value)
    try:
        return leaves.add(value, key_function(fields))
    except (Refused, RecursionError) as reason:
        raise refusal(label(module, name), reason) from None


@functools.lru_cache(maxsize=256)
def _node_of_arrays(cls: type[Node], *names: str) -> NodeDef:
    """Most modules are like this, and sharing their nodes makes graphs quick to compare."""
    return cls, names, (ARRAY,) * len(names)


def flatten(root: Any, keep: Callable[[Node], bool] | None = None) -> Flat:
    leaves = Leaves()
    root_spec = leaves.add(root, argument_key)
    modules: list[Node] = []
    kept: list[Node] = []
    nodes: list[NodeDef] = []
    links: list[int] = []
    link_of: dict[int, int] = {}
    for module in leaves.modules:  # grows as fields are added
        link = link_of.get(id(module))
        if link is None and keep is not None and keep(module):
            link = link_of[id(module)] = ~len(kept)
            kept.append(module)
        elif link is None:
            link = link_of[id(module)] = len(modules)
            modules.append(module)
            fields = fields_of(module)
            values = fields.values()
            if array_types.issuperset(map(type, values)) and not module._objmod_opaque:
                leaves.arrays += values
                nodes.append(_node_of_arrays(type(module), *fields))
            else:
                specs = tuple([add_field(leaves, module, fields, name) for name in fields])
                nodes.append((type(module), tuple(fields), specs))
        links.append(link)
    graph = GraphDef((root_spec, tuple(nodes), tuple(links)), tuple(leaves.statics))
    return Flat(graph, leaves.arrays, modules, kept)


def unflatten(graph: GraphDef, arrays: Iterable[Any], kept: Sequence[Node] = ()) -> Any:
    home = here()
    modules = [blank(cls, home) for cls, _, _ in graph.key[1]]
    return fill(graph, arrays, kept, modules, map(values_of, modules))


def fill(
    graph: GraphDef,
    arrays: Iterable[Any],
    kept: Sequence[Node],
    modules: Sequence[Node],
    targets: Iterable[Any],
) -> Any:
    """Rebuild the root, and each node's fields in its dict of `targets`, linking to `modules`."""
    root_spec, nodes, links = graph.key
    linked = [*modules, *reversed(kept)]
    array_stream = iter(arrays)
    streams = array_stream, map(linked.__getitem__, links), iter(graph.statics)
    root = build(root_spec, *streams)
    for fields, (_, names, specs) in zip(targets, nodes, strict=True):
        for name, spec in zip(names, specs):  # noqa: B905 (the keyword is slow)
            fields[name] = next(array_stream) if spec is ARRAY else build(spec, *streams)
    return root


def _graph_of(root: Any) -> GraphDef:
    return flatten(root).graph


def slot_writes(slots: Iterable[Slot], arrays: Iterable[Any]) -> list[tuple[Node, str, Any]]:
    """The field writes that put `arrays` in `slots`. Containers are replaced, not edited."""
    by_field: dict[tuple[int, str], tuple[Node, dict[int, Any]]] = {}
    for (module, name, position), array in zip(slots, arrays, strict=True):
        by_field.setdefault((id(module), name), (module, {}))[1][position] = array
    writes = []
    for (_, name), (module, new) in by_field.items():
        value = fields_of(module)[name]
        old = filter(is_array, leaves_of(value))
        merged = (new.get(position, array) for position, array in enumerate(old))
        writes.append((module, name, with_arrays(value, merged)))
    return writes


def write_slots(slots: Iterable[Slot], arrays: Iterable[Any]) -> None:
    write_all(slot_writes(slots, arrays))


def storable(array: Any) -> Any:
    """`array` as a module holds it: a JAX array that is not weakly typed."""
    if isinstance(array, np.ndarray | np.generic):
        return jnp.array(array)
    if getattr(array, "weak_type", False) and not isinstance(array, jax.ShapeDtypeStruct):
        return jax.lax.convert_element_type(array, array.dtype)
    return array


def describe(value: Any) -> str:
    """A few words on a leaf, for messages."""
    if is_array(value) or isinstance(value, jax.core.ShapedArray | np.number | np.bool_):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, Node | type):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
