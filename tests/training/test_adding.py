"""`Optimizer.add`, and the error for unfreezing without it."""

import gc

import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from tests.models import Gain, Pair, assert_close, assert_same, f32, refused
from tests.stored.objects import step as step_run
from tests.stored.objects import unpickled

RATE = 0.01


def build(tx=None, *, is_known=False):
    """`left` is frozen, before or after the optimizer is made."""
    model = Pair(f32(1), f32(2))
    optimizer = om.Optimizer(
        model if is_known else om.freeze(model, "left"), tx or optax.adam(RATE)
    )
    return om.freeze(model, "left"), optimizer


def step(model, optimizer):
    optimizer.update(model, om.filter_grad(lambda m: 3 * m.left + jnp.sin(m.right))(model))


def steps(count, model, optimizer):
    om.filter_fori_loop(0, count, lambda *_: step(model, optimizer), None)


@pytest.mark.parametrize("is_known", [False, True], ids=["frozen first", "frozen later"])
def test_an_array_unfrozen_late_steps_at_the_rate_and_the_rest_goes_on(is_known):
    model, optimizer = build(is_known=is_known)
    steps(3000, model, optimizer)
    never, before = om.clone((model, optimizer)), dict(optimizer.state)
    optimizer.add(om.unfreeze(model), "left")
    assert all(optimizer.state[path] is array for path, array in before.items())
    for count in range(1, 11):
        step(model, optimizer)
        step(*never)
        assert_close(model.left, 1 - count * RATE)
    assert model.right == never[0].right
    assert [optimizer.state["0.count"], optimizer.state["group1.0.count"]] == [3010, 10]
    assert optimizer.step == 3010


