"""Plain JAX transforms around modules, and interleaved with ours."""

import functools
import gc
import inspect
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.experimental.ode import odeint

import objmod as om
from tests.models import (
    Box,
    Counter,
    Gain,
    Noisy,
    Pair,
    Total,
    assert_close,
    f32,
    refused,
    unchanged,
)
from tests.transforms.once import MAIN, each

MODEL = None


def body(x, _):
    return MODEL(x), None


def identity(x):
    return x


def plain_scan(fn):
    def step(x, _):
        return fn(x), None

    return lambda x: jax.lax.scan(step, x, length=1)[0]


def plain_fori_loop(fn):
    def step(_, x):
        return fn(x)

    return functools.partial(jax.lax.fori_loop, 0, 1, step)


def plain_while_loop(fn):
    def go(state):
        return state[0]

    def step(state):
        return False, fn(state[1])

    return lambda x: jax.lax.while_loop(go, step, (True, x))[1]


# Each makes its functions once, so that JAX can find them in its caches on the next call.
PLAIN = {
    "jit": jax.jit,
    "jit of jit": lambda fn: jax.jit(functools.partial(jax.jit(fn))),
    "jit of vmap": lambda fn: jax.jit(jax.vmap(fn, None, None, axis_size=1)),
    "eqx.filter_jit": eqx.filter_jit,
    "checkpoint": jax.checkpoint,
    "scan": plain_scan,
    "fori_loop": plain_fori_loop,
    "while_loop": plain_while_loop,
    "cond": lambda fn: lambda x: jax.lax.cond(x == x, fn, identity, x),
    "vmap": lambda fn: lambda x: jax.vmap(fn)(x[None])[0],
    "grad": lambda fn: lambda x: jax.value_and_grad(fn)(x)[0],
    "jvp": lambda fn: lambda x: jax.jvp(fn, (x,), (x,))[0],
    "closure_convert": lambda fn: lambda x: (lambda f, c: f(x, *c))(*jax.closure_convert(fn, x)),
}
CACHING = {name: PLAIN[name] for name in ("jit", "scan", "checkpoint")}
# JAX's caches hold the tracers that a long-lived function captured.
long_lived = pytest.mark.leaks_by_itself
# The plain transform is first called outside ours, and that trace does go stale.
stale_outside = pytest.mark.filterwarnings("ignore::objmod.StaleWarning")


@long_lived
@stale_outside
def test_a_top_level_body_under_plain_scan_reads_the_new_weight(monkeypatch):
    monkeypatch.setitem(globals(), "MODEL", Gain(2))

    def run(x):
        return jax.lax.scan(body, x, length=1)[0]

    assert run(f32(3)) == om.filter_jit(run)(f32(3)) == 6
    MODEL.w = f32(5)
    assert om.filter_jit(run)(f32(3)) == om.filter_jit(lambda x: run(x))(f32(3)) == 15

    def loss(w):
        MODEL.w = w
        return run(f32(3))

    assert [om.filter_value_and_grad(loss)(w) for w in (7.0, 9.0)] == [(21, 3), (27, 3)]


@long_lived
@each(PLAIN, "plain")
@stale_outside
def test_a_cached_plain_transform_is_never_stale_inside_jit(plain):
    gain = Gain(2)
    inner = plain(lambda x: gain(x))
    assert inner(f32(3)) == 6

    @om.filter_jit
    def twice(x):
        before = inner(x)
        gain.w += 1
        return before, inner(x)

    gain.w = f32(5)
    assert [twice(f32(3)), twice(f32(3))] == [(15, 18), (18, 21)]
    assert om.filter_jit(inner)(f32(3)) == 21


@pytest.mark.full_run(but="grad")
@long_lived
@each(CACHING, "plain")
@each(MAIN)
@stale_outside
def test_a_cached_plain_transform_is_never_stale_inside_any_of_ours(run, plain):
    pair = Pair(Gain(2), 1)
    inner = plain(lambda x: pair.left(x) * pair.right)
    assert inner(f32(3)) == run(inner, f32(3)) == 6
    pair.left.w = f32(5)
    assert run(inner, f32(3)) == 15
    pair.right = 2
    assert run(inner, f32(3)) == 30


