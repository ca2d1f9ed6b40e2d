"""How the files here were made. Never make them again: they stand for those that users have.

Each is named after the commit that wrote it, on Python 3.11 and JAX 0.10.2, since JAX's own pickles
do not load on an older JAX. With that commit checked out in RELEASED, from this repository's root:

    PYTHONPATH=RELEASED:. python -P -m tests.stored.make d40b801

The files of 3fd6204 hold only `new_objects()` and its run. For a later release, add files with its
name.
"""

import io
import pickle
import sys
import types
from pathlib import Path

import cloudpickle
import jax

import objmod as om
from tests.stored.objects import second_objects
from tests.stored.script import script_objects


class WithoutPaths(cloudpickle.Pickler):
    """cloudpickle stores the file of each function that it stores by value."""

    def reducer_override(self, value):
        if value is jax.Array:  # on this JAX it would be stored by value, with JAX's own code
            return getattr, (jax, "Array")
        if isinstance(value, types.CodeType):
            return self.dispatch_table[types.CodeType](value.replace(co_filename="script"))
        if isinstance(value, types.FunctionType):
            self.globals_ref.setdefault(id(value.__globals__), {"__name__": value.__module__})
        return super().reducer_override(value)


if __name__ == "__main__":
    stem, objects = Path(__file__).with_name(sys.argv[1]), second_objects()
    stem.with_suffix(".pickle").write_bytes(pickle.dumps(objects, protocol=4))
    om.save(stem.with_suffix(".safetensors"), objects["grouped"])
    WithoutPaths(file := io.BytesIO(), protocol=4).dump(script_objects())
    stem.with_suffix(".cloudpickle").write_bytes(file.getvalue())
