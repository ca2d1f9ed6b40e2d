"""After each call of a random history, results and state are those of eager Python.

Set OBJMOD_HISTORIES to run more of them, and OBJMOD_FIRST_HISTORY to start at another seed.
"""

import os

import pytest

from objmod.core.closures.containers import Containers
from objmod.core.closures.links import Link
from objmod.core.jax_internals.callbacks import Kept
from objmod.transforms.jit import guards, tracing
from tests.law.histories import check, history

BATCH = 25
FIRST = int(os.environ.get("OBJMOD_FIRST_HISTORY", 0))
COUNT = int(os.environ.get("OBJMOD_HISTORIES", 150))

pytestmark = [
    pytest.mark.leaks_by_itself,  # plain JAX's custom rules do
    pytest.mark.filterwarnings("ignore::objmod.StaleWarning"),
    pytest.mark.filterwarnings("ignore::objmod.RecompileWarning"),
]


@pytest.mark.full_run(but="0")
@pytest.mark.parametrize("first", range(FIRST, FIRST + COUNT, BATCH))
def test_histories_agree_with_eager_python(first):
    for seed in range(first, first + BATCH):
        check(history(seed))


# Each fault, and what a history needs in order to show it.
FAULTS = {
    "no link is guarded": (guards.Guards, "lines", lambda *_, **__: [], "trainer."),
    "writes go unnoticed": (Link, "has_changed", lambda _: False, "ticked()"),
    "containers are not entered": (Containers, "everything_in", lambda *_: [], "weights.append"),
    "a callback's module is not tied": (
        *(tracing, "kept_by", lambda _: Kept([], [])),
        "(on_host, [argument])",
    ),
}


@pytest.mark.full_run(but="no link is guarded")
@pytest.mark.parametrize("fault", FAULTS)
def test_histories_catch_a_fault_that_is_put_in(fault, monkeypatch):
    *patch, needed = FAULTS[fault]
    monkeypatch.setattr(*patch)
    histories = (x for x in map(history, range(20_000)) if needed in str(x))
    with pytest.raises(AssertionError, match=r"Call \d gave"):
        for candidate in histories:
            check(candidate)
