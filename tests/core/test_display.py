import collections
import functools
import subprocess
import sys
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope

import objmod as om

KEY = jax.random.key(0)
DENSE = "Dense(weight=Param(float32[2, 3]))"


class Dense(om.Module):
    weight: Any

    def __init__(self):
        self.weight = np.full((2, 3), 77.25, np.float32)


class Box(om.Module):
    item: Any = None

    def method(self):
        pass


class Pair(om.Module):
    left: Any
    right: Any


class Cache(om.Kind):
    pass


def test_a_small_module_is_one_line_without_values():
    assert repr(Dense()) == str(Dense()) == DENSE


def test_a_large_module_is_an_indented_tree_with_equal_neighbours_merged():
    model = Pair([Dense(), Dense(), Dense(), Box(1)], {"a": Dense(), 2: (3, 3), "f": jax.nn.relu})
    assert repr(model).splitlines() == [
        "Pair(",
        f"  left=[3 x {DENSE}, Box(item=1)],",
        f"  right={{'a': {DENSE}, 2: (3, 3), 'f': relu}},",
        ")",
    ]


def test_kinds_are_those_that_filters_see():
    class Kinds(om.Module):
        trained: Any
        counter: Any
        taps: Any
        shared: Any
        target: Any = om.buffer()
        cache: Any = om.field(kind=Cache)

    x = jnp.ones(1)
    model = Kinds(x, jnp.ones(2, int), [x, x], om.Shared(x, kind=Cache), Box(om.Rng(KEY)), Dense())
    om.freeze(model, "taps.1")
    assert repr(model).splitlines()[1:-1] == [
        "  trained=Param(float32[1]),",
        "  counter=Buffer(int32[2]),",
        "  taps=[Param(float32[1]), Frozen(float32[1])],",
        "  shared=Shared(value=Cache(float32[1])),",
        "  target=Box(item=Rng(key=RngState(key<fry>[]))),",
        "  cache=Dense(weight=Cache(float32[2, 3])),",
    ]
    for kind in om.Param, om.Buffer, om.Frozen, om.RngState, Cache:
        assert repr(model).count(f"{kind.__name__}(") == len(om.state(model, kind))


def test_ties_and_cycles_name_the_first_path():
    dense = Dense()
    assert "right=<Dense, tied to left.item>" in repr(Pair(Box(dense), dense))
    root = Pair(Box(), Box(Box()))
    root.left.item = root
    root.right.item.item = root.right
    assert "left=Box(item=<Pair, cycle to the root>)" in repr(root)
    assert "right=Box(item=Box(item=<Box, cycle to right>))" in repr(root)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (lambda: Box().method, "Box(item=None).method"),
        (lambda: functools.partial(max, 1, key=abs), "partial(max, 1, key=abs)"),
        (lambda: collections.OrderedDict(b=1, a=2), "OrderedDict(b=1, a=2)"),
        (lambda: (1,), "(1,)"),
        (lambda: jnp.float32, "float32"),
        (lambda: "a\nb", "'a\\nb'"),
        (lambda: jax.ShapeDtypeStruct((4,), jnp.bfloat16), "Param(bfloat16[4])"),
        (lambda: eqx.nn.PReLU(), "PReLU(negative_slope=Param(float32[]))"),
    ],
)
def test_other_values(value, text):
    assert repr(Box(value())) == f"Box(item={text})"


def test_a_stored_transform_shows_the_module_inside():
    assert DENSE in repr(Box(om.filter_vmap(Box(Dense()).method)))


def test_repr_false_hides_a_field_and_opaque_values_are_not_entered():
    class Private(om.Module):
        secret: Any = om.field(repr=False)
        table: Any = om.field(opaque=True)

    assert repr(Private(Dense(), np.ones(3))) == "Private(table=<opaque ndarray>)"


def test_a_childs_own_repr_is_used_even_in_a_cycle():
    class Loud(Box):
        def __repr__(self):
            return f"!{super().__repr__()}"

    model = Box(Loud())
    assert repr(model) == "Box(item=!Loud(item=None))"
    model.item.item = model
    assert repr(model).startswith("Box(item=!Loud(item=")


def test_a_half_built_module():
    seen = []

    class Slow(Pair):
        def __init__(self):
            self.right = 1
            seen.append(repr(self))
            self.left = 2

    Slow()
    assert seen == ["Slow(left=<unset>, right=1)"]


def test_gradients_and_mapped_leaves():
    model = Pair(jnp.ones(2), jnp.ones(2, int))
    grads = om.filter_grad(lambda m: m.left.sum())(model)
    assert repr(grads) == "Pair(left=Param(float32[2]), right=None)"
    assert repr(jax.tree.map(lambda _: "label", model)) == "Pair(left='label', right='label')"


@pytest.mark.parametrize("transform", [om.filter_jit, om.filter_grad, jax.jit, jax.grad])
def test_inside_a_trace(transform):
    seen = []
    transform(lambda model: seen.append(repr(model)) or 0.0)(Dense())
    assert seen == [DENSE]


def test_inside_a_trace_it_shows_the_writes_so_far_and_the_lanes_shape():
    box, seen = Box(), []

    def lane(model):
        box.item = "set"
        seen.extend([repr(box), repr(model)])

    om.filter_vmap(lane)(Dense())
    assert seen == ["Box(item='set')", "Dense(weight=Param(float32[3]))"]


def test_modules_that_may_not_be_read_there():
    model, seen = Dense(), []
    om.filter_grad(lambda _: seen.append(repr(model)) or 0.0)(model)
    ruled = om.filter_custom_jvp(lambda x: seen.append(repr(model)) or x)
    ruled.defjvp(lambda primals, tangents: (*primals, *tangents))
    ruled(1.0)
    assert seen == ["Dense(weight=<hidden>)", DENSE]


def test_values_that_were_slipped_into_a_list():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    box = Box([])
    box.item.extend([Broken(), box.item, box.item])
    assert repr(box) == "Box(item=[<Broken>, list(...), list(...)])"


def test_long_chains_and_lists_are_cut_short():
    chain = None
    for _ in range(2000):
        chain = Box(chain)
    assert "Box(...)" in repr(chain)
    assert len(repr(chain).splitlines()) < 60
    assert repr(Box(list(range(20_000)))).endswith("    49,\n    ... 19,950 more,\n  ],\n)")
    assert repr(Box([Box() for _ in range(20_000)])) == (
        "Box(item=[1000 x Box(item=None), ... 19,000 more])"
    )


@pytest.mark.filterwarnings("ignore:The chararray class")  # treescope scans NumPy's names
@pytest.mark.filterwarnings("ignore::DeprecationWarning:treescope")  # it lists all of NumPy
def test_treescope_renders_fields_cycles_and_text_as_text():
    class Shown(Pair):
        secret: int = om.field(default=1, repr=False)

    model = Shown(Dense(), Box())
    model.right.item = [model, "<script>x</script>"]
    text = treescope.render_to_text(model)
    assert "left=Dense(\n    weight=" in text and "float32(2, 3)" in text
    assert "cyclic reference" in text and "secret" not in text
    page = treescope.render_to_html(model, compressed=False)
    assert "Dense" in page and "<script>x" not in page


@pytest.mark.full_run
def test_importing_objmod_imports_neither_treescope_nor_rich():
    code = "import sys, objmod; sys.exit(bool({'treescope', 'rich'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
