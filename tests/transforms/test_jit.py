import contextvars
import dataclasses
import functools
import gc
import sys
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from objmod import nn
from tests.models import (
    Box,
    Cell,
    Counter,
    Gain,
    Pair,
    Total,
    assert_close,
    assert_same,
    f32,
    key,
    refused,
    unchanged,
)

MODEL = None


class Traced(Counter):
    traces: list = om.field(opaque=True, default_factory=list)

    def __call__(self, x):
        self.traces.append(None)
        return super().__call__(x)


def thrice(fn, *args):
    """The result, which must be the same from a new trace, a cached one and the warm path."""
    first, *others = [fn(*args) for _ in range(3)]
    assert others == [first, first]
    return first


def test_a_counting_module_called_eagerly_and_then_jitted_twice():
    module = Traced()
    module(f32(1))
    om.filter_jit(module)(f32(1))
    om.filter_jit(module)(f32(1))
    assert module.calls == 3
    assert len(module.traces) == 2  # the eager call, and one trace


def by_plain_object(module):
    holder = types.SimpleNamespace(model=module)
    return om.filter_jit(lambda x: holder.model(x))


def as_argument_and_capture(module):
    return functools.partial(om.filter_jit(lambda m, x: m(x) - m.w + module.w), module)


ROUTES = {
    "argument": lambda module: functools.partial(om.filter_jit(lambda m, x: m(x)), module),
    "keyword": lambda module: functools.partial(om.filter_jit(lambda x, m: m(x)), m=module),
    "closure": lambda module: om.filter_jit(lambda x: module(x)),
    "global": lambda _: om.filter_jit(lambda x: MODEL(x)),
    "plain object": by_plain_object,
    "partial": lambda module: om.filter_jit(functools.partial(Traced.__call__, module)),
    "bound method": lambda module: om.filter_jit(module.__call__),
    "module": om.filter_jit,
    "argument and capture": as_argument_and_capture,
}


@pytest.mark.parametrize("route", ROUTES)
def test_new_weights_are_seen_with_no_retrace(route, monkeypatch):
    module = Traced(2)
    monkeypatch.setitem(globals(), "MODEL", module)
    call = ROUTES[route](module)
    assert thrice(call, f32(3)) == 6
    module.w = f32(5)
    assert call(f32(3)) == 15
    assert (module.calls, len(module.traces)) == (4, 1)


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_new_static_value_child_or_mode_is_seen(as_argument):
    model = Pair(1, [Gain(2), nn.Dropout(0.999, key=key()).eval()])

    def fn(model):
        return model.left * nn.Sequential(*model.right)(f32(3))

    call = functools.partial(om.filter_jit(fn), model)
    call = call if as_argument else om.filter_jit(lambda: fn(model))
    assert thrice(call) == 6
    model.left = 2
    assert thrice(call) == 12
    model.right.append(Gain(10))
    assert thrice(call) == 120
    model.train()
    assert thrice(call) == 0
    model.eval()
    assert thrice(call) == 120


def test_weights_read_through_the_dataclass_helpers_are_not_baked_in():
    gain, read = Gain(2), om.filter_jit(lambda gain: dataclasses.asdict(gain)["w"])
    assert thrice(read, gain) == 2
    gain.w = f32(5)
    assert read(gain) == 5


def test_rebinding_a_closure_variable_or_a_global_is_seen(monkeypatch):
    first = module = Gain(2)
    scale, offset = 1, f32(0)
    monkeypatch.setitem(globals(), "MODEL", Gain(1))
    call = om.filter_jit(lambda x: scale * MODEL(module(x)) + offset)
    assert thrice(call, f32(3)) == 6
    module = Gain(5)
    assert thrice(call, f32(3)) == 15
    monkeypatch.setitem(globals(), "MODEL", Gain(10))
    assert thrice(call, f32(3)) == 150
    module, scale = first, 2
    assert thrice(call, f32(3)) == 120
    offset = f32(1)
    assert thrice(call, f32(3)) == 121


