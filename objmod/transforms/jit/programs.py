"""What `filter_jit` compiles. Traces that have the same operations share one *program*."""

import copy
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from objmod.core.closures.fingerprints import Identity, fingerprint
from objmod.core.closures.links import is_small_array
from objmod.core.jax_internals.callbacks import Kept
from objmod.core.jax_internals.comparing import inner_constants, jaxpr_fingerprint
from objmod.core.jax_internals.jaxprs import input_and_output_types, pruned, replay_whole
from objmod.core.jax_internals.keys import is_key_type, key_maker
from objmod.core.scopes.tokens import context_fingerprint
from objmod.lifting.programs import kept_fingerprint


class Unchecked(Exception):
    """A plan met array types or JAX settings for which its entry was not checked."""


class _Checked(threading.local):
    now = False


checked = _Checked()


def is_input(constant: Any, arrays: Sequence[Any]) -> bool:
    """Whether a trace's constant is passed to the program, so that another can take its place.

    JAX refuses arguments that are committed to different devices, but takes any as a constant.
    """
    if isinstance(constant, jax.core.Tracer):
        return True
    if not isinstance(constant, jax.Array):
        return False
    if not constant.committed or jax.device_count() == 1:
        return True
    placed = (
        x for x in arrays if not isinstance(x, jax.core.Tracer) and getattr(x, "committed", 0)
    )
    return any(x.sharding.device_set == constant.sharding.device_set for x in placed)


def _digest(array: Any) -> Hashable:
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


class Program:
    """A jaxpr with `jax.jit`'s options. `embedded` has each constant, or `None` if it is passed."""

    def __init__(
        self,
        name: str,
        jaxpr: Any,
        embedded: list[Any],
        options: dict[str, Any],
        donated: tuple[int, ...],
    ):
        self._jaxpr, self._options, self._donated = jaxpr, options, donated
        # Copied: JAX reads a constant again if it compiles for other devices, and the original may
        # have been edited by then. Nor must the program keep the original alive.
        self._embedded = embedded = [
            copy.deepcopy(x) if isinstance(x, np.ndarray) else x for x in embedded
        ]
        in_types, out_types = input_and_output_types(jaxpr)
        # JAX makes each typed key among the outputs in Python, where Ctrl-C would lose them all.
        keys = [index for index, aval in enumerate(out_types) if donated and is_key_type(aval)]
        self.key_makers = {index: key_maker(out_types[index]) for index in keys}
        self.has_effects = bool(jaxpr.effects)
        held = [*embedded, *inner_constants(jaxpr)]
        self.holds_arrays = any(x is not None and not is_small_array(x) for x in held)
        self._jitted: dict[bool, Any] = {}  # by whether they donate
        self.description = name, tuple(in_types), tuple(out_types), fingerprint(options), donated
        start = len(in_types) - len(embedded)

        def function(*arrays: Any) -> list[Any]:
            # JAX calls this only for types and settings that are new to it. Plans leave those
            # checks to JAX, so if a plan led here, the call must start again on the slow path.
            if not checked.now:
                raise Unchecked
            passed = iter(arrays[start:])
            constants = [next(passed) if x is None else x for x in embedded]
            outputs = [*replay_whole(jaxpr, *arrays[:start], *constants)]
            return [jax.random.key_data(x) if i in keys else x for i, x in enumerate(outputs)]

        function.__name__ = function.__qualname__ = name
        self._function = function

    def jitted(self, donate: bool) -> Any:
        if donate not in self._jitted:
            donated = self._donated if donate else ()
            self._jitted[donate] = jax.jit(self._function, donate_argnums=donated, **self._options)
        return self._jitted[donate]

    def with_executables(
        self, donating: Callable[..., Any], keeping: Callable[..., Any]
    ) -> "Program":
        program = copy.copy(self)
        program._jitted = {True: donating, False: keeping}
        return program

    def with_keys(self, outputs: list[Any]) -> list[Any]:
        """What the jaxpr gives, from what `jitted` gave."""
        makers = self.key_makers
        return (
            [makers[i](x) if i in makers else x for i, x in enumerate(outputs)]
            if makers
            else outputs
        )

    @functools.cached_property
    def is_read(self) -> list[bool]:
        """For each input, whether the results or the effects depend on it."""
        return pruned(self._jaxpr, len(self.description[2]), 0)[1]

    @functools.cached_property
    def operations(self) -> Hashable:
        """Made only when there is another program to compare with, to spare a first call."""
        constants = [
            _digest(x) if isinstance(x, np.ndarray) else Identity(x) for x in self._embedded
        ]
        return jaxpr_fingerprint(self._jaxpr)[0], *constants


_programs: weakref.WeakKeyDictionary[Program, Hashable] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def shared_program(new: Program, kept: Kept, live_cells: Container[int]) -> Program:
    """A program that is still in use and does what `new` would, or else `new`."""
    key = new.description, kept_fingerprint(kept, live_cells), context_fingerprint()
    with _lock:
        alike = [program for program, other in _programs.items() if other == key]
    for program in alike:
        if program.operations == new.operations:
            return program
    with _lock:
        _programs[new] = key
    return new
