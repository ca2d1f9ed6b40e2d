"""Every public function and class documents its arguments, and has an example that runs."""

import doctest
import inspect
import re
import sys
import types

import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from tests.manual import PUBLIC

NAMES = [name for name, value in PUBLIC.items() if callable(value)]
each_name = pytest.mark.parametrize("name", NAMES)


def docstrings_for(name):
    """Its own docstring, and those of its 1d, 2d and 3d twins."""
    twins = {re.sub(r"[123]d$", f"{rank}d", name) for rank in (1, 2, 3)}
    return [inspect.cleandoc(PUBLIC[twin].__doc__ or "") for twin in twins & PUBLIC.keys()]


def methods_of(value):
    members = vars(value).items() if inspect.isclass(value) else ()
    return [x for name, x in members if inspect.isfunction(x) and not re.match("_[^_]", name)]


def parameters_of(value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return []  # a kind, an error, or a module with no constructor of its own
    return list(inspect.signature(value).parameters)


def documented_arguments(docstring):
    section = "".join(re.findall(r"^Args:\n((?: .*\n?)+)", docstring, re.M))
    return set(re.findall(r"^    \*{0,2}(\w+):", section, re.M))


def private_names_in(function):
    return re.findall(r"(?<![\w'])_[A-Z]\w*", str(inspect.signature(function)))


def failures_of(docstring, namespace):
    namespace |= {"jax": jax, "jnp": jnp, "om": om, "nn": om.nn, "optax": optax}
    example = doctest.DocTestParser().get_doctest(docstring, namespace, "example", None, 0)
    runner = doctest.DocTestRunner(False, False, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    runner.run(example, out=report.append)
    return "".join(report)


@each_name
def test_there_is_an_example_and_it_runs(name, tmp_path, monkeypatch):
    assert any(re.search(r"^Examples:\n(?s:.*)>>> ", text, re.M) for text in docstrings_for(name))
    module = types.ModuleType("example")  # dataclasses look up a class's module
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for documented in [PUBLIC[name], *methods_of(PUBLIC[name])]:
        if failures := failures_of(documented.__doc__ or "", dict(vars(module))):
            pytest.fail(failures, pytrace=False)


def test_every_argument_is_documented():
    missing = {
        name: [x for x in parameters_of(PUBLIC[name]) if x not in documented]
        for name in NAMES
        for documented in [set().union(*map(documented_arguments, docstrings_for(name)))]
    }
    assert {name: arguments for name, arguments in missing.items() if arguments} == {}


def test_no_signature_shows_a_private_type():
    values = [value for value in PUBLIC.values() if callable(value)]
    functions = [x for value in values for x in [value, *methods_of(value)] if parameters_of(x)]
    assert {x.__qualname__: found for x in functions if (found := private_names_in(x))} == {}


def test_these_checks_can_fail():
    def hidden(x: "list[_Test]"): ...  # noqa: F821

    assert private_names_in(hidden) == ["_Test"]
    assert failures_of(">>> 1 + 1\n3\n", {})
    assert documented_arguments("Args:\n    *x: One.\n\nAttributes:\n    y: Two.") == {"x"}
