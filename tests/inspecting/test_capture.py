"""`om.capture` and `om.record`, against outputs that are collected by hand."""

import functools
import gc
import threading
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.inspecting.models import KEY, Gain, Runner, Scale, X, assert_close, stack_of


def captured(run, *args, where="layer"):
    return om.capture(Runner(Scale(2.0), run), where)(*args)[1]


def test_outputs_by_path_and_writes_come_back():
    model = nn.Sequential(Scale(2.0), jnp.sin, nn.Sequential(Scale(3.0)))
    y, seen = om.capture(model, Scale)(X)
    assert_close(seen, {"layers.0": 2 * X, "layers.2.layers.0": 3 * jnp.sin(2 * X)})
    assert_close(y, 3 * jnp.sin(2 * X))
    assert model[0].calls == model[2][0].calls == 1


@pytest.mark.parametrize(
    ("where", "paths"),
    [
        ("layers.?", ["layers.0", "layers.1"]),
        ("*.input", ["layers.0.input", "layers.1.layers.0.input"]),
        (nn.Sequential, ["layers.1", ""]),
        (("layers.0", nn.Linear, "*.1.*.input"), ["layers.0", "layers.1.layers.0.input"]),
        (om.All(Scale, om.Not("layers.0")), ["layers.1.layers.0"]),
        (om.Not((om.Module, "layers.1*")), ["layers.0.input"]),
    ],
)
def test_where(where, paths):
    model = nn.Sequential(Scale(2.0), nn.Sequential(Scale(3.0)))
    assert list(om.capture(model, where)(X)[1]) == paths


def test_a_tied_module_has_one_entry_under_the_path_that_was_asked_for():
    model = nn.Sequential(*[Scale(2.0)] * 2)
    for where, path in [(Scale, "layers.0"), ("layers.*1", "layers.1")]:
        assert_close(om.capture(model, where)(X)[1], {path: jnp.stack([2 * X, 4 * X])})


def test_methods_super_calls_and_layers_that_do_not_run():
    class Child(Scale):
        def __call__(self, x):
            return super().__call__(x) + 1

    class Model(om.Module):
        used: Any
        unused: Any

        def encode(self, x):
            return -self.used(x)

    _, seen = om.capture(Model(Child(2.0), Child(3.0)).encode, om.Module)(X)
    assert_close(seen, {"used": 2 * X + 1, "": -2 * X - 1})


def loop(layer, x):
    return functools.reduce(lambda x, _: layer(x), range(4), x)


def scan(layer, x, length=4, **options):
    return om.filter_scan(lambda x, _: (layer(x), None), x, length=length, **options)[0]


FOUR_CALLS = {
    "a loop": loop,
    "a scan": scan,
    "a reversed scan": functools.partial(scan, reverse=True),
    "fori_loop": lambda layer, x: om.filter_fori_loop(1, 5, lambda _, x: layer(x), x),
    "a scan of two calls": lambda layer, x: scan(lambda x: layer(layer(x)), x, 2, reverse=True),
    "nested scans": lambda layer, x: scan(lambda x: scan(layer, x, 2), x, 2),
    "calls around a scan": lambda layer, x: layer(scan(layer, layer(x), 2)),
    "jit": lambda layer, x: loop(om.filter_jit(layer), x),
    "checkpoint": lambda layer, x: scan(om.filter_checkpoint(layer), x),
    "a derivative": lambda layer, x: om.filter_jacfwd(lambda x: scan(layer, x))(x),
    "pure": lambda layer, x: loop(om.pure(layer, writes="discard"), x),
}


@pytest.mark.parametrize("run", FOUR_CALLS.values(), ids=FOUR_CALLS)
@pytest.mark.full_run(but="pure")
def test_repeated_calls_are_stacked_in_order_and_differentiable(run):
    def total(model):
        outputs = om.capture(model, "layer")(X)[1]["layer"]
        return outputs[:, 0].sum(), outputs

    gradient, outputs = om.filter_grad(total, has_aux=True)(Runner(Scale(2.0), run))
    assert_close(outputs, jnp.stack([2 * X, 4 * X, 8 * X, 16 * X]))
    assert_close(gradient.layer.weight, X[0] * (1 + 2 * 2 + 3 * 4 + 4 * 8))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.full_run
def test_a_first_step_that_makes_state_and_a_python_loop_give_the_same(reverse):
    def run(layer, xs):
        made = Runner({}, print)

        def step(_, x):
            made.layer.setdefault("first", x)
            return None, layer(x)

        return om.filter_scan(step, None, xs, reverse=reverse)

    for is_python in (False, True):
        with jax.disable_jit(is_python):
            assert_close(captured(run, X), {"layer": 2 * X[:: -1 if reverse else 1]})


