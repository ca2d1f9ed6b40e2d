"""Seeded damage to headers, metadata and indexes. Each case must load or raise CheckpointError.

For a long run, under a cap on memory and time: `python -m tests.storage.fuzzing 100000`.
"""

import collections
import copy
import json
import random
import resource
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import objmod as om
from tests.storage.checkpointed import parts

SHARD, INDEX = "a.safetensors", "model.safetensors.index.json"
NUMBERS = [0, 1, 2, 3, 4, 8, 24, -1, 2**31, 2**32, 2**47, 2**63 - 1, 2**63, 2**64, 1.0, 1e999]
WORDS = [
    *["", "w", "key", "flags", "empty", "__metadata__", "1", "2", "\0", "\ud800", "é", "x" * 5000],
    *["F32", "U32", "I32", "BOOL", "F4", "F6_E2M3", "F8_E8M0", "C64", "threefry2x32", "rbg"],
    *["dtype", "shape", "data_offsets", "objmod.keys", "objmod.crc32", "objmod.version"],
    *[SHARD, INDEX, ".", "..", "../other", "a/b", "weight_map", "00000000"],
]
SHAPES = [[], [0], [6], [3, 2], [1] * 64, [1] * 65, [0, 2**62], [0, 2**47, 2], [2**40, 0, 2]]
TEXTS = [b"[" * 20_000, b'{"a":' * 5000, b"9" * 5000, b"\xff", b"\xef\xbb\xbf", b"NaN", b'"', b" "]


def arrays(value):
    return {
        "w": np.full((2, 3), value, np.float32),
        "flags": np.full(4, value, bool),
        "empty": np.zeros((0, 2), np.uint32),
        "key": jax.random.key(value),
    }


def anything(rng):
    others = [None, True, {}, [[]], {"F32": None}, ["F32", [0], [0, 0]], {"empty": "threefry2x32"}]
    return copy.deepcopy(rng.choice(rng.choice([NUMBERS, WORDS, SHAPES, others])))


def mutated(value, rng):
    """`value` with one part replaced, dropped, renamed or added, in JSON within strings too."""
    if isinstance(value, str) and value.startswith('{"') and rng.random() < 0.9:
        try:
            return mutated_text(json.loads(value), rng).decode(errors="replace")
        except (ValueError, RecursionError):
            return value
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return anything(rng)
    value, roll = copy.copy(value), rng.random()
    place = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if roll < 0.75:
        value[place] = mutated(value[place], rng)
    elif roll < 0.85:
        del value[place]
    elif isinstance(value, list):
        value.insert(place, rng.choice(NUMBERS))
    else:
        value[rng.choice(WORDS)] = value.pop(place) if roll < 0.92 else value[place]
    return value


def mutated_text(value, rng):
    if rng.random() < 0.8:
        for _ in range(rng.choice([1, 1, 2, 3])):
            value = mutated(value, rng)
        return json.dumps(value).encode()
    text = json.dumps(value).encode()
    at = rng.randrange(len(text))
    return text[:at] + rng.choice([*TEXTS, b"", rng.randbytes(1)]) + text[at + rng.randrange(3) :]


def use_every_entry(entries):
    return {name: array for name, array in entries.items()}


def fuzz(folder, seeds):
    """Yields "loaded" or "refused" for each seed. Any other outcome raises."""
    om.save(folder / SHARD, saved := arrays(1))
    (header, data), blank = parts(folder / SHARD), arrays(0)
    metadata = dict(sorted(header.pop("__metadata__").items()))  # safetensors' order is random
    header["__metadata__"] = metadata
    index = {"metadata": {"total_size": len(data)}, "weight_map": dict.fromkeys(saved, SHARD)}
    for seed in seeds:
        rng = random.Random(seed)
        part = rng.choice(["header", "header", "metadata", "index", "length"])
        text, listed = json.dumps(header).encode(), json.dumps(index).encode()
        if part == "header":
            text = mutated_text(header, rng)
        elif part == "metadata":
            text = json.dumps(header | {"__metadata__": mutated(metadata, rng)}).encode()
        elif part == "index":
            listed = mutated_text(index, rng)
        length = len(text) ^ (1 << rng.randrange(64) if part == "length" else 0)
        (folder / SHARD).write_bytes(length.to_bytes(8, "little") + text + data)
        (folder / INDEX).write_bytes(listed)
        target, path = dict(blank), folder if part == "index" else folder / SHARD
        options = {name: rng.random() < 0.5 for name in ("strict", "cast")}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Skipped in")
                om.load(path, target, convert=rng.choice([None, use_every_entry]), **options)
        except om.CheckpointError as error:
            assert all(target[name] is blank[name] for name in blank), seed
            assert len(str(error).encode()) < 10_000, seed
            yield "refused"
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        else:
            if options["strict"] and not options["cast"]:
                assert np.array_equal(target["w"], saved["w"]), seed
            yield "loaded"


def main(count):
    warnings.simplefilter("error")
    arrays(0)  # starts JAX, whose threads reserve much address space
    reserved = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (reserved + 2**30,) * 2)
    outcomes, slowest, start = collections.Counter(), 0.0, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for outcome in fuzz(Path(folder), range(count)):
            signal.alarm(5)  # ends the process unless the next case is done by then
            outcomes[outcome] += 1
            slowest, start = max(slowest, time.perf_counter() - start), time.perf_counter()
    signal.alarm(0)
    print(f"{dict(outcomes)}; the slowest case took {slowest:.2f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]))
