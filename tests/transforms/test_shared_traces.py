"""A trace is shared only when that is right, and is then shared; and caches keep nothing alive."""

import dataclasses
import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from sklearn.preprocessing import StandardScaler

import objmod as om
from objmod import nn
from tests.counting import compilations
from tests.models import Box, Gain, f32, key, refused
from tests.transforms.once import ONCE, each

X, SCALAR = f32(1), jax.ShapeDtypeStruct((), jnp.float32)
SCALE = NET = None
CONFIG = types.SimpleNamespace(scale=None)
STAGED = {name: ONCE[name] for name in ("jit", "scan", "cond")}


def scaled(x):
    return x * SCALE


class Settings:
    scale = None

    def apply(self, x):
        return x * self.scale


SETTINGS = Settings()
READERS = {
    "a global": lambda: lambda x: x * SCALE,
    "a helper's global": lambda: lambda x: scaled(x),
    "an attribute": lambda: lambda x: x * CONFIG.scale,
    "a class attribute, by a method": lambda: lambda x: SETTINGS.apply(x),
}
apply = om.filter_jit(lambda fn, x: fn(x))
apply_plainly = jax.jit(lambda model, x: model(x))
WAYS = {
    "a new jit of a new model": lambda fn: om.filter_jit(nn.Sequential(fn))(X),
    "a new model": lambda fn: apply(nn.Sequential(fn), X),
    "a new model in jax.jit": lambda fn: apply_plainly(nn.Sequential(fn), X),
    "an argument": lambda fn: apply(fn, X),
}


@pytest.mark.filterwarnings("ignore::objmod.RecompileWarning")
@each(WAYS, "way")
@each(READERS, "make")
def test_a_new_function_sees_what_it_names_as_it_is_now(make, way, monkeypatch):
    for scale in (2, 3, 2):
        monkeypatch.setitem(globals(), "SCALE", scale)
        CONFIG.scale = Settings.scale = scale
        assert way(make()) == scale


def test_a_lambda_argument_runs_and_writes_the_module_that_its_global_holds_now(monkeypatch):
    nets = [Gain(2), Gain(3)]
    for net in nets:
        monkeypatch.setitem(globals(), "NET", net)
        assert apply(lambda x: NET(x), X) == net.w


@pytest.mark.parametrize("wrap", [lambda f: f, om.filter_grad])
def test_a_new_wrapper_shares_a_trace_only_while_all_that_it_names_is_unchanged(wrap):
    config, traces = Settings(), []

    def step(config, x):
        traces.append(None)
        return x * config.scale

    for config.scale in (2, 2, 3, 3, 2):
        assert om.filter_jit(wrap(functools.partial(step, config)))(X) == config.scale
    assert len(traces) == 2


OPTIMIZERS = {
    "cosine": lambda: optax.sgd(optax.cosine_decay_schedule(0.1, 10)),
    "warm-up": lambda: optax.adamw(optax.warmup_cosine_decay_schedule(0.1, 0.2, 2, 10)),
    "piecewise": lambda: optax.sgd(optax.piecewise_constant_schedule(0.1, {3: 0.5})),
    "injected": lambda: optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 5)),
    "accumulating": lambda: optax.MultiSteps(optax.sgd(optax.linear_schedule(0.1, 0, 5)), 1),
    "a lambda": lambda: optax.chain(optax.clip(1.0), optax.sgd(lambda n: 0.1 / jnp.sqrt(n + 1))),
}


@each(OPTIMIZERS, "make")
def test_rebuilt_optimizers_with_schedules_share_one_trace(make):
    traces = []

    @om.filter_jit
    def step(model, optimizer):
        traces.append(None)
        optimizer.update(model, om.filter_grad(lambda model: model(X))(model))

    for _ in range(3):
        model = Gain(1)
        step(model, om.Optimizer(model, make()))
        assert model.w == pytest.approx(0.9, abs=1e-3)
    assert len(traces) == 1


class Host(Gain):
    def __call__(self, x):
        return jax.pure_callback(lambda x: np.asarray(self.w) * np.asarray(x), SCALAR, x)


class Reversal(Gain):
    def __call__(self, x):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (self.w * g,))
        return identity(x)


def carried(model, x):
    return om.filter_fori_loop(0, 1, lambda _, pair: (pair[0], pair[0](pair[1])), (model, x))[1]


