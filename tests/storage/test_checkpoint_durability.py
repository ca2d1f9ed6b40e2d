"""Whatever befalls a save, the path holds the old file or the new one, whole."""

import concurrent.futures
import errno
import fcntl
import os
import resource
import signal
import stat
import sys
import threading
import time
import tracemalloc

import jax
import numpy as np
import psutil
import pytest
import safetensors.numpy

import objmod as om
from tests.models import Box, Gain, refused
from tests.storage.checkpointed import SIZE, flip_bit, generation, start_python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def generation_in(path):
    (number,) = np.unique(list(om.load(path, generation(-1)).values()))
    return number


# Imports once, and forks the savers. Some kill themselves just before their nth call to the
# operating system; the others save over and over until they are killed.
SAVERS = """
import itertools, os, signal, sys, time
import objmod as om
from tests.storage.checkpointed import generation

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


def failing(code, is_for=lambda *_: True, otherwise=None):
    def call(*args, **options):
        if is_for(*args):
            raise OSError(code, os.strerror(code))
        return otherwise(*args, **options)

    return call


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def test_a_mount_may_refuse_modes_and_the_flush_of_a_folder(path, monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(os, "chmod", failing(errno.EPERM))
    monkeypatch.setattr(os, "fdatasync", failing(errno.ENOSYS), raising=False)
    for number, code in enumerate([errno.EINVAL, errno.ENOTSUP, errno.EACCES]):
        monkeypatch.setattr(os, "fsync", failing(code, is_folder, fsync))
        om.save(path, Gain(number))
        assert om.load(path, Gain(-1)).w == number
    assert os.listdir(path.parent) == [path.name]
    monkeypatch.setattr(os, "fsync", failing(errno.EIO, is_folder, fsync))
    with refused(om.CheckpointError, "Input/output error"):
        om.save(path, Gain())


def test_macos_is_asked_to_empty_the_drives_cache(path, monkeypatch):
    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, what: asked.append((what, is_folder(fd))))
    om.save(path, Gain())
    assert asked == [(51, False), (51, True)]


@pytest.mark.parametrize(
    ("code", "phrase"),
    [(112, "Free some space"), (5, "Get permission"), (32, "Close the"), (28, "Pass the path")],
)
def test_windows_numbers_its_errors_in_its_own_way(path, monkeypatch, code, phrase):
    def fail(*_):
        raise safetensors.SafetensorError(f"Error while serializing: I/O error (os error {code})")

    model = Gain()
    monkeypatch.setattr(safetensors, "serialize_file", fail)
    monkeypatch.setattr(sys, "platform", "win32")
    with refused(om.CheckpointError, phrase):
        om.save(path, model)


def test_a_save_leaves_no_host_copy_on_the_arrays(path):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices()[:2])
    model = om.shard(Box(np.arange(SIZE, dtype=np.float32)), mesh, {...: jax.P("x")})
    tracemalloc.start()
    om.save(path, model)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < SIZE
    np.testing.assert_array_equal(om.load(path, Box(np.zeros(SIZE, np.float32))).value, model.value)


@pytest.mark.parametrize("fault", ["misfit", "checksum", "convert", "second file"])
def test_a_failed_load_closes_its_files(path, fault):
    om.save(path, Gain())
    if fault == "checksum":
        flip_bit(path, "w")
    options = {"convert": lambda entries: entries["absent"]} if fault == "convert" else {}
    files = [path, __file__] if fault == "second file" else path
    with pytest.raises((om.CheckpointError, KeyError)) as caught:
        om.load(files, Gain([1, 2] if fault == "misfit" else 1), **options)
    assert caught.tb is not None  # which holds every frame of the call, as a notebook does
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize("spare", [0, 1])
def test_running_out_of_descriptors_is_not_called_damage(path, spare):
    om.save(path, model := Gain())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = [os.open(os.devnull, os.O_RDONLY) for _ in range(2)]
    for descriptor in free:
        os.close(descriptor)
    with refused(om.CheckpointError, "ran out of file descriptors", "ulimit"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (free[spare], limits[1]))
        try:
            om.load(path, model)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("error", [MemoryError(), OSError("Cannot allocate memory (os error 12)")])
def test_nor_is_running_out_of_memory(path, monkeypatch, error):
    def fail(*_, **__):
        raise error

    om.save(path, Gain())
    monkeypatch.setattr(safetensors, "safe_open", fail)
    with refused(om.CheckpointError, "ran out of memory"):
        om.load(path, Gain())


def test_a_save_holds_one_step_of_a_thread_that_trains_and_donates(path):
    model, done = Box([np.zeros(4096, np.int32)] * 8), threading.Event()

    @om.filter_jit(donate=True)
    def step():
        model.value = [array + 1 for array in model.value]

    def train():
        while not done.is_set():
            step()

    step()
    steps = set()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            while len(steps) < 10 and not training.done():
                om.save(path, model)
                (number,) = np.unique([*safetensors.numpy.load_file(path).values()])
                steps.add(number)
        finally:
            done.set()
    training.result()
