"""Reading and editing an optimizer's state, flat or in optax's structure."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from tests.models import Box, Gain, Pair, assert_close, f32, refused

RATE = "hyperparams.learning_rate"


def build():
    model = Gain(0)
    return model, om.Optimizer(model, optax.inject_hyperparams(optax.sgd)(0.5))


def step(model, optimizer):
    optimizer.update(model, {"w": -jnp.ones_like(model.w)})


def by_path(optimizer, rate):
    optimizer.state[RATE] = rate


def by_tree_set(optimizer, rate):
    optimizer.optax_state = optax.tree.set(optimizer.optax_state, learning_rate=rate)


def in_place(optimizer, rate):
    optimizer.optax_state.hyperparams["learning_rate"] = rate


def in_place_and_back(optimizer, rate):
    state = optimizer.optax_state
    state.hyperparams["learning_rate"] = rate
    optimizer.optax_state = state


EDITS = [by_path, by_tree_set, in_place, in_place_and_back]


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_a_number_sets_the_rate_of_a_warm_step_without_a_new_trace(edit, donate):
    (model, optimizer), traces, expected = build(), [], 0
    jitted = om.filter_jit(lambda: traces.append(1) or step(model, optimizer), donate=donate)
    for rate in 0.25, 2, np.float32(4), f32(8), 0.125:
        edit(optimizer, rate)
        jitted()
        jitted()
        expected += 2 * float(rate)
    assert (model.w, traces) == (expected, [1])


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_an_eager_step_a_branch_and_a_checkpoint(edit, tmp_path):
    model, optimizer = build()
    edit(optimizer, 0.25)
    step(model, optimizer)
    edit(optimizer, 2)
    om.filter_cond(jnp.array(True), lambda: step(model, optimizer), lambda: None)
    assert model.w == 2.25
    edit(optimizer, 4.0)
    om.save(tmp_path / "file", optimizer)
    assert om.load(tmp_path / "file", build()[1]).state[RATE] == 4


@pytest.mark.parametrize("edit", [by_path, by_tree_set, in_place_and_back])
def test_an_edit_inside_a_transform(edit):
    model, optimizer = build()

    def body(_, rate):
        edit(optimizer, rate)
        step(model, optimizer)
        edit(optimizer, 0.25)
        return step(model, optimizer), None

    om.filter_scan(body, None, f32([1, 2]))
    assert model.w == 3.5


def test_an_edit_that_a_transform_would_lose_raises():
    _, optimizer = build()
    with refused(om.ObjmodError, "hyperparams", "assign optax_state", keeps=optimizer):
        om.filter_jit(in_place)(optimizer, 0.25)


def test_a_number_takes_the_dtype_of_the_other_settings_and_the_shape_of_a_stack():
    def half(rate):
        model = Box(jnp.zeros((), jnp.bfloat16))
        return om.Optimizer(model, optax.inject_hyperparams(optax.sgd)(rate, 0.5))

    optimizers = om.filter_vmap(half)(f32([1, 2]))
    optimizers.state[RATE] = 3
    assert (optimizers.state[RATE].dtype, optimizers.state[RATE].tolist()) == (jnp.bfloat16, [3, 3])


def test_settings_deep_in_a_chain_are_edited_in_place_too():
    model = Gain(0)
    tx = optax.chain(optax.clip(9), optax.inject_hyperparams(optax.sgd)(0.5))
    optimizer = om.Optimizer(model, tx)
    optimizer.optax_state[1].hyperparams["learning_rate"] = 3
    step(model, optimizer)
    assert model.w == 3


def test_axes_for_an_optimizer_stay_numbers():
    assert jax.tree.map(lambda _: 0, build()[1]).state[RATE].__class__ is int


def test_a_mistyped_or_deleted_entry_raises():
    model, optimizer = build()
    optimizer.state["learning_rate"] = 0.25
    with refused(om.ObjmodError, "no entry 'learning_rate'", RATE, keeps=[model, optimizer]):
        step(model, optimizer)
    del optimizer.state["learning_rate"], optimizer.state["count"]
    with refused(om.ObjmodError, "lost its entry 'count'", keeps=[model, optimizer]):
        step(model, optimizer)


def test_a_state_that_does_not_fit_is_refused():
    _, optimizer = build()
    with refused(om.ObjmodError, "another structure", keeps=optimizer):
        optimizer.optax_state = optax.adam(0.1).init({"w": f32(1)})
    for rate in f32([1, 2]), "fast":
        with refused(om.ObjmodError, RATE, keeps=optimizer):
            by_tree_set(optimizer, rate)


def test_the_released_paths_are_kept():
    tx = optax.chain(optax.clip(1), optax.inject_hyperparams(optax.sgd)(0.5, 0.9))
    assert list(om.state(om.Optimizer(Pair([Gain()]), tx))) == [
        "step",
        "state.1.count",
        "state.1.hyperparams.learning_rate",
        "state.1.hyperparams.momentum",
        "state.1.inner_state.0.trace.left.0.w",
    ]


def test_schedule_free_reads_its_evaluation_point():
    model, tx = Gain(0), optax.contrib.schedule_free_sgd(1.0)
    optimizer = om.Optimizer(model, tx)
    for _ in range(3):
        step(model, optimizer)
    params = optax.contrib.schedule_free_eval_params(optimizer.optax_state, om.state(model))
    assert_close(params["w"], 2)  # the mean of the points 1, 2 and 3


def test_lbfgs_reuses_its_value_and_takes_a_method_of_a_module():
    class Problem(om.Module):
        target: jax.Array = om.buffer()

        def loss(self, params):
            return (params["w"] - self.target) ** 2

    model, problem = Gain(0), Problem(f32(3))
    optimizer = om.Optimizer(model, optax.lbfgs(memory_size=2))

    def train(*_):
        from_state = optax.value_and_grad_from_state(problem.loss)
        value, grad = from_state(om.state(model), state=optimizer.optax_state)
        optimizer.update(model, grad, value=value, grad=grad, value_fn=problem.loss)

    om.filter_fori_loop(0, 3, train, None)
    assert_close(model.w, 3, 1e-4)
