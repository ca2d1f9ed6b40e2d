from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om

VALUES = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


class Model(om.Module):
    weight: Any
    statistic: Any = om.buffer(default=0.0)
    calls: Any = om.buffer(default=0)
    extra: Any = None


def closed_form(values, decay):
    return np.average(values, axis=0, weights=decay ** np.arange(len(values))[::-1])


def follow(average, model, values):
    def step(_, value):
        model.weight = value
        return None, average.update(model)

    om.filter_scan(step, None, values)


@pytest.mark.parametrize("decay", [0, 0.5, 0.999999])
def test_it_is_the_weighted_mean_of_the_updates(decay):
    model = Model(jnp.full(2, 100.0))
    average = om.MovingAverage(model, decay)
    assert average.averaged(model).weight.tolist() == [100, 100]
    follow(average, model, VALUES)
    assert average.step == 6
    expected = closed_form(VALUES, decay)
    np.testing.assert_allclose(average.averaged(model).weight, expected, atol=1e-5)
    np.testing.assert_array_equal(model.weight, VALUES[-1])
    assert om.state(average, om.Param) == {}


def test_other_arrays_come_from_the_model_unless_wrt_takes_them():
    model = Model(jnp.ones(2))
    averages = om.MovingAverage(model, 0.5), om.MovingAverage(model, 0.5, wrt=...)
    for value in 3, 6:
        model.statistic = model.calls = value
        for average in averages:
            average.update(model)
    copies = [average.averaged(model) for average in averages]
    assert [(round(float(m.statistic), 5), m.calls) for m in copies] == [(6, 6), (5, 6)]


def test_bfloat16_weights_are_averaged_in_float32():
    model = Model(jnp.ones(2, jnp.bfloat16))
    average = om.MovingAverage(model, 0.999)
    values = np.repeat([[1.0, 1.0], [1.25, 1.25]], 500, axis=0)
    follow(average, model, jnp.asarray(values, jnp.bfloat16))
    np.testing.assert_allclose(average.average["weight"], closed_form(values, 0.999), rtol=1e-4)
    assert average.averaged(model).weight.dtype == jnp.bfloat16


def test_donation_spares_the_average_and_its_copies():
    model = Model(jnp.ones(2))
    average = om.MovingAverage(model)
    copy = average.averaged(model)
    om.filter_jit(lambda: setattr(model, "weight", model.weight * 2), donate=True)()
    om.filter_jit(average.update, donate=True)(model)
    assert (copy.weight.tolist(), average.average["weight"].tolist()) == ([1, 1], [2, 2])


def test_ties_are_kept_and_later_freezing_is_followed():
    child = Model(jnp.ones(2))
    model = Model(child, extra=child)
    average = om.MovingAverage(model)
    child.weight = jnp.zeros(2)
    average.update(om.freeze(model))
    copy = average.averaged(model)
    assert copy.weight is copy.extra and copy.extra.weight.tolist() == [0, 0]


def test_replicas():
    models = om.filter_vmap(Model)(jnp.zeros(2))
    averages = om.filter_vmap(lambda model: om.MovingAverage(model, 0.5))(models)
    om.filter_vmap(follow, (0, 0, 1))(averages, models, VALUES)
    np.testing.assert_allclose(averages.average["weight"], closed_form(VALUES, 0.5), atol=1e-6)
    with pytest.raises(ValueError, match="stack of moving averages"):
        averages.update(models)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Model(jnp.ones(2), extra=jnp.ones(1)), "New: extra"),
        (lambda: Model(jnp.ones(1)), "reshaped: weight"),
        (lambda: Model(None), "reshaped: weight"),
    ],
)
def test_another_structure_raises_and_changes_nothing(other, message):
    average = om.MovingAverage(Model(jnp.ones(2)))
    for method in average.update, average.averaged:
        with pytest.raises(ValueError, match=message):
            method(other())
    assert average.step == 0


def test_bad_options():
    model = Model(jnp.ones(2))
    for decay in 1, -0.1, float("nan"):
        with pytest.raises(ValueError, match="0 <= decay < 1"):
            om.MovingAverage(model, decay)
    with pytest.raises(ValueError, match="matches nothing"):
        om.MovingAverage(model, wrt="calls")


def test_it_works_with_the_nan_checker_on():
    model = Model(jnp.ones(2))
    with jax.debug_nans(True):
        average = om.MovingAverage(model, 0)
        average.update(model)
    assert average.average["weight"].tolist() == [1, 1]


def test_an_array_of_decays_is_a_buffer_that_a_map_sweeps():
    def averaged(decay):
        model = Model(jnp.zeros(2))
        average = om.MovingAverage(model, decay)
        follow(average, model, VALUES)
        return average

    decays = np.array([0, 0.5, 0.999999, 1, -0.5], np.float32)
    averages = om.filter_vmap(averaged)(decays)
    expected = [closed_form(VALUES, float(decay)) for decay in decays[:3]] + [[np.nan] * 2] * 2
    np.testing.assert_allclose(averages.average["weight"], expected, atol=1e-5)
    assert list(om.state(averages, om.Buffer)) == ["average.weight", "step", "decay"]


def test_a_decay_is_checked_when_assigned_and_a_number_stays_out_of_the_state():
    model = Model(jnp.zeros(()))
    average = om.MovingAverage(model, np.float32(0.5))
    average.decay = 0
    assert list(om.state(average)) == ["average.weight", "step"]
    for decay in 1, jnp.array(-0.5):
        with pytest.raises(ValueError, match="0 <= decay < 1"):
            average.decay = decay
    with pytest.raises(ValueError, match="filter_vmap"):
        om.MovingAverage(model, jnp.array([0.5, 0.9]))
    average.decay = jnp.array(0)
    with jax.debug_nans(True):
        for model.weight in jnp.array([1.0, 2.0]):
            average.update(model)
    assert (average.average["weight"], average.decay.dtype) == (2, jnp.float32)
