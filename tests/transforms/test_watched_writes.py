"""A jitted function's writes outside modules, other threads, and the cost of a new trace."""

import collections
import dataclasses
import gc
import logging
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tqdm

import objmod as om
from objmod import nn
from tests.counting import compilations
from tests.models import Box, Counter, Gain, Pair, f32, key, refused
from tests.transforms.once import CONTROL_FLOW, ONCE, each
from tests.transforms.warming import files_run, is_slow, twice

X = f32(1)
STAGED = {"jit": ONCE["jit"], **CONTROL_FLOW}


class Agent:
    def __init__(self):
        self.actor, self.turns, self.is_on = Counter(), 0, False

    def step(self):
        self.turns += 1
        self.is_on = not self.is_on
        if self.turns % 2:
            self.actor(X)
        return self.is_on


def test_a_counter_that_the_code_reads_is_right_and_compiles_each_branch_once():
    agent = Agent()
    step = om.filter_jit(agent.step)
    found = [step(), step()]
    with compilations() as compiled:
        found += [step() for _ in range(7)]
    assert (found, agent.turns, compiled) == ([True, False] * 4 + [True], 9, [])
    assert agent.actor.calls == 5


def test_a_write_that_changed_nothing_when_traced_is_still_made():
    run = types.SimpleNamespace(mode="train")
    start = om.filter_jit(lambda: setattr(run, "mode", "train"))
    twice(start)
    run.mode = "eval"
    start()
    assert run.mode == "train"


def test_a_counter_is_exempt_by_its_link_and_not_by_its_name():
    mine, theirs = types.SimpleNamespace(count=0), types.SimpleNamespace(count=1)

    @om.filter_jit
    def step():
        mine.count += 1
        return theirs.count

    assert twice(step) == [1, 1]
    theirs.count = 5
    assert step() == 5


def assigning(holder, x):
    holder.loss = x


def summing(holder, x):
    holder.total += x


def wrapping(holder, x):
    holder.table["last"] = {"inner": types.SimpleNamespace(x=x)}


LEAKS = {
    "holder.loss": assigning,
    "holder.total": summing,
    r"holder.table['last']": wrapping,
    "holder.log": lambda holder, x: holder.log.append(x),
    "holder.recent": lambda holder, x: holder.recent.append((x,)),
    "holder.recent was": lambda holder, x: holder.recent.appendleft(x),
    "holder.ring": lambda holder, x: holder.ring.insert(holder.total % 9, x),
    "holder.table": lambda holder, x: holder.table.update(loss=x),
    "holder.model": lambda holder, x: setattr(holder, "model", Gain(3)),
}


@each({name: STAGED[name] for name in ("jit", "scan", "cond")})
@pytest.mark.parametrize("path", LEAKS)
@pytest.mark.leaks_by_itself  # the leak checker would report each of these first
def test_leaving_something_of_the_trace_on_a_plain_object_raises(path, run):
    def new_holder():
        recent = collections.deque([0], maxlen=5)
        containers = {"table": {"a": 1}, "log": [0], "recent": recent, "ring": [0] * 2000}
        return types.SimpleNamespace(total=0, model=None, **containers)

    holder, counter, leak = new_holder(), Counter(), LEAKS[path]
    with refused(om.MutationError, path, "only once", keeps=counter):
        run(lambda x: leak(holder, counter(x)) or x, X)
    assert holder == new_holder()


@pytest.mark.leaks_by_itself
def test_a_tracer_is_taken_back_if_the_function_raises():
    holder = types.SimpleNamespace()
    with pytest.raises(ZeroDivisionError):
        om.filter_jit(lambda x: assigning(holder, x) or 1 / 0)(X)
    assert vars(holder) == {}


class Meddler:
    """Makes `change` on a thread that the jitted function knows nothing of, during its trace."""

    def __init__(self, change):
        self.reached, self.done = reached, done = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=lambda: (reached.acquire(), change(), done.release(9))).start()

    def wait(self):
        self.reached.release()
        self.done.acquire(timeout=60)