def test_rebinding_is_seen_through_a_stack_of_transforms():
    module = Gain(2)
    call = om.filter_jit(om.filter_vmap(om.filter_grad(lambda x: module(x))))
    first = module
    assert thrice(call, f32([1])) == first.w
    module = Gain(5)
    assert call(f32([1])) == 5


def test_the_death_of_a_captured_module_retraces_and_the_cache_keeps_none_alive():
    trainer = types.SimpleNamespace(model=Box(Counter(2)))
    call = om.filter_jit(lambda x: trainer.model.value(x))
    assert thrice(call, f32(3)) == 6
    child = weakref.ref(trainer.model.value)
    trainer.model = Box(Counter(5))
    assert call(f32(3)) == 15
    gc.collect()
    assert child() is None


def test_a_model_and_adam_rebuilt_twenty_times_share_one_trace_and_are_collected():
    traces, references = [], []

    @om.filter_jit
    def step(model, optimizer):
        traces.append(None)
        optimizer.update(model, om.filter_grad(lambda model: model(3.0))(model))

    for start in range(20):
        model = Counter(start)
        optimizer = om.Optimizer(model, optax.adam(0.5))
        step(model, optimizer)
        assert_close(model.w, start - 0.5, 1e-4)
        references += weakref.ref(model), weakref.ref(optimizer)
    del model, optimizer
    gc.collect()
    assert len(traces) == 1
    assert [reference() for reference in references] == [None] * 40


def test_a_python_int_counts_a_hundred_calls_and_warns_once():
    box = Box(0)

    @om.filter_jit
    def step(box):
        box.value += 1

    with pytest.warns(om.RecompileWarning, match=r"value.*from \d+ to \d+") as caught:
        for _ in range(100):
            step(box)
    assert box.value == 100
    assert len(caught) == 1
    assert "om.buffer()" in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("make", "expected"),
    [(int, r"argument scale.*from 9 to 10"), (np.zeros, r"argument scale.*\[9\] to .*\[10\]")],
)
def test_the_recompile_warning_names_a_changing_argument(make, expected):
    call = om.filter_jit(lambda scale: None)
    with pytest.warns(om.RecompileWarning, match=expected):
        for size in range(12):
            call(scale=make(size))


@pytest.mark.parametrize("route", ["closure", "module", "bound method"])
def test_the_recompile_warning_names_a_field_reached_by_another_route(route):
    class Ticking(Box):
        def __call__(self):
            self.value += 1

    ticking = Ticking(0)
    fn = {"closure": lambda: ticking(), "module": ticking, "bound method": ticking.__call__}[route]
    with pytest.warns(om.RecompileWarning, match=r"\.value.*from 9 to 10"):
        for _ in range(12):
            om.filter_jit(fn)()


def test_a_variable_that_the_function_itself_rebinds_does_not_retrace():
    traces = 0

    @om.filter_jit
    def call():
        nonlocal traces
        traces += 1

    thrice(call)
    assert traces == 1


def test_switching_between_a_few_traces_does_not_warn():
    box, call = Box(), om.filter_jit(lambda box: box.value)
    with warnings.catch_warnings(action="error"):
        for value in [1, 2, 3] * 15:
            box.value = value
            assert call(box) == value


@pytest.mark.parametrize("as_argument", [False, True])
def test_identity_tests_give_what_they_do_in_eager(as_argument):
    a, b, c = Gain(1), Gain(10), Gain(100)
    parent = Box([a, b])
    if as_argument:
        jitted = om.filter_jit(lambda parent: sum(x.w for x in parent.value if x is not a))
        call = functools.partial(jitted, parent)
    else:
        call = om.filter_jit(lambda: sum(x.w for x in parent.value if x is not a))
    for layers, expected in [([a, b], 10), ([b, a], 10), ([c, b], 110), ([a, c], 100)]:
        parent.value = layers
        assert thrice(call) == expected


