"""`summary`: a table of a model's modules."""

import io
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from objmod.core.base.errors import BadTypeError
from objmod.core.base.kinds import Kind, Param
from objmod.core.base.node import Node
from objmod.core.base.pickling import pickled_as
from objmod.core.graphs.graph import survey
from objmod.core.graphs.layout import ROOT
from objmod.core.graphs.running import source_of
from objmod.core.trees.messages import describe
from objmod.core.trees.tree import is_array, leaves_of
from objmod.inspecting.costs import count_flops
from objmod.inspecting.watching import Watch
from objmod.lifting.staging import StagedCall
from objmod.lifting.tracebacks import explained
from objmod.transforms.pure import Snapshot


@pickled_as("Table")
class _Table(str):
    """Text that a prompt or a notebook shows as `print` would."""

    __repr__ = str.__str__


@explained
def summary(model: Any, /, *example_inputs: Any, **options: Any) -> str:
    """A table of the modules in `model`: path, class, output shapes, and size by kind.

    A row counts the module's own arrays, so a shared module stands once and each column adds up
    to its total. With inputs, `model` is run abstractly to find the outputs, and XLA counts the
    FLOPs of the whole call; nothing is computed or changed.

    Args:
        model: A module, a bound method of one or, without inputs, any pytree of modules.
        *example_inputs: Arrays or `jax.ShapeDtypeStruct`s, or anything else that `model` takes.
        **options: Keyword arguments for `model`.

    Examples:
        >>> model = nn.Linear(2, 3, key=jax.random.key(0))
        >>> print(om.summary(model, jnp.ones((5, 2))))
        ┌...
        │ (root) │ Linear │ float32[5, 3] │ 9 (36 B) │
        ...
        FLOPs: 75
        In all: 9 (36 B)
    """
    model = model.unwrap() if isinstance(model, Snapshot) else model
    flat = survey(model)
    has_inputs = bool(example_inputs or options)
    if not flat.modules or (has_inputs and not callable(model)):
        raise BadTypeError(
            f"om.summary cannot {'call' if flat.modules else 'find a module in'} "
            f"{describe(model)}.\nPass a module, or a bound method such as model.encode."
        )
    outputs, cost = _run(model, example_inputs, options) if has_inputs else ({}, "")

    sizes: dict[type[Kind], dict[int, list[Any]]] = {Param: {}}  # the arrays, by kind and node
    for index in flat.layout.order:
        node = flat.layout.owners[index].node
        sizes.setdefault(flat.kind(index), {}).setdefault(node, []).append(flat.arrays[index])

    def row(node: int, path: str, cls: str, output: str) -> list[str]:
        held = [_size(arrays[node]) if node in arrays else "" for arrays in sizes.values()]
        return [path, cls, *[output] * has_inputs, *held]

    rows = []
    if any(ROOT in arrays for arrays in sizes.values()):
        rows.append(row(ROOT, "(outside modules)", "", ""))
    for node, path in flat.layout.module_paths.items():
        module = flat.modules[node]
        output = outputs.get(id(source_of(module)), "")
        rows.append(row(node, _printable(path) or "(root)", type(module).__name__, output))
    totals = [_size([*itertools.chain(*arrays.values())]) for arrays in sizes.values()]
    text_columns = ["Path", "Class", *["Output"] * has_inputs]
    header = [*text_columns, *[kind.__name__ for kind in sizes]]
    footer = ["Total", *[""] * (len(text_columns) - 1), *totals]
    return _draw(header, rows, footer, len(text_columns), f"{cost}In all: {_size(flat.arrays)}")


class _Outputs(Watch):
    """Notes each module's distinct outputs, described."""

    def __init__(self, model: Any):
        super().__init__(model, ...)
        self.by_path: dict[str, dict[str, None]] = {}

    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self.by_path.setdefault(path, {})[_shapes(result)] = None
        return result

    def on_copy(self, copy: Node, candidates: dict[int, str]) -> None:
        """A copy has no row."""


def _run(model: Any, args: Any, kwargs: Any) -> tuple[dict[int, str], str]:
    """The outputs by the id of each module, and the line that gives the cost."""
    outputs: dict[int, str] = {}

    def watched(*args: Any, **kwargs: Any) -> Any:
        watch = _Outputs(model)
        with watch.open():
            result = model(*args, **kwargs)
        outputs.update({n: "\n".join(watch.by_path.get(p, ())) for n, p in watch.selected.items()})
        return result

    jaxpr = StagedCall.of(watched, args, kwargs).stage().jaxpr
    try:
        flops = count_flops(jaxpr)
    except Exception as error:  # such as a kernel that this machine lacks; the table still holds
        return outputs, f"FLOPs: unknown, since lowering the call raised {type(error).__name__}\n"
    shown = f"{flops.number:,.0f}"
    if not flops.is_complete:
        shown = f"{shown}, with one step of each loop whose length is not known"
    return outputs, f"FLOPs: {shown}\n"


def _shapes(result: Any) -> str:
    shown = [describe(x) for x in leaves_of(result) if is_array(x) or isinstance(x, Node)]
    return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if len(shown) > 3 else "")


def _size(arrays: Sequence[Any]) -> str:
    count = sum(math.prod(array.shape) for array in arrays)
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    power = min((len(str(size)) - 1) // 3, 4)
    shown = f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} B"
    return f"{count:,} ({shown})"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _draw(header: list[str], rows: list[list[str]], footer: list[str], left: int, end: str) -> str:
    # Here, so that `import objmod` does not wait for rich.
    from rich import box, console, table, text

    drawn = table.Table(box=box.SQUARE, show_footer=True)
    for number, (title, total) in enumerate(zip(header, footer, strict=True)):
        justify = "left" if number < left else "right"
        drawn.add_column(text.Text(title), text.Text(total), justify=justify)
    for row in rows:
        drawn.add_row(*map(text.Text, row))  # as Text, a dict key such as "[red]" is not markup
    page = io.StringIO()
    # Wide enough for rich never to cut a path short.
    console.Console(file=page, width=100_000, color_system=None, force_jupyter=False).print(drawn)
    return _Table(page.getvalue() + end)
