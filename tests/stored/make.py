"""How the files here were made. Never make them again: they stand for those that users have.

They were written by commit 3fd6204 on Python 3.11 and JAX 0.10.2, since JAX's own pickles do not
load on an older JAX. With that commit checked out in RELEASED, from this repository's root:

    PYTHONPATH=RELEASED:. python -P -m tests.stored.make

For a later release, add files with its name.
"""

import pickle
from pathlib import Path

import objmod as om
from tests.stored.objects import new_objects

if __name__ == "__main__":
    folder, objects = Path(__file__).parent, new_objects()
    (folder / "3fd6204.pickle").write_bytes(pickle.dumps(objects, protocol=4))
    om.save(folder / "3fd6204.safetensors", objects["run"])
