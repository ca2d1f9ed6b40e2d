"""An `om.Shared` in place of a layer's setting, or of an annotated array."""

import jax
import jax.numpy as jnp
import pytest

import objmod as om
from objmod import nn
from tests.models import assert_close

KEY = jax.random.key(0)


def test_one_shared_rate_serves_several_layers_and_is_not_trained():
    rate, x = om.Shared(0.25), jnp.arange(8.0).reshape(4, 2)
    layers = [nn.Dropout(rate, key=KEY), nn.BatchNorm(2, momentum=rate)]
    plain = [nn.Dropout(0.5, key=KEY), nn.BatchNorm(2, momentum=0.5)]
    rate.value = jnp.array(0.5)
    run = om.filter_jit(lambda layers: [layers[0](x), layers[1](x), layers[1].eval()(x)])
    assert_close(run(layers), run(plain))
    assert list(om.state(layers, om.Param)) == list(om.state(plain, om.Param))


def test_a_shared_rate_is_checked():
    with pytest.raises(ValueError, match="from 0 to 1"):
        nn.Dropout(om.Shared(2.0), key=KEY)


def test_eps_takes_no_shared_array():
    with pytest.raises(ValueError, match="eps"):
        nn.LayerNorm(2).eps = om.Shared(0.1)


def test_tying_an_array_keeps_its_annotation():
    layer = om.annotate(nn.Linear(2, 2, key=KEY), {"weight": jax.P(None, "model")})
    layer.weight = om.Shared(layer.weight)
    om.shard(layer, jax.make_mesh((1,), ("model",)))
    assert layer.weight.value.sharding.spec == jax.P(None, "model")


def test_a_frozen_array_stays_frozen_when_it_is_tied():
    first, second = om.freeze([nn.Linear(2, 2, key=KEY), nn.Linear(2, 2, key=KEY)])
    first.weight = om.Shared(first.weight)
    second.weight = om.freeze(om.Shared(second.weight))
    assert not om.state([first, second], om.Param)


@pytest.mark.full_run
def test_attention_takes_a_shared_rate():
    x = jnp.arange(6.0).reshape(3, 2)
    shared, plain = (nn.MultiheadAttention(2, 1, dropout=r, key=KEY) for r in (om.Shared(0.5), 0.5))
    assert_close(shared(x), plain(x))
