"""The bytes of a checkpoint: what is written, and what is refused on reading."""

import io
import json
import os
import pickle
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import objmod as om
from tests.models import Box, Gain, Pair, bits, key, plain, refused
from tests.storage.checkpointed import DTYPES, contents, file_of, flip_bit, parts


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def round_trip(path, obj):
    om.save(path, obj)
    return om.load(path, om.filter_eval_shape(lambda: obj))


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_comes_back_bit_for_bit(path, name):
    # Every byte value, so NaNs with payloads, subnormals and negative zeros too.
    codes = np.arange(256) % {"bool": 2, "float4_e2m1fn": 16}.get(name, 256)
    array = codes.astype(np.uint8).view(jnp.dtype(name)).reshape(2, -1)
    with jax.enable_x64():
        loaded = round_trip(path, Box(array)).value
    assert isinstance(loaded, jax.Array)
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    assert np.asarray(loaded).tobytes() == array.tobytes()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_typed_keys_come_back(path, impl):
    one = jax.random.key(7, impl=impl)
    many = jax.random.split(one, (2, 3))
    model = Box([one, many, many[:0], jax.random.PRNGKey(7)])
    assert contents(round_trip(path, model)) == contents(model)


def test_awkward_shapes_and_layouts_come_back(path):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    held = [jnp.bfloat16(1.5), jnp.float8_e4m3fn(2), jnp.asarray(matrix).T, np.zeros((0, 3), bool)]
    tree = {"held": Box(held), "transposed": matrix.T, "strided": matrix[:, ::-2]}
    assert contents(round_trip(path, tree)) == contents(tree)
    om.save(path, {"transposed": matrix.T})
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["transposed"], matrix.T)


def test_the_file_is_plain_safetensors_with_a_version(path):
    om.save(path, Pair(Gain(3), key(7)))
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
        assert json.loads(metadata.pop("objmod.crc32")) == {
            name: f"{zlib.crc32(file.get_tensor(name).tobytes()):08x}"
            for name in ("left.w", "right")
        }
        assert metadata == {
            "objmod.version": "1",
            "objmod.keys": '{"right": "threefry2x32"}',
        }
        assert file.keys() == ["left.w", "right"]
        assert file.get_tensor("left.w") == 3
        assert file.get_tensor("right").tolist() == [0, 7]


def test_float4_is_packed_low_half_first(path):
    om.save(path, Box(np.array([0.5, 6, -0.5, 0], jnp.float4_e2m1fn)))
    header, data = parts(path)
    assert (header["value"]["dtype"], header["value"]["shape"], data) == ("F4", [4], b"\x71\x09")


def test_a_version_1_file_keeps_opening():
    """Never write this file again: it stands for those that users have."""
    tied = om.Shared(np.zeros((2, 3), np.float32))
    small = {
        "half": jnp.bfloat16(0),
        "byte": jnp.zeros(2, jnp.float8_e4m3fn),
        "flag": np.array(False),
    }
    run = {
        "model": Box([tied, tied, small, om.Rng(key()), jax.random.key(0, impl="rbg")]),
        "epoch": jnp.asarray(0),
    }
    om.load(Path(__file__).with_name("version_1.safetensors"), run)
    _, _, small, rng, rbg = run["model"].value
    assert tied.value.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (small["half"], small["byte"].tolist(), small["flag"]) == (1.5, [-2, 0.25], True)
    assert bits(rng()) == bits(om.Rng(key(7))())
    assert plain(rbg).tolist() == [0, 9, 0, 9]
    assert run["epoch"] == 12


@pytest.mark.parametrize(
    ("obj", "phrase"),
    [
        ({"a": np.zeros(2, jnp.int4)}, "a: safetensors has no int4"),
        ({"a": np.zeros(2, np.complex128)}, "a: safetensors has no complex128"),
        ({"a": np.zeros(2, ">f4")}, "a: safetensors has no >f4"),
        ({"a": np.zeros(3, jnp.float4_e2m1fn)}, "even last axis"),
        ({"__metadata__": np.zeros(2)}, "reserves this name"),
    ],
)
def test_what_cannot_be_stored_leaves_the_old_file(path, obj, phrase):
    path.write_bytes(b"old")
    with refused(om.CheckpointError, phrase):
        om.save(path, obj)
    assert path.read_bytes() == b"old"