JITTED = om.filter_jit(step)
CALLS = {
    "eager": step,
    "jit": JITTED,
    "loop of a jit": lambda *run: om.filter_fori_loop(0, 1, lambda *_: JITTED(*run), None),
    "branch": lambda *run: om.filter_cond(jnp.array(True), step, lambda *_: None, *run),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_unfreezing_without_it_raises_although_every_trace_is_cached(call):
    for copy in lambda run: run, lambda run: run, om.clone:
        model, optimizer = copy(om.unfreeze(build(is_known=True)))
        call(model, optimizer), call(model, optimizer)
        call(om.freeze(model, "left"), optimizer)
        om.unfreeze(model)
        with refused(om.ObjmodError, "left was frozen", "optimizer.add", keeps=[model, optimizer]):
            call(model, optimizer)
    optimizer.add(model, om.Param)
    call(model, optimizer)
    assert_close(model.left, 1 - 3 * RATE)


@pytest.mark.parametrize("copy", [om.clone, lambda run: om.merge(*om.split(run))])
def test_a_copy_knows_what_sat_out(copy):
    run = build(is_known=True)
    JITTED(*run)
    model, optimizer = copy(run)
    with refused(om.ObjmodError, "left was frozen"):
        JITTED(om.unfreeze(model), optimizer)


def test_freezing_and_unfreezing_within_one_jitted_call_raises_too():
    model, optimizer = build(is_known=True)
    om.unfreeze(model)

    def in_turn():
        step(om.freeze(model, "left"), optimizer)
        step(om.unfreeze(model), optimizer)

    with refused(om.ObjmodError, "left was frozen", "of its own", keeps=[model, optimizer]):
        om.filter_jit(in_turn)()


def test_being_frozen_for_another_optimizers_step_is_no_sitting_out():
    model = Pair(f32(1), f32(2))
    optimizers = {name: om.Optimizer(model, optax.adam(RATE), name) for name in ("left", "right")}
    for name in [*optimizers] * 2:
        JITTED(om.freeze(model, om.Not(name)), optimizers[name])
        om.unfreeze(model)
    assert_close(model.left, 1 - 2 * RATE)


def test_a_stack_of_optimizers_raises_too():
    run = om.filter_vmap(lambda: build(is_known=True), axis_size=2)()
    om.filter_vmap(step)(*run)
    om.unfreeze(run[0])
    with refused(om.ObjmodError, "left was frozen"):
        om.filter_vmap(step)(*run)


def test_plain_momentum_has_no_count_to_go_wrong():
    model, optimizer = build(optax.sgd(lambda count: 0.5, 0.9), is_known=True)
    step(model, optimizer)
    step(om.unfreeze(model), optimizer)
    assert model.left == -0.5


def test_a_wide_filter_adds_only_what_is_new_and_a_jitted_step_sees_it():
    model, optimizer = build(optax.sgd(0.5, 0.9))
    jitted = om.filter_jit(lambda: step(model, optimizer), donate=True)
    jitted()
    optimizer.add(om.unfreeze(model), om.Param, optax.sgd(1.0, 0.5))
    jitted()
    jitted()
    assert list(optimizer.state) == ["0.trace.right", "group1.0.trace.left"]
    assert model.left == 1 - 3 - 4.5
    assert [state[0].trace.keys() for state in optimizer.optax_state] == [{"right"}, {"left"}]
    with refused(om.ObjmodError, "nothing new", keeps=optimizer):
        optimizer.add(model, om.Param)


def test_a_new_layer_joins_an_optimizer_with_a_narrow_wrt():
    model = Pair(Gain(1), [Gain(2)])
    optimizer = om.Optimizer(model, optax.MultiSteps(optax.sgd(1.0), 1), wrt="left.*")
    model.right.append(Gain(3))
    gc.collect()
    optimizer.add(model, "right.1.*")
    optimizer.update(model, om.filter_grad(lambda m: m.left.w + m.right[1].w)(model))
    assert [*om.state(model).values()] == [0, 2, 2]
    assert list(om.state(model, optimizer.wrt)) == ["left.w", "right.1.w"]


def test_the_default_transformation_has_the_present_settings():
    model, optimizer = build(optax.inject_hyperparams(optax.sgd)(0.5))
    optimizer.state["hyperparams.learning_rate"] = 2
    optimizer.add(om.unfreeze(model), "left")
    step(model, optimizer)
    optimizer.state["group1.hyperparams.learning_rate"] = 1
    step(model, optimizer)
    assert model.left == 1 - 6 - 3


def test_optimizers_with_other_injected_rates_still_have_one_structure():
    one, other = (build(optax.inject_hyperparams(optax.sgd)(rate))[1] for rate in (0.5, 0.25))
    assert jax.tree.structure(one) == jax.tree.structure(other)


def test_an_abstract_run_that_adds_alike_resumes(tmp_path):
    def grown():
        model, optimizer = build()
        optimizer.add(om.unfreeze(model), "left")
        return model, optimizer

    run = build()
    step(*run)
    run[1].add(om.unfreeze(run[0]), "left")
    step(*run)
    om.save(tmp_path / "run", run)
    resumed = om.load(tmp_path / "run", om.filter_eval_shape(grown))
    step(*run)
    step(*resumed)
    assert_same(resumed, run)


@pytest.mark.full_run
def test_a_released_pickle_takes_more_arrays_given_a_transformation():
    run = unpickled("3fd6204.pickle")["run"]
    model, optimizer = om.unfreeze(run["model"]), run["optimizer"]
    assert optimizer.optax_state[0].count == 1
    optimizer.add(model, "*noisy.w", optax.add_decayed_weights(1.0))
    run["average"] = om.MovingAverage(model)
    step_run(run)
    assert (model.right["noisy"].w, optimizer.optax_state[0][0].count) == (4, 2)


def test_a_transformation_that_cannot_be_started_again_is_asked_for():
    def stacked(rate):
        return build(optax.inject_hyperparams(optax.sgd)(rate))

    models, optimizers = om.filter_vmap(stacked)(f32([1, 2]))
    om.unfreeze(models)
    with refused(om.ObjmodError, "Pass one", keeps=optimizers):
        om.filter_vmap(lambda m, o: o.add(m, "left"))(models, optimizers)
    om.filter_vmap(lambda m, o: o.add(m, "left", optax.sgd(1.0, 0.5)))(models, optimizers)
    om.filter_vmap(step)(models, optimizers)
    assert models.left.tolist() == [-2, -2]


def test_a_stack_of_optimizers_must_be_mapped():
    models, optimizers = om.filter_vmap(build, axis_size=2)()
    with refused(om.ObjmodError, "stack of optimizers", "om.filter_vmap", keeps=optimizers):
        optimizers.add(om.unfreeze(models), "left")
    with refused(om.ObjmodError, "stack of optimizers", "om.filter_vmap", keeps=optimizers):
        optimizers.update(om.freeze(models, "left"), models)


def test_bad_arguments_change_nothing():
    model, optimizer = build(optax.adamw(RATE, mask={"right": True}))
    for wrt in "left", "lft":
        with refused(om.ObjmodError, "om.unfreeze", "left", keeps=optimizer):
            optimizer.add(model, wrt)
    om.unfreeze(model)
    with refused(om.ObjmodError, "New: left", "optimizer.add", keeps=[model, optimizer]):
        step(model, optimizer)
    with refused(TypeError, "optax.adam(1e-3)", keeps=optimizer):
        optimizer.add(model, "left", optax.adam)
    with refused(om.ObjmodError, "left", "om.mask(model, filter, wrt=wrt)", keeps=optimizer):
        optimizer.add(model, "left")
    with refused(om.ObjmodError, "closes over a module", keeps=optimizer):
        optimizer.add(model, "left", optax.sgd(lambda count: model.left))


def test_a_line_search_over_several_groups_is_refused():
    model, optimizer = build(optax.lbfgs(memory_size=1))
    optimizer.add(om.unfreeze(model), "left")
    with refused(om.ObjmodError, "value_fn", "new om.Optimizer", keeps=[model, optimizer]):
        optimizer.update(model, model, value=0.0, grad=model, value_fn=lambda params: 0.0)


@pytest.mark.parametrize(
    "make",
    [optax.scale_by_rss, lambda start: optax.inject_hyperparams(optax.adagrad)(RATE, start)],
    ids=["bare", "injected"],
)
def test_a_shared_trace_does_not_lend_its_starting_values(make):
    copy = om.filter_jit(om.clone)
    add = om.filter_jit(lambda model, optimizer: optimizer.add(model, "left"))
    for start in 0.5, 4.0:
        model, optimizer = build(make(start))
        om.unfreeze(model)
        with refused(om.ObjmodError, "starting values", "Pass one", keeps=optimizer):
            add(model, optimizer)
        with refused(om.ObjmodError, "starting values", "Pass one", keeps=optimizer):
            copy(optimizer).add(model, "left")
        optimizer.add(model, "left")
        assert optax.tree.get(optimizer.optax_state[1], "sum_of_squares") == {"left": start}


def test_a_shared_trace_adds_at_the_injected_rate_of_each_optimizer():
    add = om.filter_jit(lambda model, optimizer: optimizer.add(model, "left"))
    for rate in 0.5, 0.25:
        model, optimizer = build(optax.inject_hyperparams(optax.adamw)(rate))
        add(om.unfreeze(model), optimizer)
        assert optimizer.state["group1.hyperparams.learning_rate"] == rate


def test_a_shared_trace_does_not_lend_the_code_that_starts_the_state():
    copy = om.filter_jit(om.clone)
    add = om.filter_jit(lambda model, optimizer: optimizer.add(model, "left"))
    inits = {
        0: lambda params: jax.tree.map(jnp.zeros_like, params),
        1: lambda params: jax.tree.map(jnp.ones_like, params),
    }
    for start, init in inits.items():
        model, optimizer = build(optax.GradientTransformation(init, lambda *args: args[:2]))
        other = copy(optimizer)
        add(om.unfreeze(model), optimizer)
        other.add(model, "left")
        assert optimizer.state["group1.left"] == other.state["group1.left"] == start
