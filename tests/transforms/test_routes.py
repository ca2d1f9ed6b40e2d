"""A jitted function sees a change to any link by which it reaches a module."""

import collections
import dataclasses
import enum
import functools
import gc
import threading
import types

import jax
import numpy as np
import pytest

import objmod as om
from objmod.core.closures.walk import Walk
from tests.models import Box, Counter, Gain, f32, refused
from tests.transforms.once import CONTROL_FLOW, ONCE, each
from tests.transforms.warming import files_run, is_slow, twice, warm

MODEL = None
X = f32(1)


@pytest.fixture(autouse=True)
def _stay_warm():
    gc.disable()
    yield
    gc.enable()


def answers(jitted, *args):
    """From the next call, a warm one, and one after a collection."""
    found = twice(jitted, *args)
    gc.collect()
    return [*found, jitted(*args)]


class Trainer:
    def __init__(self, model):
        self.model, self.steps, self.losses = model, 0, []

    @om.filter_jit
    def step(self, x):
        return self.model(x)

    def fit(self):
        self.steps += 1
        self.losses = [*self.losses, self.step(X)]


class Slotted:
    __slots__ = ("model",)


@dataclasses.dataclass(unsafe_hash=True)
class Alike:
    model: Gain = dataclasses.field(compare=False)


def helper(x):
    return MODEL(x)


def attribute(holder, name="model"):
    return om.filter_jit(lambda x: holder.model(x)), functools.partial(setattr, holder, name)


def method():
    trainer = Trainer(None)
    return trainer.step, functools.partial(setattr, trainer, "model")


def middle_link():
    outer = types.SimpleNamespace()
    jitted = om.filter_jit(lambda x: outer.inner[0].model(x))
    return jitted, lambda model: setattr(outer, "inner", [Trainer(model)])


def class_attribute():
    cls = type("Defaults", (), {})
    return attribute(cls())[0], functools.partial(setattr, cls, "model")


def hiding_the_class():
    return attribute(type("Defaults", (), {"model": Gain(9)})())


def helpers_global():
    return om.filter_jit(lambda x: helper(x)), lambda model: globals().update(MODEL=model)


def partials_dict():
    run = {}
    jitted = om.filter_jit(functools.partial(lambda run, x: run["model"](x), run))
    return jitted, lambda model: run.update(model=model)


def equal_static_argument():
    jitted, holders = om.filter_jit(lambda holder, x: holder.model(x)), []
    return lambda x: jitted(holders[-1], x), lambda model: holders.append(Alike(model))


def computed_name():
    holder, name = types.SimpleNamespace(), "head"
    jitted = om.filter_jit(lambda x: getattr(holder, f"{name}_1")(x))
    return jitted, functools.partial(setattr, holder, "head_1")


def data_set():
    rows = [{"x": 0} for _ in range(2000)]
    return om.filter_jit(lambda x: rows[7]["m"](x)), lambda model: rows[7].update(m=model)


LINKS = {
    "attribute": lambda: attribute(types.SimpleNamespace()),
    "slot": lambda: attribute(Slotted()),
    "thread-local": lambda: attribute(threading.local()),
    "Python module": lambda: attribute(types.ModuleType("script")),
    **{f.__name__: f for f in (method, middle_link, class_attribute, hiding_the_class)},
    **{f.__name__: f for f in (helpers_global, partials_dict, equal_static_argument)},
    **{f.__name__: f for f in (computed_name, data_set)},
}


@each(LINKS, "make")
def test_a_rebound_link_is_seen_while_the_old_module_lives(make):
    (jitted, point_to), models = make(), [Counter(2), Counter(5)]
    for model in [*models, models[0]]:
        point_to(model)
        assert answers(jitted, X) == [model.w] * 3
    assert [model.calls for model in models] == [6, 3]


def test_a_link_to_a_module_with_no_field_or_to_none_is_guarded():
    class Double(om.Module):
        def __call__(self, x):
            return 2 * x

    class Triple(om.Module):
        def __call__(self, x):
            return 3 * x

    trainer = Trainer(None)
    jitted = om.filter_jit(lambda x: trainer.model(x) if trainer.model else x)
    for trainer.model, expected in [(None, 1), (Double(), 2), (Triple(), 3), (None, 1)]:
        assert answers(jitted, X) == [expected] * 3


NAMED = {
    "beside an array": lambda: {"model": Gain(2), "epoch": f32(0)},
    "None": lambda: {"model": None},
    "empty": dict,
    "OrderedDict": lambda: collections.OrderedDict(model=Gain(2)),
    "defaultdict": lambda: collections.defaultdict(list, model=Gain(2)),
}


