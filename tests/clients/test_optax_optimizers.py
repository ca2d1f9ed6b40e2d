"""Every optimizer of optax and optax.contrib takes the steps that it takes without objmod."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import objmod as om
from tests.models import Pair, f32, key, plain, refused

STEPS = 3
EXAMPLES = f32([[1, -2], [0.5, 3], [2, 1]])
ADAM, SGD = optax.adam(0.1), optax.sgd(0.1, 0.5)
PRIVATE = {"l2_norm_clip": 1.0, "noise_multiplier": 0.1, "key": 0}

# The options of those that need more than a rate.
OPTIONS = {
    "adafactor": {"min_dim_size_to_factor": 2},
    "differentially_private_aggregate": PRIVATE,
    "dpsgd": PRIVATE,
    "galore": {"rank": 1},
    "lbfgs": {"memory_size": 2},
    "mechanize": {"base_optimizer": ADAM},
    "noisy_sgd": {"key": key()},
    "sam": {"optimizer": SGD, "adv_optimizer": optax.sgd(0.01)},
    "schedule_free": {"base_optimizer": optax.sgd(0.1)},
    "split_real_and_imaginary": {"inner": ADAM},
}
WRAPPED = {
    "MultiSteps": lambda: optax.MultiSteps(ADAM, 2),
    "apply_if_finite": lambda: optax.apply_if_finite(ADAM, 2),
    "backtracking": lambda: optax.chain(SGD, optax.scale_by_backtracking_linesearch(3)),
    "flatten": lambda: optax.flatten(ADAM),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(lambda n: 0.1 / (n + 1)),
    "named_chain": lambda: optax.named_chain(("left", optax.ema(0.5)), ("adam", ADAM)),
    "opaque sam": lambda: contrib.sam(SGD, optax.sgd(0.01), opaque_mode=True),
    "partition": lambda: optax.partition({0: ADAM, 1: SGD}, {"left": 0, "right": 1}),
}
# A `scale_by_x` is a part of the optimizer `x`, and the others are not transformations.
NOT_OPTIMIZERS = ("scale_by_", "hutchinson_estimator_diag_hessian", "schedule_free_eval_params")
FACTORIES = {
    name: value
    for package in (optax, contrib)
    for name, value in vars(package).items()
    if inspect.isfunction(value) and not name.startswith(("_", *NOT_OPTIMIZERS))
    if package is contrib or value.__module__ == optax.adam.__module__
} | WRAPPED
QUICK = {"adamw", "dpsgd", "momo", "schedule_free_adamw"}


def make(name):
    factory = FACTORIES[name]
    takes_rate = "learning_rate" in inspect.signature(factory).parameters and name != "lbfgs"
    return factory(**OPTIONS.get(name, {}), **({"learning_rate": 0.1} if takes_rate else {}))


def start():
    return {"left": f32([[1, 2], [-1, 0.5]]), "right": f32([0.5, -1])}


def loss(params, x=EXAMPLES):
    return jnp.mean((x @ params["left"] + params["right"]) ** 2)


@jax.jit
def derivatives(params):
    return *jax.value_and_grad(loss)(params), jax.vmap(jax.grad(loss), (None, 0))(params, EXAMPLES)


def arguments(name, params):
    """The gradient, and the keywords that this optimizer asks for."""
    value, grad, per_example = derivatives(params)
    if name in ("dpsgd", "differentially_private_aggregate"):
        return per_example, {}
    if name in ("lbfgs", "backtracking"):
        return grad, {"value": value, "grad": grad, "value_fn": loss}
    if name in ("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"):
        return grad, {"value": value}
    if name == "opaque sam":
        return grad, {"grad_fn": lambda params, _: derivatives(params)[1]}
    return grad, {"obj_fn": loss} if name == "sophia" else {}


def test_the_table_has_both_packages():
    assert FACTORIES.keys() >= {"sgd", "yogi", "muon", "dog", *OPTIONS, *QUICK}


@pytest.mark.filterwarnings("ignore:.*optimistic_adam.*:DeprecationWarning")
@pytest.mark.full_run(but=QUICK)
@pytest.mark.parametrize("name", FACTORIES)
def test_eager_steps_and_a_loop_match_plain_optax(name):
    tx = make(name)
    expected, state = start(), tx.init(start())
    for _ in range(STEPS):
        grad, extra = arguments(name, expected)
        updates, state = tx.update(grad, state, expected, **extra)
        expected = optax.apply_updates(expected, updates)
    assert np.isfinite(expected["left"]).all() and (expected["left"] != start()["left"]).any()

    def step(*_):
        grad, extra = arguments(name, om.state(model))
        optimizer.update(model, Pair(**grad), **extra)

    def eagerly():
        for _ in range(STEPS):
            step()

    for run in eagerly, lambda: om.filter_fori_loop(0, STEPS, step, None):
        model = Pair(**start())
        optimizer = om.Optimizer(model, tx)
        run()
        jax.tree.map(
            lambda x, y: np.testing.assert_allclose(plain(x), plain(y), rtol=1e-4, atol=1e-5),
            (om.state(model), optimizer.optax_state),
            (expected, state),
        )


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["alone", "in a chain"])
def test_lookahead_is_refused_with_the_reason(wrap):
    with refused(om.ObjmodError, "lookahead", "slow copy", "om.update"):
        om.Optimizer(Pair(**start()), wrap(optax.lookahead(SGD, 2, 0.5)))


def test_dpsgd_refuses_a_gradient_of_the_whole_batch():
    model = Pair(**start())
    optimizer = om.Optimizer(model, make("dpsgd"))
    with refused(om.ObjmodError, "left", "for each example", keeps=[model, optimizer]):
        optimizer.update(model, derivatives(start())[1])


def test_dpsgd_takes_mapped_gradient_modules_of_a_model_frozen_later():
    model = Pair(**start())
    optimizer = om.Optimizer(model, contrib.dpsgd(1.0, 1e3, 0.0, key=0))
    gradient = om.filter_grad(lambda model, x: loss(vars(model), x))
    optimizer.update(model, om.filter_vmap(gradient, (None, 0))(om.freeze(model, "left"), EXAMPLES))
    np.testing.assert_array_equal(model.left, start()["left"])
    np.testing.assert_allclose(
        model.right, start()["right"] - derivatives(start())[1]["right"], 1e-5
    )