def test_a_function_that_was_compiled_ahead_of_time():
    layer = Scale(2.0)
    compiled = om.filter_jit(lambda layer, x: layer(x)).lower(layer, X).compile()
    assert_close(om.capture(Runner(layer, compiled), "layer")(X)[1], {"layer": 2 * X})
    assert_close(compiled(layer, X), 2 * X)


def test_scans_of_one_step_and_of_none():
    assert_close(captured(functools.partial(scan, length=1), X), {"layer": 2 * X})
    assert captured(functools.partial(scan, length=0), X) == {}


def test_calls_that_differ_in_shape_are_listed():
    def step(layer, x):
        return layer(x) + layer(x[0])

    expected = [2 * X, 2 * X[0], 4 * (X + X[0]), 8 * X[0]]
    for run in (
        lambda layer, x: step(layer, step(layer, x)),
        lambda layer, x: scan(functools.partial(step, layer), x, 2),
    ):
        assert_close(captured(run, X), {"layer": expected})


def test_a_map_is_one_call_with_a_leading_axis():
    xs = jnp.stack([X, -X])
    inside = captured(lambda layer, xs: om.filter_vmap(loop, (None, 1), 1)(layer, xs), xs.T)
    outside = om.filter_vmap(lambda x: captured(loop, x))(xs)
    assert inside["layer"].shape == (2, 4, 3)
    assert_close(inside, outside)
    twice = captured(lambda layer, xs: scan(om.filter_vmap(layer), xs, 3), xs)
    assert_close(twice, {"layer": jnp.stack([2 * xs, 4 * xs, 8 * xs])})
    unmapped = captured(lambda layer, xs: om.filter_vmap(lambda x: x + layer(X))(xs), xs)
    assert_close(unmapped, {"layer": jnp.stack([2 * X] * 2)})


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.full_run(but="AxisType.Explicit")
def test_shard_map_gives_a_lane_for_each_device(kind):
    def run(layer, x):
        return om.filter_shard_map(layer, in_specs=jax.P("a"), out_specs=jax.P("a"))(x)

    def total(model, x):
        outputs = om.capture(model, "layer")(x)[1]["layer"]
        return outputs.sum(), outputs

    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind))):
        x = jax.device_put(jnp.arange(6.0), jax.P("a"))
        gradient, outputs = om.filter_grad(total, has_aux=True)(Runner(Scale(2.0), run), x)
    assert_close(outputs, np.repeat([[0.0, 2, 4], [6, 8, 10]], 2, 0))
    assert gradient.layer.weight == 30


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_stack(checkpoint):
    stack = stack_of([2.0, 3.0, 4.0], checkpoint=checkpoint)
    _, seen = om.filter_jit(om.capture(stack, "blocks*"))(X)
    outputs = jnp.stack([X, 2 * X, 6 * X, 24 * X])
    assert_close(seen, {"blocks": outputs[1:], "blocks.input": outputs[:-1]})
    assert stack.blocks.calls.tolist() == [1, 1, 1]


@pytest.mark.full_run
def test_an_rnn_gives_each_state():
    rnn, xs = nn.RNN(nn.LSTMCell(3, 2, key=KEY), reverse=True), jnp.stack([X, -X, X * X])
    state, states = rnn.cell.initial_state(X), []
    for x in xs[::-1]:
        states.append(state := rnn.cell(x, state))
    expected = jax.tree.map(lambda *parts: jnp.stack(parts), *states)
    assert_close(om.capture(rnn, "cell")(xs)[1], {"cell": expected})


UNCOUNTED = {
    "cond": lambda layer, x: om.filter_cond(x[0] > 0, layer, jnp.negative, x),
    "switch": lambda layer, x: om.filter_switch(1, [jnp.negative, layer], x),
    "while": lambda layer, x: om.filter_while_loop(lambda x: x[0] < 9, layer, x),
    "predicate": lambda layer, x: om.filter_while_loop(lambda x: layer(x)[0] < 0, jnp.abs, x),
    "traced bounds": lambda layer, x: om.filter_jit(om.filter_fori_loop)(
        0, jnp.array(2), lambda _, x: layer(x), x
    ),
    "solver": lambda layer, x: om.filter_odeint(lambda y, t: layer(y), x, [0, 1], writes="once"),
}


