import jax
import jax.numpy as jnp
import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Noisy, Pair, f32, refused
from tests.transforms.once import MAIN, each


def product(gain, x):
    return gain.w * x


def doubling_vjp(fn=product, before_backward=lambda gain: None):
    custom = om.filter_custom_vjp(fn)

    def backward(residuals, cotangent):
        gain, x = residuals
        before_backward(gain)
        gradient = om.filter_grad(product)(gain, 2 * cotangent * x)
        return gradient, 2 * cotangent * gain.w

    custom.defvjp(lambda gain, x: (custom(gain, x), (gain, x)), backward)
    return custom


def doubling_jvp(fn=product, before_rule=lambda gain: None):
    custom = om.filter_custom_jvp(fn)

    @custom.defjvp
    def _(primals, tangents):
        (gain, x), (dgain, dx) = primals, tangents
        before_rule(gain)
        return custom(gain, x), 2 * (dgain.w * x + gain.w * dx)

    return custom


each_rule = pytest.mark.parametrize("doubling", [doubling_vjp, doubling_jvp])


@each_rule
def test_a_rule_that_doubles_both_gradients(doubling):
    custom = doubling()
    assert custom(Gain(2), 3.0) == custom(x=3.0, gain=Gain(2)) == 6
    gradient, slope = om.filter_grad(custom, (0, 1))(Counter(2), 3.0)
    assert (gradient.w, gradient.calls, slope) == (6, None, 4)


@each_rule
@each(MAIN)
def test_a_rule_is_used_through_an_inner_transform_and_is_never_stale(doubling, run):
    custom, noisy = doubling(), Noisy()
    gradient = om.filter_grad(lambda m, x: run(lambda x: custom(m, x), x), (0, 1))
    for w in (2, 5):
        noisy.w = f32(w)
        found, slope = gradient(noisy, 3.0)
        assert (found.w, slope) == (6, 2 * w)


@each_rule
def test_a_rule_works_under_plain_grad_and_under_vmap(doubling):
    custom = doubling()
    assert jax.grad(custom)(Gain(2), 3.0).w == 6
    gradient = om.filter_grad(lambda m: om.filter_vmap(custom)(m, f32([3, 4])).sum())
    assert gradient(Gain([1, 2])).w.tolist() == [6, 8]


@each_rule
def test_the_backward_pass_sees_the_module_as_the_call_did(doubling):
    custom = doubling()

    def loss(x, gain):
        y = custom(gain, x)
        gain.w = f32(100)
        return y

    assert om.filter_grad(loss)(3.0, Gain(2)) == 4


@each_rule
def test_a_method_may_have_a_rule(doubling):
    class Doubled(Gain):
        __call__ = doubling()

    assert om.filter_grad(om.filter_jit(lambda m: m(3.0)))(Doubled(2)).w == 6


@each_rule
def test_a_function_with_a_rule_may_be_stored_in_a_module_and_jitted(doubling):
    pair = Pair(Gain(2), om.filter_jit(doubling()))
    assert om.filter_grad(lambda p: p.right(p.left, f32(3)))(om.clone(pair)).left.w == 6


def test_a_jvp_rule_works_forwards_and_to_second_order():
    custom = doubling_jvp()
    assert om.filter_jvp(custom, (Gain(2), 3.0), (Gain(1), 10.0)) == (6, 46)
    assert om.filter_hessian(lambda gain: custom(gain, gain.w))(Gain(2)).w.w == 4


def test_static_arguments_and_none_gradients():
    @om.filter_custom_vjp
    def clipped(pair, name, limit=1):
        return pair.left * pair.right

    def backward(limit, cotangent):
        return Pair(jnp.minimum(cotangent, limit), None), None, None

    clipped.defvjp(lambda pair, name, limit: (clipped(pair, name), limit), backward)
    gradient = om.filter_grad(lambda p: 5 * clipped(p, "name"))(Pair(f32(2), f32(3)))
    assert (gradient.left, gradient.right) == (1, 0)