def test_the_same_module_twice_and_two_modules_do_not_share_a_trace():
    first, second = Total(), Total()
    call = om.filter_jit(lambda a, b: (a(1.0), b(1.0), a is b))
    assert call(first, first) == (1, 2, True)
    assert call(first, second) == (3, 1, False)
    assert call(second, second) == (2, 3, True)


def through_attribute(module, _):
    holder = types.SimpleNamespace(model=module)
    return lambda: holder.model


def through_class_attribute(module, _):
    holder = type("Holder", (), {"model": module})
    return lambda: holder.model


def through_local_import(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "registry", types.ModuleType("registry"))
    sys.modules["registry"].model = module

    def get():
        from registry import model

        return model

    return get


def through_globals(module, monkeypatch):
    monkeypatch.setitem(globals(), "MODEL", module)
    return lambda: globals()["MODEL"]


def through_thread_local(module, _):
    local = threading.local()
    local.model = module
    return lambda: local.model


def through_context_variable(module, _):
    variable = contextvars.ContextVar("model")
    variable.set(module)
    return variable.get


def through_cache(module, _):
    pending = [module]
    get = functools.cache(lambda: pending.pop())
    get()
    return get


SECOND_ROUTES = {
    "closure": lambda module, _: lambda: module,
    "attribute": through_attribute,
    "class attribute": through_class_attribute,
    "local import": through_local_import,
    "globals()": through_globals,
    "weak reference": lambda module, _: weakref.ref(module),
    "thread-local": through_thread_local,
    "context variable": through_context_variable,
    "cached getter": through_cache,
}


@pytest.mark.parametrize("route", SECOND_ROUTES)
def test_a_module_that_was_both_argument_and_capture_stays_captured(route, monkeypatch):
    teacher, student = Gain(2), Gain(5)
    get = SECOND_ROUTES[route](teacher, monkeypatch)
    distance = om.filter_jit(lambda model: model.w - get().w)
    assert thrice(distance, teacher) == 0
    assert thrice(distance, student) == 3
    assert thrice(distance, teacher) == 0


def test_a_method_that_names_one_instance_tells_it_from_the_others():
    class Student(Gain):
        @om.filter_jit
        def distance(self):
            return self.w - teacher.w

    teacher = Student(2)
    assert [teacher.distance(), Student(5).distance(), teacher.distance()] == [0, 3, 0]


def test_an_argument_of_the_first_call_may_become_the_capture_of_a_later_one():
    first, second = Gain(2), Gain(5)
    box = Box(second)
    call = om.filter_jit(lambda model: model.w - box.value.w)
    assert thrice(call, first) == -3
    box.value = first
    assert [call(first), call(second)] == [0, 3]


def test_a_module_passed_in_and_returned_is_the_same_object():
    captured = Gain()
    call = om.filter_jit(lambda box: (box, {"child": box.value}, Pair(box, captured)))
    for box in [Box(Gain())] * 3 + [Box(Gain())]:
        same, child, new = call(box)
        assert same is new.left is box
        assert child["child"] is box.value
        assert new.right is captured


def test_each_call_builds_new_modules_and_containers():
    call = om.filter_jit(lambda x: [Box([Total(x)]), []])
    results = [call(f32(1)) for _ in range(3)]
    results[1][0].value[0](1.0)
    results[1][1].append(None)
    assert [(box.value[0].total, len(rest)) for box, rest in results] == [(1, 0), (2, 1), (1, 0)]


def test_a_new_module_that_is_stored_and_returned_is_one_object():
    box = Box()

    @om.filter_jit
    def renew():
        box.value = Counter()
        box.value(1.0)
        return box.value

    children = []
    for _ in range(3):
        children.append(renew())
        assert box.value is children[-1]
    assert [child.calls for child in children] == [1, 1, 1]
    assert len(set(map(id, children))) == 3


def test_a_child_that_is_written_and_then_replaced_keeps_its_write():
    box = Box(Counter())

    @om.filter_jit
    def rotate(box):
        box.value(1.0)
        box.value = Counter()

    for _ in range(3):
        old = box.value
        rotate(box)
        assert (old.calls, box.value.calls) == (1, 0)


