import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om

Accuracy, Collection, Mean = om.metrics.Accuracy, om.metrics.Collection, om.metrics.Mean

ROWS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
MASK = ROWS > -0.5


def test_a_mean_weighs_each_element_alike_across_uneven_batches():
    mean = Mean()
    assert np.isnan(mean.compute())
    for batch in ROWS[:1], ROWS[1:], 2:
        mean.update(batch)
    np.testing.assert_allclose(mean.compute(), np.mean([*ROWS.flat, 2]), atol=1e-6)
    mean.reset()
    mean.update(True)
    assert (mean.compute(), mean.count) == (1, 1)
    assert om.state(mean, om.Param) == {}


def test_weights_and_masks():
    mean = Mean()
    mean.update(jnp.array([1.0, jnp.nan, 4.0]), weights=jnp.array([True, False, True]))
    mean.update(10.0, weights=3)
    assert mean.compute() == 7


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_value_that_is_not_finite_shows(value):
    mean = Mean()
    for each in 1.0, value, 1.0:
        mean.update(each)
    np.testing.assert_equal(float(mean.compute()), value)


def test_sums_do_not_stall_in_narrow_dtypes_or_long_runs():
    mean = Mean()
    mean.update(1.0, weights=2**25)
    om.filter_fori_loop(0, 4096, lambda _, __: mean.update(jnp.bfloat16(3)), None)
    assert (int(mean.total), int(mean.count)) == (2**25 + 3 * 4096, 2**25 + 4096)


def test_accuracy():
    labels = np.array([0, 1, 2, 0, 1, 2, 0, 1])
    accuracy = Accuracy()
    accuracy.update(ROWS.reshape(2, 4, 3), labels.reshape(2, 4))
    accuracy.update(ROWS, labels, weights=MASK[:, 0])
    right = ROWS.argmax(-1) == labels
    np.testing.assert_allclose(accuracy.compute(), np.append(right, right[MASK[:, 0]]).mean())


def shard_map(fn):
    mesh = jax.make_mesh((4,), ("lanes",), axis_types=(jax.sharding.AxisType.Auto,))
    return om.filter_shard_map(fn, mesh=mesh, in_specs=jax.P("lanes"), out_specs=None)


def vmap(fn):
    return om.filter_vmap(fn, axis_name="lanes")


def in_a_loss(update):
    om.filter_grad(lambda rows: update(rows, MASK) or rows.sum())(ROWS)


RUNS = {
    "jit": lambda update: om.filter_jit(update, donate=True)(ROWS, MASK),
    "scan": lambda update: om.filter_scan(lambda _, xs: (None, update(*xs)), None, (ROWS, MASK)),
    "cond": lambda update: om.filter_cond(True, update, lambda *_: None, ROWS, MASK),
    "grad": in_a_loss,
    "checkpoint in grad": lambda update: in_a_loss(om.filter_checkpoint(update)),
    "vmap": lambda update: vmap(lambda *xs: update(*xs, "lanes"))(ROWS, MASK),
    "shard_map": lambda update: om.filter_jit(shard_map(lambda *xs: update(*xs, "lanes")))(
        ROWS, MASK
    ),
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_inside_transforms(run):
    metrics = Collection(mean=Mean())
    run(lambda x, mask, axis=None: metrics.update(mean=x, weights=mask, axis_name=axis))
    np.testing.assert_allclose(metrics.compute()["mean"], ROWS[MASK].mean(), rtol=1e-6)
    assert metrics["mean"].count == MASK.sum()


@pytest.mark.parametrize("lanes", [vmap, shard_map])
def test_lanes_add_up_with_an_axis_name_and_raise_without(lanes):
    mean = Mean()
    with pytest.raises(om.MutationError, match=r"(?s)Mean\.total.*axis_name|pmean"):
        om.filter_jit(lanes(mean.update))(ROWS)
    assert mean.count == 0
    om.filter_jit(lanes(lambda x: mean.update(x, axis_name="lanes")))(ROWS)
    assert mean.count == ROWS.size
    np.testing.assert_allclose(mean.compute(), ROWS.mean(), atol=1e-6)


def test_one_metric_for_each_lane():
    means = om.filter_vmap(Mean, axis_size=8)()
    om.filter_vmap(Mean.update)(means, ROWS)
    np.testing.assert_allclose(means.compute(), ROWS.mean(1), atol=1e-6)
    with pytest.raises(ValueError, match="stack of metrics"):
        means.update(ROWS)
    means.reset()
    assert means.count.tolist() == [0] * 8


def test_a_collection_updates_the_metrics_that_are_named():
    metrics = Collection(loss=Mean(), accuracy=Accuracy())
    metrics.update(loss=1.0, accuracy=(jnp.eye(2), jnp.array([0, 0])))
    metrics.update(loss=3.0)
    assert metrics.compute() == {"loss": 2, "accuracy": 0.5}
    metrics.reset()
    assert metrics["loss"].count == metrics["accuracy"].count == 0


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"acuracy": 1}, "no metric 'acuracy'"),
        ({"accuracy": (ROWS, np.eye(3, dtype=int)[[0] * 8])}, r"labels int32\[8, 3\]"),
        ({"accuracy": (ROWS, np.zeros((8, 1), int))}, r"labels int32\[8, 1\]"),
        ({"accuracy": (ROWS, ROWS[:, 0])}, "integer labels"),
        ({"accuracy": (ROWS[:, :1], np.zeros(8, int))}, "binary logit"),
        ({"weights": np.ones(3)}, r"weights of shape \(3,\) for values of shape \(8, 3\)"),
    ],
)
def test_bad_input_changes_no_metric(inputs, message):
    metrics = Collection(loss=Mean(), accuracy=Accuracy())
    with pytest.raises(ValueError, match=message):
        metrics.update(loss=ROWS, **inputs)
    assert metrics["loss"].count == 0


def test_a_collection_takes_only_metrics():
    with pytest.raises(TypeError, match="given Mean for 'loss'"):
        Collection(loss=Mean)
    with pytest.raises(ValueError, match="'weights' is an option"):
        Collection(weights=Mean())


@pytest.mark.parametrize("call", [lambda fn: fn, om.filter_jit], ids=["eager", "jit"])
@pytest.mark.parametrize("label", [-100, -1, 2])
def test_a_label_that_is_no_class_gives_nan_unless_it_has_no_weight(label, call):
    accuracy, labels = Accuracy(), jnp.array([0, label])
    call(accuracy.update)(jnp.eye(2), labels, weights=labels == 0)
    assert accuracy.compute() == 1
    call(accuracy.update)(jnp.eye(2), labels)
    assert np.isnan(accuracy.compute())


def test_accuracy_with_narrow_labels_and_with_nan_logits():
    accuracy = Accuracy()
    accuracy.update(jnp.arange(300.0).at[200].set(1e3), np.uint8(200))
    assert accuracy.compute() == 1
    accuracy.update(jnp.array([jnp.nan, 1.0]), 0)
    assert np.isnan(accuracy.compute())
