"""Plain numbers and flags: which come from the file, and which from the object."""

import argparse
import collections
import dataclasses
import enum
import fractions
import math
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import objmod as om
from objmod import nn
from tests.models import Box, Gain, key, refused
from tests.storage.checkpointed import file_of, parts


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Trainer(om.Module):
    dropout: nn.Dropout
    stats: dict
    losses: list
    rate: float
    epoch: int = 0
    best: float | None = None
    is_warm: bool = False

    def __init__(self, rate=0.1):
        self.dropout = nn.Dropout(rate, key=key())
        self.stats, self.losses, self.rate = {"seen": 0, "limit": rate}, [], rate

    def advance(self):
        self.epoch, self.best, self.is_warm = self.epoch + 7, 0.25, True
        self.dropout.rate = 0.75
        self.stats["seen"] += 3
        self.losses.append(0.5)
        return self

    def progress(self):
        return (
            self.epoch,
            self.best,
            self.is_warm,
            self.dropout.rate,
            self.stats["seen"],
            self.losses,
        )


ADVANCED = 7, 0.25, True, 0.75, 3, [0.5]


def test_what_was_assigned_is_restored_and_settings_and_modes_are_not(path):
    om.save(path, Trainer().advance().eval())
    for target in Trainer(0.2), om.filter_eval_shape(Trainer, 0.2):
        om.load(path, target)
        assert target.progress() == ADVANCED
        assert (target.rate, target.stats["limit"], target.dropout.training) == (0.2, 0.2, True)
    om.save(path, target)
    assert om.load(path, Trainer(0.3)).progress() == ADVANCED


def test_a_jitted_function_sees_a_restored_number(path):
    om.save(path, Trainer().advance())
    trainer = Trainer()
    scaled = om.filter_jit(lambda x: trainer.epoch * x)
    assert [scaled(jnp.ones(())) for _ in range(3)] == [0, 0, 0]
    om.load(path, trainer)
    assert scaled(jnp.ones(())) == 7


def test_loading_into_the_module_that_was_saved_goes_back(path):
    om.save(path, trainer := Trainer())
    assert om.load(path, trainer.advance()).progress() == Trainer().progress()


def test_a_setting_that_is_assigned_to_a_new_model_outlasts_a_load(path):
    om.save(path, Trainer())
    trainer = Trainer()
    trainer.dropout.rate = 0.5
    assert om.load(path, trainer).dropout.rate == 0.5


@dataclasses.dataclass(frozen=True)
class Progress:
    epoch: int
    done: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    best: float


class Patience:
    def __init__(self, left):
        self.left, self.itself = left, self

    def __repr__(self):
        return f"Patience({self.left})"


Phase, Point = enum.IntEnum("Phase", "WARM HOT"), collections.namedtuple("Point", "a b")


@pytest.mark.parametrize(
    ("fresh", "value"),
    [
        (False, True),
        (0, 1j),
        (0, 2**100),
        (0.0, 0.1 + 0.2),
        (None, -math.inf),
        (0.0, math.nan),
        (0.5, None),
        (Phase.WARM, Phase.HOT),
        ([], [0.5, (1, 2.0), {"name": "a", 3: None}]),
        ([1, 2], []),
        ([], [np.float32(1), np.float64(2)]),
        ({"a": 0}, {"a": 1, "b": {"c": 2}}),
        ({}, {3: 0.5, "a.b": 1}),
        (set(), {4}),
        (collections.deque(maxlen=2), collections.deque([1, 2], maxlen=2)),
        (Point(0, "text"), Point(1, "text")),
        (collections.OrderedDict(a=0), collections.OrderedDict(a=1)),
        (Registered(0.0), Registered(0.5)),
        (Progress(0), Progress(np.int32(3), True)),
        (argparse.Namespace(rate=0.0), argparse.Namespace(rate=0.1)),
        (Patience(0), Patience(3)),
        ((np.zeros(1), 0), (np.ones(1), 2)),
    ],
    ids=repr,
)
def test_every_number_beside_the_modules_comes_back(path, fresh, value):
    om.save(path, {"model": Gain(), "x": value, "name": "saved"})
    run = om.load(path, {"model": Gain(), "x": fresh, "name": "fresh"})
    assert (repr(run["x"]), run["name"]) == (repr(value), "fresh")


def test_the_numbers_of_equinox_layers_are_settings(path):
    om.save(path, {"model": Box(eqx.nn.Dropout(0.1)).eval(), "bare": eqx.nn.Dropout(0.1)})
    run = om.load(path, {"model": Box(eqx.nn.Dropout(0.2)), "bare": eqx.nn.Dropout(0.2)})
    assert run["model"].value == run["bare"] == eqx.nn.Dropout(0.2)