def test_swapping_two_children_swaps_them_on_every_call():
    first, second = Counter(1), Counter(2)
    pair = Pair(first, second)

    @om.filter_jit
    def swap():
        pair.left, pair.right = pair.right, pair.left
        return pair.left(1.0)

    assert [swap() for _ in range(5)] == [2, 1, 2, 1, 2]
    assert (pair.left, pair.right, first.calls, second.calls) == (second, first, 2, 3)


def test_a_static_write_is_made_even_if_it_changed_nothing_when_traced():
    dropout = nn.Dropout(0.5, key=key()).eval()
    evaluate = om.filter_jit(lambda: dropout.eval()(f32(1)))
    assert thrice(evaluate) == 1
    dropout.train()
    assert (evaluate(), dropout.training) == (1, False)


def test_assigning_the_child_that_is_already_there_is_still_an_assignment():
    first, second = Gain(1), Gain(2)
    box = Box(first)

    @om.filter_jit
    def reset():
        box.value = first

    thrice(reset)
    box.value = second
    reset()
    assert box.value is first


def test_storing_an_argument_that_is_already_there_is_still_an_assignment():
    box, first, second = Box(), Gain(1), Gain(2)
    store = om.filter_jit(lambda child: setattr(box, "value", child))
    for child in (first, first, second, second, first):
        store(child)
        assert box.value is child


def test_the_child_that_is_returned_is_the_one_held_now():
    box, children = Box(), [Gain(), Gain()]
    get = om.filter_jit(lambda: box.value)
    for child in children * 2:
        box.value = child
        assert thrice(get) is child


def test_a_tie_that_is_made_or_broken_between_calls_is_seen():
    first, second = Total(), Total()
    pair = Pair(first, second)
    call = om.filter_jit(lambda: (pair.left(1.0), pair.right(1.0)))
    assert [call(), call()] == [(1, 1), (2, 2)]
    pair.right = first
    assert [call(), call()] == [(3, 4), (5, 6)]
    pair.right = second
    assert call() == (7, 3)


def test_a_number_assigned_to_a_buffer_follows_its_dtype():
    total = Total(f32(1))
    reset = om.filter_jit(lambda: setattr(total, "total", 0))
    thrice(reset)
    total.total = jnp.ones((), jnp.bfloat16)
    reset()
    assert (total.total.dtype, total.total) == (jnp.bfloat16, 0)


def test_any_python_value_is_an_argument_and_a_result():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        scale: int

    values = ["text", None, 1, 1.0, True, jnp.tanh, Gain, Settings(2), ..., {"b": 1, "a": [2]}]
    identity = om.filter_jit(lambda value: value)
    for value in values:
        assert repr(thrice(identity, value)) == repr(value)


def test_numbers_are_static_and_numpy_values_are_traced():
    seen = om.filter_jit(lambda *args: [isinstance(arg, jax.core.Tracer) for arg in args])
    assert thrice(seen, 1, 2.0, np.float32(1), np.ones(2), f32(1)) == [0, 0, 1, 1, 1]


def test_weak_and_strong_arguments_do_not_share_a_trace():
    call = om.filter_jit(lambda x: (x * jnp.ones((), jnp.bfloat16)).dtype)
    assert thrice(call, jnp.asarray(1.0)) == jnp.bfloat16
    assert thrice(call, f32(1)) == jnp.float32


def test_keywords_keep_their_order_and_are_not_mistaken_for_a_dict():
    call = om.filter_jit(lambda *args, **kwargs: (len(args), *kwargs.items()))
    for _ in range(2):
        assert call(a=f32(1), b=f32(2)) == (0, ("a", 1), ("b", 2))
        assert call(b=f32(1), a=f32(2)) == (0, ("b", 1), ("a", 2))
        assert call({"a": f32(1), "b": f32(2)}) == (1,)
        assert call(fn=1, self=2) == (0, ("fn", 1), ("self", 2))