@pytest.mark.parametrize("run", UNCOUNTED.values(), ids=UNCOUNTED)
def test_an_unknown_number_of_calls_raises_and_changes_nothing(run):
    model = nn.Sequential(Scale(1.0), Runner(Scale(2.0), run))
    with pytest.raises(om.StructureError, match=r"'layers\.1\.layer'.*number of calls"):
        om.capture(model, Scale)(X)
    assert model[0].calls == 0


def test_a_branch_is_fine_around_a_capture_or_around_what_is_not_selected():
    model = nn.Sequential(Scale(3.0), Runner(Scale(2.0), UNCOUNTED["cond"]))
    run = om.capture(model, "layers.0")
    assert_close(om.filter_cond(True, run, run, X), (6 * X, {"layers.0": 3 * X}))


def test_abstract_runs_and_failed_transforms_leave_no_entry():
    def run(layer, x):
        om.filter_eval_shape(layer, x)
        with pytest.raises(ZeroDivisionError):
            om.filter_jit(lambda: (layer(x), 1 / 0))()
        return layer(-x)

    assert_close(captured(run, X), {"layer": -2 * X})


def test_captures_nest():
    def run(layer, x):
        _, seen = om.capture(layer, "input")(x)
        return seen["input"] + 1

    inner = om.capture(Runner(Scale(2.0), lambda layer, x: scan(lambda x: run(layer, x), x, 2)), "")
    (y, own), seen = om.capture(inner, "layer*")(X)
    assert_close((y, own), (X + 2, {"": X + 2}))
    inputs = jnp.stack([X, X + 1])
    assert_close(seen, {"layer.input": inputs, "layer": 2 * inputs})


@pytest.mark.parametrize("options", [{}, {"out_shardings": jax.P()}])
def test_captured_and_plain_calls_of_a_jitted_function_share_no_trace(options):
    traces = []

    @om.filter_jit(**options)
    def call(layer, x):
        traces.append(None)
        return layer(x)

    class Pair(om.Module):
        first: Scale
        second: Scale

        def __call__(self, x):
            return call(self.second, call(self.first, x))

    with jax.set_mesh(jax.make_mesh((1,), ("a",))):
        model, x = Pair(Scale(2.0), Scale(3.0)), jax.device_put(X, jax.P())
        for where, expected in [("first", 2 * X), ("second", 6 * X)]:
            assert_close(om.capture(model, where)(x), (6 * X, {where: expected}))
            assert_close(model(x), 6 * X)
        traces.clear()
        assert_close(model(x), 6 * X)
    assert not traces and model.first.calls == 5


def test_a_jitted_capture_is_traced_once_and_sees_new_weights():
    traces = []
    model = Runner(Scale(2.0), om.filter_jit(lambda layer, x: (traces.append(None), layer(x))[1]))
    run = om.filter_jit(om.capture(model, "layer"))
    for weight in (2.0, 5.0):
        model.layer.weight = jnp.array(weight)
        assert_close(run(X)[1], {"layer": weight * X})
    assert len(traces) == 1
    assert om.filter_jit(om.capture(model, "*.input"))(X)[1].keys() == {"layer.input"}


def test_an_eager_capture_compiles_a_jitted_model_once():
    run, compiled = om.capture(om.filter_jit(nn.Sequential(Scale(2.0))), Scale), []

    def note(event, *_, **__):
        compiled.append("backend_compile" in event)

    run(X)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        assert_close(run(-X)[1], {"layers.0": -2 * X})
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not any(compiled)


def test_nothing_is_kept_alive():
    model = Runner(Scale(2.0), om.filter_jit(lambda layer, x: layer(x)))
    om.capture(model, "layer")(X)
    reference = weakref.ref(model.layer)
    del model
    gc.collect()
    assert reference() is None


def test_another_threads_calls_are_not_seen():
    def run(layer, x):
        thread = threading.Thread(target=layer, args=(-x,))
        thread.start()
        thread.join()
        return layer(x)

    assert_close(captured(run, X), {"layer": 2 * X})


def test_a_record_is_the_value_as_it_was_and_costs_nothing_otherwise():
    def run(layer, x):
        for number in range(2):
            om.record(layer, "notes", notes := {"number": number, "rows": [x], "name": "text"})
            notes["rows"].clear()
        return x

    notes = captured(run, X, where="*.notes")["layer.notes"]
    assert notes.pop("name") == "text"
    assert_close(notes, {"number": np.arange(2), "rows": [jnp.stack([X, X])]})
    assert not om.filter_make_jaxpr(Runner(Scale(2.0), run))(X).eqns