@each(NAMED, "make")
def test_an_edit_to_a_named_dict_is_seen_whatever_it_held(make):
    run = make()
    jitted = om.filter_jit(lambda x: x if run.get("model") is None else run["model"](x))
    twice(jitted, X)
    old, run["model"] = run.get("model"), Gain(5)
    assert answers(jitted, X) == [5] * 3
    run["epoch"] = 1  # which the function does not look up
    assert warm(jitted, X) == 5 != getattr(old, "w", 0)


@pytest.mark.parametrize("container", [list, collections.deque])
def test_an_edit_to_a_named_sequence_of_numbers_or_modules_is_seen(container):
    items = container()
    jitted = om.filter_jit(lambda x: x * sum(getattr(item, "w", item) for item in items))
    assert answers(jitted, X) == [0] * 3
    items.append(2)
    assert answers(jitted, X) == [2] * 3
    items[0] = Gain(5)
    assert answers(jitted, X) == [5] * 3


def record(log, value):
    log.append(value)


def test_a_list_that_a_callback_fills_causes_no_new_trace():
    direct, indirect, traces = [], [], []

    @om.filter_jit
    def step(x):
        traces.append(None)
        jax.debug.callback(lambda x: direct.append(x), x)
        jax.debug.callback(lambda x: record(indirect, x), x)

    for _ in range(3):
        step(X)
        jax.effects_barrier()
    assert (len(traces), len(direct), len(indirect)) == (1, 3, 3)


def test_a_trainers_bookkeeping_and_other_models_leave_it_warm():
    trainer, other = Trainer(Gain(2)), Box(Gain(3))
    other_step = om.filter_jit(lambda box: box.value.w)
    trainer.fit()
    for happen in (
        lambda: om.Shared(X),
        lambda: om.freeze(other),
        lambda: other_step(other),
        lambda: om.unfreeze(other),
        lambda: setattr(other, "value", Gain(4)),
        lambda: setattr(trainer, "best", om.clone(trainer.model)),
    ):
        happen()
        assert not is_slow(trainer.fit)


REBINDS = {"jit": ONCE["jit"], **CONTROL_FLOW}


@each(REBINDS)
@pytest.mark.leaks_by_itself  # the rebinding is a real leak, which the checker reports first
def test_rebinding_a_link_inside_raises_and_changes_nothing(run):
    agent = types.SimpleNamespace(model=Counter(2), target=(target := Counter(1)))

    def step(x):
        y = agent.target(agent.model(x))
        agent.target = om.clone(agent.model)
        return y

    with refused(om.MutationError, "agent.target", "om.update", keeps=[agent.model, target]):
        run(step, X)
    assert agent.target is target


@pytest.mark.leaks_by_itself  # the rebinding is a real leak, which the checker reports first
def test_swapping_items_or_rebinding_a_variable_inside_raises_too():
    first, second = pair = [Gain(1), Gain(2)]
    target = first

    def sync():
        nonlocal target
        target = om.clone(second)

    for fn, path in [(lambda: pair.reverse(), "pair[0]"), (sync, "target")]:
        with refused(om.MutationError, path, "om.update"):
            om.filter_jit(fn)()
    assert (pair, target) == ([first, second], first)


def test_the_advised_update_moves_the_target():
    agent = types.SimpleNamespace(model=Gain(2), target=Gain(1))
    om.filter_fori_loop(0, 1, lambda *_: om.update(agent.target, om.state(agent.model)), None)
    assert agent.target.w == 2


@pytest.mark.parametrize("row", [lambda n: n, lambda n: {"x": [n]}], ids=["numbers", "records"])
@each({name: ONCE[name] for name in ("jit", "scan")})
def test_no_call_walks_a_data_set_that_the_function_names(run, row):
    def work(size):
        data, model = [row(n) for n in range(size)], Gain()
        return len(files_run(lambda: run(lambda x: model(x) + bool(data), X)))

    work(2000)
    assert work(50_000) < 1.1 * work(2000)


def test_the_recompile_warning_names_a_link_that_keeps_changing():
    trainer, models = Trainer(None), [Gain(n) for n in range(12)]
    jitted = om.filter_jit(lambda: trainer.model.w)
    with pytest.warns(om.RecompileWarning, match=r"trainer\.model keeps"):
        for trainer.model in models:
            jitted()


