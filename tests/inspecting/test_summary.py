import cProfile
import re
import sys
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from objmod import nn

X = jax.ShapeDtypeStruct((5, 2), jnp.float32)


class Dense(om.Module):
    weight: Any

    def __init__(self, *shape):
        self.weight = np.ones(shape, np.float32)

    def __call__(self, x):
        return x @ self.weight


class Chain(om.Module):
    layers: Any
    calls: Any = om.buffer(default=0)

    def __call__(self, x, repeat=1):
        self.calls += 1
        for layer in self.layers * repeat:
            x = layer(x)
        return x

    def first(self, x):
        return self.layers[0](x)


def cells(table):
    lines = [line for line in table.splitlines() if line.startswith("│")]
    return [[cell.strip() for cell in line.split("│")[1:-1]] for line in lines]


def outputs(table):
    return {row[0]: row[2] for row in cells(table)[1:-1]}


def test_the_table():
    model = om.freeze(Chain([Dense(2, 300), Dense(300, 4)]), "layers.1.*")
    table = om.summary(model, X)
    assert cells(table) == [
        ["Path", "Class", "Output", "Param", "Frozen", "Buffer"],
        ["(root)", "Chain", "float32[5, 4]", "", "", "1 (4 B)"],
        ["layers.0", "Dense", "float32[5, 300]", "600 (2.4 kB)", "", ""],
        ["layers.1", "Dense", "float32[5, 4]", "", "1,200 (4.8 kB)", ""],
        ["Total", "", "", "600 (2.4 kB)", "1,200 (4.8 kB)", "1 (4 B)"],
    ]
    assert table.endswith("In all: 1,801 (7.2 kB)")
    assert repr(table) == table


def test_a_tie_counts_once_and_shows_each_distinct_output():
    shared = Dense(2, 2)
    model = Chain([shared, shared, lambda x: x[0], shared])
    rows = cells(om.summary(model, X, repeat=1))
    assert [row[:4] for row in rows[2:]] == [
        ["layers.0", "Dense", "float32[5, 2]", "4 (16 B)"],
        ["", "", "float32[2]", ""],
        ["Total", "", "", "4 (16 B)"],
    ]


def test_it_changes_and_computes_nothing():
    ran = []

    def spy(x):
        jax.debug.callback(lambda: ran.append(1))
        return x

    model = Chain([nn.Dropout(0.5, key=jax.random.key(0)), spy])
    before, call = om.state(model), vars(Chain)["__call__"]
    om.summary(model, jnp.ones(2))
    jax.effects_barrier()
    assert all(before[path] is array for path, array in om.state(model).items())
    assert not ran and vars(Chain)["__call__"] is call


def test_an_abstract_model_too_large_to_build():
    model = om.filter_eval_shape(lambda: nn.Linear(10**6, 10**6, key=jax.random.key(0)))
    table = om.summary(model, jax.ShapeDtypeStruct((10**6,), jnp.float32))
    assert cells(table)[1][2:] == ["float32[1000000]", "1,000,001,000,000 (4.0 TB)"]


def test_layers_called_under_inner_transforms():
    class Scanned(Chain):
        def __call__(self, x):
            step = om.filter_checkpoint(lambda x, layer: (om.filter_vmap(layer)(x), None))
            return om.filter_scan(step, x, self.layers)[0]

    table = om.summary(Scanned(Dense(3, 2, 2)), X)
    assert outputs(table) == {"(root)": "float32[5, 2]", "layers": "float32[2]"}


def test_a_jitted_method_that_has_already_been_traced():
    class Jitted(Chain):
        @om.filter_jit
        def __call__(self, x):
            return self.first(x)

    model = Jitted([Dense(2, 3)])
    model(jnp.ones(X.shape))
    for _ in range(2):
        assert outputs(om.summary(model, X))["layers.0"] == "float32[5, 3]"


def test_a_bound_method_an_unused_layer_and_a_call_through_super():
    class Split(Dense):
        def __call__(self, x):
            return {"parts": list(super().__call__(x)), "name": "text"}

    table = om.summary(Chain([Split(2, 3), Dense(1)]).first, X)
    shown = "float32[3], float32[3], float32[3] and 2 more"
    assert outputs(table) == {"(root)": shown, "layers.0": shown, "layers.1": ""}


