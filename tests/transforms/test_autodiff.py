import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import (
    Box,
    Cell,
    Counter,
    Gain,
    Noisy,
    Pair,
    Total,
    assert_close,
    assert_same,
    f32,
    key,
    refused,
    unchanged,
)
from tests.transforms.once import MAIN, ONCE, each

REVERSIBLE = {name: run for name, run in ONCE.items() if name != "while_loop"}


def test_a_gradient_is_a_module_of_the_same_class_with_none_outside_wrt():
    cell = Cell(key=key())
    eager = om.clone(cell)
    value, gradient = om.filter_value_and_grad(lambda cell, x: cell(x))(cell, f32(3))
    assert_close(value, eager(f32(3)))
    assert_same(cell, eager)
    assert (type(gradient), type(gradient.gain), gradient.gain.w) == (Cell, Gain, 3)
    assert (gradient.calls, gradient.last, gradient.rng.key) == (None, None, None)


def test_gradients_match_plain_jax():
    model, x = nn.MLP(2, 1, 2, 1, jnp.tanh, key=key()), f32([1, 2])

    def by_hand(p):
        hidden = jnp.tanh(x @ p["layers.0.weight"] + p["layers.0.bias"])
        return (hidden @ p["layers.1.weight"] + p["layers.1.bias"])[0]

    gradient = om.state(om.filter_jit(om.filter_grad(lambda model: model(x)[0]))(model))
    for path, expected in jax.jit(jax.grad(by_hand))(om.state(model)).items():
        assert_close(gradient[path], expected)


@each(REVERSIBLE)
def test_a_gradient_passes_through_an_inner_transform_that_captures_the_module(run):
    counter = Counter(3)
    gradient = om.filter_grad(lambda m: run(lambda x: m(m(x)), f32(2)))
    assert [gradient(counter).w for _ in range(2)] == [12, 12]
    assert counter.calls == 4


@each(MAIN)
def test_a_gradient_passes_through_what_an_inner_transform_wrote(run):
    def loss(pair):
        run(lambda x: pair.right(pair.left(x)), f32(2))
        return pair.right.total**2

    pair = Pair(Gain(3), Total())
    assert om.filter_grad(loss)(pair).left.w == 24
    assert pair.right.total == 6


@each(MAIN)
def test_a_gradient_passes_through_a_write_to_a_captured_module(run):
    total = Total()

    def loss(x):
        run(total, x)
        return total.total**2

    assert (om.filter_grad(loss)(3.0), total.total) == (6, 3)


def test_a_write_to_a_differentiated_parameter_comes_back():
    def loss(gain):
        gain.w = gain.w**2
        return 5 * gain.w

    gain = Gain(3)
    assert (om.filter_grad(loss)(gain).w, gain.w) == (30, 9)


def test_the_gradient_has_the_structure_from_before_the_call():
    def loss(box):
        box.value.append(Gain(box.value[0].w))
        return box.value[1](2.0)

    box = Box([Gain(3)])
    assert om.state(om.filter_grad(loss)(box)) == {"value.0.w": 2}
    assert om.state(box) == {"value.0.w": 3, "value.1.w": 3}


def test_an_unused_parameter_gets_zeros():
    assert om.filter_grad(lambda pair: pair.left.w)(Pair(Gain(), f32([1]))).right == 0
    assert om.filter_grad(lambda gain: 1.0)(Gain()).w == 0


def test_captured_modules_and_other_arguments_are_constants():
    captured, other = Counter(2), Counter(5)
    gradient = om.filter_grad(lambda gain, other: other(captured(gain.w)))(Gain(), other)
    assert (gradient.w, captured.calls, other.calls) == (10, 1, 1)


def test_argnums_picks_arguments_and_numbers_become_arrays():
    def loss(name, gain, x, tree):
        return gain(x) + tree["a"] ** 2 * tree["n"]

    gradients = om.filter_grad(loss, (-1, 1, 2))("name", Gain(2), 3.0, {"a": 5.0, "n": 2})
    assert (gradients[0], gradients[1].w, gradients[2]) == ({"a": 20, "n": None}, 3, 2)


