import gc

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# The tests' programs are tiny, so nearly all of their time is compilation.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def _small_heap():
    # The collector and the leak checker search the heap, and only this test's part matters.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _leak_checker(request):
    is_marked = request.node.get_closest_marker("leaks_by_itself") is not None
    with jax.check_tracer_leaks(jax.config.jax_check_tracer_leaks and not is_marked):
        yield
