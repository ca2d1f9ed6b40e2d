"""After each call of a random history, results and state are those of eager Python.

Set OBJMOD_HISTORIES to run more of them, and OBJMOD_FIRST_HISTORY to start at another seed.
"""

import os

import pytest

from objmod.core.closures import fingerprints as static
from objmod.core.jax_internals.callbacks import kept_by
from objmod.core.jax_internals.comparing import jaxpr_fingerprint
from objmod.transforms.jit import entry, function, routes
from tests.law.histories import check, history

BATCH = 100
FIRST = int(os.environ.get("OBJMOD_FIRST_HISTORY", 0))
COUNT = int(os.environ.get("OBJMOD_HISTORIES", 100))
EXECUTABLES = {}

pytestmark = [
    pytest.mark.leaks_by_itself,  # plain JAX's custom rules do
    pytest.mark.filterwarnings("ignore::objmod.StaleWarning"),
]


@pytest.fixture(autouse=True)
def _compile_each_program_once(monkeypatch):
    """Entries whose operations are equal, and that keep no function, use one `jax.jit`."""
    initialize = entry.Entry.__init__

    def sharing(self, name, staged, *others):
        initialize(self, name, staged, *others)
        if not staged.constants and not any(kept_by(staged.jaxpr)):
            operations, _ = jaxpr_fingerprint(staged.jaxpr)
            self.programs = EXECUTABLES.setdefault(operations, self.programs)

    monkeypatch.setattr(entry.Entry, "__init__", sharing)


@pytest.mark.parametrize("first", range(FIRST, FIRST + COUNT, BATCH))
def test_histories_agree_with_eager_python(first):
    for seed in range(first, first + BATCH):
        check(history(seed))


FAULTS = {
    "routes are not guarded": (routes.Routes, "guards", lambda *_: []),
    "a new wrapper takes any trace": (routes.Routes, "settings", lambda _: []),
    "functions are compared without their globals": (static, "_surroundings", lambda _: None),
    "a callback's module is not tied": (function, "kept_by", lambda _: entry.Kept([], [])),
}
# For each fault, what a history needs in order to show it.
NEEDS = dict(
    zip(FAULTS, ["trainer.", "))(given", "factor = n", "(on_host, [argument])"], strict=True)
)


@pytest.mark.parametrize("fault", FAULTS)
def test_histories_catch_a_fault_that_is_put_in(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    histories = (x for x in map(history, range(20_000)) if NEEDS[fault] in str(x))
    with pytest.raises(AssertionError, match=r"Call \d gave"):
        for candidate in histories:
            check(candidate)