def test_a_tie_between_arguments_sums_its_uses():
    gain = Gain(3)
    for gradients in (
        om.filter_grad(lambda a, b: a.value(b.value(1.0)), (0, 1))(Box(gain), Box(gain)),
        om.filter_grad(lambda both: both[0].value(both[1].value(1.0)))((Box(gain), Box(gain))),
    ):
        assert gradients[0].value.w == gradients[1].value.w == 6


def test_a_complex_parameter_follows_jax():
    def loss(z):
        return jnp.abs(z) ** 2

    z = jnp.asarray(1 + 2j, jnp.complex64)
    assert om.filter_grad(lambda box: loss(box.value))(Box(z)).value == jax.grad(loss)(z)


@pytest.mark.parametrize(
    ("wrt", "expected"),
    [
        (om.Buffer, {"right.total": 3}),
        ("left.*", {"left.w": 5}),
        (..., {"left.w": 5, "right.total": 3}),
    ],
)
def test_wrt_picks_the_inexact_arrays_that_match(wrt, expected):
    pair = Pair(Counter(3), Total(5.0))
    assert om.state(om.filter_grad(lambda p: p.left(p.right.total), wrt=wrt)(pair)) == expected


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda fn, m, wrt: om.filter_grad(fn, wrt=wrt)(m),
        lambda fn, m, wrt: om.filter_jacfwd(fn, wrt=wrt)(m),
        lambda fn, m, wrt: om.filter_vjp(fn, m, wrt=wrt),
    ],
)
def test_a_wrt_that_matches_nothing_raises(differentiate):
    box = Box(Counter())
    with refused(om.ObjmodError, "wrt", "'valeu.*'", "matches nothing", "value.w", keeps=box):
        differentiate(lambda box: box.value(1.0), box, "valeu.*")


def test_a_model_that_is_all_frozen_still_runs():
    counter = om.freeze(Counter(2))
    value, gradient = om.filter_value_and_grad(lambda m: m(3.0))(counter)
    assert (value, gradient.w, counter.calls) == (6, None, 1)


def test_aux_may_be_anything_and_a_returned_argument_is_the_callers_own():
    box, keeper = Box(Counter(2)), Box()

    def loss(box):
        keeper.value = box.value
        return box.value(3.0), {"same": box, "new": Pair(box.value, box.value.w), "text": "a"}

    gradient, aux = om.filter_grad(loss, has_aux=True)(box)
    assert (gradient.value.w, aux["new"].right, aux["text"]) == (3, 2, "a")
    assert aux["same"] is box
    assert aux["new"].left is keeper.value is box.value


def test_stored_functions_and_equinox_children_survive_in_the_gradient():
    pair = Pair(jnp.tanh, eqx.nn.Linear(1, 1, key=key()))
    gradient = om.filter_grad(lambda p: p.right(f32([2]))[0])(pair)
    assert (gradient.right.weight, gradient.right.bias) == (2, 1)
    assert jax.tree.structure(gradient) == jax.tree.structure(pair)


def test_an_equinox_module_that_holds_ours_can_be_differentiated():
    counter = Counter(2)
    model = eqx.nn.Lambda(counter)
    assert om.filter_grad(lambda model: model(3.0))(model).fn.w == 3
    assert counter.calls == 1


SECOND_READS = {
    "closure": lambda root: root.value.w,
    "state": lambda root: om.state(root)["value.w"],
    "clone": lambda root: om.clone(root).value.w,
    "tree.leaves": lambda root: jax.tree.leaves(root)[0],
    "pure": lambda root: om.pure(root.value.__call__)(1.0),
    "filter_jit of an argument": om.filter_jit(lambda root: root.value.w),
    "jax.jit of an argument": jax.jit(lambda root: root.value.w),
    "filter_scan": lambda root: ONCE["scan"](root.value, f32(1)),
    "filter_grad": lambda root: om.filter_grad(lambda gain: gain.w**2)(root.value).w,
}


@each(SECOND_READS, "read")
def test_reading_a_differentiated_array_by_a_second_route_raises(read):
    root, counter = Box(Gain()), Counter()
    read(root)
    phrases = "Gain.w", "differentiated", "second route", "om.clone"
    with refused(om.ObjmodError, *phrases, keeps=[root, counter]):
        om.filter_grad(lambda gain: counter(gain.w) * read(root))(root.value)


