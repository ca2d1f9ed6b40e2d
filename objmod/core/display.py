"""How a module is shown."""

from objmod.core.graph import describe
from objmod.core.node import MARKS, Node
from objmod.core.scope import fields_of


def render(module: Node) -> str:
    fields = [f"{n}={describe(v)}" for n, v in fields_of(module).items() if n != MARKS]
    return f"{type(module).__name__}({', '.join(fields)})"
