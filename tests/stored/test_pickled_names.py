"""A new pickle names no file of objmod, and the names in old ones go on resolving."""

import inspect
import io
import pickle
import pkgutil
import subprocess
import sys
from collections import defaultdict

import cloudpickle
import jax
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from objmod import nn
from objmod.old_pickles import OLD_NAMES
from tests.models import Box, Counter, Gain, Pair, f32, key
from tests.nn.table import ROWS
from tests.stored.objects import second_objects
from tests.stored.script import script_objects

STABLE = {"objmod", "objmod.nn", "objmod.metrics", "objmod.internal"}
# Pickles of version 0.2 hold these, beside those of `OLD_NAMES`. Add to the list; never remove.
INTERNAL = """
    BadIndexError Binding Follower Group Identity MemoryCache Names TokenCache factory_key keyed
"""


def our_modules_in(data):
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    return {module for module in found if module.partition(".")[0] == "objmod"}


def public_values():
    packages = om, nn, om.metrics
    values = [getattr(package, name) for package in packages for name in package.__all__]
    return [value for value in values if not inspect.ismodule(value)]


def test_a_fresh_pickle_of_everything_names_no_file():
    objects = second_objects()
    layers = [om.filter_eval_shape(row.build, key=key(), dtype=jnp.float32) for row in ROWS]
    held = [Box(layer.__call__) for layer in layers]
    structures = [*map(jax.tree.structure, [*held, objects["run"], objects["transforms"]])]
    assert our_modules_in(pickle.dumps([objects, layers, structures])) == STABLE


def test_nor_does_one_by_cloudpickle():
    classes = [x for x in public_values() if inspect.isclass(x) and issubclass(x, om.Module)]
    subclasses = [type("Mine", (cls,), {"__module__": "__main__"}) for cls in classes]
    optimizers = [
        om.Optimizer(Gain(), tx) for tx in (optax.adam(0.1), optax.MultiSteps(optax.sgd(1), 2))
    ]
    pullback = om.filter_vjp(lambda gain: gain.w, Gain())[1]
    data = cloudpickle.dumps([script_objects(), subclasses, optimizers, pullback.func.args[0]])
    assert our_modules_in(data) <= STABLE


def test_every_public_class_has_bases_and_methods_that_name_no_file():
    classes = {base for x in public_values() if inspect.isclass(x) for base in x.__mro__}
    methods = [vars(cls).get("__call__") for cls in classes if issubclass(cls, om.Module)]
    modules = {x.__module__ for x in [*public_values(), *classes, *filter(None, methods)]}
    assert {module for module in modules if module.startswith("objmod")} == STABLE


def test_each_old_name_is_what_a_new_pickle_would_load():
    for file, names in OLD_NAMES.items():
        for name in names.split():
            value = getattr(sys.modules[f"objmod.{file}"], name)
            assert value.__module__ in STABLE and pickle.loads(pickle.dumps(value)) is value
    for name in INTERNAL.split():
        assert pkgutil.resolve_name(f"objmod.internal:{name}").__qualname__ == name


def test_a_name_from_a_later_release_asks_for_an_upgrade():
    with pytest.raises(AttributeError, match="Later"):
        pickle.loads(b"cobjmod.internal\nLater\n.")
    with pytest.raises(AttributeError, match="upgrade objmod"):
        om.internal.Later  # noqa: B018


@pytest.mark.full_run
def test_an_old_file_can_be_the_first_import():
    code = f"import objmod.{max(OLD_NAMES, key=lambda x: x.count('.'))}; import objmod.metrics"
    subprocess.run([sys.executable, "-c", code], check=True)


class Opaque(om.Module):
    value: object = om.field(opaque=True)


MODELS = {
    "mlp": lambda: nn.MLP(2, 2, 3, 1, key=key()),
    "functions": lambda: nn.Sequential(Gain(), jnp.tanh, jax.nn.gelu, f32),
    "a class": lambda: Pair(Gain(), (jnp.float32, om.Param)),
    "a method": lambda: Box(Counter().__call__),
    "a bare method": lambda: Counter().__call__,
    "a transform": lambda: Box(om.filter_vmap(Gain())),
    "a defaultdict": lambda: Box(defaultdict(list, a=Gain())),
    "an opaque function": lambda: Pair(Gain(), Opaque(f32)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_tree_structure_pickles_whatever_functions_the_model_holds(name):
    leaves, structure = jax.tree.flatten(model := MODELS[name]())
    loaded = pickle.loads(pickle.dumps(structure))
    assert loaded == structure
    assert repr(loaded.unflatten(leaves)) == repr(model)