@pytest.mark.parametrize("jit", [om.filter_jit, jax.jit])
def test_a_cached_closure_does_not_hide_a_second_route(jit):
    gain = Gain()
    read = jit(lambda: gain.w)
    assert [read(), read(), om.filter_grad(lambda x: x * read())(1.0)] == [2, 2, 2]
    with refused(om.ObjmodError, "Gain.w", "second route", keeps=gain):
        om.filter_grad(lambda m: m.w * read())(gain)


def test_a_second_argument_is_a_second_route():
    gain = Gain()
    with refused(om.ObjmodError, "Gain.w", "second route", keeps=gain):
        om.filter_grad(lambda a, b: a.w * b.w)(gain, gain)


def test_the_parent_of_a_differentiated_module_may_be_used():
    class Parent(Counter):
        child: Gain = None

        def slope(self):
            return om.filter_grad(lambda child: self(child(1.0)))(self.child).w

    parent = Parent(3)
    parent.child = Gain(2)
    assert parent.slope() == om.filter_jit(parent.slope)() == 3
    assert om.filter_grad(Parent.slope)(parent).w == 1
    assert parent.calls == 3


@each(MAIN)
def test_a_buffer_of_a_differentiated_module_may_be_shared_by_a_second_route(run):
    counter = Counter(2)

    def bump(x):
        counter.calls += 10
        return x * counter.calls

    def loss(m):
        return m(1.0) * run(bump, f32(1)) * m.calls

    assert om.filter_grad(loss)(counter).w == 11 * 11
    assert om.filter_grad(loss)(counter).w == 22 * 22
    assert counter.calls == 22


def test_a_frozen_parameter_may_be_read_by_a_second_route():
    pair = om.freeze(Pair(f32(2), f32(3)), "right")
    assert om.filter_grad(lambda p: p.left * pair.right)(pair).left == 3


def test_a_list_of_buffers_may_be_edited_by_a_second_route():
    pair = Pair(Gain(), [jnp.int32(1)])

    def loss(p):
        pair.right.append(jnp.int32(2))
        return p.left(sum(p.right))

    assert om.filter_grad(loss)(pair).left.w == 3
    assert pair.right == [1, 2]


def test_a_generator_and_a_discriminator_may_share_an_rng():
    def build():
        generator, discriminator = Noisy(2), Noisy(3)
        discriminator.rng = generator.rng
        return generator, discriminator

    (generator, discriminator), eager = build(), build()
    value, gradient = om.filter_value_and_grad(lambda g: discriminator(g(5.0)))(generator)
    assert_close(value, eager[1](eager[0](5.0)))
    assert gradient.w == 15
    assert_same((generator, discriminator), eager)


def test_a_second_derivative_writes_once():
    counter = Counter(2)
    slope = om.filter_grad(lambda m: m(1.0) ** 3)
    assert om.filter_grad(lambda m: slope(m).w)(counter).w == 12
    assert counter.calls == 1


def test_a_gradient_passes_through_training_steps_on_a_clone():
    def adapted_loss(model):
        fast = om.clone(model)

        def step(_, __):
            fast.w -= 0.25 * om.filter_grad(lambda m: m(1.0) ** 2)(fast).w

        om.filter_fori_loop(0, 2, step, None)
        return fast.w**2

    counter = Counter(8)
    with unchanged(counter):
        assert om.filter_grad(adapted_loss)(counter).w == 1  # of (w / 4) ** 2


MISUSES = {
    "not a scalar": (lambda m: om.filter_grad(lambda m: m(f32([1, 2])))(m), "scalar", "has_aux"),
    "no pair": (lambda m: om.filter_grad(lambda m: m(1.0), has_aux=True)(m), "has_aux", "pair"),
    "keyword": (lambda m: om.filter_grad(lambda m: m(1.0))(m=m), "argnums", "by position"),
    "integer": (lambda m: om.filter_grad(m)(1), "differentiate", "float"),
    "jvp without tuples": (lambda m: om.filter_jvp(lambda m: m(1.0), m, m), "filter_jvp", "tuples"),
    "tangent of another shape": (
        lambda m: om.filter_jvp(lambda m: m(1.0), (m,), (Counter([1, 2]),)),
        "tangents.0.w",
        "float32[]",
    ),
    "tangent of another class": (
        lambda m: om.filter_jvp(lambda m: m(1.0), (m,), (Box(f32(1)),)),
        "tangents.0.w",
        "None",
    ),
}


