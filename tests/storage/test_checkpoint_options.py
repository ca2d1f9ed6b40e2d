"""`cast`, `keep`, and the entries that `convert` is given."""

import concurrent.futures
import copy
import itertools
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import objmod as om
from tests.models import Box, Gain, Pair, key, refused
from tests.storage.checkpointed import DTYPES, Classifier, contents, flip_bit


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("convert", [None, dict, lambda entries: jax.device_put(dict(entries))])
def test_cast_rounds_as_jax_does(path, convert):
    values = np.array([0.1, -3.3e20, 1e-45, np.inf, np.nan], np.float32)
    om.save(path, Box(values))
    model = om.load(path, Box(jax.ShapeDtypeStruct((5,), jnp.bfloat16)), convert=convert, cast=True)
    assert contents(model) == contents(Box(jnp.asarray(values).astype(jnp.bfloat16)))


def test_cast_takes_64_bits_from_a_file_without_x64(path):
    om.save(path, {"left": np.array(0.1), "right": np.array(7)})
    model = om.load(path, Pair(jnp.zeros(()), jnp.zeros((), int)), cast=True)
    assert contents(model) == contents(Pair(jnp.float32(0.1), jnp.int32(7)))


def test_cast_works_between_any_real_dtypes(path):
    real = [jnp.dtype(name) for name in DTYPES if name != "complex64"]
    pairs = {f"{a}-{b}": (a, b) for a, b in itertools.product(real, real) if "float4" not in b.name}
    om.save(path, {name: np.ones(2, a) for name, (a, _) in pairs.items()})
    target = om.load(path, {name: np.full(2, 2, b) for name, (_, b) in pairs.items()}, cast=True)
    assert contents(target) == contents({name: np.ones(2, b) for name, (_, b) in pairs.items()})


@pytest.mark.parametrize(
    ("value", "dtype", "phrase"),
    [
        (np.int64(2**32 + 1), np.int32, "value 4294967297"),
        (np.int32(-1), np.uint32, "value -1"),
        (np.float32(0.5), np.int32, "value 0.5"),
        (np.float32("nan"), np.int32, "value nan"),
        (np.int32(2), bool, "value 2"),
        (np.float32(70000), np.float16, "value 70000"),
        (np.float32(1000), jnp.float8_e4m3fn, "value 1000"),
        (np.float32(1000), jnp.float4_e2m1fn, "the file has float32"),
        (np.complex64(1j), np.float32, "the file has complex64"),
    ],
)
def test_cast_never_wraps_truncates_or_overflows(path, value, dtype, phrase):
    om.save(path, {"first": np.ones(3), "second": value})
    target = {"first": np.zeros(3), "second": np.zeros((), dtype)}
    with refused(om.CheckpointError, "second", phrase, keeps=target):
        om.load(path, target, cast=True)


def test_cast_changes_neither_shapes_nor_keys(path):
    om.save(path, Pair(jnp.ones(2), key()))
    with refused(om.CheckpointError, "left: the file has", "right: the file has"):
        om.load(path, Pair(jnp.ones(3), jnp.uint32(0)), cast=True)


def test_keep_spares_what_the_file_lacks_and_loads_what_it_has(path):
    saved, target = Classifier(seed=1), Classifier()
    om.save(path, om.state(saved, om.Not((om.RngState, "head.bias"))))
    with refused(om.CheckpointError, "head.bias: missing", keeps=target):
        om.load(path, target, keep=om.RngState)
    kept = om.state(target, (om.RngState, "head.bias"))
    om.load(path, target, keep=(om.RngState, "head.*"))
    assert contents(target) == contents(saved) | contents(kept)


def test_keep_excuses_nothing_else(path):
    om.save(path, Pair(Gain(), jnp.ones(2)))
    with refused(om.CheckpointError, "right: the file has"):
        om.load(path, Pair(Gain(), jnp.ones(3)), keep="right")
    with refused(om.CheckpointError, "right: unexpected"):
        om.load(path, Pair(Gain()), keep=...)
    with refused(TypeError, "not a filter"):
        om.load(path, Pair(Gain()), keep=["right"])


