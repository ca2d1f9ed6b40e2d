import functools
import pickle

import equinox as eqx
import jax
import pytest

import objmod as om
from tests.models import (
    Box,
    Counter,
    Gain,
    Noisy,
    Pair,
    Total,
    assert_close,
    assert_same,
    f32,
    refused,
    unchanged,
)
from tests.transforms.once import MAIN, each


def test_a_snapshot_is_an_immutable_equinox_module_that_misses_later_writes():
    gain = Gain(2)
    snapshot = om.pure(gain)
    gain.w = f32(5)
    assert isinstance(snapshot, eqx.Module)
    assert snapshot(3.0) == 6
    with pytest.raises(AttributeError):
        snapshot.arrays = None


@pytest.mark.parametrize(
    "of",
    [
        lambda gain: gain.__call__,
        lambda gain: functools.partial(Gain.__call__, gain),
        lambda gain: functools.partial(gain.__call__),
        om.filter_jit,
    ],
)
def test_methods_and_partials_show_their_parameters(of):
    snapshot = om.pure(of(Gain(2)))
    assert snapshot(x=f32(3)) == 6
    assert jax.tree.leaves(jax.grad(lambda snapshot: snapshot(f32(3)))(snapshot)) == [3]


def test_a_gradient_reaches_the_module_through_a_snapshot_under_plain_jax():
    def loss(model):
        snapshot = om.pure(model)
        return jax.lax.scan(lambda x, _: (snapshot(x), None), f32(1), length=2)[0]

    noisy = Noisy(3)
    noise = om.pure(om.clone(noisy))(0.0)
    assert_close(om.filter_grad(loss)(noisy).w, 6 + noise)


def test_the_gradient_of_a_snapshot_unwraps_to_a_gradient_module():
    gradient = eqx.filter_grad(lambda snapshot: snapshot(3.0))(om.pure(Noisy())).unwrap()
    assert (type(gradient), gradient.w, gradient.rng.key) == (Noisy, 3, None)


def test_each_call_draws_the_same_noise_and_the_original_moves_on():
    noisy = Noisy()
    first, second = om.pure(noisy), om.pure(noisy)
    assert first(0.0) == first(0.0) == jax.jit(lambda snapshot: snapshot(0.0))(first)
    noises = [first(0.0), second(0.0), noisy(0.0), noisy(0.0), noisy(0.0)]
    assert len(set(map(float, noises))) == 5


def test_draws_within_one_call_differ_and_a_shared_rng_stays_shared():
    class Twice(Pair):
        def __call__(self):
            return self.left(0.0), self.right(0.0), self.left.rng is self.right.rng

    twice = Twice(Noisy(), Noisy())
    twice.right.rng = twice.left.rng
    first, second, is_shared = om.pure(twice)()
    assert first != second
    assert is_shared


@each(MAIN)
def test_a_snapshot_taken_inside_a_transform_is_that_of_eager_python(run):
    noisy, eager = Noisy(), Noisy()
    assert_close(run(lambda x: om.pure(noisy)(x), f32(1)), om.pure(eager)(f32(1)))
    assert_same(noisy, eager)


def test_snapshots_share_one_trace_of_plain_jit():
    traces, noisy = [], Noisy(2)
    call = jax.jit(lambda snapshot: traces.append(None) or snapshot(10.0) // 1)
    assert call(om.pure(noisy)) == 20
    noisy.w = f32(5)
    assert (call(om.pure(noisy)), len(traces)) == (50, 1)


@pytest.mark.parametrize(
    "call", [lambda s: s(1.0), jax.jit(lambda s: s(1.0))], ids=["eager", "jit"]
)
def test_any_other_write_raises(call):
    class Outer(Box):
        def __call__(self, x):
            return self.value[0](x)

    outer = Outer([Counter()])
    snapshot = om.pure(outer)
    with refused(om.MutationError, "value.0.calls", "om.pure", "outside", keeps=[outer, snapshot]):
        call(snapshot)


def test_a_snapshot_cannot_edit_a_container_or_write_to_its_arguments():
    class Logger(Box):
        def log(self):
            self.value.append(1)

        def apply(self, module):
            return module(1.0)

    logger, noisy = Logger([]), Noisy()
    with refused(om.MutationError, "Logger.value", keeps=logger):
        om.pure(logger.log)()
    with refused(om.MutationError, "Rng.key", keeps=noisy):
        om.pure(logger.apply)(noisy)


def test_unwrap_gives_a_new_module_each_time():
    counter = Counter()
    snapshot = om.pure(counter)
    with unchanged(counter):
        snapshot.unwrap()(1.0)
    assert_same(snapshot.unwrap(), counter)


def test_a_snapshot_pickles():
    snapshot = om.pure(Noisy())
    assert pickle.loads(pickle.dumps(snapshot))(1.0) == snapshot(1.0)


def test_a_snapshot_may_be_held_by_a_module():
    box = Box(om.pure(Gain(2)))
    assert list(om.state(om.filter_grad(lambda box: box.value(3.0))(box)).values()) == [3]


def test_a_closure_over_a_module_is_refused():
    noisy = Noisy()
    with refused(om.ObjmodError, "om.pure", "closes over a module", "bound method", keeps=noisy):
        om.pure(lambda x: noisy(x))


def test_a_snapshot_of_a_captured_stream_cannot_be_taken_inside_plain_jax():
    noisy = Noisy()
    with refused(om.MutationError, "Rng.key", "plain JAX", keeps=noisy):
        jax.jit(lambda x: om.pure(noisy)(x))(1.0)


def test_a_constant_assigned_in_an_eager_call_is_refused():
    def assign(box):
        box.value = "after"

    box = Box("before")
    with pytest.raises(om.MutationError, match=r"om\.pure"):
        om.pure(functools.partial(assign, box))()
    assert box.value == "before"


def test_discarded_writes_are_seen_within_a_call_and_by_nothing_after_it():
    total, other = Total(), Total()
    snapshot = om.pure(
        functools.partial(lambda a, b, x: a(x) + a(x) + b(x), total), writes="discard"
    )
    with unchanged((total, other)):
        assert [snapshot(other, 1.0), snapshot(other, 1.0)] == [4, 4]
        assert jax.jit(lambda f, x: f(other, x))(snapshot, 2.0) == 8


def test_a_snapshot_cannot_keep_writes():
    noisy = Noisy()
    with refused(ValueError, '"discard"', "'once'", keeps=noisy):
        om.pure(noisy, writes="once")