def test_the_gradients_of_a_module_given_twice_are_added():
    custom = om.filter_custom_vjp(lambda a, x, b: a.w * x * b.value.w)
    custom.defvjp(lambda *args: (custom(*args), None), lambda _, g: (Gain(g), 5 * g, Box(Gain(10))))
    gradient, slope = om.filter_grad(lambda m, x: custom(m, x, Box(m)), (0, 1))(Gain(), 1.0)
    assert (gradient.w, slope) == (11, 5)


def test_a_result_may_be_a_new_module_with_integers_and_static_values():
    def build(x):
        return Pair(Counter(x), "text")

    by_vjp, by_jvp = om.filter_custom_vjp(build), om.filter_custom_jvp(build)
    by_vjp.defvjp(lambda x: (build(x), None), lambda _, g: (2 * g.left.w,))
    by_jvp.defjvp(lambda primals, tangents: (build(*primals), Pair(Gain(2 * tangents[0]))))
    for custom in (by_vjp, by_jvp):
        assert om.filter_grad(lambda x, custom=custom: custom(x).left(3.0))(1.0) == 6


@pytest.mark.leaks_by_itself  # as does any error in a jvp rule under plain grad of jit
@each_rule
@pytest.mark.parametrize("place", ["function", "rule"])
def test_reaching_a_module_by_closure_raises(doubling, place):
    captured = Box(f32(2))
    custom = (
        doubling(lambda gain, x: captured.value * x)
        if place == "function"
        else doubling(product, lambda _: captured.value)
    )
    for call in (custom, om.filter_jit(custom)):
        with refused(om.ObjmodError, "Box", "closure", "as an argument", keeps=captured):
            om.filter_grad(call)(Gain(), f32(3))


@each_rule
def test_an_argument_cannot_also_be_reached_by_closure(doubling):
    gain = Gain()
    with refused(om.ObjmodError, "Gain", "closure", keeps=gain):
        doubling(lambda _, x: gain(x))(gain, 3.0)


@each_rule
@pytest.mark.parametrize("place", ["function", "rule"])
@pytest.mark.parametrize(("cls", "path"), [(Counter, "Counter.calls"), (Noisy, "Rng.key")])
def test_writing_or_drawing_raises(doubling, place, cls, path):
    module = cls()
    custom = doubling(cls.__call__) if place == "function" else doubling(product, lambda m: m(1.0))
    with refused(om.MutationError, path, "custom derivative", "outside", keeps=module):
        om.filter_grad(custom)(module, 3.0)


@pytest.mark.parametrize(
    ("custom", "define"), [(om.filter_custom_vjp, "defvjp"), (om.filter_custom_jvp, "defjvp")]
)
def test_a_missing_rule_is_named(custom, define):
    with refused(om.ObjmodError, define):
        om.filter_grad(custom(product))(Gain(), 3.0)


@pytest.mark.parametrize(
    ("backward", "phrase"),
    [
        (lambda *_: (None,), "tuple of 2"),
        (lambda *_: (Gain([1, 2]), None), "gradient 0.w"),
        (lambda *_: (Box(1), None), "gradient 0.w"),
    ],
    ids=["too few", "shape", "class"],
)
def test_a_backward_rule_with_the_wrong_result_is_explained(backward, phrase):
    custom = om.filter_custom_vjp(product)
    custom.defvjp(lambda *args: (product(*args), None), backward)
    with refused(om.ObjmodError, phrase):
        om.filter_grad(custom)(Gain(), 3.0)


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_rule_made_with_filter_vjp_counts_a_module_that_two_arguments_share_once(when):
    def loss(first, second):
        return first.value.w + second.value.w**2

    custom = om.filter_custom_vjp(loss)
    if when == "forward":
        custom.defvjp(lambda *args: om.filter_vjp(loss, *args), lambda pull, bar: pull(bar))
    else:
        custom.defvjp(lambda *a: (loss(*a), a), lambda a, bar: om.filter_vjp(loss, *a)[1](bar))
    assert om.filter_grad(lambda gain: custom(Box(gain), Box(gain)))(Gain(3)).w == 1 + 2 * 3
