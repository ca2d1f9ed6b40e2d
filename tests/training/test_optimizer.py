import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Pair, assert_close, assert_same, f32, key, refused


def build():
    return Pair(Counter(2), [Gain(3)])


def loss(pair):
    return pair.left(pair.right[0](1.0)) ** 2 / 10


def step(model, optimizer):
    optimizer.update(model, om.filter_grad(loss)(model))


def by_hand(tx, steps):
    params = {"left.w": f32(2), "right.0.w": f32(3)}
    state = tx.init(params)
    for _ in range(steps):
        gradient = jax.grad(lambda p: (p["left.w"] * p["right.0.w"]) ** 2 / 10)(params)
        updates, state = tx.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    return params


def scan_three(model, optimizer):
    om.filter_scan(lambda _, __: (None, step(model, optimizer)), None, length=3)


THREE_STEPS = {
    "eager": lambda *args: [step(*args) for _ in range(3)],
    "jit": lambda *args: [om.filter_jit(step)(*args) for _ in range(3)],
    "jit by closure": lambda *args: [call() for call in [om.filter_jit(lambda: step(*args))] * 3],
    "scan": scan_three,
}


@pytest.mark.parametrize("how", THREE_STEPS)
def test_steps_match_optax_by_hand(how):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.5, 0, 5)))
    model = build()
    layer, optimizer = model.left, om.Optimizer(model, tx)
    THREE_STEPS[how](model, optimizer)
    assert_same(om.state(model, om.Param), by_hand(tx, 3))
    assert (optimizer.step, model.left, layer.calls) == (3, layer, 3)


def test_it_holds_only_optimizer_state_and_not_the_model():
    optimizer = om.Optimizer(build(), optax.sgd(0.1, momentum=0.9))
    assert om.modules(optimizer) == [("", optimizer)]
    assert om.state(optimizer, om.Not(om.OptState)) == {}
    assert len(om.state(optimizer)) == 3


def test_the_transformation_sees_flat_dicts_and_the_extra_arguments():
    seen = []

    def update(updates, state, params, **extra):
        seen.append((list(updates), list(params), extra))
        return updates, state

    model = build()
    tx = optax.GradientTransformationExtraArgs(lambda params: seen.append(list(params)), update)
    om.Optimizer(model, tx).update(model, {"right.0.w": f32(10), "left.w": f32(1)}, note="text")
    paths = ["left.w", "right.0.w"]
    assert seen == [paths, (paths, paths, {"note": "text"})]
    assert (model.left.w, model.right[0].w) == (3, 13)


def test_optimizers_that_differ_only_in_their_rate_do_not_share_a_trace():
    jitted = om.filter_jit(step)
    for rate in (0.1, 0.2):
        model = build()
        jitted(model, om.Optimizer(model, optax.sgd(rate)))
        assert_same(om.state(model, om.Param), by_hand(optax.sgd(rate), 1))


def test_wrt_limits_what_is_trained_even_given_a_whole_gradient():
    model = build()
    optimizer = om.Optimizer(model, optax.sgd(0.5, momentum=0.9), wrt="right.*")
    step(model, optimizer)
    assert_close([model.left.w, model.right[0].w], [2, 1.8])
    assert len(om.state(optimizer)) == 2


@pytest.mark.parametrize("when", ["before", "later"])
@pytest.mark.parametrize("call", [step, om.filter_jit(step)], ids=["eager", "jit"])
def test_a_frozen_parameter_gets_no_step_momentum_or_weight_decay(when, call):
    model, tx = build(), optax.adamw(0.1, weight_decay=0.5)
    if when == "later":
        optimizer = om.Optimizer(model, tx)
        call(model, optimizer)
    om.freeze(model.left)
    if when == "before":
        optimizer = om.Optimizer(model, tx)
        assert [path for path in om.state(optimizer) if "left" in path] == []
    frozen, trained = model.left.w, model.right[0].w
    call(model, optimizer)
    assert model.left.w == frozen
    assert model.right[0].w < trained


def test_a_parameter_frozen_later_does_not_count_towards_clipping_and_may_be_unfrozen():
    pair = Pair(f32(0), f32(0))
    optimizer = om.Optimizer(pair, optax.clip_by_global_norm(1.0))
    gradient = Pair(f32(3), f32(4))
    optimizer.update(om.freeze(pair, "left"), gradient)
    assert_close([pair.left, pair.right], [0, 1])
    optimizer.update(om.unfreeze(pair), gradient)
    assert_close([pair.left, pair.right], [0.6, 1.8])


