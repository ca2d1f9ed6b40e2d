"""`f.lower(*args).compile()` is called like `f`, or raises."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om

X = jnp.arange(2.0)


class Gain(om.Module):
    weight: jax.Array
    calls: jax.Array = om.buffer(default=0)
    offset: float = 0.0

    def __call__(self, x):
        self.calls += 1
        return self.weight * x + self.offset


def gain(weight=2.0):
    return Gain(jnp.array(weight))


@pytest.mark.parametrize("donate", [False, True])
def test_it_sees_new_arrays_and_writes(donate):
    given, captured = gain(), gain(3.0)
    step = om.filter_jit(
        lambda model, *, x: {"y": captured(model(x)), "model": model}, donate=donate
    )
    lowered = step.lower(om.filter_eval_shape(gain), x=jax.ShapeDtypeStruct((2,), X.dtype))
    compiled = lowered.compile()
    assert isinstance(lowered, jax.stages.Lowered) and isinstance(compiled, jax.stages.Compiled)
    assert compiled.cost_analysis()["flops"] > 0 and "multiply" in compiled.as_text()
    for weight in 1.0, 4.0, 5.0:
        captured.weight, before = jnp.float32(weight), given.calls
        result = compiled(given, x=X)
        assert result["y"].tolist() == [0, 2 * weight] and result["model"] is given
        assert before.is_deleted() == donate
    other = gain(7.0)
    assert compiled(other, x=np.ones(2))["y"].tolist() == [35, 35]
    assert (given.calls, other.calls, captured.calls) == (3, 1, 4)


def test_one_array_comes_back_as_an_array():
    assert (om.filter_jit(jnp.add).lower(X, X).compile()(X, X) * 2).tolist() == [0, 4]


@pytest.mark.parametrize("warm_calls", [0, 2])
@pytest.mark.parametrize(
    "change, words",
    [
        (lambda s: setattr(s.model, "offset", 1.0), r"argument 0\.offset .* 0\.0 to 1\.0"),
        (lambda s: setattr(s.model, "weight", X), r"argument 0\.weight"),
        (lambda s: setattr(s, "x", X.astype(int)), "argument 1 .* to int32"),
        (lambda s: setattr(s, "power", 3), "argument 2"),
        (lambda s: setattr(s.run["head"], "offset", 1.0), r"captured Gain\.offset"),
        (lambda s: setattr(s.run["head"], "weight", X), r"captured Gain\.weight"),
        (lambda s: s.run.update(head=gain()), "run"),
        (lambda s: s.scales.append(1), "holds"),
    ],
)
def test_it_is_never_stale(change, words, warm_calls):
    run = {"head": gain()}
    s = types.SimpleNamespace(model=gain(), x=X, power=2, run=run, scales=[1])

    def step(scales, model, x, power):
        return run["head"](model(x)) ** power * len(scales)

    jitted = om.filter_jit(functools.partial(step, s.scales))
    compiled = jitted.lower(s.model, s.x, s.power).compile()
    for _ in range(warm_calls):
        assert compiled(s.model, s.x, s.power).tolist() == [0, 16]
    change(s)
    with pytest.raises(om.StructureError, match=f"ahead of time.*{words}"):
        compiled(s.model, s.x, s.power)
    assert s.model.calls == warm_calls


def test_a_nan_is_located_and_donated_arrays_are_kept():
    model = gain()
    compiled = om.filter_jit(lambda x: jnp.log(model(x)), donate=True).lower(X).compile()
    compiled(X), compiled(X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        compiled(-X)
    assert model.calls == 2


def test_it_cannot_be_transformed_and_a_jitted_function_cannot_be_exported():
    model = gain()
    jitted = om.filter_jit(model)
    with pytest.raises(TypeError, match="Cannot apply JAX transformations"):
        om.filter_jit(lambda x, fn=jitted.lower(X).compile(): fn(x))(X)
    with pytest.raises(om.StructureError, match=r"exporting\.md"):
        jax.export.export(jitted)(X)
    assert model.calls == 0
