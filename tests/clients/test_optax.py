import jax
import optax
import pytest

import objmod as om
from tests.models import Counter, Gain, Pair, assert_close, f32


def build():
    return Pair(Counter(2), {"head": Gain(3)})


def weights(model):
    return [model.left.w, model.right["head"].w]


def total(model):
    return model.left(1.0) + model.right["head"](1.0)


@om.filter_jit
def step(model, optimizer):
    optimizer.update(model, om.filter_grad(total)(model))


def label(params):
    return {path: "head" if "head" in path else "body" for path in params}


@pytest.mark.parametrize("labels", [label, {"left.w": "body", "right.head.w": "head"}])
def test_multi_transform_labels_paths(labels):
    model = build()
    tx = optax.multi_transform({"body": optax.sgd(0.1, 0.5), "head": optax.sgd(1.0)}, labels)
    optimizer = om.Optimizer(model, tx)
    for _ in range(2):
        step(model, optimizer)
    assert_close(weights(model), [2 - 0.1 - 0.15, 1])


def test_a_weight_decay_mask_names_paths():
    model = build()
    tx = optax.add_decayed_weights(10, mask=lambda params: {p: "head" in p for p in params})
    step(model, om.Optimizer(model, tx))
    assert weights(model) == [3, 34]


def test_multi_steps_moves_on_every_second_step():
    model = build()
    optimizer = om.Optimizer(model, optax.MultiSteps(optax.sgd(0.5), 2))
    seen = []
    for _ in range(4):
        step(model, optimizer)
        seen.append(model.left.w)
    assert seen == [2, 1.5, 1.5, 1]


def test_an_injected_rate_changes_without_a_new_trace():
    traces, model = [], build()
    optimizer = om.Optimizer(model, optax.inject_hyperparams(optax.sgd)(learning_rate=0.5))

    @om.filter_jit
    def train():
        traces.append(None)
        step(model, optimizer)

    train()
    om.update(optimizer, {"state.hyperparams.learning_rate": 0.25})
    train()
    optimizer.state["hyperparams.learning_rate"] = f32(1)
    train()
    assert (model.left.w, len(traces)) == (0.25, 1)


@pytest.mark.full_run
def test_lbfgs_searches_along_a_line_through_extra_arguments():
    def loss(model):
        return (model.left.w - 1) ** 2 + 10 * (model.right["head"].w + 2) ** 2

    model = build()
    optimizer = om.Optimizer(model, optax.lbfgs(memory_size=3))

    def train(_, __):
        graph, _, rest = om.split(model, om.Param, ...)
        value, gradient = om.filter_value_and_grad(loss)(model)
        optimizer.update(
            model,
            gradient,
            value=value,
            grad=gradient,
            value_fn=lambda params: loss(om.merge(graph, params, rest)),
        )

    om.filter_fori_loop(0, 8, train, None)
    assert_close(weights(model), [1, -2], 1e-3)


def test_optax_takes_a_module_as_its_parameters():
    model = Pair(Gain(2), [Gain(3), "text"])
    labels = jax.tree.map(lambda w: "small" if w < 2.5 else "large", model)
    tx = optax.multi_transform({"small": optax.adam(0.5), "large": optax.sgd(1.0)}, labels)
    gradient = jax.grad(lambda m: m.left(m.right[0](1.0)))(model)
    updates, _ = jax.jit(tx.update)(gradient, tx.init(model), model)
    stepped = optax.apply_updates(model, updates)
    assert_close([stepped.left.w, stepped.right[0].w], [1.5, 1], 1e-4)
