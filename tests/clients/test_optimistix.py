import optimistix as optx
import pytest

import objmod as om
from tests.models import Counter, Gain, Noisy, Pair, assert_close, f32, refused, unchanged

pytestmark = pytest.mark.leaks_by_itself
NEWTON = optx.Newton(rtol=1e-6, atol=1e-6)


class Square(Gain):
    def residual(self, y, args):
        return y**2 - self.w


@pytest.mark.parametrize("route", ["function", "args"])
@pytest.mark.full_run(but="function")
def test_a_root_and_its_implicit_gradient(route):
    @om.filter_jit
    @om.filter_value_and_grad
    def root(square):
        if route == "function":
            return optx.root_find(om.pure(square.residual), NEWTON, f32(1)).value
        return optx.root_find(lambda y, m: m.residual(y, None), NEWTON, f32(1), square).value

    square = Square(4)
    value, gradient = root(square)
    assert_close([value, gradient.w], [2, 0.25])
    square.w = f32(9)
    assert_close(root(square)[0], 3)


def test_a_root_find_sees_fixed_noise():
    class Shifted(Noisy):
        def residual(self, y, args):
            return self(y)

    shifted = Shifted(2)
    noise = om.pure(om.clone(shifted))(0.0)
    assert_close(optx.root_find(om.pure(shifted.residual), NEWTON, f32(1)).value, -noise / 2)


def test_a_minimiser_runs_over_a_module_and_keeps_its_tie():
    def loss(pair, args):
        return (pair.left[0].w + pair.right.w - 6) ** 2 + (pair.left[1] + 1) ** 2

    gain = Gain(0)
    pair = Pair([gain, f32(0), "text"], gain)
    with unchanged(pair):
        best = optx.minimise(loss, optx.BFGS(rtol=1e-6, atol=1e-6), pair).value
    assert best.left[0] is best.right
    om.update(pair, om.state(best))
    assert_close([gain.w, pair.left[1]], [3, -1], 1e-4)


def test_a_function_that_counts_its_calls_raises():
    counter = Counter()
    with refused(om.MutationError, "Counter.calls", "om.pure", keeps=counter):
        optx.root_find(lambda y, args: counter(y), NEWTON, f32(1))