@pytest.mark.full_run(but="jit")
@long_lived
@each(CACHING, "plain")
@each(MAIN)
def test_ours_inside_a_cached_plain_transform_inside_ours_is_never_stale(run, plain):
    gain = Gain(2)
    middle = plain(lambda x: run(gain, x))
    outer = om.filter_value_and_grad(middle)
    assert outer(f32(3)) == (6, 2)
    gain.w = f32(5)
    assert outer(f32(3)) == (15, 5)


@long_lived
@each(CACHING, "plain")
def test_a_cached_plain_transform_sees_each_step_of_our_loop(plain):
    total = Total(1.0)
    inner = plain(lambda x: total.total * x)

    def step(_, __):
        before = inner(f32(1))
        total(1.0)
        return None, 10 * before + inner(f32(1))

    assert om.filter_scan(step, None, length=2)[1].tolist() == [12, 23]
    assert om.filter_scan(step, None, length=2)[1].tolist() == [34, 45]


@long_lived
@stale_outside
def test_a_cached_jit_of_a_bound_method_is_not_stale():
    gain = Gain(2)
    jitted = jax.jit(gain.__call__)
    assert jitted(3.0) == om.filter_grad(jitted)(3.0) * 3 == 6
    gain.w = f32(5)
    assert om.filter_grad(jitted)(3.0) == 5


@long_lived
@pytest.mark.full_run
def test_a_long_lived_vector_field_of_plain_odeint_is_not_stale():
    gain = Gain(2)

    def field(y, t):
        return gain(t)

    def solve(y0):
        return odeint(field, y0, f32([0, 1]))[-1]

    assert_close(MAIN["vmap"](solve, f32(0)), 1)
    gain.w = f32(6)
    assert_close(MAIN["vmap"](solve, f32(0)), 3)


def test_a_plain_backward_rule_that_reads_a_module_is_not_stale():
    gain = Gain(2)
    scaled = jax.custom_vjp(identity)
    scaled.defvjp(lambda x: (x, None), lambda _, cotangent: (gain(cotangent),))
    gradients = [om.filter_grad(scaled), om.filter_jit(om.filter_grad(scaled))]
    gradients.append(om.filter_grad(om.filter_jit(lambda x: scaled(x))))
    assert [gradient(f32(1)) for gradient in gradients] == [2, 2, 2]
    gain.w = f32(5)
    assert [gradient(f32(1)) for gradient in gradients] == [5, 5, 5]


@pytest.mark.leaks_by_itself  # as does any error in a jvp rule under plain grad of jit
def test_a_plain_jvp_rule_that_jax_would_cache_cannot_read_a_module():
    gain = Gain(2)
    scaled = jax.custom_jvp(identity)
    scaled.defjvp(lambda primals, tangents: (primals[0], gain(tangents[0])))
    assert om.filter_jit(om.filter_grad(scaled))(f32(1)) == 2
    with refused(om.StructureError, "Gain", "closure", "om.filter_custom", keeps=gain):
        om.filter_grad(om.filter_jit(lambda x: scaled(x)))(f32(1))


@each(PLAIN, "plain")
def test_a_gradient_passes_through_a_plain_transform_that_captures_the_module(plain):
    def loss(gain):
        return plain(lambda x: gain(x))(f32(3))

    assert om.filter_jvp(loss, (Gain(2),), (Gain(1),)) == (6, 3)


@each(PLAIN, "plain")
@pytest.mark.parametrize("outer", [identity, om.filter_jit], ids=["eager", "inside ours"])
def test_assigning_to_a_captured_module_raises_at_that_line(plain, outer):
    counter, reached = Counter(), []

    def fn(x):
        counter.calls += 1
        reached.append(None)
        return x

    with refused(om.MutationError, "Counter.calls", "om.filter_", "om.pure", keeps=counter):
        outer(plain(fn))(f32(1))
    assert reached == []
    assert om.filter_jit(counter)(f32(3)) == 6