@pytest.mark.parametrize("name", MISUSES)
def test_misuses_are_explained_and_change_nothing(name):
    misuse, *phrases = MISUSES[name]
    counter = Counter()
    with refused(om.ObjmodError, *phrases, keeps=counter):
        misuse(counter)


def test_vjp_writes_at_once_and_its_pullback_never_does():
    counter = Counter(2)
    y, pullback, aux = om.filter_vjp(lambda m, x: (m(x), "aux"), counter, 3.0, has_aux=True)
    assert (y, aux, counter.calls) == (6, "aux", 1)
    counter.w = f32(100)
    with unchanged(counter):
        for call in (pullback, om.filter_jit(pullback), jax.jit(pullback)):
            gradient, slope = call(f32(10))
            assert (gradient.w, gradient.calls, slope) == (30, None, 20)


def test_a_pullback_can_leave_jit_and_be_mapped():
    forward = om.filter_jit(lambda gain, x: om.filter_vjp(Gain.__call__, gain, x))
    for x in (3, 4, 5):
        _, pullback = forward(Gain(2), f32(x))
        assert om.filter_vmap(pullback)(f32([1, 2]))[0].w.tolist() == [x, 2 * x]


def test_a_cotangent_has_the_structure_of_the_output():
    def fn(gain):
        return {"b": Pair(gain(2.0), gain.w.astype(int)), "a": gain(3.0), "text": "t"}

    _, pullback = om.filter_vjp(fn, Gain())
    assert pullback({"a": 1.0, "b": Pair(f32(10), None), "text": None})[0].w == 23
    assert pullback({"a": 1.0, "b": None, "text": None})[0].w == 3
    with refused(om.ObjmodError, "cotangent.b.left", "None"):
        pullback({"a": 1.0})


def test_a_cotangent_for_a_returned_argument_flows_back():
    def square(gain):
        gain.w = gain.w**2
        return gain

    gain = Gain(3)
    output, pullback = om.filter_vjp(square, gain)
    assert output is gain
    assert (gain.w, pullback(Gain(1))[0].w) == (9, 6)


def test_jvp_takes_and_gives_modules_as_tangents():
    counter = Counter(2)
    tangent = om.filter_grad(lambda m: 10 * m.w)(counter)
    y, dy, aux = om.filter_jvp(
        lambda m, x, name: (Gain(m(x)), name),
        (counter, 3.0, "name"),
        (tangent, 1.0, None),
        has_aux=True,
    )
    assert (y.w, dy.w, aux, counter.calls) == (6, 32, "name", 1)
    assert om.filter_jvp(Counter.__call__, (counter, 3.0), (None, 1.0)) == (6, 2)


def test_jvp_takes_a_tangent_made_by_tree_map():
    cell = Pair(Counter(2), Total(5.0))
    ones = jax.tree.map(jnp.ones_like, cell)
    assert om.filter_jvp(lambda p: p.left(p.right.total), (cell,), (ones,)) == (10, 7)


def test_one_module_may_be_the_tangent_of_two():
    one = Gain(1)
    assert om.filter_jvp(lambda a, b: a.w * b.w, (Gain(2), Gain(3)), (one, one)) == (6, 5)


def test_two_tangents_for_one_module_are_refused():
    gain = Gain(2)
    with refused(om.ObjmodError, "tangents.1.w", keeps=gain):
        om.filter_jvp(lambda a, b: a.w * b.w, (gain, gain), (Gain(0), Gain(1)))


def test_two_cotangents_for_one_module_are_refused():
    _, pullback = om.filter_vjp(lambda x: [Gain(x)] * 2, 1.0)
    assert pullback([Gain(10)] * 2) == (10,)
    with refused(om.ObjmodError, "cotangent.1.w"):
        pullback([Gain(1), Gain(10)])


