"""`om.intercept`, and what it and `om.capture` do about JAX's own transforms."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.inspecting.models import KEY, Gain, Runner, Scale, X, assert_close, stack_of


def negate(path, call, x):
    return -call(x)


def test_a_hook_gets_the_path_and_the_arguments_and_may_skip_the_call():
    model, paths = nn.Sequential(Scale(2.0), nn.Sequential(Scale(3.0))), []

    def hook(path, call, x):
        paths.append(path)
        return call(x=x + 1) if path == "layers.0" else x

    assert_close(om.intercept(model, Scale, hook)(X), 2 * (X + 1))
    assert paths == ["layers.0", "layers.1.layers.0"]
    assert (model[0].calls, model[1][0].calls) == (1, 0)
    assert_close(model(X), 6 * X)


def test_nested_modules_are_intercepted_but_not_the_hooks_own_calls():
    model = nn.Sequential(nn.Sequential(Scale(2.0)))
    assert_close(om.intercept(model, "layers.*", lambda _, call, x: call(x) + 1)(X), 2 * X + 2)
    assert_close(om.intercept(model, Scale, lambda _, call, x: model(call(x)))(X), 4 * X)


RUNS = {
    "jit": (lambda layer, x: om.filter_jit(layer)(x), -2 * X),
    "vmap": (lambda layer, x: om.filter_vmap(layer)(x), -2 * X),
    "cond": (lambda layer, x: om.filter_cond(x[0] > 0, layer, jnp.sin, x), -2 * X),
    "while": (lambda layer, x: om.filter_while_loop(lambda x: abs(x[0]) < 5, layer, x), -8 * X),
    "solver": (
        lambda layer, x: om.filter_odeint(lambda y, t: layer(y), x, [0, 1], rtol=1e-6)[1],
        np.exp(-2) * X,
    ),
    "pure": (lambda layer, x: jax.jit(lambda f, x: f(x))(om.pure(layer), x), -2 * X),
}


@pytest.mark.parametrize(("run", "expected"), RUNS.values(), ids=RUNS)
@pytest.mark.full_run(but="pure")
def test_it_works_under_each_transform_between_plain_calls(run, expected):
    model = Runner(Gain(2.0), run)
    before = model(X)
    assert_close(om.intercept(model, "layer", negate)(X), expected)
    assert_close(model(X), before)


def test_a_hook_may_use_modules_and_traced_values():
    stack, extra = stack_of([2.0, 3.0], checkpoint=True), Scale(1.0)

    def total(shift):
        return om.intercept(stack, "blocks", lambda _, call, x: extra(call(x)) + shift)(X).sum()

    step = om.filter_jit(om.filter_grad(total))
    assert step(0.0) == 3 * (3 + 1)
    extra.weight = jnp.array(2.0)
    assert step(0.0) == 3 * (2 * 3 + 1)
    assert extra.calls == 4 and stack.blocks.calls.tolist() == [2, 2]


def test_a_hook_that_is_a_module_is_part_of_the_tree():
    class Shift(om.Module):
        amount: jax.Array

        def __call__(self, path, call, x):
            return call(x) + self.amount

    hook = Shift(jnp.array(1.0))
    steered = om.intercept(nn.Sequential(Gain(2.0)), Gain, hook)
    assert list(om.state(steered)) == ["layers.0.weight", "hook.amount"]
    jitted = om.filter_jit(steered)
    for amount in (1.0, 4.0):
        hook.amount = jnp.array(amount)
        assert_close(jitted(X), 2 * X + amount)
    assert om.filter_grad(lambda steered: steered(X).sum())(steered).hook.amount == 3


def test_the_inner_of_two_is_nearer_to_the_module():
    model = nn.Sequential(Gain(2.0))
    assert_close(om.capture(om.intercept(model, Gain, negate), Gain)(X)[1], {"layers.0": -2 * X})
    y, seen = om.intercept(om.capture(model, Gain), Gain, negate)(X)
    assert_close((y, seen), (-2 * X, {"layers.0": 2 * X}))
    shifted = om.intercept(model, Gain, lambda _, call, x: call(x) + 1)
    assert_close(om.intercept(shifted, Gain, negate)(X), -2 * X - 1)


def test_an_error_changes_nothing_and_ends_the_hook():
    model = nn.Sequential(Scale(2.0), Scale(3.0))
    with pytest.raises(ZeroDivisionError):
        om.intercept(model, "layers.1", lambda *_: 1 / 0)(X)
    assert model[0].calls == 0
    assert_close(model(X), 6 * X)
    with pytest.raises(ValueError, match=r"'\*\.input' matches nothing"):
        om.intercept(model, "*.input", negate)(X)
    with pytest.raises(TypeError, match="a function as its hook"):
        om.intercept(model, Scale, None)


PLAIN = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": jax.vmap,
    "scan": lambda fn: lambda x, step=lambda _, x: (None, fn(x)): jax.lax.scan(step, None, x)[1],
}


@pytest.mark.parametrize("transform", PLAIN.values(), ids=PLAIN)
@pytest.mark.parametrize("layer", [Gain(1.0), nn.Identity()], ids=["reads", "reads nothing"])
@pytest.mark.full_run(but="reads nothing-scan")
def test_a_plain_transform_never_reuses_a_trace_across_a_watch(transform, layer):
    cached = transform(lambda x: layer(x))
    model = Runner(layer, lambda _, x: cached(x))
    scoped = om.capture(model, "")
    for _ in range(2):
        assert_close((model(X), om.filter_checkpoint(model)(X), scoped(X)[0]), (X, X, X))
        with pytest.raises(om.StructureError, match="cannot take 'layer' out of a plain JAX"):
            om.capture(model, "layer")(X)
        assert_close(om.intercept(model, "layer", negate)(X), -X)
        assert_close(om.intercept(model, "layer", lambda _, call, x: 2 * call(x))(X), 2 * X)


def test_a_plain_transform_around_one_of_ours_raises():
    model = Runner(Gain(2.0), lambda layer, x: jax.vmap(om.filter_jit(layer))(x))
    with pytest.raises(om.StructureError, match="cannot take 'layer' out of a plain JAX"):
        om.capture(model, "layer")(X)
    assert_close(jax.vmap(om.capture(model.layer, "input"))(X), (2 * X, {"input": X}))


custom = om.filter_custom_jvp(lambda layer, x: layer(x))
custom.defjvp(lambda primals, tangents: (custom(*primals), tangents[1]))
ON_COPIES = {
    "jit": jax.jit(lambda layer, x: layer(x)),
    "custom rule": custom,
    "tree.map": lambda layer, x: jax.tree.map(jnp.abs, layer)(x),
}


@pytest.mark.parametrize("run", ON_COPIES.values(), ids=ON_COPIES)
def test_a_copy_of_a_selected_module_raises(run):
    model = nn.Sequential(Runner(Gain(2.0), run), Scale(3.0))
    assert_close(om.capture(model, Scale)(X)[1], {"layers.1": 6 * X})
    for watched in (
        om.capture(model, "*.layer"),
        om.capture(model, "*.input"),
        om.intercept(model, "*.layer", negate),
    ):
        with pytest.raises(om.StructureError, match=r"copy of the one that gives 'layers\.0\.lay"):
            watched(X)


def test_modules_from_elsewhere_are_left_alone():
    teacher = Gain(5.0)
    model = Runner(Gain(2.0), lambda layer, x: nn.Sequential(layer, teacher)(x))
    assert_close(om.capture(model, (Gain, "*.input"))(X)[1], {"layer.input": X, "layer": 2 * X})


def test_a_jitted_intercept_sees_a_change_to_a_variable_that_its_hook_names():
    strength = 1.0
    steered = om.intercept(nn.Sequential(Gain(2.0)), Gain, lambda _, call, x: strength * call(x))
    jitted = om.filter_jit(steered)
    for strength in (1.0, 3.0):
        assert_close(jitted(X), 2 * strength * X)


def test_a_layer_inside_a_weight_norm_is_seen_though_a_copy_runs():
    model = nn.WeightNorm(nn.Linear(3, 2, key=jax.random.key(0)))
    model.scale *= 2
    y, seen = om.filter_jit(om.capture(om.intercept(model, nn.Linear, negate), nn.Linear))(X)
    assert_close((y, seen), (-2 * model.layer(X), {"layer": -2 * model.layer(X)}))


class Later(om.Module):
    layer: Gain

    def generator(self, x):
        yield self.layer(x)

    async def coroutine(self, x):
        return self.layer(x)

    def iterator(self, x):
        return {"rows": map(self.layer, [x])}

    def closure(self, x):
        return lambda: self.layer(x)

    def thread(self, x):
        with ThreadPoolExecutor() as pool:
            return pool.submit(self.layer, x).result()


@pytest.mark.parametrize("method", ["generator", "coroutine", "iterator", "closure", "thread"])
def test_work_that_is_done_later_or_elsewhere_raises(method):
    run = getattr(Later(Gain(2.0)), method)
    phrase = "another thread" if method == "thread" else "comes later"
    for watched in om.intercept(run, "layer", negate), om.capture(run, "layer"):
        with pytest.raises(om.StructureError, match=phrase):
            watched(X)


def test_a_hook_with_no_call_to_replace_raises_and_one_that_is_skipped_warns():
    head = Runner(nn.Embedding(2, 3, key=KEY), lambda table, x: table.attend(x))
    with pytest.raises(om.StructureError, match="only through its method attend"):
        om.intercept(head, "layer", negate)(X)
    with pytest.raises(om.StructureError, match="'layer' has no __call__"):
        om.intercept(Runner(om.Shared(2.0), lambda w, x: w.value * x), "layer", negate)(X)
    with pytest.warns(UserWarning, match="nothing called 'layer'"):
        assert_close(om.intercept(Runner(Gain(2.0), lambda _, x: x), "layer", negate)(X), X)


@pytest.mark.parametrize("where", [("layer", "layre"), om.All("layer", om.Not("layre"))])
def test_a_glob_that_matches_nothing_warns(where):
    model = Runner(Gain(2.0), lambda layer, x: layer(x))
    for watched in om.intercept(model, where, negate), om.capture(model, where):
        with pytest.warns(UserWarning, match="'layre' matches nothing") as caught:
            watched(X)
        assert [warning.filename for warning in caught] == [__file__]


def test_a_python_loop_over_a_stack_is_watched_as_its_scan_is():
    model = Runner(stack_of([2.0, 3.0]), lambda stack, x: stack[1](stack[0](x)))
    _, seen = om.capture(om.intercept(model, "layer.blocks", negate), ("*.blocks", "*.input"))(X)
    outputs, inputs = jnp.stack([-2 * X, 6 * X]), jnp.stack([X, -2 * X])
    assert_close(seen, {"layer.blocks": outputs, "layer.blocks.input": inputs})
    assert model.layer.blocks.calls.tolist() == [1, 1]
