import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import refused
from tests.nn.helpers import KEY, RANDOM, assert_close, normal

X = normal(5, 4)


def linear():
    return nn.Linear(4, 4, **RANDOM)


def adapted_paths(model):
    return [path for path, _ in om.modules(model, nn.LoRA)]


@pytest.fixture
def model():
    stack = nn.Stack(lambda key: nn.Linear(4, 4, key=key), 2, key=KEY)
    return nn.Sequential(linear(), nn.LayerNorm(4), nn.MLP(4, 4, 4, 1, **RANDOM), stack)


def test_adapters_change_no_output_train_alone_and_merge_back(model):
    before, weights = model(X), om.state(model)
    assert nn.add_lora(model, 2, alpha=6, key=KEY) is model
    assert len(adapted_paths(model)) == 4
    assert_close(model[0](X), linear()(X), 0)
    assert_close(model(X), before, 1e-6)  # XLA may round the stack's new program otherwise
    assert list(om.state(model, om.Param)) == list(om.state(model, nn.LoRAParam))
    start, optimizer = om.state(model, om.Param), om.Optimizer(model, optax.adamw(0.01))

    @om.filter_jit
    def step():
        loss, grads = om.filter_value_and_grad(lambda model: jnp.square(model(X)).mean())(model)
        optimizer.update(model, grads)
        return loss

    losses = [step() for _ in range(5)]
    assert losses[-1] < losses[0]
    assert not any(np.array_equal(start[p], x) for p, x in om.state(model, om.Param).items())
    assert_close(
        {p.replace("base.", ""): x for p, x in om.state(model, om.Frozen).items()}, weights, 0
    )

    trained = model(X)
    assert nn.merge_lora(model) is model
    assert_close(model(X), trained)
    assert list(om.state(om.unfreeze(model), om.Param)) == list(weights)


def test_the_correction_is_scaled_by_alpha_over_rank():
    layer = nn.LoRA(linear(), 2, alpha=6, key=KEY)
    layer.up = normal(2, 4)
    assert_close(layer(X), linear()(X) + 3 * X @ layer.down @ layer.up)
    assert list(om.state(layer, om.Param)) == ["down", "up"]


def test_a_selector_picks_layers_and_a_second_call_adds_the_rest(model):
    nn.add_lora(model, 2, nn.MLP, key=KEY)
    assert adapted_paths(model) == ["layers.2.layers.0", "layers.2.layers.1"]
    assert not np.array_equal(model[2].layers[0].down, model[2].layers[1].down)
    nn.add_lora(model, 2, ("layers.0.*", "layers.2.*"), key=KEY)
    assert adapted_paths(model) == ["layers.0", "layers.2.layers.0", "layers.2.layers.1"]
    assert len(om.state(model, om.Param)) == 6


@pytest.mark.parametrize("where", ["*.q_proj.*", "layers.9", nn.LayerNorm, "*.bias"])
def test_a_selector_that_matches_nothing_raises(model, where):
    with refused(ValueError, "add_lora", repr(where), "layers.0.weight", keeps=model):
        nn.add_lora(model, 2, where, key=KEY)


def test_what_cannot_be_adapted_or_merged_raises_and_changes_nothing(model):
    with refused(ValueError, "rank", keeps=model):
        nn.add_lora(model, 0, key=KEY)
    with refused(ValueError, "LoRA", "matches nothing", keeps=model):
        nn.merge_lora(model)
    with refused(ValueError, "inside the model"):
        nn.add_lora(linear(), 2, key=KEY)
    pair = linear(), linear()
    with refused(ValueError, "tuple", keeps=pair):
        nn.add_lora(pair, 2, key=KEY)
    model.layers.append(nn.LazyLinear(2, key=KEY))
    with refused(ValueError, "layers.4", "om.materialize", keeps=model):
        nn.add_lora(model, 2, key=KEY)


def test_a_subclass_that_computes_something_else_is_not_merged():
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = nn.add_lora([linear(), Doubled(4, 4, **RANDOM)], 2, key=KEY)
    with refused(ValueError, "Doubled", "__call__", keeps=model):
        nn.merge_lora(model)


def test_a_shared_layer_stays_shared_and_merging_leaves_the_original():
    shared = linear()
    model = nn.add_lora(nn.Sequential(shared, shared), 2, "layers.1.*", key=KEY)
    assert model[0] is model[1] and model[0].base is shared
    model[0].up += 1
    nn.merge_lora(model)
    assert model[0] is model[1] and type(model[0]) is nn.Linear
    assert_close(shared.weight, linear().weight, 0)


def test_buffers_and_normalized_weights_are_passed_over():
    class Agent(om.Module):
        online: nn.Linear
        critic: nn.WeightNorm
        target: nn.Linear = om.buffer()

    agent = nn.add_lora(Agent(linear(), nn.WeightNorm(linear()), linear()), 2, key=KEY)
    assert list(om.state(agent, om.Param)) == ["online.down", "online.up"]