@pytest.mark.leaks_by_itself
@pytest.mark.parametrize("cls", [Host, Reversal])
@pytest.mark.parametrize("run", [apply, carried], ids=["jit", "loop"])
def test_a_callback_or_a_rule_reads_the_module_of_its_own_call(cls, run):
    def call(model):
        return run(model, X) if cls is Host else om.filter_grad(lambda x: run(model, x))(X)

    first, second = cls(2), cls(5)
    assert [float(call(model)) for model in (first, second, first, second)] == [2, 5, 2, 5]
    first.w = f32(7)
    assert call(first) == 7


@each(STAGED | {"an argument": apply})
def test_a_callback_writes_to_the_list_or_variable_of_its_own_call(run):
    def appending():
        log = []
        run(lambda x: (io_callback(lambda x: log.append(1), None, x), x)[1], X)
        jax.effects_barrier()
        return len(log)

    def counting():
        count = 0

        def add(_):
            nonlocal count
            count += 1

        run(lambda x: (io_callback(add, None, x), x)[1], X)
        jax.effects_barrier()
        return count

    assert [experiment() for experiment in (appending, counting) * 3] == [1] * 6


def test_a_function_in_a_result_belongs_to_its_own_call():
    reader = om.filter_jit(lambda model: lambda: model.w)
    assert [reader(model)() for model in [Gain(2), Gain(5)]] == [2, 5]

    def noting(log):
        return lambda: log.append(None)

    passed, logs = om.filter_jit(lambda fn: fn), [[], []]
    for fn in [passed(noting(log)) for log in logs]:
        fn()
    assert logs == [[None], [None]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def backward_times(factor, x):
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def forward_times(factor, x):
    return x


backward_times.defvjp(lambda _, x: (x, None), lambda factor, _, g: (factor * g,))
forward_times.defjvp(lambda factor, primals, tangents: (primals[0], factor * tangents[0]))


@pytest.mark.leaks_by_itself
@pytest.mark.parametrize("rule", [backward_times, forward_times], ids=["vjp", "jvp"])
def test_a_long_lived_body_gets_the_rule_of_each_call_and_compiles_each_once(rule):
    def body(x, _):
        return rule(factor, x), None

    gradient = om.filter_grad(lambda x: om.filter_scan(body, x, length=1)[0])
    for factor in (2.0, 3.0):
        assert gradient(X) == factor
    with compilations() as found:
        assert gradient(X) == 3
    assert found == []


class ReluCell(Gain):
    def __call__(self, x, state):
        return jax.nn.relu(self.w * x + state)


def stack_loss():
    stack = nn.Stack(lambda key: nn.MLP(1, 1, 1, 1, key=key), 2, key=key())
    return stack, lambda stack: stack(jnp.ones(1)).sum()


def rnn_loss():
    return nn.RNN(ReluCell()), lambda rnn: rnn(jnp.ones((2, 1)), jnp.ones(1))[0].sum()


@pytest.mark.leaks_by_itself  # under the leak checker, JAX 0.10 compiles every eager call anew
@pytest.mark.parametrize("make", [stack_loss, rnn_loss])
def test_a_repeated_eager_gradient_through_relu_compiles_and_keeps_nothing(make):
    model, loss = make()
    om.filter_grad(loss)(model)
    with compilations() as found:
        om.filter_grad(loss)(model)
    assert found == []
    arrays = [*map(weakref.ref, om.state(model).values())]
    del model
    gc.collect()
    assert [array() for array in arrays] == [None] * len(arrays)


class Trainer:
    def __init__(self, wrap):
        self.data, self.model = jnp.arange(3.0), Gain()
        self.step = wrap(self)

    def read(self, index):
        return self.model(self.data[index])

    decorated = om.filter_jit(read)


HOLDERS = {
    "a bound method": lambda self: om.filter_jit(self.read),
    "a decorated method": lambda self: self.decorated,
    "a partial": lambda self: om.filter_jit(functools.partial(Trainer.read, self)),
    "a lambda": lambda self: om.filter_jit(lambda index: self.read(index)),
    "a loop": lambda self: lambda i: om.filter_fori_loop(0, 1, lambda *_: self.read(i), X),
    "a gradient": lambda self: (
        lambda i: om.filter_grad(
            lambda x: ONCE["scan"](lambda x: jax.nn.relu(x * self.read(i)), x)
        )(X)
    ),
}


@each(HOLDERS, "wrap")
def test_a_dropped_trainer_frees_its_model_and_its_data(wrap):
    trainer = Trainer(wrap)
    assert [trainer.step(jnp.array(1)) for _ in range(2)] == [2, 2]
    jax.effects_barrier()
    references = [*map(weakref.ref, (trainer, trainer.data, trainer.model.w))]
    del trainer
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_stream_of_new_models_gets_no_plans_until_one_stays():
    jitted = om.filter_jit(lambda box: box.value)
    for n in range(20):
        box = Box(f32(n))
        assert jitted(box) == n
    assert jitted(Box(jnp.int32(1))).dtype == jnp.int32
    assert jitted(Box("text")) == "text"
    assert jitted._function.plans.recent == []
    jitted(box)
    assert len(jitted._function.plans.recent) == 1


@pytest.mark.parametrize("donate", ["none", "all", None, (0,)])
def test_donate_is_true_or_false(donate):
    with refused(ValueError, "donate=True or donate=False", repr(donate)):
        om.filter_jit(scaled, donate=donate)


def _reader_of_array(size):
    array = np.zeros(size)
    return lambda: lambda x: x * array[0], array.fill


def _reader_of_data_set():
    data = [0] * 5000
    return lambda: lambda x: x * data[0], lambda n: data.__setitem__(0, n)


def _reader_of_iterator():
    numbers = iter([1, 2, 3])
    return lambda: lambda x: x * next(numbers), lambda _: None


def _reader_of_computed_name():
    config, index = types.SimpleNamespace(), 1
    return lambda: lambda x: x * getattr(config, f"r{index}"), lambda n: setattr(config, "r1", n)


def _reader_of_every_field():
    @dataclasses.dataclass(eq=False)
    class Config:
        first: int

    config = Config(0)
    return lambda: lambda x: x * dataclasses.astuple(config)[0], config.__init__


def _reader_of_another_packages_object():
    scaler = StandardScaler()
    return lambda: lambda x: x * scaler.inverse_transform([[0]])[0, 0], lambda n: scaler.fit([[n]])


EDITED = {
    "every field": _reader_of_every_field,
    "another package's object": _reader_of_another_packages_object,
    "a small array": functools.partial(_reader_of_array, 2),
    "a large array": functools.partial(_reader_of_array, 5000),
    "a data set": _reader_of_data_set,
    "an iterator": _reader_of_iterator,
    "a computed name": _reader_of_computed_name,
}


@pytest.mark.parametrize("hold", [nn.Sequential, lambda fn: fn], ids=["in a field", "argument"])
@pytest.mark.parametrize("name", EDITED)
def test_a_new_function_sees_state_that_was_edited_in_place(name, hold):
    (new_function, edit), apply = EDITED[name](), om.filter_jit(lambda fn, x: fn(x))
    held, found = [], []
    for number in (1, 2, 3):
        edit(number)
        held.append(hold(new_function()))
        found += [apply(held[-1], f32(1)) for _ in range(3)]
    assert found == [1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("is_model", [False, True], ids=["partial", "model"])
@pytest.mark.parametrize("name", EDITED)
def test_a_new_wrapper_of_a_new_callable_sees_it_too(name, is_model):
    new_function, edit = EDITED[name]()
    read, found = new_function(), []

    class Reading(om.Module):
        def __call__(self, x):
            return read(x)

    held = [Reading() if is_model else functools.partial(read) for _ in range(3)]
    for number, fn in enumerate(held, 1):
        edit(number)
        found.append(om.filter_jit(fn)(X))
    assert found == [1, 2, 3]


def test_new_wrappers_of_one_function_share_a_trace_though_it_names_a_data_set():
    data, traces = np.ones(5000), []

    def first(x):
        traces.append(1)
        return x * data[0]

    assert [om.filter_jit(first)(X) for _ in range(3)] == [1] * 3 and len(traces) == 1


def test_models_that_name_a_small_numpy_array_share_a_trace_until_it_is_edited():
    (new_function, edit), traces = _reader_of_array(2), []
    apply = om.filter_jit(lambda model, x: (traces.append(1), model(x))[1])
    models = [nn.Sequential(new_function()) for _ in range(3)]
    assert [apply(model, f32(1)) for model in models * 2] == [0] * 6 and len(traces) == 1
    edit(5)
    assert [apply(model, f32(1)) for model in models] == [5] * 3 and len(traces) == 2


def test_the_recompile_warning_names_the_state_that_keeps_functions_apart():
    (new_function, _), apply = _reader_of_array(5000), om.filter_jit(lambda fn, x: fn(x))
    with pytest.warns(om.RecompileWarning, match="a function that names array"):
        for function in [new_function() for _ in range(12)]:
            apply(function, f32(1))