def test_a_plain_object_counts_by_identity():
    class Trainer:
        def __init__(self, model):
            self.model = model

        @om.filter_jit
        def step(self, x):
            return self.model(x)

    first, second = Trainer(Counter(2)), Trainer(Counter(5))
    assert [thrice(first.step, f32(3)), thrice(second.step, f32(3))] == [6, 15]
    assert (first.model.calls, second.model.calls) == (3, 3)


def test_methods_of_plain_objects_that_compare_equal_are_told_apart():
    @dataclasses.dataclass(frozen=True)
    class Trainer:
        model: Gain

        def step(self, x):
            return self.model(x)

    trainers = Trainer(Gain(2)), Trainer(Gain(5))
    assert [om.filter_jit(trainer.step)(f32(3)) for trainer in trainers] == [6, 15]


def test_functions_as_arguments_reach_their_own_modules():
    def caller(module):
        return lambda x: module(x)

    counters = Counter(2), Counter(5)
    call = om.filter_jit(lambda fn, x: fn(x))
    assert [thrice(call, caller(counter), f32(3)) for counter in counters] == [6, 15]
    assert [thrice(call, counter.__call__, f32(3)) for counter in counters] == [6, 15]
    assert [counter.calls for counter in counters] == [6, 6]


def test_different_methods_of_one_module_do_not_share_a_trace():
    class Two(Gain):
        def up(self):
            return self.w + 1

        def down(self):
            return self.w - 1

    two = Two(2)
    assert [thrice(om.filter_jit(method)) for method in (two.up, two.down)] == [3, 1]


def test_the_arrays_of_a_partial_are_never_baked_in():
    def scale(w, x):
        return w * x

    assert [om.filter_jit(functools.partial(scale, f32(w)))(f32(3)) for w in (2, 5)] == [6, 15]


@pytest.mark.parametrize("value", [{1}, types.SimpleNamespace(a=1), bytearray(1)], ids=type)
def test_an_unhashable_static_argument_is_refused(value):
    counter = Counter()
    with refused(TypeError, "options.a", "hashable", "frozen dataclass", keeps=counter):
        om.filter_jit(lambda options: counter(1.0))(options={"a": value})


def test_lower_takes_abstract_arguments_and_changes_nothing():
    counter, captured = Counter(), Counter()
    call = om.filter_jit(lambda model, x: jnp.tanh(captured(model(x))))
    with unchanged([counter, captured]):
        assert "tanh" in call.lower(counter, f32(1)).as_text()
        abstract = om.filter_eval_shape(Counter), jax.ShapeDtypeStruct((2,), jnp.float32)
        assert "2xf32" in call.lower(*abstract).as_text()


def test_a_jitted_function_follows_jaxs_settings():
    call = om.filter_jit(lambda: jnp.zeros(()).dtype)
    assert thrice(call) == jnp.float32
    with jax.enable_x64():
        assert thrice(call) == jnp.float64


def test_a_recursive_jitted_function_writes_once_for_each_level():
    counter = Counter(2)

    @om.filter_jit
    def power(n):
        return f32(1) if n == 0 else counter(power(n - 1))

    assert [power(3), power(3), power(2)] == [8, 8, 4]
    assert counter.calls == 8


def test_an_inner_jitted_function_is_not_stale_in_a_cached_outer_one():
    box = Box(Counter(2))
    inner = om.filter_jit(lambda x: box.value(x))
    outer = om.filter_jit(lambda x: inner(inner(x)))
    assert (thrice(inner, f32(1)), thrice(outer, f32(1))) == (2, 4)
    box.value.w = f32(3)
    assert (outer(f32(1)), box.value.calls) == (9, 11)
    box.value = Gain(5)
    assert outer(f32(1)) == 25