def test_what_another_thread_changes_is_neither_undone_nor_missed():
    server, new = types.SimpleNamespace(models=[Gain(1)], scale=1), Gain(2)

    def change():
        server.models[0], server.scale = new, 10

    def predict():
        found = []
        for model in server.models:
            found.append(model.w * server.scale)
        meddler.wait()
        return found[0]

    meddler, jitted = Meddler(change), om.filter_jit(predict)
    assert [jitted(), *twice(jitted)] == [1, 20, 20]


def test_a_mode_that_another_thread_sets_does_not_get_the_old_modes_trace():
    pair = Pair(Gain(1), 1)
    meddler = Meddler(lambda: setattr(pair, "right", 5))
    jitted = om.filter_jit(lambda pair: (pair.right, meddler.wait())[0])
    assert [jitted(pair), *twice(jitted, pair)] == [1, 5, 5]


@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_worker_that_reads_a_module_makes_each_call_trace(is_jitted):
    gain, found = Gain(1), []
    read = (om.filter_jit if is_jitted else lambda fn: fn)(lambda: gain.w + 0)
    read()

    @om.filter_jit
    def step():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(read).result()

    with pytest.warns(om.RecompileWarning, match="worker thread reads a Gain"):
        for gain.w in map(f32, (2, 3, 4)):
            found.append(step())
    assert found == [2, 3, 4]


def test_a_module_with_no_route_makes_each_call_trace():
    holder, found = types.SimpleNamespace(), []

    def models():
        while True:
            yield holder.model

    source = models()
    step = om.filter_jit(lambda: next(source).w)
    with pytest.warns(om.RecompileWarning, match="Gain to which objmod finds no route"):
        for holder.model in [Gain(2), Gain(3), Gain(4)]:
            found.append(step())
    assert found == [2, 3, 4]


def test_a_new_array_or_model_on_a_plain_object_compiles_nothing_and_frees_the_old():
    run, log = types.SimpleNamespace(model=Gain(2), mean=jnp.zeros(3)), []
    arrays, models = [jnp.full(3, n) for n in (1.0, 2.0)], [Gain(3), Gain(4)]
    arrays = [jnp.asarray(np.asarray(x)) for x in arrays]

    @om.filter_jit
    def predict():
        jax.debug.callback(lambda: log.append(None))
        return jax.nn.relu(run.model(run.mean))[0]

    predict()
    with compilations() as compiled:
        for expected in (8, 3):
            old, run.mean, run.model = weakref.ref(run.mean), arrays.pop(), models.pop()
            assert [*map(float, twice(predict))] == [expected] * 2
            assert old() is None
    assert compiled == []


def test_a_program_is_not_shared_if_a_constant_differs():
    run = types.SimpleNamespace(table=np.zeros(2000, np.float32))
    read = om.filter_jit(lambda i: jnp.asarray(run.table)[i])
    assert read(jnp.int32(0)) == 0
    old, run.table = weakref.ref(run.table), np.ones(2000, np.float32)
    assert read(jnp.int32(0)) == 1 and old() is None


def test_donation_spares_an_array_that_a_plain_object_holds_too():
    model = Gain(2)
    run = types.SimpleNamespace(start=model.w)
    step = om.filter_jit(lambda: setattr(model, "w", model.w + run.start), donate=True)
    for _ in range(3):
        step()
    assert (model.w, run.start) == (8, 2)


def test_the_warning_and_the_explanation_name_the_link(caplog):
    run = types.SimpleNamespace(config={"beta": 0, "other": 0})
    step = om.filter_jit(lambda: run.config["beta"])
    with pytest.warns(om.RecompileWarning, match=r"run.config\['beta'\] keeps .* 9 to 10.\nHold"):
        for run.config["beta"] in range(11):
            step()
    run.config["beta"] = -1
    with jax.explain_cache_misses(True), caplog.at_level(logging.WARNING, "objmod"):
        step()
    assert "run.config['beta'] changed from 10 to -1" in caplog.text


@dataclasses.dataclass
class Config:
    decay: float = 0.0
    epochs: int = 3