@pytest.mark.parametrize("strict", [True, False])
def test_an_abstract_array_cannot_be_kept(path, strict):
    om.save(path, Pair(Gain()))
    target = om.filter_eval_shape(lambda: Pair(Gain(), Gain()))
    with refused(om.CheckpointError, "right.w", "abstract", keeps=target):
        om.load(path, target, keep="right.*", strict=strict)


def test_an_entry_that_convert_does_not_look_up_is_not_read(path):
    om.save(path, {"model": Gain(3), "other": Gain(4)})
    flip_bit(path, "other.w")

    def convert(entries):
        assert "other.w" in entries and len(entries) == len(list(entries.keys())) == 2
        entries["w"] = entries.pop("model.w")
        entries = entries | {}
        del entries["other.w"]
        return entries

    assert om.load(path, Gain(), convert=convert).w == 3


def edit_by_index(entries):
    entries["a"][0] = 9
    entries["b"], entries["c"]
    return entries


def edit_in_a_loop(entries):
    for array in entries.values():
        array *= 2
    return dict(entries)


def edit_a_view_later(entries):
    view = entries["a"][::-1][:1]
    entries["b"], entries["c"]
    view += 5
    del view
    entries["b"]
    return {**entries}


def edit_through_a_copy(entries):
    other = entries.copy()
    other["b"].fill(7)
    del other["a"]
    return entries


def use_the_other_methods(entries):
    name, last = entries.popitem()
    entries.update({name: last + entries.get("a") + entries.setdefault("b", None)})
    entries |= {"a": entries.get("absent", last)}
    assert isinstance(entries, dict) and list(reversed(entries)) == list(entries)[::-1]
    return entries


def read_in_threads(entries):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        return dict(zip("cba", pool.map(entries.get, "abc"), strict=True))


@pytest.mark.parametrize(
    "convert",
    [
        *(edit_by_index, edit_in_a_loop, edit_a_view_later, edit_through_a_copy),
        *(use_the_other_methods, read_in_threads, copy.copy, copy.deepcopy),
        lambda entries: {"a": None} | entries,
        lambda entries: entries | {"a": entries["b"]},
        lambda entries: (lambda **named: named)(**entries),
        lambda entries: jax.tree.map(np.negative, entries),
        lambda entries: pickle.loads(pickle.dumps(entries)),
    ],
)
def test_entries_behave_as_a_plain_dict_of_arrays(path, convert):
    def arrays(scale=1):
        return {name: np.arange(i, i + 3) * scale for i, name in enumerate("abc")}

    om.save(path, arrays())
    assert contents(om.load(path, arrays(0), convert=convert)) == contents(convert(arrays()))


def test_entries_can_be_read_after_the_load_and_the_file_closes_with_them(path):
    def is_open():
        return str(path) in [file.path for file in psutil.Process().open_files()]

    om.save(path, {"w": np.float32(3), "step": np.int32(4)})
    kept = []
    om.load(path, Gain(), convert=lambda entries: kept.append(entries) or {"w": entries["w"]})
    assert is_open()
    assert kept.pop()["step"] == 4
    assert not is_open()


@pytest.mark.parametrize(
    "convert",
    [
        lambda entries: entries,
        lambda entries: {name: x.T for name, x in entries.items()},
        lambda entries: {name: x * 2 for name, x in entries.items()},
    ],
)
def test_converting_entry_by_entry_holds_the_model_and_two_arrays(path, convert):
    size = 2**22
    om.save(path, Box([np.ones((1024, 1024), np.float32)] * 6))
    model = Box([jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 6)
    tracemalloc.start()
    om.load(path, model, convert=convert)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 6 * size <= peak < 8 * size
