"""Saving and loading a model of 1 GB, against safetensors' own calls for JAX.

The files go to the system's temporary folder; set TMPDIR to measure another disk. Loads read from
the page cache.

Memory is also measured for a GPT-2 in shards, with random weights under transformers' names. For
shards that transformers itself wrote, run `python -m benchmarks.checkpoint FOLDER`.
"""

import concurrent.futures
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import safetensors.flax
import safetensors.numpy

import objmod as om
from benchmarks.timing import Job, report, seconds_per_call
from objmod import nn

WIDTH, DEPTH = 2048, 60
ROUNDS = 10
DEVICES = 4


def build() -> nn.Sequential:
    return nn.Sequential(*[nn.Linear(WIDTH, WIDTH, key=jax.random.key(i)) for i in range(DEPTH)])


def ratio_of_medians(ours: Job, theirs: Job) -> float:
    """Not a median of ratios: the system stalls so many calls that most pairs would hold one."""
    jax.block_until_ready((ours(), theirs()))
    times: dict[Job, list[float]] = {ours: [], theirs: []}
    for job in [ours, theirs, theirs, ours] * ROUNDS:  # a call reuses the pages that the last freed
        times[job].append(seconds_per_call(job, 1))
    return statistics.median(times[ours]) / statistics.median(times[theirs])


def report_times(path: Path) -> None:
    model, abstract = build(), om.filter_eval_shape(build)

    def their_save() -> None:
        safetensors.flax.save_file(om.state(model), path)
        with path.open("r+b") as file:  # or the next call would pay for this one's writing
            os.fsync(file.fileno())

    ratio = ratio_of_medians(lambda: om.save(path, model), their_save)
    report("om.save, against save_file and fsync", ratio, 1.5)
    ratio = ratio_of_medians(
        lambda: om.load(path, om.clone(abstract)), lambda: safetensors.flax.load_file(path)
    )
    report("om.load, against load_file", ratio, 1.5)


def peak_growth(job: Job) -> int:
    """The most that resident memory rises by while `job` runs, sampled every millisecond."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    jax.block_until_ready(job())
    done.set()
    watcher.join()
    return max(samples) - samples[0]


def measure_memory(path: Path) -> dict[str, float]:
    """The peak memory of each call beyond the model's own, in copies of the model."""
    model, size = om.filter_eval_shape(build), path.stat().st_size
    return {
        "om.load into an abstract model": peak_growth(lambda: om.load(path, model)) / size - 1,
        "om.save": peak_growth(lambda: om.save(path, model)) / size,
        "om.load into a built model": peak_growth(lambda: om.load(path, model)) / size,
    }


def write_gpt2(folder: Path, width: int = 768, depth: int = 12) -> None:
    """A shard for each block and one for the embeddings, and their index."""
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    block = {f"{name}.weight": (a * width, b * width) for name, (a, b) in sizes.items()}
    block |= {f"{name}.bias": (b * width,) for name, (_, b) in sizes.items()}
    shards = [{f"h.{i}.{name}": shape for name, shape in block.items()} for i in range(depth)]
    shards += [{"wpe.weight": (1024, width), "wte.weight": (50257, width)}]  # the worst order
    rng, weight_map = np.random.default_rng(0), {}
    for number, shapes in enumerate(shards):
        arrays = {f"transformer.{x}": rng.random(shape, np.float32) for x, shape in shapes.items()}
        safetensors.numpy.save_file(arrays, folder / f"model-{number:02}.safetensors")
        weight_map |= dict.fromkeys(arrays, f"model-{number:02}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def renamed(entries: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("transformer."): array for name, array in entries.items()}


def narrowed(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: array.astype(jnp.bfloat16) for name, array in entries.items()}


# The model's dtype, and the options of om.load.
GPT2_LOADS = {
    "as it is": (jnp.float32, {}),
    "renamed by rename": (jnp.float32, {"rename": {r"^transformer\.": ""}}),
    "renamed by convert": (jnp.float32, {"convert": renamed}),
    "to bfloat16 by cast": (jnp.bfloat16, {"cast": True}),
    "to bfloat16 by convert": (jnp.bfloat16, {"convert": narrowed}),
}


def measure_sharded_load(folder: Path, name: str) -> float:
    """The peak memory beyond the model's own, in copies of the model's largest array."""
    jax.config.update("jax_num_cpu_devices", DEVICES)
    dtype, options = GPT2_LOADS[name]
    shapes = {}
    for shard in folder.glob("*.safetensors"):
        with safetensors.safe_open(shard, "np") as file:
            shapes |= {x: file.get_slice(x).get_shape() for x in file.keys()}  # noqa: SIM118
    shapes = renamed(shapes) if name.startswith("renamed") else shapes
    model = om.shard(
        {path: jax.ShapeDtypeStruct(shape, dtype) for path, shape in shapes.items()},
        jax.make_mesh((DEVICES,), ("model",)),
        {(lambda _, array: array.ndim == 2): jax.P(None, "model"), ...: jax.P("model")},
    )
    sizes = [math.prod(shape) * jnp.dtype(dtype).itemsize for shape in shapes.values()]
    return (peak_growth(lambda: om.load(folder, model, **options)) - sum(sizes)) / max(sizes)


def write_torch_blocks(path: Path) -> None:
    rng = np.random.default_rng(0)
    arrays = {f"{i}.weight": rng.random((WIDTH, WIDTH), np.float32) for i in range(DEPTH // 4)}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})


def measure_torch_load(path: Path, is_stacked: bool) -> float:
    """The peak memory beyond the model's own, in copies of the file's largest array."""

    def block(key: jax.Array) -> nn.Linear:
        return nn.Linear(WIDTH, WIDTH, use_bias=False, key=key)

    def build(key: jax.Array) -> Any:
        depth = DEPTH // 4
        return nn.Stack(block, depth, key=key) if is_stacked else [block(key) for _ in range(depth)]

    model = om.filter_eval_shape(build, jax.random.key(0))
    growth = peak_growth(lambda: om.load(path, model, layout="torch"))
    return (growth - path.stat().st_size) / (4 * WIDTH**2)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Whose allocator has no freed memory in which a copy could hide."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def report_gpt2(folder: Path) -> None:
    print(f"GPT-2 in shards, onto {DEVICES} devices: peak memory beyond the model")
    for name in GPT2_LOADS:
        extra = in_new_process(measure_sharded_load, folder, name)
        report(f"copies of the largest array: {name}", round(extra, 2), 2, "")


def main() -> None:
    print("A checkpoint of 1 GB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        report_times(path)
        for name, extra in in_new_process(measure_memory, path).items():
            report(f"extra copies in memory: {name}", round(extra, 2), 1, "")
        print("PyTorch's layout: peak memory beyond the model")
        write_torch_blocks(path)
        for name, is_stacked in ("a list", False), ("a Stack", True):
            extra = in_new_process(measure_torch_load, path, is_stacked)
            report(f"copies of the largest entry: into {name}", round(extra, 2), 2, "")
    with tempfile.TemporaryDirectory() as folder:
        write_gpt2(Path(folder))
        report_gpt2(Path(folder))


if __name__ == "__main__":
    report_gpt2(Path(sys.argv[1]))