def test_numpy_values_can_be_differentiated():
    gradient = om.filter_grad(lambda a, b: a * b.sum(), (0, 1))(np.float64(2), np.ones(1))
    assert gradient == (1, 2)


def test_a_parent_may_be_switched_and_searched_while_its_child_is_differentiated():
    parent = nn.Sequential(Gain(2), nn.Dropout(0.5, key=key()))

    def loss(gain):
        ((_, dropout),) = om.modules(parent.eval(), nn.Dropout)
        return dropout(gain(f32(3)))

    assert om.filter_grad(loss)(parent.layers[0]).w == 3
    assert not parent.layers[1].training


def test_a_list_that_holds_a_differentiated_module_cannot_be_edited_by_a_second_route():
    box = Box([Gain()])
    with refused(om.StructureError, "Box.value", "second route", "that argument", keeps=box):
        om.filter_grad(lambda m: box.value.append(1) or m.value[0].w)(box)


def test_jvp_passes_through_a_while_loop():
    def power(gain):
        return om.filter_while_loop(lambda x: x < 5, gain, 1.0)

    assert om.filter_jvp(power, (Gain(2),), (Gain(1),)) == (8, 12)


def test_a_hessian_vector_product_writes_once():
    counter = Counter(2)
    gradient = om.filter_grad(lambda m: m(1.0) ** 3)
    slope, product = om.filter_jvp(gradient, (counter,), (Counter(10),))
    assert (slope.w, product.w, counter.calls) == (12, 120, 1)


@pytest.mark.parametrize("jacobian", [om.filter_jacfwd, om.filter_jacrev])
def test_a_jacobian_has_a_gradient_in_the_place_of_each_output(jacobian):
    noisy, eager = Noisy([1, 2]), Noisy([1, 2])
    found = jacobian(lambda m, x: {"y": m(x), "n": 1}, (0, 1))(noisy, f32([3, 4]))
    eager(0.0)
    assert found["y"][0].w.tolist() == [[3, 0], [0, 4]]
    assert found["y"][1].tolist() == [[1, 0], [0, 2]]
    assert found["y"][0].rng.key is None
    assert_same(noisy, eager)


def test_a_hessian_is_a_module_of_modules():
    counter = Counter()
    pair = Pair(f32(2), f32(3))
    hessian = om.filter_hessian(lambda p: counter(p.left**2 * p.right))(pair)
    assert om.state(hessian) == {
        "left.left": 12,
        "left.right": 8,
        "right.left": 8,
        "right.right": 0,
    }
    assert counter.calls == 1


@pytest.mark.full_run
def test_a_hessian_of_two_arguments_matches_jax():
    def fn(a, b):
        return a**2 * b**3

    assert om.filter_hessian(fn, (0, 1))(2.0, 3.0) == jax.hessian(fn, (0, 1))(2.0, 3.0)


@pytest.mark.parametrize("outer", [lambda fn: fn, om.filter_jit], ids=["eager", "jit"])
def test_checkpoint_writes_once_and_recomputes_with_the_same_noise(outer):
    def loss(wrap, cell):
        layer = wrap(lambda x: jnp.sin(cell(x)))
        return layer(layer(f32(1)))

    cell, eager = Cell(key=key()), Cell(key=key())
    gradient = outer(om.filter_grad(functools.partial(loss, om.filter_checkpoint)))(cell)
    assert_same(gradient, om.filter_grad(functools.partial(loss, lambda fn: fn))(eager))
    assert_same(cell, eager)
    assert cell.calls == 2


@pytest.mark.parametrize(
    ("policy", "tanhs"), [(None, 2), (jax.checkpoint_policies.everything_saveable, 1)]
)
def test_checkpoint_recomputes_what_its_policy_does_not_save(policy, tanhs):
    layer = om.filter_checkpoint(lambda gain: jnp.tanh(gain(2.0)), policy=policy)
    assert str(om.filter_make_jaxpr(om.filter_grad(layer))(Gain())).count("tanh") == tanhs


def test_checkpoint_takes_and_returns_any_value():
    gain = Gain(2)
    call = om.filter_checkpoint(lambda m, n, *, name: (m, m(f32(1)) if n else None, name))
    assert call(gain, 1, name="a") == (gain, 2, "a")
