"""The manual must be true: its snippets run, and its reference is complete.

A page's `python` blocks run in order, in one namespace and an empty directory. A `text` block
titled "Prints" or "Raises" that follows one must match what it does; `...` matches anything.
"""

import inspect
import re
import sys
import types

import pytest

from tests.manual import (
    PAGES,
    PRINTS,
    PUBLIC,
    RAISES,
    ROOT,
    run_page,
)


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
