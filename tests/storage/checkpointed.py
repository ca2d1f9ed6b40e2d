"""Models that the tests of checkpoints share with the processes that they start."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import objmod as om
from objmod import nn
from tests.models import key, plain

ROOT = Path(__file__).parents[2]
SIZE = 2**19
DTYPES = [
    *[f"{sign}int{size}" for sign in ("", "u") for size in (8, 16, 32, 64)],
    *["bool", "bfloat16", "float16", "float32", "float64", "complex64", "float4_e2m1fn"],
    *[f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")],
]


class Classifier(om.Module):
    body: nn.Linear
    dropout: nn.Dropout
    head: nn.Linear
    calls: jax.Array = om.buffer(default=0)

    def __init__(self, classes=3, seed=0):
        self.body = nn.Linear(8, 8, key=key(seed))
        self.dropout = nn.Dropout(0.5, key=key(seed))
        self.head = nn.Linear(8, classes, key=key(seed))

    def __call__(self, x):
        self.calls += 1
        return self.head(self.dropout(self.body(x)))


def new_run(seed=0):
    model = Classifier(seed=seed)
    adam = optax.adam(optax.linear_schedule(0.1, 0.01, 6))
    return {"model": model, "optimizer": om.Optimizer(model, adam)}


@om.filter_jit(donate=True)
def train_step(model, optimizer):
    grads = om.filter_grad(lambda model: jnp.mean(model(jnp.ones((4, 8))) ** 2))(model)
    optimizer.update(model, grads)


def train(run, steps):
    for _ in range(steps):
        train_step(run["model"], run["optimizer"])
    return run


def contents(obj):
    """Everything about the arrays of `obj`, down to their bits."""
    return {
        path: (str(x.dtype), x.shape, np.ascontiguousarray(plain(x)).tobytes())
        for path, x in om.state(obj).items()
    }


def generation(number):
    return {name: np.full(SIZE, number, np.int32) for name in "ab"}


def parts(path):
    """A safetensors file's header and data."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def file_of(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def flip_bit(path, name, byte=0, bit=0):
    """Damage the array `name` of a file."""
    (header, data), whole = parts(path), bytearray(path.read_bytes())
    whole[len(whole) - len(data) + header[name]["data_offsets"][0] + byte] ^= 1 << bit
    path.write_bytes(whole)


def start_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