class Trainer:
    def __init__(self, size):
        self.model = nn.Sequential(nn.Linear(2, 1, key=key()), nn.Dropout(0.1, key=key()))
        self.optimizer = om.Optimizer(self.model, optax.sgd(0.1))
        self.config, self.logger, self.step, self.loss = Config(), logging.getLogger("run"), 0, None
        self.bar, self.loader = tqdm.tqdm(disable=True), iter(np.ones((9, 2), np.float32))
        self.buffer = [types.SimpleNamespace(loss=0.0, step=n) for n in range(size)]
        self.traces = 0

    def objective(self, model, x):
        return model(x).sum() + self.config.decay * model.layers[0].weight.sum()

    @om.filter_jit
    def train(self, x):
        self.traces += 1
        self.logger.debug("tracing")
        loss, grads = om.filter_value_and_grad(self.objective)(self.model, x)
        self.optimizer.update(self.model, grads)
        return {"loss": loss, "step": self.optimizer.step}

    def fit(self):
        self.loss = float(self.train(next(self.loader))["loss"])
        self.step += 1
        self.config.epochs += 1
        self.buffer.append(types.SimpleNamespace(loss=self.loss, step=self.step))
        self.bar.update()


def test_a_trainer_traces_once_and_its_first_call_does_not_look_at_its_data():
    Trainer(0).fit()
    small, large = Trainer(1), Trainer(200_000)
    gc.disable()
    try:
        work = [len(files_run(trainer.fit)) for trainer in (small, large)]
        assert work[1] < 1.05 * work[0]
        assert not any(is_slow(large.fit) for _ in range(4)) and large.traces == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("static", [False, np.False_])
@pytest.mark.parametrize("hold", [lambda x: x, lambda x: {"item": x}], ids=["field", "dict"])
def test_a_static_flag_in_the_place_of_an_array_is_seen_on_the_warm_path(hold, static):
    box, count = Box(hold(jnp.array(True))), om.filter_jit(lambda box: len(om.state(box)))
    assert twice(count, box) == [1, 1]
    box.value = hold(static)
    assert count(box) == 0


def test_an_edit_to_an_argument_that_is_hashed_by_value_is_seen():
    @dataclasses.dataclass(unsafe_hash=True)
    class Settings:
        scale: int

    settings, read = Settings(1), om.filter_jit(lambda settings: settings.scale)
    for settings.scale in (1, 2, 1):
        assert twice(read, settings) == [settings.scale] * 2


def test_the_snapshot_that_the_error_advises_is_taken_by_jax():
    class Cell(Gain):
        def __call__(self, x, _=None):
            return self.w * x, None

    cell = Cell(2)
    with pytest.raises(TypeError, match=r"om\.pure"):
        jax.lax.scan(cell, X, length=2)
    for cell.w in (f32(2), f32(3)):
        assert jax.jit(om.pure(cell))(X)[0] == cell.w
        assert jax.lax.scan(om.pure(cell), X, length=2)[0] == cell.w**2
        assert jax.lax.cond(True, om.pure(cell), om.pure(Cell(0)), X)[0] == cell.w


class Scaled(om.Rng):
    scale: jax.Array

    def __init__(self, key, scale):
        super().__init__(key)
        self.scale = scale


@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
def test_a_stream_with_a_mapped_array_of_its_own_still_branches(transform):
    def mapped(rng, fn):
        if transform == "vmap":
            return om.filter_vmap(fn, (om.Axes({om.Param: 0, ...: None}), 0))(rng, f32([1, 1]))
        in_specs = {om.Param: jax.P("x"), ...: jax.P()}, jax.P("x")
        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        run = om.filter_shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=jax.P("x"))
        return run(rng, f32([1, 1]))

    def draw(rng, x):
        return x * jax.random.uniform(rng())

    scaled, plain = Scaled(key(), f32([1, 2])), om.Rng(key())
    first, second = mapped(scaled, draw).tolist()
    assert [first, second] == mapped(plain, draw).tolist() and first != second
    assert scaled() == plain()
    mapped(scaled, lambda rng, _: rng.scale)  # with no draw, it stays where it was
    assert scaled() == plain()


def test_a_module_in_an_opaque_field_is_told_from_an_argument():
    class Sealed(om.Module):
        inside: object = om.field(opaque=True)

    sealed, distance = Sealed(Gain(2)), om.filter_jit(lambda s, gain: gain.w - s.inside.w)
    assert [distance(sealed, gain) for gain in (sealed.inside, Gain(5), sealed.inside)] == [0, 3, 0]
