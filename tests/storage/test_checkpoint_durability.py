"""Whatever befalls a save, the path holds the old file or the new one, whole."""

import concurrent.futures
import os
import resource
import signal
import stat
import time

import numpy as np
import pytest

import objmod as om
from tests.models import Gain, refused
from tests.storage.checkpointed import start_python

SIZE = 2**19


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def generation(number):
    return {name: np.full(SIZE, number, np.int32) for name in "ab"}


def generation_in(path):
    (number,) = np.unique(list(om.load(path, generation(-1)).values()))
    return number


# Imports once, and forks the savers. Some kill themselves just before their nth call to the
# operating system; the others save over and over until they are killed.
SAVERS = """
import itertools, os, signal, sys, time
import objmod as om
from tests.storage.test_checkpoint_durability import generation

def die_before(step):
    calls = itertools.count()
    def hook(event, _):
        if event.startswith(("os.", "open", "shutil.")) and next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

def save_in_child(path, step=None, seconds=None):
    om.save(path, generation(0))
    if (pid := os.fork()) == 0:
        if seconds is None:
            die_before(step)
        for number in itertools.count(1) if seconds else [1]:
            om.save(path, generation(number))
        os._exit(0)
    if seconds:
        while len(os.listdir(os.path.dirname(path))) < 2:  # until a save is under way
            time.sleep(0.0001)
        time.sleep(seconds)
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    print(path, status, flush=True)
    return status

for step in itertools.count():
    if save_in_child(f"{sys.argv[1]}/step/{step}/model", step=step) != -signal.SIGKILL:
        break
for moment in range(1, 21):
    save_in_child(f"{sys.argv[1]}/time/{moment}/model", seconds=moment * 0.001)
"""


@pytest.mark.full_run
def test_real_processes_killed_at_every_step_and_in_mid_write(tmp_path):
    with start_python(SAVERS, tmp_path) as savers:
        reports = [line.rsplit(maxsplit=1) for line in savers.stdout]
    assert savers.returncode == 0
    stepped, timed = reports[:-20], reports[-20:]
    assert [int(status) for _, status in stepped] == [-signal.SIGKILL] * (len(stepped) - 1) + [0]
    found = [generation_in(path) for path, _ in stepped]
    assert found == sorted(found)
    assert (found[0], found[-2]) == (0, 1)
    for path, status in timed:
        assert int(status) == -signal.SIGKILL
        assert generation_in(path) >= 0
    assert list(tmp_path.glob("time/*/.objmod-partial-*")), "no kill came during a save"


def test_a_write_that_runs_out_of_room_keeps_the_old_file(path):
    om.save(path, generation(0))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with refused(om.CheckpointError, str(path), "Free some space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 * SIZE, limits[1]))
        try:
            om.save(path, generation(1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert generation_in(path) == 0
    assert os.listdir(path.parent) == [path.name]


def test_the_data_is_flushed_before_the_rename_and_the_folders_after(tmp_path, monkeypatch):
    path, flushed, fsync = tmp_path / "new" / "model", [], os.fsync

    def recording_fsync(descriptor):
        flushed.append((os.fstat(descriptor).st_ino, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    om.save(path, Gain())
    file, folder, parent = (x.stat().st_ino for x in (path, path.parent, tmp_path))
    assert flushed == [(file, False), (folder, True), (parent, True)]


def test_a_failed_flush_keeps_the_old_file(path, monkeypatch):
    def failing_fsync(_):
        raise OSError(28, "No space left on device")

    om.save(path, generation(0))
    monkeypatch.setattr(os, "fsync", failing_fsync)
    with refused(om.CheckpointError, "No space left"):
        om.save(path, generation(1))
    assert generation_in(path) == 0


def test_savers_and_loaders_of_one_path_do_not_disturb_each_other(path):
    def save_and_load(number):
        om.save(path, generation(number))
        return generation_in(path)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(12))) <= set(range(12))
    assert os.listdir(path.parent) == [path.name]


def test_only_long_abandoned_drafts_are_removed(path):
    long_ago = (time.time() - 7200,) * 2
    for name in (".objmod-partial-dead", ".objmod-partial-slow", "other"):
        draft = path.parent / name / "draft"
        draft.parent.mkdir()
        draft.touch()
        for old in [draft.parent] if "slow" in name else [draft, draft.parent]:
            os.utime(old, long_ago)
    om.save(path, Gain())
    assert sorted(os.listdir(path.parent)) == [".objmod-partial-slow", path.name, "other"]


def test_a_new_file_gets_the_usual_mode_and_an_old_one_keeps_its_own(path):
    usual = path.with_name("usual")
    usual.touch()
    om.save(path, Gain())
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    om.save(path, Gain())
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_link_is_followed(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    om.save(link, Gain(4))
    assert link.is_symlink()
    assert om.load(path, Gain()).w == 4


def test_a_folder_is_not_replaced(tmp_path):
    with refused(om.CheckpointError, "not a regular file"):
        om.save(tmp_path, Gain())
    assert tmp_path.is_dir()