def test_a_file_cut_at_any_byte_is_refused(path):
    om.save(path, Pair(Gain(1), key(1)))
    whole, model = path.read_bytes(), Pair(Gain(), key())
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with refused(om.CheckpointError, str(path), "cut", keeps=model):
            om.load(path, model, strict=False)


def tensor(dtype="F32", shape=(), size=4):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}


def with_keys(keys, **options):
    return file_of({"__metadata__": {"objmod.keys": keys}, "w": tensor(**options)}, bytes(8))


BAD_FILES = {
    "text": b"These are not the weights.\n",
    "pickle": b"\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00K\x01.",
    "zip": b"PK\x03\x04" + bytes(60),
    "a header of 90 MB": (90_000_000).to_bytes(8, "little") + b"{}",
    "a header of 2**63 bytes": (2**63).to_bytes(8, "little") + b"{}",
    "a tensor of 4 TB": file_of({"w": tensor(shape=[2**40], size=2**42)}, bytes(4)),
    "a shape beyond its bytes": file_of({"w": tensor(shape=[2**40])}, bytes(4)),
    "bytes left over": file_of({"w": tensor()}, bytes(5)),
    "a list for a header": file_of([]),
    "an unknown dtype": file_of({"w": tensor("F33")}, bytes(4)),
    "keys that are no JSON": with_keys("{", dtype="U32", shape=[2], size=8),
    "keys that are a number": with_keys("3", dtype="U32", shape=[2], size=8),
    "keys of no known kind": with_keys('{"w": "dice"}', dtype="U32", shape=[2], size=8),
    "keys of the wrong size": with_keys('{"w": "rbg"}', dtype="U32", shape=[2], size=8),
    "keys nested without end": with_keys("[" * 100_000, dtype="U32", shape=[2], size=8),
    "checksums in a list": file_of({"__metadata__": {"objmod.crc32": "[]"}}),
    "65 axes": file_of({"w": tensor(shape=[1] * 65)}, bytes(4)),
    "no elements, on an axis of 2**63": file_of({"w": tensor(shape=[0, 2**63], size=0)}),
    "keys made of floats": with_keys('{"w": "threefry2x32"}', shape=[2], size=8),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_foreign_or_lying_file_is_refused_without_allocating(path, name):
    path.write_bytes(BAD_FILES[name])
    model = Gain()
    tracemalloc.start()
    with refused(om.CheckpointError, str(path), "not a safetensors file", keeps=model):
        om.load(path, model, convert=dict)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_a_dtype_that_only_safetensors_has_is_refused(path):
    path.write_bytes(file_of({"w": tensor("F6_E2M3", [4], 3)}, bytes(3)))
    with refused(om.CheckpointError, "w as F6_E2M3"):
        om.load(path, Gain())


def test_a_newer_version_is_refused_and_unknown_metadata_is_not(path):
    om.save(path, Gain(1))
    (header, data), model = parts(path), Gain()
    path.write_bytes(file_of(header | {"__metadata__": {"objmod.version": "2"}}, data))
    with refused(om.CheckpointError, "version '2'", "Upgrade", keeps=model):
        om.load(path, model, strict=False)
    header["__metadata__"]["objmod.later"] = "anything"
    path.write_bytes(file_of(header, data))
    assert om.load(path, model).w == 1


def test_any_flipped_bit_in_an_array_is_noticed(path):
    om.save(path, Pair(Gain(1), key(1)))
    model = Pair(Gain(), key())
    for name, size in [("left.w", 4), ("right", 8)]:
        for byte, bit in np.ndindex(size, 8):
            flip_bit(path, name, byte, bit)
            with refused(om.CheckpointError, str(path), name, "checksum", keeps=model):
                om.load(path, model, strict=False)
            flip_bit(path, name, byte, bit)
    assert om.load(path, model).left.w == 1


@pytest.mark.parametrize("byte", [0, 2**20, 2**21 + 2])
@pytest.mark.parametrize("convert", [None, dict, lambda entries: entries])
def test_the_checksum_covers_the_whole_of_a_large_array(path, byte, convert):
    om.save(path, {"a": np.ones(2**21 + 3, np.uint8)})
    target = om.load(path, {"a": np.zeros(2**21 + 3, np.uint8)}, convert=convert)
    assert target["a"].all()
    flip_bit(path, "a", byte)
    with refused(om.CheckpointError, "a does not match its checksum"):
        om.load(path, target, convert=convert)


def test_a_flag_stored_as_255_is_true(path):
    path.write_bytes(file_of({"value": tensor("BOOL", [2], 2)}, b"\xff\x00"))
    assert (~om.load(path, Box(np.zeros(2, bool))).value).tolist() == [False, True]


def test_metadata_is_kept_beside_ours(path):
    given = {"step": "12", "é": "line\nbreak", "format": "pt"}
    given["awkward"] = "".join(map(chr, [*range(256), 0x2028, 0x1F600]))
    om.save(path, Gain(3), metadata=given)
    with safetensors.safe_open(path, "np") as file:
        assert {k: x for k, x in file.metadata().items() if not k.startswith("objmod.")} == given
    assert om.load(path, Gain()).w == 3


@pytest.mark.parametrize(
    ("metadata", "error", "phrase"),
    [
        ({"step": 12}, TypeError, "'step': 12"),
        ({1: "a"}, TypeError, "only strings"),
        ("notes", TypeError, "dict of strings"),
        ({"objmod.version": "2"}, ValueError, "reserved"),
        ({"name": "\ud800"}, om.CheckpointError, "metadata"),
        ({"log": "x" * 17_000_000}, om.CheckpointError, "large metadata"),
    ],
    ids=["value", "key", "string", "reserved", "surrogate", "large"],
)
def test_bad_metadata_leaves_the_old_file(path, metadata, error, phrase):
    path.write_bytes(b"old")
    with refused(error, phrase):
        om.save(path, Gain(), metadata=metadata)
    assert path.read_bytes() == b"old"


def test_a_header_over_the_limit_is_not_parsed(path):
    path.write_bytes((17_000_000).to_bytes(8, "little"))
    os.truncate(path, 17_000_008)
    with refused(om.CheckpointError, "17,000,000 bytes", "limit of 16,001,000"):
        om.load(path, Gain())


def test_a_files_names_cannot_flood_or_control_the_terminal(path):
    names = ["\x1b[2J\n", "x" * 100_000, *map(str, range(2000))]
    path.write_bytes(file_of({name: tensor(shape=[0], size=0) for name in names}))
    with pytest.raises(om.CheckpointError, match="and 1,002 more") as caught:
        om.load(path, Gain())
    assert "\x1b" not in str(caught.value) and len(str(caught.value)) < 50_000


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (zipped(), "safetensors.torch.save_file"),
        (pickle.dumps({"w": 1.0}, protocol=2), "a pickle"),
        (pickle.dumps({"w": 1.0}, protocol=4), "a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 5\n", "git lfs pull"),
        (b"<!DOCTYPE html><html></html>", "a web page"),
        (b'{"n_layer": 6}', ".index.json"),
    ],
    ids=["zip", "pickle 2", "pickle 4", "pointer", "page", "json"],
)
def test_a_file_of_another_format_is_named(path, content, phrase):
    path.write_bytes(content)
    with refused(om.CheckpointError, phrase, "A safetensors file is"):
        om.load(path, Gain())


@pytest.mark.parametrize("length", [0x80, 0x280, ord("{"), ord("<")])
def test_a_header_whose_length_looks_like_a_signature_loads(path, length):
    text = json.dumps({"w": tensor()}, separators=",:").encode().ljust(length)
    path.write_bytes(length.to_bytes(8, "little") + text + np.float32(5).tobytes())
    assert om.load(path, Gain()).w == 5