def test_an_inner_jitted_function_may_close_over_a_tracer():
    holder = types.SimpleNamespace()
    inner = om.filter_jit(lambda: holder.x * 2)

    def outer(x):
        holder.x = x
        y = inner()
        del holder.x
        return y

    assert [om.filter_value_and_grad(outer)(x) for x in (1.0, 3.0)] == [(2, 2), (6, 2)]


def test_debug_callbacks_run_on_every_call():
    counter, seen = Counter(), []
    call = om.filter_jit(lambda: jax.debug.callback(seen.append, counter(counter.calls)))
    thrice(call)
    jax.effects_barrier()
    assert sorted(seen) == [0, 2, 4]


@pytest.mark.full_run
def test_four_threads_trace_and_call_one_function_on_their_own_models():
    barrier = threading.Barrier(4, timeout=120)
    shared = Gain(2)

    @om.filter_jit
    def step(model):
        model.left(f32(1))
        barrier.wait()  # so all four are tracing at once, each with a write pending
        return om.filter_scan(lambda x, _: (model.left(shared(x)) / 4, None), f32(1), length=2)[0]

    def work(seed):
        model = Pair(Cell(key=key(seed)), seed)  # the static seed gives each its own trace
        return [step(model) for _ in range(10)][-1], model.left

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    for seed, (result, cell) in enumerate(results):
        eager = Cell(key=key(seed))
        for _ in range(10):
            eager(f32(1))
            expected = eager(shared(eager(shared(f32(1))) / 4)) / 4
        assert_close(result, expected)
        assert_same(cell, eager)


def test_four_threads_share_one_trace():
    barrier = threading.Barrier(4, timeout=120)
    step = om.filter_jit(lambda total, x: total(x))

    def work(amount):
        total, x = Total(), f32(amount)
        barrier.wait()
        for _ in range(200):
            step(total, x)
        return total.total

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 200, 400, 600]


def test_another_thread_never_sees_a_write_that_is_being_traced():
    total = Total(1.0)

    @om.filter_jit
    def step(x):
        total(x)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: float(total.total)).result()

    assert (step(f32(2)), total.total) == (1, 3)


@pytest.mark.leaks_by_itself  # the test keeps the stand-ins, as a traceback would
@pytest.mark.parametrize("route", ["alias", "attribute"])
def test_a_lingering_stand_in_does_not_fail_a_later_call(route):
    counter, holder, stand_ins = Counter(2), types.SimpleNamespace(), []
    calls = om.filter_jit(lambda: (counter if route == "alias" else holder.model).calls + 0)

    def loss(model):
        stand_ins.append(model)
        holder.model = model
        return model(f32(1)) * calls()

    assert [om.filter_grad(loss)(counter).w for _ in range(3)] == [1, 2, 3]


@pytest.mark.leaks_by_itself
def test_a_lingering_lane_or_slice_does_not_fail_a_later_call():
    counters, holder, kept = (
        om.filter_vmap(Counter)(f32([2, 3])),
        types.SimpleNamespace(),
        [],
    )
    apply = om.filter_jit(lambda x: holder.model(x))

    def use(model, x):
        kept.append(model)
        holder.model = model
        return apply(x)

    for _ in range(2):
        assert om.filter_vmap(use)(counters, f32([1, 1])).tolist() == [2, 3]
        assert om.filter_scan(lambda x, model: (use(model, x), None), f32(1), counters)[0] == 6
        assert om.filter_jit(lambda: om.filter_vmap(use)(counters, f32([1, 1])))().sum() == 5
    assert counters.calls.tolist() == [6, 6]


@pytest.mark.leaks_by_itself  # as does any error raised in a rule of plain JAX
def test_a_plain_forward_rule_that_a_cached_trace_would_keep_is_refused():
    gain, identity = Gain(), jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], gain.w * tangents[0]))
    assert om.filter_grad(identity)(f32(1)) == 2
    gradient = om.filter_grad(om.filter_jit(lambda x: identity(x)))
    for _ in range(2):
        with pytest.raises(om.StructureError, match=r"read a Gain(?s:.*)om\.filter_custom_jvp"):
            gradient(f32(1))