def test_a_flag_or_a_text_that_chooses_the_module_is_watched():
    class Tasks:
        def __init__(self):
            self.heads, self.average = {"a": Gain(2), "b": Gain(3)}, Gain(5)
            self.task, self.use_average = "a", False

        def weight(self):
            return (self.average if self.use_average else self.heads[self.task]).w

    tasks = Tasks()
    jitted = om.filter_jit(tasks.weight)
    for tasks.task, tasks.use_average in [("a", False), ("b", False), ("b", True), ("a", False)]:
        assert [jitted() for _ in range(3)] == [tasks.weight()] * 3


class Heads:
    def __init__(self):
        self.heads, self.head_0, self.head_1, self.index = [Gain(2), Gain(3)], Gain(5), Gain(7), 0

    def by_index(self):
        index = self.index
        return self.heads[index].w

    def in_order(self):
        return self.heads[self.index].w - self.heads[1 - self.index].w

    def by_threshold(self):
        return (self.head_1 if self.index > 0.5 else self.head_0).w

    def by_name(self):
        return getattr(self, f"head_{self.index}").w


@pytest.mark.parametrize("number", [int, np.int64])
@pytest.mark.parametrize("method", ["by_index", "in_order", "by_threshold", "by_name"])
def test_a_number_that_chooses_the_module_is_watched(method, number):
    heads = Heads()
    jitted = om.filter_jit(eager := getattr(heads, method))
    for heads.index in map(number, [0, 1, 0]):
        assert answers(jitted) == [eager()] * 3


def test_an_installed_package_is_not_searched_far_if_the_code_names_every_module(install):
    def work(size):
        helpers = "".join(f"def f{n}(): return f{2 * n + 1}, f{2 * n + 2}\n" for n in range(size))
        plot, model = install(f"plotting{size}", helpers).f0, Gain()
        return len(files_run(lambda: om.filter_jit(lambda: model.w + callable(plot)).lower()))

    work(1500)  # the names in each code object are read once
    assert work(6000) < 1.1 * work(1500)


def test_a_route_through_an_installed_package_is_guarded(install):
    registry, first = install("catalogue", "def current(): return model"), Gain(2)
    registry.model, jitted = first, om.filter_jit(lambda: registry.current().w)
    assert answers(jitted) == [2] * 3
    registry.model = Gain(5)
    assert answers(jitted) == [5] * 3


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_installed_function_tells_its_argument_from_its_helpers_global(install, is_wrapped):
    source = "def helper(): return teacher\ndef total(model): return model.w + helper().w"
    project = install("project", source)
    total = (lambda model: project.total(model)) if is_wrapped else project.total
    project.teacher, jitted = Gain(2), om.filter_jit(total)
    assert answers(jitted, project.teacher) == [4] * 3
    assert answers(jitted, Gain(5)) == [7] * 3


def by_an_attribute_that_is_added(old, new):
    holder = Trainer(old)
    return lambda: getattr(holder, "best", holder.model), lambda: setattr(holder, "best", new)


def by_an_array_of_objects(old, new):
    grid = np.full((2, 2), old, object)
    return lambda: grid[1, 0], lambda: grid.__setitem__((1, 0), new)


def by_a_chain_map(old, new):
    models = collections.ChainMap({"other": 1}, {"model": old})
    return lambda: models["model"], lambda: models.update(model=new)


def by_an_enum(old, new):
    task = enum.Enum("Task", "old new")
    run = types.SimpleNamespace(task=task.old, heads={task.old: old, task.new: new})
    return lambda: run.heads[run.task], lambda: setattr(run, "task", task.new)


@pytest.mark.parametrize(
    "route", [by_an_attribute_that_is_added, by_an_array_of_objects, by_a_chain_map, by_an_enum]
)
def test_a_module_that_comes_to_hide_another_is_seen(route):
    get, edit = route(old := Gain(2), Gain(5))
    jitted = om.filter_jit(lambda: get().w)
    assert answers(jitted) == [old.w] * 3
    edit()
    assert answers(jitted) == [5] * 3


def test_a_route_never_leads_through_the_cache_of_another_jitted_function():
    class Owner:
        def __init__(self):
            self.model, self.step = Gain(2), om.filter_jit(self.read)

        def read(self):
            return self.model.w

    for _ in range(3):
        owner = Owner()
        assert owner.step() + om.filter_jit(functools.partial(Owner.read, owner))() == 4
    held = Walk.of([lambda: owner.step(), owner.step]).links.values()
    assert not any(link.value is owner.step._function.plans for link in held)
