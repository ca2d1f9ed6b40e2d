"""What a path may stand for: a file, a folder, an index or a list, and what it may not."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import objmod as om
from tests.models import Gain, Pair, refused

INDEX = "model.safetensors.index.json"
WEIGHT_MAP = {"left.w": "one.safetensors", "right.w": "two.safetensors"}


def write_shard(path, name, value):
    safetensors.numpy.save_file({name: np.array(value, np.float32)}, path)


def write_index(folder, weight_map, name=INDEX):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    write_shard(folder / "one.safetensors", "left.w", 5)
    write_shard(folder / "two.safetensors", "right.w", 6)
    write_index(folder, WEIGHT_MAP)
    return folder


def loaded(path):
    model = om.load(path, Pair(Gain(), Gain()))
    return model.left.w, model.right.w


def assert_refused(path, *phrases):
    """It must not be taken for an absent checkpoint, or a run would start again and replace it."""
    model = Pair(Gain(), Gain())
    with refused(om.CheckpointError, *phrases, keeps=model):
        try:
            om.load(path, model, strict=False)
        except FileNotFoundError:
            pytest.fail("taken for absent")


def test_a_folder_an_index_and_a_list_load_alike(folder, monkeypatch):
    files = [folder / "two.safetensors", str(folder / "one.safetensors")]
    for path in (folder, f"{folder}/", folder / INDEX, files, folder.glob("*.safetensors")):
        assert loaded(path) == (5, 6)
    monkeypatch.chdir(folder)
    assert loaded(INDEX) == loaded(".") == (5, 6)


def test_an_index_decides_which_files_of_a_folder_count(folder):
    write_shard(folder / "consolidated.safetensors", "left.w", 0)
    write_index(folder, {"left.w": "pytorch_model-1.bin"}, "pytorch_model.bin.index.json")
    assert loaded(folder) == (5, 6)


def test_a_folder_without_an_index_is_all_of_its_safetensors_files(folder):
    (folder / INDEX).rename(folder / "config.json")
    (folder / "._one.safetensors").write_bytes(b"what macOS leaves")
    assert loaded(folder) == (5, 6)


def test_shards_may_be_links_as_in_a_download_cache_or_in_a_subfolder(folder):
    (folder / "one.safetensors").rename(folder.parent / "blob")
    (folder / "one.safetensors").symlink_to("../blob")
    (folder / "sub").mkdir()
    (folder / "two.safetensors").rename(folder / "sub/two.safetensors")
    write_index(folder, WEIGHT_MAP | {"right.w": "./sub/two.safetensors"})
    assert loaded(folder) == (5, 6)


@pytest.mark.parametrize(
    "name",
    ["../outside", "{parent}/outside", "sub/../../outside", "..\\outside", "C:x", "up/outside"],
)
def test_a_name_that_leaves_the_folder_is_refused(folder, name):
    write_shard(folder.parent / "outside", "right.w", 6)
    (folder / "up").symlink_to("..")
    write_index(folder, WEIGHT_MAP | {"right.w": name.format(parent=folder.parent)})
    assert_refused(folder, "outside its folder")


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", "{}", '{"weight_map": []}', '{"weight_map": {}}', "[" * 100_000]
    + [json.dumps({"weight_map": {"left.w": name}}) for name in (1, None, "", "a\0", "\ud800")],
    ids=lambda text: text[:40],
)
def test_a_bad_index_is_refused(folder, text):
    (folder / INDEX).write_text(text)
    assert_refused(folder / INDEX, INDEX, "not an index")


def test_an_index_over_the_limit_is_not_parsed(folder):
    os.truncate(folder / INDEX, 17_000_000)
    assert_refused(folder, "over the limit")


def test_a_missing_shard_is_damage_and_a_missing_checkpoint_is_not(folder):
    (folder / "two.safetensors").unlink()
    for path in (folder, folder / INDEX, [folder / name for name in WEIGHT_MAP.values()]):
        assert_refused(path, "two.safetensors", "incomplete")
    for path in (folder / "other", folder / "other.index.json", [folder / "a", folder / "b"]):
        with pytest.raises(FileNotFoundError):
            loaded(path)


def test_an_index_must_agree_with_its_shards(folder):
    write_index(folder, {"left.w": "two.safetensors", "right.w": "one.safetensors"})
    assert_refused(folder, "two.safetensors lacks left.w")


def test_what_could_mean_two_checkpoints_is_refused(folder):
    write_shard(folder / "model.safetensors", "left.w", 7)
    assert_refused(folder, "both model.safetensors and")
    write_index(folder, WEIGHT_MAP, "ema.safetensors.index.json")
    assert_refused(folder, "several indexes")
    for index in folder.glob("*.json"):
        index.unlink()
    assert_refused(folder, "left.w is in both", "model.safetensors", "one.safetensors")


def test_what_holds_no_checkpoint_is_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert_refused(tmp_path, "no *.safetensors", "pytorch_model.bin")
    assert_refused([], "empty list")
    assert_refused("a\0b", "null character")
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file")


@pytest.mark.parametrize("call", [om.save, om.load])
@pytest.mark.parametrize("url", ["gs://bucket/x", Path("s3://bucket/x")])
def test_a_url_is_refused(tmp_path, monkeypatch, call, url):
    monkeypatch.chdir(tmp_path)
    with refused(om.CheckpointError, "URL", "Orbax"):
        call(url, Gain())
    assert os.listdir() == []


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    om.save("~/x", Gain(3))
    assert os.listdir() == ["home"]
    assert om.load(Path("~/x"), Gain()).w == om.load(["home/x"], Gain()).w == 3


@contextlib.contextmanager
def without_permission(path):
    user, mode = os.geteuid(), path.stat().st_mode
    path.chmod(0)
    os.seteuid(user or 65534)  # permissions do not bind root
    try:
        yield
    finally:
        os.seteuid(user)
        path.chmod(mode)


def test_a_lack_of_permission_is_given_as_the_cause(tmp_path):
    om.save(path := tmp_path / "model.safetensors", model := Gain(3))
    with refused(om.CheckpointError, "Permission denied", "permission to write"):  # noqa: SIM117
        with without_permission(tmp_path):
            om.save(path, model)
    with refused(om.CheckpointError, "permission to read"), without_permission(path):
        om.load(path, model)
    assert os.listdir(tmp_path) == [path.name]


def test_a_file_in_the_place_of_a_folder_is_given_as_the_cause(tmp_path):
    (tmp_path / "runs").touch()
    for path in ("runs/last", "runs/first/last"):
        with refused(om.CheckpointError, "A file stands where a folder should be"):
            om.save(tmp_path / path, Gain())


def test_a_variant_loads_by_its_index_or_where_the_plain_weights_are_absent(folder):
    variant = "model.safetensors.index.fp16.json"
    write_shard(folder / "one.fp16.safetensors", "left.w", 7)
    write_index(folder, WEIGHT_MAP | {"left.w": "one.fp16.safetensors"}, variant)
    assert (loaded(folder), loaded(folder / variant)) == ((5, 6), (7, 6))
    (folder / INDEX).unlink()
    assert loaded(folder) == (7, 6)
    om.save(folder / "model.safetensors", Pair(Gain(8), Gain(9)))
    assert loaded(folder) == (8, 9)


def test_the_indexes_of_other_frameworks_are_passed_over(folder):
    (folder / INDEX).unlink()
    for name in "flax_model.msgpack", "tf_model.h5", "pytorch_model.bin":
        for ending in "index.json", "index.fp16.json", "fp16.index.json":
            write_index(folder, {"left.w": name}, f"{name}.{ending}")
    assert loaded(folder) == (5, 6)