@pytest.mark.full_run
def test_attention_records_its_weights():
    attention, x = nn.MultiheadAttention(4, 2, key=KEY), jax.random.normal(KEY, (1, 3, 4))
    options = {"is_causal": True, "key_mask": jnp.array([[False, True, True]])}
    y, seen = om.filter_jit(om.capture(attention, ("weights", "[qk]_proj")))(x, **options)
    q, k = (np.reshape(seen[name], (3, 2, 2)) for name in ("q_proj", "k_proj"))
    scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / 2**0.5) * [[0, 0, 0], [0, 1, 0], [0, 1, 1]]
    assert_close(seen["weights"], (scores / np.maximum(scores.sum(-1, keepdims=True), 1e-30))[None])
    assert_close(y, om.filter_jit(attention)(x, **options))


@pytest.mark.full_run
def test_a_neural_ode_records_its_stats():
    model = nn.NeuralODE(lambda y, t: -y)
    (_, stats), seen = om.capture(model, "stats")(X, stats=True)
    assert seen["stats"].ok and seen["stats"].steps == stats.steps > 0


def test_a_glob_over_records_finds_the_roots_own():
    class Outer(Gain):
        inner: Gain

        def __call__(self, x):
            return self.inner(super().__call__(x))

    model = Outer(2.0, Gain(3.0))
    assert_close(om.capture(model, "*.input")(X)[1], {"input": X, "inner.input": 2 * X})
    assert_close(om.capture(model.inner, "*.input")(X)[1], {"input": X})
    assert list(om.capture(model, om.Not(("*.input", "")))(X)[1]) == ["inner"]


def test_bad_input():
    model = nn.Sequential(Scale(2.0))
    with pytest.raises(ValueError, match=r"'layer\.0' matches nothing.\n.*layers\.0\.input, l"):
        om.capture(model, "layer.0")(X)
    assert model[0].calls == 0
    for where in (["layers.0"], om.Param, model[0], om.Not(3), len):
        with pytest.raises(TypeError, match="does not select modules"):
            om.capture(model, where)
    with pytest.raises(TypeError, match="a callable module or a bound method"):
        om.capture(lambda x: model(x), Scale)
    with pytest.raises(TypeError, match=r"om\.record\(self"):
        om.record("name", X, X)
    clash = nn.Sequential(Runner(model, lambda layer, x: om.record(layer, "layers.0", x)))
    with pytest.raises(ValueError, match="both a module and a record"):
        om.capture(clash, "*")(X)


def test_a_numpy_buffer_is_recorded_as_it_was():
    class Filling(om.Module):
        def __call__(self):
            buffer = np.zeros(2)
            for index in range(2):
                buffer[index] = index + 1
                om.record(self, "buffer", buffer)

    assert om.capture(Filling(), "buffer")()[1]["buffer"].tolist() == [[1, 0], [1, 2]]


def test_dicts_that_differ_only_in_order_are_stacked():
    class Sorting(om.Module):
        def __call__(self, x):
            parts = {"b": x, "a": -x}
            om.record(self, "parts", parts)
            om.record(self, "parts", jax.tree.map(lambda part: 2 * part, parts))

    parts = om.capture(Sorting(), "parts")(jnp.array(1.0))[1]["parts"]
    assert (parts["b"].tolist(), parts["a"].tolist()) == ([1, 2], [-1, -2])


@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_child_that_is_made_on_first_use_is_never_missed_in_silence(is_scanned):
    class Double(om.Module):
        def __call__(self, x):
            om.record(self, "input", x)
            return 2 * x

    class Growing(om.Module):
        first: nn.Identity
        late: Double | None = None

        def step(self, x, _=None):
            if self.late is None:
                self.late = Double()
            return self.late(self.first(x)), None

        def __call__(self, x):
            return (om.filter_scan(self.step, x, length=1) if is_scanned else self.step(x))[0]

    model, x, both = Growing(nn.Identity()), jnp.array(1.0), (nn.Identity, Double)
    for watched, path in [
        (om.intercept(model, both, lambda path, call, x: call(x) + 1), "late"),
        (om.capture(model, both), "late"),
        (om.capture(model, ("first", "*.input")), "late.input"),
    ]:
        with pytest.raises(om.StructureError, match=f"cannot see '{path}'"):
            watched(x)
        assert model.late is None
    assert om.capture(model, "first")(x) == (2, {"first": 1})
    assert om.capture(model, both)(x) == (2, {"first": 1, "late": 2})