def test_a_frozen_parameter_is_not_trained_even_if_a_glob_names_it():
    model = om.freeze(build(), "left.w")
    optimizer = om.Optimizer(model, optax.adamw(0.1), wrt="*.w")
    step(model, optimizer)
    assert model.left.w == 2
    assert model.right[0].w < 3


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda model: model.right.append(Gain()), "right.1.w"),
        (om.unfreeze, "left.w"),
        (lambda model: setattr(model.right[0], "w", None), "right.0.w"),
    ],
    ids=["added", "unfrozen", "removed"],
)
def test_a_model_whose_paths_have_changed_is_refused(change, path):
    model = om.freeze(build(), "left.w")
    optimizer = om.Optimizer(model, optax.sgd(0.1))
    change(model)
    with refused(om.ObjmodError, path, "new om.Optimizer", keeps=[model, optimizer]):
        optimizer.update(model, om.state(model, om.Param))


def test_a_value_that_the_forward_pass_stores_is_told_from_a_new_parameter():
    def stashing(pair):
        pair.right = pair.left(1.0)
        return pair.right

    model = Pair(Gain())
    optimizer = om.Optimizer(model, optax.sgd(0.1))
    with pytest.raises(om.ObjmodError, match=r"(?s)right .*om\.record") as caught:
        optimizer.update(model, om.filter_grad(stashing)(model))
    assert "optimizer.add" not in str(caught.value)
    with refused(om.ObjmodError, "om.record"):  # now it has a gradient, like a parameter
        optimizer.update(model, om.filter_grad(stashing)(model))


def test_an_equinox_root_is_told_to_go_inside_a_module():
    layer = eqx.nn.Linear(1, 1, key=key())
    for call in (
        lambda: om.Optimizer(layer, optax.sgd(0.1)).update(layer, layer),
        lambda: om.freeze([layer]),
        lambda: om.cast(layer, jnp.float16),
    ):
        with refused(om.ObjmodError, "Put the Linear in a field of an om.Module"):
            call()


def test_gradients_that_do_not_fit_are_all_listed():
    model = build()
    optimizer = om.Optimizer(model, optax.sgd(0.1))
    with refused(om.ObjmodError, "left.w", "right.0.w", "typo", keeps=[model, optimizer]):
        optimizer.update(model, {"left.w": f32([1, 2]), "typo": f32(1)})


def test_a_parameter_that_changed_shape_is_not_broadcast_against_old_state():
    gain = Gain([1])
    optimizer = om.Optimizer(gain, optax.adam(0.1))
    gain.w = f32([1, 2])
    with refused(om.ObjmodError, "w", "new om.Optimizer", keeps=[gain, optimizer]):
        optimizer.update(gain, Gain([1, 1]))


def test_bad_constructor_arguments_are_explained():
    with refused(om.ObjmodError, "wrt", "matches nothing", "left.w"):
        om.Optimizer(build(), optax.sgd(0.1), wrt="lft.*")
    with refused(TypeError, "optax.adam(1e-3)"):
        om.Optimizer(build(), optax.adam)


def test_a_shared_module_takes_one_step_with_the_summed_gradient():
    gain = Gain(3)
    pair = Pair(gain, gain)
    gradient = om.filter_grad(lambda p: p.left(p.right(1.0)))(pair)
    om.Optimizer(pair, optax.sgd(0.25)).update(pair, gradient)
    assert (pair.left, pair.right, gain.w) == (gain, gain, 1.5)


def test_one_array_in_two_fields_warns_with_both_paths():
    array = f32(1)
    with pytest.warns(UserWarning, match=r"(?s)left and right\.0.*om\.Shared") as caught:
        om.Optimizer(Pair(array, [array]), optax.sgd(0.1))
    assert caught[0].filename == __file__


def test_a_pytree_of_modules_can_be_trained():
    models = {"b": Gain(2), "a": (Gain(3),)}
    gradient = om.filter_grad(lambda m: m["b"](m["a"][0](1.0)))(models)
    om.Optimizer(models, optax.sgd(1.0)).update(models, gradient)
    assert (models["b"].w, models["a"][0].w) == (-1, 1)


def test_a_bare_array_cannot_be_trained_in_place():
    models = [Gain(), f32(1)]
    with refused(om.ObjmodError, "1", "om.Shared", keeps=models):
        om.Optimizer(models, optax.sgd(1.0)).update(models, om.state(models))


def test_a_parameter_keeps_its_dtype():
    box = Box(jnp.ones((), jnp.bfloat16))
    om.Optimizer(box, optax.sgd(0.5)).update(box, Box(f32(1)))
    assert (box.value.dtype, box.value) == (jnp.bfloat16, 0.5)


def test_replicas_train_at_once_with_their_own_rates():
    def make(rate):
        model = build()
        return model, om.Optimizer(model, optax.inject_hyperparams(optax.sgd)(rate))

    models, optimizers = om.filter_vmap(make)(f32([0.1, 0.2]))
    om.filter_vmap(step)(models, optimizers)
    assert_close(models.left.w, [2 - 0.1 * 3.6, 2 - 0.2 * 3.6])
    assert optimizers.step.tolist() == [1, 1]


def test_a_step_may_be_skipped_by_a_branch():
    model = build()
    optimizer = om.Optimizer(model, optax.adam(0.1))
    maybe = om.filter_jit(lambda go: om.filter_cond(go, step, lambda *_: None, model, optimizer))
    for go in (False, True, False):
        maybe(jnp.asarray(go))
    assert_same(om.state(model, om.Param), by_hand(optax.adam(0.1), 1))
    assert optimizer.step == 1


