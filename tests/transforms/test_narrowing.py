"""A NumPy integer that is too large for 32 bits never wraps round to another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn

TABLE = nn.Embedding(4, 2, key=jax.random.key(0))
GOOD, BAD = np.array([1, 2]), np.array([1, 2**32 + 2])


def look_up(batch):
    return TABLE(batch["ids"])


def on_one_device(fn):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    return om.filter_shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


def compiled(fn):
    return om.filter_jit(fn).lower({"ids": GOOD}).compile()


@pytest.mark.parametrize("transform", [om.filter_jit, om.filter_vmap, on_one_device, compiled])
def test_first_and_warm_calls_raise_with_the_path(transform):
    fn = transform(look_up)
    for _ in range(2):
        for _ in range(2):
            with pytest.raises(om.StructureError, match=r"int64 at argument 0\.ids .* 4294967298"):
                fn({"ids": BAD})
        for _ in range(2):
            np.testing.assert_array_equal(fn({"ids": GOOD}), TABLE.weight[1:3])


@pytest.mark.parametrize(
    "good, bad",
    [
        (np.int64(2**31 - 1), np.int64(2**31)),
        (np.int64(-(2**31)), np.int64(-(2**31) - 1)),
        (np.array([2**32 - 1], np.uint64), np.array([2**32], np.uint64)),
    ],
)
def test_the_limits_are_exact_and_nothing_is_written(good, bad):
    last = om.Shared(jnp.zeros_like(good))
    store = om.filter_jit(lambda *, x: setattr(last, "value", x), donate=True)
    store(x=good), store(x=good)
    with pytest.raises(om.StructureError, match="argument x"):
        store(x=bad)
    assert last.value == good


def test_an_array_that_the_function_holds_is_checked_on_each_call():
    ids = GOOD.copy()
    fn = om.filter_jit(functools.partial(TABLE, ids))
    fn(), fn()
    ids[:] = BAD
    with pytest.raises(om.StructureError, match="the function holds"):
        fn()


def test_what_is_not_narrowed_or_not_read_may_be_large():
    fn = om.filter_jit(look_up)
    for _ in range(3):
        assert fn({"ids": GOOD, "row": BAD}).shape == (2, 2)
    with jax.enable_x64():
        assert om.filter_jit(jnp.max)(BAD) == BAD.max()
    unmapped = om.filter_vmap(lambda _, ids: TABLE(ids), (0, None))(GOOD, BAD)[0]
    with jax.disable_jit():
        direct = fn({"ids": BAD})
    for result in unmapped, direct, om.filter_checkpoint(TABLE)(BAD):
        np.testing.assert_array_equal(result, [TABLE.weight[1], [np.nan] * 2])


def test_a_custom_rule_refuses_it_too():
    fn = om.filter_custom_jvp(lambda table, ids: table(ids))
    fn.defjvp(lambda primals, tangents: None)
    with pytest.raises(om.StructureError, match="argument 1"):
        fn(TABLE, BAD)