@each({name: PLAIN[name] for name in ("jit", "scan", "vmap", "grad")}, "plain")
@each(MAIN)
def test_ours_inside_a_plain_transform_may_read_but_not_write_a_captured_module(run, plain):
    gain, counter = Gain(2), Counter()
    assert plain(lambda x: run(gain, x))(f32(3)) == 6
    with refused(om.MutationError, "Counter.calls", "om.filter_", keeps=counter):
        plain(lambda x: run(counter, x))(f32(3))


@pytest.mark.parametrize("plain", [jax.jit, jax.grad, jax.vmap])
def test_a_warm_jitted_function_cannot_write_inside_a_plain_transform(plain):
    total = Total()
    add = om.filter_jit(lambda x: total(x.sum()))
    add(f32([1]))
    add(f32([1]))
    with refused(om.MutationError, "Total.total", keeps=total):
        plain(add)(f32([[1]]) if plain is jax.vmap else f32([1]))


IN_PLACE = {
    "update": lambda m: om.update(m, {"left.w": f32(1)}),
    "freeze": om.freeze,
    "replace": lambda m: om.replace(m, Gain, Box),
    "static value": lambda m: setattr(m, "right", 1),
    "draw": lambda m: m.left.rng(),
}


@each(IN_PLACE, "write")
def test_every_other_way_to_write_raises_too(write):
    pair = Pair(Noisy())
    with refused(om.MutationError, "plain JAX", keeps=pair):
        jax.eval_shape(lambda: write(pair))


def test_a_copy_cannot_be_written_inside_a_further_plain_transform():
    def outer(counter):
        return jax.vmap(counter.__call__)(f32([1]))

    with refused(om.MutationError, "Counter.calls"):
        jax.jit(outer)(Counter())


@each({name: PLAIN[name] for name in ("jit", "scan", "vmap", "grad")}, "plain")
@each({name: MAIN[name] for name in ("jit", "grad", "scan")})
def test_a_module_built_inside_a_plain_transform_may_be_written_by_ours(run, plain):
    def fn(x):
        total = Total(x)
        run(total, x)
        return total(x)

    assert plain(fn)(f32(1)) == om.filter_jit(plain(fn))(f32(1)) == 3


@pytest.mark.parametrize(
    "use",
    [
        lambda m: jax.jit(m)(1.0),
        lambda m: jax.lax.scan(m, 1.0, length=1),
        lambda m: jax.lax.cond(True, m, m, 1.0),
    ],
)
def test_a_module_is_refused_where_jax_would_cache_it_by_hash(use):
    with refused(TypeError, "Gain", "om.filter_jit", "om.filter_scan"):
        use(Gain())


def warnings_of(fn):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fn()
        gc.collect(1)
    return caught


@pytest.mark.parametrize("plain", [jax.jit, jax.vmap, eqx.filter_jit, eqx.filter_grad])
def test_a_written_copy_that_is_dropped_warns_once_with_the_field_and_the_line(plain):
    lines = []

    def fn(pair):
        lines.append(inspect.currentframe().f_lineno + 1)
        pair.left.calls += 1
        return pair.right(1.0).sum()

    pair = Pair(Counter([1]), Counter([2]))
    (warning,) = warnings_of(lambda: plain(fn)(pair))
    assert warning.category is om.LostUpdateWarning
    assert "Counter.calls" in str(warning.message)
    assert "om.filter_" in str(warning.message)
    assert warning.filename.endswith((__file__, "models.py"))
    assert warning.filename != __file__ or warning.lineno == lines[0]
    assert (pair.left.calls, pair.right.calls) == (0, 0)


@pytest.mark.parametrize(
    "write",
    [
        lambda box: om.filter_jit(box.value[0])(f32(1)),
        lambda box: MAIN["scan"](box.value[0], f32(1)),
        lambda box: om.update(box, {"value.0.calls": 1}),
        lambda box: om.update(box, {"value.1": f32(1)}),
        lambda box: setattr(box, "value", [box.value[0], box.value[1] + 1]),
    ],
)
def test_other_lost_writes_warn_too(write):
    (warning,) = warnings_of(lambda: jax.eval_shape(write, Box([Counter(), f32(0)])))
    assert warning.category is om.LostUpdateWarning


