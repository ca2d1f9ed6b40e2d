"""The manual must be true: its snippets run, and its reference is complete.

A page's `python` blocks run in order, in one namespace and an empty directory. A `text` block
titled "Prints" or "Raises" that follows one must match what it does; `...` matches anything.
"""

import contextlib
import doctest
import inspect
import io
import re
import sys
import textwrap
import types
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    module = types.ModuleType("snippets")  # dataclasses and pickle look up a class's module
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    run_page(page, vars(module))


@pytest.mark.parametrize(
    ("code", "info"), [("1 / 0", "text"), ("print(1)", PRINTS), ("1 / 0", RAISES), ("1", RAISES)]
)
def test_a_wrong_snippet_is_caught(code, info, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n{code}\n```\n\n```{info}\nsomething else\n```\n")
    with pytest.raises((ZeroDivisionError, AssertionError, pytest.fail.Exception)):
        run_page(page, {})


@pytest.mark.parametrize("contents", ["mkdocs.yml", "README.md"])
def test_every_page_is_listed(contents):
    text = (ROOT / contents).read_text(encoding="utf-8")
    pages = [page.name for page in ROOT.glob("docs/*.md") if page.name != "index.md"]
    assert [name for name in pages if not re.search(f"[ /]{name}", text)] == []


def test_every_public_name_and_method_has_a_docstring():
    methods = {
        f"{name}.{attribute}": member
        for name, value in PUBLIC.items()
        if inspect.isclass(value)
        for attribute, member in vars(value).items()
        if inspect.isfunction(member) and not attribute.startswith("_")
    }
    assert [name for name, value in (PUBLIC | methods).items() if not value.__doc__] == []


def test_every_public_name_has_a_reference_entry():
    text = "\n".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference*.md"))
    entries = set(re.findall(r"^::: (\S+)", text, re.M))
    assert entries <= PUBLIC.keys()
    # The entry of a package, such as `objmod.nn`, shows all of its `__all__`.
    assert [name for name in PUBLIC if not {name, name.rpartition(".")[0]} & entries] == []
