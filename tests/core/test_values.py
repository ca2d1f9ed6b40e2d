"""What fields hold."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Pair, Total, assert_same, f32, key, refused


class Point(NamedTuple):
    x: Any
    y: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    x: Any
    y: Any
    name: str = dataclasses.field(default="record", metadata={"static": True})


class EquinoxPair(eqx.Module):
    x: Any
    y: Any


CONTAINERS = {
    "list": (lambda a, b: [a, b], lambda c: c),
    "tuple": (lambda a, b: (a, b), lambda c: c),
    "dict": (lambda a, b: {"z": a, "a": b}, dict.values),
    "mixed keys": (lambda a, b: {1: a, ("a", 2): b}, dict.values),
    "OrderedDict": (lambda a, b: collections.OrderedDict(z=a, a=b), lambda c: c.values()),
    "defaultdict": (lambda a, b: collections.defaultdict(list, z=a, a=b), lambda c: c.values()),
    "namedtuple": (Point, lambda c: c),
    "registered dataclass": (Record, lambda c: (c.x, c.y)),
    "equinox": (EquinoxPair, lambda c: (c.x, c.y)),
    "nested": (lambda a, b: {"k": [(a, None), {"j": b}]}, lambda c: (c["k"][0][0], c["k"][1]["j"])),
}
ROUND_TRIPS = {
    "assignment": lambda box: box,
    "merge": lambda box: om.merge(*om.split(box)),
    "tree.map": lambda box: jax.tree.map(lambda x: x, box),
    "filter_jit": om.filter_jit(om.clone),
}


@pytest.mark.parametrize("trip", ROUND_TRIPS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_keep_their_type_order_and_contents(container, trip):
    make, items = CONTAINERS[container]
    value = make(f32(1), Gain(2))
    box = ROUND_TRIPS[trip](Box(value))
    array, gain = items(box.value)
    assert type(box.value) is type(value)
    assert (array, gain.w) == (1, 2)


@pytest.mark.parametrize("container", CONTAINERS)
def test_writes_reach_a_module_in_any_container(container):
    make, items = CONTAINERS[container]
    counter = Counter()
    box = Box(make(f32(3), counter))

    @om.filter_jit
    def call():
        x, layer = items(box.value)
        return layer(x)

    assert [call(), call()] == [6, 6]
    assert counter.calls == 2


def test_a_registered_mutable_container_is_edited_in_place_under_jit():
    box = Box(Record(f32(1), collections.defaultdict(int)))

    @om.filter_jit
    def step():
        box.value.x += 1
        box.value.y["seen"] += box.value.x

    for _ in range(3):
        step()
    assert (box.value.x, box.value.y["seen"]) == (4, 9)


def test_fields_hold_bare_arrays():
    array = f32(1)
    assert Box(array).value is array


def test_assignment_copies_lists_and_dicts_but_not_modules():
    gain = Gain()
    inner = [gain]
    given = {"a": inner, "b": (inner,)}
    box = Box(given)
    inner.append(1)
    given["c"] = 2
    assert box.value == {"a": [gain], "b": ([gain],)}


def test_two_fields_never_share_a_list():
    pair = Pair([1])
    pair.right = pair.left
    pair.left.append(2)
    assert pair.right == [1]


def test_edits_in_place_are_mutations():
    box = Box({"xs": []})
    box.value["xs"].append(f32(1))
    box.value["ys"] = Gain()
    box.value["xs"] += [f32(2)]
    assert list(om.state(box)) == ["value.xs.0", "value.xs.1", "value.ys.w"]


def test_numpy_arrays_become_jax_arrays_of_their_own():
    source = np.ones(64, np.float32)
    box = Box([source, {"a": source}])
    source[:] = 5
    for array in (box.value[0], box.value[1]["a"]):
        assert isinstance(array, jax.Array)
        assert array.sum() == 64


def test_a_numpy_array_appended_in_place_is_state():
    box = Box([])
    box.value.append(np.ones((), np.float32))
    read = om.filter_jit(lambda: box.value[0] * 2)
    assert [read(), read()] == [2, 2]
    box.value[0] = np.full((), 3, np.float32)
    assert read() == 6
    assert list(om.state(box, om.Param)) == ["value.0"]


def weak():
    return jnp.asarray(1.0)


WAYS_IN = {
    "constructor": lambda: Box(weak()),
    "container": lambda: Box([{"a": weak()}]),
    "number": lambda: Total(1.0),
    "Shared": lambda: om.Shared(1.0),
    "merge": lambda: om.merge(om.split(Gain())[0], {"w": weak()}),
    "filter_jit": lambda: om.filter_jit(Box)(weak()),
    "filter_vmap": lambda: om.filter_vmap(Box)(jnp.full(2, 1.0)),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_no_stored_array_is_weakly_typed(way):
    (array,) = om.state(WAYS_IN[way]()).values()
    assert not array.weak_type


def test_a_float32_buffer_reset_with_zero_still_counts_bfloat16_ones():
    total = Total(f32(5))
    total.total = 0.0
    one = jnp.ones((), jnp.bfloat16)
    for _ in range(300):
        total(one)
    assert total.total == 300


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8, jnp.uint32, jnp.complex64, jnp.bool_])
def test_a_number_takes_the_dtype_of_a_field_with_a_kind(dtype):
    total = Total(jnp.zeros((), dtype))
    total.total = 1
    assert (total.total.dtype, total.total) == (dtype, 1)


@pytest.mark.parametrize(("dtype", "number"), [(jnp.int32, 0.5), (jnp.int8, 300), (float, 1j)])
def test_a_number_that_the_dtype_cannot_hold_is_refused(dtype, number):
    total = Total(jnp.zeros((), dtype))
    with refused(om.ObjmodError, "Total.total", str(number), "jnp.asarray", keeps=total):
        total.total = number


def test_a_number_in_a_field_without_a_kind_is_static():
    box = Box(f32(1))
    box.value = 1.0
    assert type(box.value) is float
    assert om.state(box) == {}


def test_x64_arrays_keep_their_precision():
    with jax.enable_x64():
        total = Total(np.array(1.0))
        om.filter_scan(lambda _, x: (None, total(x)), None, np.full(2, 1e-12))
        assert total.total.dtype == jnp.float64
        assert float(total.total) == 1.0 + 1e-12 + 1e-12


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_scalar_and_empty_arrays_are_state(shape):
    box = Box(jnp.zeros(shape))
    assert_same(om.filter_jit(om.clone)(box), box)


STORED_CALLS = {
    "bound method": lambda counter: counter.__call__,
    "partial": lambda counter: functools.partial(Counter.__call__, counter),
    "partial by keyword": lambda counter: functools.partial(lambda x, m: m(x), m=counter),
    "partial of a module": functools.partial,
    "jax Partial": lambda counter: jax.tree_util.Partial(Counter.__call__, counter),
    "eqx Partial": lambda counter: eqx.Partial(Counter.__call__, counter),
    "filter_jit": om.filter_jit,
    "filter_checkpoint of a method": lambda counter: om.filter_checkpoint(counter.__call__),
}


@pytest.mark.parametrize("how", STORED_CALLS)
def test_methods_partials_and_transforms_of_a_module_are_looked_into(how):
    counter = Counter(2)
    box = Box(STORED_CALLS[how](counter))
    assert [module for _, module in om.modules(box, Counter)] == [counter]
    gradient = om.filter_grad(lambda box: box.value(f32(3)))(box)
    assert list(om.state(gradient).values()) == [3]
    assert om.clone(box).value(f32(3)) == 6
    assert counter.calls == 1
    counter.w = f32(5)
    assert box.value(f32(3)) == 15


def test_a_stored_jax_partial_of_a_bound_method_does_not_hide_parameters():
    try:
        box = Box(jax.tree_util.Partial(Gain().__call__))
    except om.ObjmodError:
        return
    assert len(om.state(box)) == 1


def test_a_module_may_store_a_transform_of_its_own_method():
    class Cached(Counter):
        fast: Any

        def __init__(self):
            super().__init__()
            self.fast = om.filter_jit(self.__call__)

    original = Cached()
    copy = om.clone(original)
    copy.w = f32(5)
    assert [original.fast(f32(1)), copy.fast(f32(1)), copy.fast(f32(1))] == [2, 5, 5]
    assert (original.calls, copy.calls) == (1, 2)


HIDING = {
    "lambda": lambda layer: lambda x: layer(x),
    "default": lambda layer: lambda x, layer=layer: layer(x),
    "method in a closure": lambda layer: (lambda f: lambda x: f(x))(layer.__call__),
    "list in a closure": lambda layer: (lambda layers: lambda x: layers[0](x))([layer]),
    "jax.vmap": jax.vmap,
    "jax.grad": jax.grad,
    "jax.checkpoint": lambda layer: jax.checkpoint(layer.__call__),
    "jax.jit": lambda layer: jax.jit(layer.__call__),
    "filter_jit of a lambda": lambda layer: om.filter_jit(lambda x: layer(x)),
    "partial of a lambda": lambda layer: functools.partial(lambda x: layer(x)),
    "jax Partial of a lambda": lambda layer: jax.tree_util.Partial(lambda x: layer(x)),
    "in a list": lambda layer: [lambda x: layer(x)],
    "eqx.nn.Lambda": lambda layer: eqx.nn.Lambda(lambda x: layer(x)),
}


@pytest.mark.parametrize("how", HIDING)
def test_a_function_that_closes_over_a_module_is_refused(how):
    box, function = Box(), HIDING[how](Gain())
    with refused(om.ObjmodError, "Box.value", "closes over a module", "bound method", keeps=box):
        box.value = function


def test_a_hiding_function_appended_in_place_is_refused_by_the_next_call():
    box, gain = Box([]), Gain()
    box.value.append(lambda x: gain(x))
    with refused(om.ObjmodError, "Box.value", "closes over a module"):
        om.state(box)


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with refused(om.ObjmodError, "Box.value", "itself"):
        Box(loop)


def test_an_equinox_layer_is_trained_and_switched_with_its_parent():
    pair = Pair(eqx.nn.Linear(1, 1, key=key()), [eqx.nn.Dropout()])
    assert list(om.state(pair, om.Param)) == ["left.weight", "left.bias"]
    assert pair.eval().right[0].inference
    assert not pair.train().right[0].inference


def test_a_layer_that_a_constructor_adds_to_the_original_of_a_list_is_not_lost_in_silence():
    class Tower(om.Module):
        trunk: list
        whole: list | None = None

        def __init__(self, is_kept):
            self.trunk = layers = [Gain(1)]
            layers.append(Gain(2))
            if is_kept:
                self.whole = layers

    with refused(om.ObjmodError, "Tower.trunk", "lacks the Gain", "edit self.trunk"):
        Tower(is_kept=False)
    assert list(om.state(Tower(is_kept=True))) == ["trunk.0.w", "whole.1.w"]
