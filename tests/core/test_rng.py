import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.models import bits, key, keys, plain, refused


def draws(rng, count=3):
    return [bits(rng()) for _ in range(count)]


def test_the_sequence_never_changes():
    assert draws(om.Rng(key(0))) == [
        (492721766, 3511442134),
        (1399349671, 2731716504),
        (3581473620, 54135299),
    ]
    assert draws(om.Rng(key(42)), 1) == [(1048437010, 922894593)]


def test_the_streams_of_lanes_and_snapshots_never_change():
    rng = om.Rng(key(0))
    assert [*map(bits, om.filter_vmap(rng, axis_size=2)())] == [
        (3519371172, 1112262126),
        (410297131, 481999611),
    ]
    assert bits(om.pure(rng)()) == (49880127, 2737109792)
    assert bits(rng()) == (3581473620, 54135299)


def test_each_call_gives_a_fresh_typed_key():
    rng = om.Rng(key())
    assert rng().dtype == key().dtype
    assert len(set(draws(rng, 100))) == 100


def test_a_legacy_key_gives_the_same_stream():
    assert draws(om.Rng(jax.random.PRNGKey(3))) == draws(om.Rng(key(3)))


def test_an_integer_seed_stands_for_its_key():
    for seed in 3, np.int64(3), jnp.array(3):
        assert draws(om.Rng(seed)) == draws(om.Rng(key(3)))
    streams = om.filter_vmap(om.Rng)(jnp.array([-1, 3]))
    assert [*map(bits, streams.key)] == [bits(om.Rng(key(seed)).key) for seed in (-1, 3)]
    assert draws(om.Rng(2**32 - 1)) == draws(om.Rng(key(2**32 - 1)))
    with refused(ValueError, "32 bits"):
        om.Rng(2**32)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
@pytest.mark.full_run
def test_other_key_implementations_are_kept(impl):
    seed = jax.random.key(0, impl=impl)
    rng = om.Rng(seed)
    assert rng().dtype == seed.dtype
    assert len(set(draws(rng))) == 3


def test_no_key_is_in_common_with_split_or_fold_in():
    drawn = set(draws(om.Rng(key()), 50))
    split = {bits(key()), *map(tuple, plain(keys(1000)).tolist())}
    for child in keys(2):
        split |= {*map(tuple, plain(jax.random.split(child, 1000)).tolist())}
    assert not drawn & split


def test_streams_seeded_from_a_stream_do_not_overlap_it():
    parent = om.Rng(key())
    children = [om.Rng(parent()) for _ in range(2)]
    drawn = [found for rng in (parent, *children) for found in draws(rng, 10)]
    assert len(set(drawn)) == 30


def test_the_state_restores_the_stream():
    rng, other = om.Rng(key(0)), om.Rng(key(1))
    rng()
    om.update(other, om.state(rng, om.RngState))
    assert draws(other) == draws(om.clone(rng)) == draws(rng)


@pytest.mark.full_run
def test_streams_pass_jaxs_key_reuse_checker():
    def draw(rng):
        return jax.random.uniform(rng()) - jax.random.uniform(rng())

    with jax.debug_key_reuse(True):
        rng = om.Rng(key())
        assert draw(rng) != om.filter_jit(draw)(rng)


@pytest.mark.parametrize(
    "seed", [lambda: 0.5, lambda: True, lambda: None, lambda: jnp.zeros(2), lambda: keys(2)]
)
def test_what_is_not_one_key_is_refused(seed):
    with refused(TypeError, "om.Rng", "jax.random.key(seed)"):
        om.Rng(seed())


def test_a_stack_of_streams_cannot_be_drawn_from_outside_vmap():
    stacked = om.filter_vmap(om.Rng)(keys(2))
    with refused(om.ObjmodError, "Rng.key", "om.filter_vmap", keeps=stacked):
        stacked()
