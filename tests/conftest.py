import gc
import os

import jax
import pytest

from objmod.transforms.jit import cache
from objmod.transforms.jit.retraces import Retraces
from tests.parts import PARTS, part_of

jax.config.update("jax_num_cpu_devices", 8)
# The tests' programs are tiny, so nearly all of their time is compilation.
jax.config.update("jax_disable_most_optimizations", True)
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

LEAK_CHECKED = (
    *("tests/core/", "tests/lifting/", "tests/inspecting/", "tests/transforms/"),
    *(f"tests/ode/test_{name}.py" for name in ("failure", "modules", "transforms", "writes")),
    "tests/ode/test_derivatives.py::test_forward_transforms",
    *("tests/nn/test_ode.py", "tests/examples/test_flow.py"),
)


def pytest_collection_modifyitems(config, items):
    if (part := config.getoption("--part")) != "all":
        items[:] = [item for item in items if part_of(item) == part]


@pytest.fixture(autouse=True)
def _small_heap():
    # The collector and the leak checker search the heap, and only this test's part matters.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_earlier_retraces():
    # A function warns at its tenth retrace, so one that tests share would depend on their order.
    for shared in [*cache._shared.values()]:
        shared.retraces = Retraces()


def pytest_addoption(parser):
    parser.addoption("--part", choices=PARTS, default="all", help="see tests/parts.py")
    parser.addoption("--check-leaks", action="store_true", help=f"in {', '.join(LEAK_CHECKED)}")


@pytest.fixture(autouse=True)
def _leak_checker(request):
    is_listed = request.node.nodeid.startswith(LEAK_CHECKED)
    is_wanted = jax.config.jax_check_tracer_leaks or (
        is_listed and request.config.getoption("--check-leaks")
    )
    is_marked = request.node.get_closest_marker("leaks_by_itself") is not None
    with jax.check_tracer_leaks(is_wanted and not is_marked):
        yield