def test_a_module_may_hold_a_model_with_its_optimizer():
    trainer = Pair(build())
    trainer.right = om.Optimizer(trainer.left, optax.adam(0.1))
    step(trainer.left, trainer.right)
    resumed = om.clone(trainer)
    step(resumed.left, resumed.right)
    assert_same(om.state(resumed.left, om.Param), by_hand(optax.adam(0.1), 2))
    assert list(om.state(trainer, om.Param)) == ["left.left.w", "left.right.0.w"]


def test_the_state_of_an_optimizer_resumes_a_run():
    model, other = build(), build()
    first, second = (om.Optimizer(m, optax.adam(0.1)) for m in (model, other))
    step(model, first)
    om.update((other, second), pickle.loads(pickle.dumps(om.state((model, first)))))
    step(other, second)
    assert_same(om.state(other, om.Param), by_hand(optax.adam(0.1), 2))


def test_an_update_inside_a_plain_transform_raises_and_changes_neither():
    model = build()
    optimizer = om.Optimizer(model, optax.sgd(0.1))
    with refused(om.MutationError, "om.filter_jit", keeps=[model, optimizer]):
        jax.jit(lambda gradient: optimizer.update(model, gradient))(om.state(model, om.Param))


def distance(w):
    return jnp.abs(w - 1j) ** 2


def test_a_complex_parameter_descends_by_the_closed_form():
    box = Box(jnp.array(2 + 3j))
    optimizer = om.Optimizer(box, optax.sgd(0.25))
    optimizer.update(box, om.filter_grad(lambda box: distance(box.value))(box))
    optimizer.update(box, jax.grad(lambda params: distance(params["value"]))(om.state(box)))
    assert complex(box.value) == pytest.approx(1j + (2 + 2j) / 4)


@pytest.mark.full_run(but=["adam", "sam"])
@pytest.mark.parametrize("name", ["adam", "lbfgs", "sam"])
def test_other_optimizers_reach_a_complex_minimum(name):
    def value_fn(params):
        return distance(params["value"])

    def train(*_):
        value, grad = jax.value_and_grad(value_fn)(om.state(box))
        extra = {
            "lbfgs": {"value": value, "grad": grad, "value_fn": value_fn},
            "sam": {"grad_fn": lambda params, _: jax.grad(value_fn)(params)},
        }
        optimizer.update(box, grad, **extra.get(name, {}))

    box = Box(jnp.array(2 + 3j))
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True)
    tx = {"adam": optax.adam(0.1), "lbfgs": optax.lbfgs(memory_size=2), "sam": sam}[name]
    optimizer = om.Optimizer(box, tx)
    om.filter_fori_loop(0, 2 if name == "lbfgs" else 200, train, None)
    assert complex(box.value) == pytest.approx(1j, abs=1e-3)


@pytest.mark.full_run
def test_complex_lbfgs_takes_the_steps_of_plain_optax():
    def value_fn(params):
        return jnp.sum(distance(params["value"] ** 2) * f32([1, 5]))

    box, tx = Box(jnp.array([2 + 3j, 1 - 1j])), optax.lbfgs(memory_size=2)
    optimizer, params = om.Optimizer(box, tx), om.state(box)

    @om.filter_jit
    def both(params, state):
        value, grad = jax.value_and_grad(value_fn)(om.state(box))
        optimizer.update(box, grad, value=value, grad=grad, value_fn=value_fn)
        value, grad = jax.value_and_grad(value_fn)(params)
        grad = optax.tree.conj(grad)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=value_fn)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(4):
        params, state = both(params, state)
        assert box.value.tolist() == pytest.approx(params["value"].tolist(), rel=1e-5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.partition({"left": tx}, {"left": "left", "right": "left"}),
        lambda tx: optax.named_chain(("left", tx)),
        lambda tx: optax.named_chain(("left", tx), ("right", optax.identity())),
    ],
    ids=["label", "link", "links"],
)
def test_freezing_leaves_a_part_of_the_state_with_the_same_name_running(wrap):
    pair = Pair(f32(0), f32(0))
    optimizer = om.Optimizer(pair, wrap(optax.sgd(lambda count: 1.0 + count, 0.5)))
    om.freeze(pair, "left")
    for _ in range(3):
        optimizer.update(pair, {"right": f32(1)})
    assert (pair.left, pair.right) == (0, -1 - 2 * 1.5 - 3 * 1.75)


def test_a_number_put_in_a_list_of_arrays_is_refused():
    class Gains(om.Module):
        gains: list[jax.Array]

    model = Gains([jnp.ones(()), jnp.ones(())])
    model.gains[0] = 0.5
    with pytest.raises(om.ObjmodError, match=r"gains\.0 .* never be trained"):
        om.Optimizer(model, optax.sgd(0.1))
