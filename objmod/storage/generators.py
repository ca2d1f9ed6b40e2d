"""The state of NumPy's and Python's random generators, as a dict of plain values."""

import random
from typing import Any

import jax
import numpy as np


def is_generator(value: Any) -> bool:
    is_pythons = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    return is_pythons or isinstance(value, np.random.Generator | np.random.RandomState)


def state_of(generator: Any) -> dict[str, Any]:
    if isinstance(generator, random.Random):
        return {"state": generator.getstate()}
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return jax.tree.map(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, state)


def set_state(generator: Any, state: dict[str, Any]) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state["state"])
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
