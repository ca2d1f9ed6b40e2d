"""The manual's pages and public names, and how its snippets are run."""

import contextlib
import doctest
import io
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

import objmod as om

ROOT = Path(__file__).parent.parent


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


PRINTS, RAISES = 'text title="Prints"', 'text title="Raises"'
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (om, om.nn, om.metrics)
    for name in package.__all__
}


class Block(NamedTuple):
    info: str = ""
    text: str = ""
    line: int = 0


def blocks_of(page):
    source = page.read_text(encoding="utf-8")
    return [
        Block(match[2], textwrap.dedent(match[3]), source.count("\n", 0, match.start(3)))
        for match in FENCE.finditer(source)
    ]


def outcome_of(code, namespace, raises):
    if not raises:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, namespace)
        return printed.getvalue()
    with pytest.raises(Exception) as caught:
        exec(code, namespace)
    lines = [f"{caught.typename}: {caught.value}", *getattr(caught.value, "__notes__", ())]
    return "\n".join(line for line in lines if "JAX_TRACEBACK_FILTERING" not in line)


def run_page(page, namespace):
    blocks = blocks_of(page)
    for block, following in zip(blocks, [*blocks, Block()][1:], strict=True):
        if block.info.split()[:1] != ["python"]:
            continue
        code = compile("\n" * block.line + block.text, page, "exec")  # keeps the page's lines
        actual = outcome_of(code, namespace, following.info == RAISES)
        if following.info in (PRINTS, RAISES):
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            matches = doctest.OutputChecker().check_output(following.text, actual, flags)
            assert matches, f"{page.name}:{following.line} should read:\n{actual}"