def test_a_number_and_a_scalar_array_stand_for_each_other(path):
    om.save(path, {"model": Gain(), "step": jnp.asarray(5), "epoch": 3})
    run = om.load(path, {"model": Gain(), "step": 0, "epoch": jnp.asarray(0)})
    assert (repr(run["step"]), repr(run["epoch"])) == ("5", repr(jnp.int32(3)))


def test_an_integer_of_any_size_comes_back(path):
    om.save(path, [Gain(), -(2**20_000)])
    assert om.load(path, [Gain(), 0])[1] == -(2**20_000)


@pytest.mark.parametrize(
    "make",
    [
        np.random.default_rng,
        np.random.RandomState,
        random.Random,
        *[
            lambda seed, bits=bits: np.random.Generator(bits(seed))
            for bits in (np.random.MT19937, np.random.Philox, np.random.SFC64)
        ],
    ],
)
def test_a_random_generator_goes_on_where_it_was(make, path):
    (generator := make(1)).random()
    om.save(path, {"model": Gain(), "shuffle": generator})
    run = om.load(path, {"model": Gain(), "shuffle": make(2)})
    assert run["shuffle"].random() == generator.random()


class Called:
    def __init__(self, waited=0):
        self.waited = waited

    def __call__(self):
        self.waited += 1


class Slotted:
    __slots__ = ("unset", "waited")

    def __init__(self, waited=0):
        self.waited = waited


class Defaulted:
    waited = 0

    def __init__(self, waited=0):
        if waited:
            self.waited = waited


def with_a_static_field(frozen):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=frozen)
    class Progress:
        waited: int = dataclasses.field(default=0, metadata={"static": True})
        model: Gain = dataclasses.field(default_factory=Gain)

    return Progress


@pytest.mark.parametrize(
    "cls", [Called, Slotted, Defaulted, with_a_static_field(False), with_a_static_field(True)]
)
def test_a_count_comes_back_however_its_class_holds_it(cls, path):
    om.save(path, {"model": Gain(), "stopping": cls(3)})
    assert om.load(path, {"model": Gain(), "stopping": cls()})["stopping"].waited == 3
    assert cls().waited == 0


def test_a_shared_module_gets_its_numbers_by_any_of_its_paths(path):
    om.save(path, dict.fromkeys("ab", Trainer().advance()))
    assert om.load(path, dict.fromkeys("ba", Trainer()))["a"].progress() == ADVANCED


def part(prefix):
    return lambda entries: {n.removeprefix(prefix): entries[n] for n in entries if prefix in n}


@pytest.mark.parametrize(
    "options", [{"convert": part("new.")}, {"rename": {r"^(old|epoch)": None, r"^new\.": ""}}]
)
def test_numbers_follow_the_part_that_is_picked_out(path, options):
    om.save(path, {"old": Trainer(), "new": Trainer().advance(), "epoch": 99})
    assert om.load(path, Trainer(), **options).progress() == ADVANCED


def test_a_number_that_cannot_be_restored_is_never_dropped_in_silence(path):
    om.save(path, (Gain(1), 3))
    for target, phrase in [((Gain(), 0), "1: a tuple's item"), ((Gain(),), "1: a number with no")]:
        with refused(om.CheckpointError, phrase, keeps=target):
            om.load(path, target)
    om.save(path, [Trainer().advance()])
    trainer = Trainer()
    with pytest.raises(om.CheckpointError, match=r"0\.epoch: a number with no place"):
        om.load(path, trainer, convert=lambda _: om.state(trainer))
    assert trainer.progress() == Trainer().progress()


@pytest.mark.parametrize(
    "value", [Progress(Gain()), Patience(np.ones(2)), fractions.Fraction(1, 3)]
)
def test_what_would_be_left_out_is_refused(path, value):
    with pytest.raises(om.ObjmodError, match=r"leave out:\n  x|Gain"):
        om.save(path, {"model": Gain(), "x": value})
    assert not path.exists()


def test_a_failed_load_restores_no_number(path):
    om.save(path, {"model": Gain([1, 2]), "epoch": 3})
    run = {"model": Gain(), "epoch": 0}
    with refused(om.CheckpointError, "model.w"):
        om.load(path, run)
    assert run["epoch"] == 0


@pytest.mark.parametrize(
    "text", ['{"epoch": 4}', "[]", '{"epoch": {"eval": "1"}}', '{"epoch": {"int8": 999}}']
)
def test_damaged_numbers_are_refused(path, text):
    om.save(path, run := {"model": Gain(), "epoch": 3})
    header, data = parts(path)
    header["__metadata__"]["objmod.numbers"] = text
    if text != '{"epoch": 4}':
        del header["__metadata__"]["objmod.crc32"]
    path.write_bytes(file_of(header, data))
    with refused(om.CheckpointError, "damaged"):
        om.load(path, run)
