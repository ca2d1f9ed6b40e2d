import pickle
import pkgutil
import subprocess
import sys

import objmod as om
from objmod.pickled_names import INTERNAL, MOVED
from tests.stored.test_stored_files import PICKLE

LISTED = {(module, name) for module, names in INTERNAL.items() for name in names}


def test_each_listed_name_resolves():
    for module, name in LISTED:
        assert pkgutil.resolve_name(f"{module}:{name}").__name__ == name


def test_the_list_has_every_internal_name_in_the_stored_pickle():
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    with PICKLE.open("rb") as file:
        Recorder(file).load()
    public = {*om.__all__, *om.nn.__all__, *om.metrics.__all__}
    internal = {(m, name) for m, name in found if m.startswith("objmod.") and name not in public}
    assert internal and internal <= LISTED


def test_a_moved_module_can_be_the_first_import():
    code = f"import {max(MOVED, key=len)}; from objmod.metrics import Mean"
    subprocess.run([sys.executable, "-c", code], check=True)