def test_without_inputs_any_pytree_of_modules_is_counted():
    model = Dense(2, 3)
    table = om.summary({"model": model, "adam": om.Optimizer(model, optax.adam(1)), "x": X})
    assert cells(table) == [
        ["Path", "Class", "Param", "OptState"],
        ["(outside modules)", "", "10 (40 B)", ""],
        ["model", "Dense", "6 (24 B)", ""],
        ["adam", "Optimizer", "", "14 (56 B)"],
        ["Total", "", "16 (64 B)", "14 (56 B)"],
    ]


def test_paths_stay_text_and_are_never_cut():
    keys = ["[red]a[/red]", ":smile:", "x" * 300, "a\x1b[2J\nb"]
    table = om.summary({key: Dense(1) for key in keys})
    assert [row[0] for row in cells(table)[1:-1]] == [*keys[:3], "a\\x1b[2J\\nb"]


def test_a_profiler_is_handed_back_also_after_an_error():
    def profiler(*_):
        pass

    sys.setprofile(profiler)
    try:
        with pytest.raises(TypeError, match=r"Chain\.layers\.0 \(Dense\)"):
            om.summary(Chain([Dense(7, 7)]), X)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    with cProfile.Profile() as profile:
        cells(om.summary(Dense(2, 2), X))
    assert any(entry.code is cells.__code__ for entry in profile.getstats())


def test_bad_input():
    with pytest.raises(TypeError, match="cannot find a module"):
        om.summary(lambda x: x, X)
    with pytest.raises(TypeError, match="cannot call a list"):
        om.summary([Dense(2)], X)
    with pytest.raises(om.StructureError, match="materialize"):
        om.summary(nn.LazyLinear(2, key=jax.random.key(0)), X)


def flops(table):
    return int(re.search(r"^FLOPs: ([\d,]+)", table, re.M)[1].replace(",", ""))


def test_flops_are_those_of_the_whole_call():
    model = Chain([Dense(2, 300), Dense(300, 4)])
    assert flops(om.summary(model, X)) == 2 * 5 * (2 * 300 + 300 * 4) + 1  # and the counter
    assert "FLOPs" not in om.summary(model)


@pytest.mark.parametrize("unroll", [1, 3, True])
def test_flops_count_every_step_of_nested_scans(unroll):
    class Scanned(Chain):
        def __call__(self, x):
            def repeat(x, layer):
                step = om.filter_checkpoint(lambda x, _: (layer(x), None))
                return om.filter_scan(step, x, length=2)

            return om.filter_scan(om.filter_jit(repeat), x, self.layers, unroll=unroll)[0]

    table = om.summary(Scanned(Dense(8, 64, 64)), jax.ShapeDtypeStruct((64,), jnp.float32))
    assert flops(table) == pytest.approx(8 * 2 * 2 * 64 * 64, rel=0.01)
    assert "not known" not in table


def test_flops_say_when_a_loops_length_is_not_known():
    looping = Chain([lambda x: om.filter_while_loop(lambda x: x.sum() < 9, jnp.exp, x)])
    for model in (looping, nn.NeuralODE(Dense(2, 2), autonomous=True)):
        assert "one step of each loop whose length is not known" in om.summary(model, X)


def test_a_call_that_cannot_be_lowered_still_has_a_table():
    primitive = jax.extend.core.Primitive("nowhere")
    primitive.def_abstract_eval(lambda x: x)
    table = om.summary(Chain([Dense(2, 3), primitive.bind]), X)
    assert outputs(table)["layers.0"] == "float32[5, 3]" and "FLOPs: unknown" in table


def test_modules_called_through_pure():
    call = jax.jit(lambda snapshot, x: snapshot(x))

    class Bridged(Chain):
        def __call__(self, x):
            return call(om.pure(self.layers), x)

    model = Bridged(nn.Sequential(Dense(2, 3), Dense(3, 4)))
    model(jnp.ones(X.shape))
    for shown in (model, model, om.pure(model)):
        assert outputs(om.summary(shown, X))["layers.layers.0"] == "float32[5, 3]"