def test_a_copy_dropped_by_a_plain_transform_inside_ours_warns():
    call = om.filter_jit(jax.grad(lambda total: total(1.0)))
    (warning,) = warnings_of(lambda: call(Total()))
    assert "Total.total" in str(warning.message)


@pytest.mark.parametrize("plain", [jax.jit, eqx.filter_jit])
@pytest.mark.parametrize("hand_on", [identity, om.split, om.state, om.clone, Box])
def test_a_written_copy_that_is_returned_or_split_does_not_warn(plain, hand_on):
    def fn(pair):
        pair.left(1.0)
        return hand_on(pair)

    counter = Counter()
    assert warnings_of(lambda: plain(fn)(Pair(counter, counter))) == []


@pytest.mark.parametrize("make", [om.clone, lambda m: om.merge(*om.split(m)), lambda _: Counter()])
def test_a_module_that_the_function_made_itself_may_be_dropped(make):
    assert warnings_of(lambda: jax.eval_shape(lambda m: make(m)(1.0), Counter())) == []


NEXT_CALLS = {
    "state": om.state,
    "clone": om.clone,
    "pure": om.pure,
    "jit argument": om.filter_jit(lambda model: model.left.value[1]),
    "jit capture": lambda model: om.filter_jit(lambda: model.left.value[1])(),
    "grad": om.filter_grad(lambda model: 1.0),
    "vmap": lambda model: om.filter_vmap(lambda _: model.left.value[1])(f32([1])),
    "scan": lambda model: MAIN["scan"](lambda _: model.left.value[1], f32(1)),
}


@pytest.mark.leaks_by_itself
@each(NEXT_CALLS, "call")
def test_a_tracer_that_escaped_by_a_list_edit_is_reported_with_its_path(call):
    model = Pair(Box([f32(0), f32(0)]))
    call(model)
    jax.jit(lambda x: model.left.value.__setitem__(1, x))(f32(1))
    with pytest.raises(om.ObjmodError, match=r"(?s)value\.1.*escaped.*om\.filter_"):
        call(model)


@pytest.mark.leaks_by_itself
@pytest.mark.parametrize("plain", [jax.jit, jax.grad, jax.vmap])
def test_a_warm_jitted_function_reports_an_escaped_tracer(plain):
    box = Box([f32(0)])
    read = om.filter_jit(lambda: box.value[0] + 1)
    assert read() == read() == 1
    x = f32([1]) if plain is jax.vmap else f32(1)
    plain(lambda x: box.value.__setitem__(0, x) or x)(x)
    with pytest.raises(om.ObjmodError, match=r"value\.0.*escaped"):
        read()


@pytest.mark.leaks_by_itself
@pytest.mark.parametrize("transform", MAIN)
def test_a_tracer_that_escapes_inside_ours_never_reaches_the_module(transform):
    box = Box([f32(0)])
    edit = jax.jit(lambda x: box.value.__setitem__(0, x) or x)
    expected = refused(om.ObjmodError, "value.0", "escaped", keeps=box)
    if transform == "checkpoint":  # JAX meets the tracer before objmod can
        expected = pytest.raises(jax.errors.UnexpectedTracerError)
    with unchanged(box), expected:
        MAIN[transform](edit, f32(1))


@pytest.mark.leaks_by_itself
def test_a_module_that_escaped_from_a_transform_is_reported():
    escaped = []
    om.filter_checkpoint(lambda x: escaped.append(Gain(jnp.sin(x))))(f32(1))
    with pytest.raises(om.ObjmodError, match=r"Gain\.w.*escaped"):
        om.state(escaped)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, plain_scan])
def test_a_constant_assigned_to_a_captured_module_is_refused(transform):
    box = Box("before")

    def assign(x):
        box.value = "after"
        return x

    with pytest.raises(om.MutationError, match="value was assigned inside a plain JAX transform"):
        transform(assign)(f32(1))
    assert box.value == "before"
