"""After calls that take `filter_jit`'s warm path, each of its guards still sees its change."""

import collections
import enum
import functools
import gc
import weakref
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import objmod as om
from tests.models import Box, Counter, Gain, Pair, assert_close, assert_same, f32
from tests.transforms.warming import files_run, is_slow, twice, warm


@pytest.fixture(autouse=True)
def _stay_warm():
    gc.disable()  # a full collection sends the next call down the slow path
    yield
    gc.enable()


class Shift(eqx.Module):
    by: jax.Array
    times: int


class Everything(om.Module):
    """Each way of holding something, all of which reach the result."""

    w: Any
    scale: Any
    child: Any
    children: list
    named: dict
    sizes: list
    nested: tuple
    table: Any = om.buffer()
    taps: list = om.buffer()
    shift: Shift
    token: Any = om.field(opaque=True)
    training: bool = True

    def __init__(self):
        self.w, self.scale, self.child = f32(2), 3, Counter(1.5)
        self.children, self.named = [Counter(2), Counter(3)], {"a": Counter(4), "b": Counter(5)}
        self.sizes, self.nested = [1, 2], ([3], [4, 5])
        self.table, self.taps = {"p": f32(1), "q": f32(2)}, [f32(3), Counter(6)]
        self.shift, self.token = Shift(f32(1), 2), (7,)

    def __call__(self, x):
        x = x * self.scale + (0 if self.w is None else jnp.sum(self.w)) + self.training
        for layer in [self.child, *self.children, *self.named.values(), self.taps[1]]:
            x = layer(x) / 4 + 1
        numbers = [*self.sizes, *self.nested[0], 0, *self.nested[1], *self.token, self.taps[0]]
        numbers += [*map(len, self.named), *map(len, self.table), *self.table.values()]
        x += (
            sum(i * jnp.sum(n) for i, n in enumerate(numbers, 1)) + self.shift.by * self.shift.times
        )
        self.table[next(iter(self.table))] += 1
        self.taps[0] += 1
        x += 10 * (type(self.children) is tuple)
        return x + (type(self.scale) is float) + len(om.state(self, om.Frozen))


def assign(name, value):
    return lambda model: setattr(model, name, value())


def rename(mapping, old, new):
    mapping[new] = mapping.pop(old)


CHANGES = {
    "a new array": assign("w", lambda: f32(5)),
    "an array's shape": assign("w", lambda: f32([1, 2])),
    "an array's dtype": assign("w", lambda: jnp.int32(2)),
    "an array to None": assign("w", lambda: None),
    "an array to a number": assign("w", lambda: 9.0),
    "a static value": assign("scale", lambda: 4),
    "a static value's type": assign("scale", lambda: 3.0),
    "a static value to an array": assign("scale", lambda: f32(7)),
    "the mode": lambda model: model.eval(),
    "freezing": lambda model: om.freeze(model, "w"),
    "an opaque value": assign("token", lambda: (8,)),
    "a child's array": lambda model: setattr(model.child, "w", f32(9)),
    "a new child": assign("child", lambda: Counter(7)),
    "a child of another class": assign("child", lambda: Gain(7)),
    "a new tie": lambda model: setattr(model, "child", model.children[0]),
    "a longer list": lambda model: model.children.append(Counter(8)),
    "a new list": assign("children", lambda: [Counter(7), Counter(8)]),
    "a list to a tuple": lambda model: setattr(model, "children", tuple(model.children)),
    "a list's order": lambda model: model.children.reverse(),
    "a static item": lambda model: model.sizes.__setitem__(0, 9),
    "an item moved to the next list": lambda model: model.nested[1].insert(
        0, model.nested[0].pop()
    ),
    "a dict's key": lambda model: rename(model.named, "b", "long"),
    "a dict's order": lambda model: rename(model.named, "a", "a"),
    "an array in a dict": lambda model: model.table.update(q=f32(9)),
    "an array in a dict to a number": lambda model: model.table.update(q=9),
    "the shape of an array in a dict": lambda model: model.table.update(q=f32([9, 1])),
    "the keys of a dict of arrays": lambda model: rename(model.table, "q", "long"),
    "the order of a dict of arrays": lambda model: rename(model.table, "p", "p"),
    "the class of a dict": assign("table", lambda: collections.OrderedDict(p=f32(1), q=f32(2))),
    "an array in a list": lambda model: model.taps.__setitem__(0, f32(9)),
    "a module beside an array": lambda model: model.taps.__setitem__(1, Counter(9)),
    "a number in an Equinox child": assign("shift", lambda: Shift(f32(1), 5)),
}


def call(model, x):
    return model(x)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_warm_calls_is_seen(change):
    model, eager, jitted, x = Everything(), Everything(), om.filter_jit(call), f32(1)
    for step in range(5):  # if the change kills a child, the plan made at step 2 is dropped too
        if step == 2:
            CHANGES[change](model)
            CHANGES[change](eager)
        assert_close(warm(jitted, model, x) if step in (1, 4) else jitted(model, x), eager(x))
    assert_same(om.state(model), om.state(eager))
    assert type(model.table) is type(eager.table)


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize("container", [list, lambda items: dict(enumerate(items))])
def test_a_static_item_of_a_short_or_long_container_is_watched(container, size):
    model = Box(container([1] * size))
    jitted = om.filter_jit(lambda model, x: x * model.value[size - 1])
    assert twice(jitted, model, f32(2)) == [2, 2]
    model.value[size - 1] = 5
    assert jitted(model, f32(2)) == 10


@pytest.mark.parametrize("hold", [lambda f: f, lambda f: [f], lambda f: (f, f32(0))])
def test_a_change_in_what_a_stored_function_closes_over_is_seen(hold):
    scale, shifts, powers = 2, [0], {"x": 1}

    def inner(x):
        return x ** powers["x"] * scale + shifts[0]

    model = Box(hold(lambda x: inner(x)))
    jitted = om.filter_jit(lambda model, x: jax.tree.leaves(model.value)[0](x))

    assert twice(jitted, model, f32(3)) == [6, 6]
    scale = 5
    assert twice(jitted, model, f32(3)) == [15, 15]
    shifts[0] = 1
    assert twice(jitted, model, f32(3)) == [16, 16]
    powers["x"] = 2
    assert twice(jitted, model, f32(3)) == [46, 46]


@pytest.mark.parametrize("dtype", [np.int64, np.float64, np.float32])
def test_numpy_arrays_are_taken_on_warm_calls(dtype):
    jitted, model = om.filter_jit(call), Gain(2)
    assert jitted(model, np.zeros(1, dtype)) == 0
    assert [warm(jitted, model, np.full(1, i, dtype)) for i in (1, 2)] == [2, 4]


def test_any_text_can_be_a_key_of_a_written_dict():
    keys = ["it's", '"]', "two\nlines", "{inputs}", "\\", "\0", "\ud800"]
    model = Box({key: f32(index) for index, key in enumerate(keys)})

    @om.filter_jit
    def add_one():
        for key in keys:
            model.value[key] += 1

    twice(add_one)
    warm(add_one)
    assert model.value == {key: index + 3 for index, key in enumerate(keys)}


def train_step(model, optimizer, x):
    optimizer.update(model, om.filter_grad(lambda m: sum(layer(x) for layer in m.value))(model))


@pytest.mark.parametrize("route", ["argument", "closure"])
def test_a_warm_call_runs_no_python_for_each_module(route):
    counts = []
    for depth in (2, 12):
        model = Box([Gain(i) for i in range(depth)])
        pair, x = (model, om.Optimizer(model, optax.sgd(0.1, 0.9))), f32(1)
        given, held = (pair, ()) if route == "argument" else ((), pair)
        jitted = om.filter_jit(lambda *args, held=held: train_step(*held, *args))
        twice(jitted, *given, x)
        counts.append(len(files_run(lambda: jitted(*given, x))))  # noqa: B023
    assert counts[0] == counts[1]


def test_alternating_models_and_modes_stay_warm():
    class Moded(Gain):
        training: bool = True

    jitted, x = om.filter_jit(lambda model, x: model(x) + model.training), f32(1)
    models, counts, results = (Moded(2), Moded(3)), [], []
    for turn in range(12):
        model = models[turn % 2]
        model.training = turn % 4 < 2
        counts.append(len(files_run(lambda m=model: results.append(jitted(m, x)))))
    assert results == [3, 4, 2, 3] * 3
    assert max(counts[8:]) < min(counts[:4]) / 5


def test_a_captured_modules_changes_are_seen():
    model = Pair(Gain(2), 1)
    jitted = om.filter_jit(lambda x: model.left(x) + model.right)
    found = twice(jitted, f32(1))
    model.left.w = f32(3)
    found += twice(jitted, f32(1))
    model.right = 2
    found += twice(jitted, f32(1))
    model.left = Gain(4)
    found += [jitted(f32(1)), *twice(jitted, f32(1))]
    model = Pair(Gain(5), 3)
    assert [*found, jitted(f32(1))] == [3, 3, 4, 4, 5, 5, 6, 6, 6, 8]


@pytest.mark.parametrize("hold", [lambda module: module, lambda module: [module]])
def test_a_captured_variable_that_moves_between_living_modules_is_seen(hold):
    choices = {2: hold(Gain(2)), 3: hold(Gain(3))}
    chosen = None
    jitted = om.filter_jit(lambda: jax.tree.leaves(chosen)[0] * 1)
    for weight in (2, 3, 2):
        chosen = choices[weight]
        assert twice(jitted) == [weight] * 2


def test_an_edit_to_a_captured_list_or_dict_of_modules_is_seen():
    two, three = Gain(2), Gain(3)
    layers, heads = [two], {"main": two}
    jitted = om.filter_jit(lambda x: heads["main"](sum(layer(x) for layer in layers)))
    found = twice(jitted, f32(1))
    layers.append(three)
    found += twice(jitted, f32(1))
    heads["main"] = three
    assert [*found, jitted(f32(1))] == [4, 4, 10, 10, 15]


def test_a_field_read_through_vars_is_not_baked_in():
    gain = Gain(2)
    jitted = om.filter_jit(lambda: vars(gain)["w"] * 1)
    assert twice(jitted) == [2, 2]
    gain.w = f32(5)
    assert warm(jitted) == 5


def test_changed_arguments_are_seen():
    jitted = om.filter_jit(lambda model, x, power=1: model(x) ** power)
    two, three, x = Gain(2), Gain(3), f32(1)
    assert [*twice(jitted, two, x), jitted(three, x)] == [2, 2, 3]
    assert [jitted(two, x, 2), jitted(two, x, 3), jitted(two, x, power=4)] == [4, 8, 16]
    assert jitted(two, f32([1, 2])).tolist() == [2, 4]


Batch = collections.namedtuple("Batch", "first second")
Name = enum.StrEnum("Name", "a")

# Each takes two modules, and gives the arguments before and after a change.
ARGUMENT_CHANGES = {
    "their number": lambda *_: ([1], [1, 2]),
    "an int": lambda *_: ([1], [2]),
    "an int to an equal bool": lambda *_: ([1], [True]),
    "an int to an equal float": lambda *_: ([1], [1.0]),
    "the sign of a zero": lambda *_: ([0.0], [-0.0]),
    "None to an array": lambda *_: ([None], [f32(1)]),
    "an array to a number": lambda *_: ([f32(1)], [1.0]),
    "an array to a module": lambda one, _: ([f32(1)], [one]),
    "an array's value": lambda *_: ([f32(1)], [f32(2)]),
    "an array's shape": lambda *_: ([f32(1)], [f32([1, 2])]),
    "an array's dtype": lambda *_: ([f32(1)], [jnp.int32(1)]),
    "a NumPy scalar": lambda *_: ([np.float32(1)], [np.float32(2)]),
    "a module": lambda one, two: ([one], [two]),
    "a module to None": lambda one, _: ([one], [None]),
    "a module in a list": lambda one, two: ([[one]], [[two]]),
    "a tuple to a list": lambda *_: ([(f32(1),)], [[f32(1)]]),
    "a tuple to a named one": lambda *_: ([(1, 2)], [Batch(1, 2)]),
    "a list's length": lambda *_: ([[f32(1)]], [[f32(1), f32(2)]]),
    "an empty dict": lambda *_: ([{}], [{"a": 1}]),
    "a dict's key": lambda *_: ([{"a": f32(1)}], [{"b": f32(1)}]),
    "the class of a dict's key": lambda *_: ([{"a": 1}], [{Name.a: 1}]),
    "a dict's number key": lambda *_: ([{1: f32(1)}], [{True: f32(1)}]),
    "a dict's order": lambda *_: ([{"a": f32(1), "b": f32(2)}], [{"b": f32(2), "a": f32(1)}]),
    "an array in a named tuple": lambda *_: ([Batch(f32(1), 2)], [Batch(f32(3), 2)]),
    "an int in a named tuple": lambda *_: ([Batch(f32(1), 2)], [Batch(f32(1), 3)]),
    "a module in a named tuple": lambda one, two: ([Batch(one, 2)], [Batch(two, 2)]),
    "the end of a long list": lambda *_: ([[1] * 300], [[1] * 299 + [2]]),
}


def inspect_arguments(*args, **kwargs):
    """The arguments' structure as text, and their arrays."""
    arrays = []

    def text(value):
        if isinstance(value, dict):
            return repr([(key, text(item)) for key, item in value.items()])
        if isinstance(value, list | tuple):
            return f"{type(value).__name__}{[*map(text, value)]}"
        if isinstance(value, Gain | jax.Array | np.generic):
            arrays.append(getattr(value, "w", value))
            return f"{isinstance(value, Gain)} {arrays[-1].dtype}{arrays[-1].shape}"
        return repr(value)

    return text((args, kwargs)), arrays


@pytest.mark.full_run(but="False")
@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("change", ARGUMENT_CHANGES)
def test_a_change_of_arguments_after_warm_calls_is_seen(change, by_keyword):
    before, after = ARGUMENT_CHANGES[change](Gain(2), Gain(3))
    jitted = om.filter_jit(lambda *args, **kwargs: inspect_arguments(*args, **kwargs))
    for turn, given in enumerate((before, before, after, after, before)):
        args, kwargs = ((), dict(zip("pq", given, strict=False))) if by_keyword else (given, {})
        text, arrays = warm(jitted, *args, **kwargs) if turn % 2 else jitted(*args, **kwargs)
        expected = inspect_arguments(*args, **kwargs)
        assert (text, [x.tolist() for x in arrays]) == (
            expected[0],
            [x.tolist() for x in expected[1]],
        )


class Moments(om.Module):
    value: dict = om.field(kind=om.OptState)


KEY_CHANGES = {
    "class": lambda table: table.update({Name.a: table.pop("a")}),
    "text": lambda table: rename(table, "a", "b"),
    "one more": lambda table: table.update(b=f32(2)),
    "none left": dict.clear,
}


@pytest.mark.full_run(but="1")
@pytest.mark.parametrize("size", [1, 300])
@pytest.mark.parametrize("holder", [Box, Moments])
@pytest.mark.parametrize("change", KEY_CHANGES)
def test_the_keys_of_a_dict_of_arrays_are_watched(change, holder, size):
    def keys(model):
        return repr([*model.value])

    model = holder({str(n): f32(n) for n in range(size - 1)} | {"a": f32(1)})
    jitted, before = om.filter_jit(keys), keys(model)
    assert twice(jitted, model) == [before, before]
    KEY_CHANGES[change](model.value)
    assert twice(jitted, model) == [keys(model)] * 2 != [before] * 2


def test_the_class_of_a_dict_of_arrays_is_watched():
    model, jitted = Box({"a": f32(1)}), om.filter_jit(lambda model: type(model.value).__name__)
    assert twice(jitted, model) == ["dict", "dict"]
    model.value = collections.OrderedDict(model.value)
    assert jitted(model) == "OrderedDict"


def test_arrays_from_every_source_reach_their_places():
    def digits(held, first, batch, named, model, *, last):
        found = [held, first, batch.first, batch.second, named["a"], model.w, last]
        return sum(digit * 10**place for place, digit in enumerate(reversed(found)))

    jitted, model = om.filter_jit(functools.partial(digits, f32(1))), Gain(6)
    for last in (7, 8, 9):
        args = f32(2), Batch(f32(3), f32(4)), {"a": f32(5)}, model
        assert twice(jitted, *args, last=f32(last)) == [1234560 + last] * 2


VARIANTS = {
    "models": lambda model, n: (Gain(n), f32(1), 0),
    "shapes": lambda model, n: (model, jnp.ones(n + 1), 0),
    "dtypes": lambda model, n: (model, jnp.ones(n // 2, jnp.int32 if n % 2 else jnp.float32), 0),
    "static values": lambda model, n: (model, f32(1), n),
}


@pytest.mark.full_run(but="2")
@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize("variant", VARIANTS)
def test_calls_that_take_turns_never_reach_the_slow_path_again(variant, count):
    def shifted(model, x, shift):
        return model(x) + shift

    jitted, model = om.filter_jit(shifted), Gain(2)
    calls = [VARIANTS[variant](model, n) for n in range(count)]
    assert all(is_slow(functools.partial(jitted, *args)) for args in calls)
    for args in calls * 2:
        assert not is_slow(functools.partial(jitted, *args))
        assert_close(jitted(*args), shifted(*args))


def test_a_call_that_comes_back_is_as_quick_as_it_was():
    jitted, x, models = om.filter_jit(call), f32(1), [Gain(w) for w in range(20)]
    repeat = functools.partial(jitted, models[0], x)
    repeat()
    at_first = files_run(repeat)
    for model in [*models, models[0]]:
        assert jitted(model, x) == model.w
    assert files_run(repeat) == at_first
    assert warm(repeat) == 0


def test_a_dropped_function_frees_what_it_captured_at_once():
    def run():
        model = Gain(2)
        jitted = om.filter_jit(lambda x: model(x))
        assert twice(jitted, f32(1)) == [2, 2]
        return weakref.ref(model)

    assert run()() is None


@pytest.mark.parametrize("hold", [lambda m: m, lambda m: [m], lambda m: Batch(m, 1)])
def test_a_dropped_argument_frees_its_arrays_at_once(hold):
    jitted, model = om.filter_jit(lambda held: jax.tree.leaves(held)[0] * 2), Gain(2)
    assert twice(jitted, hold(model)) == [4, 4]
    weight = weakref.ref(model.w)
    del model
    assert weight() is None


@pytest.mark.parametrize("hold", [lambda child: child, lambda child: [child]])
def test_a_replaced_child_is_freed_by_the_next_call(hold):
    jitted, model = om.filter_jit(lambda model: jax.tree.leaves(model)[0] * 2), Box(hold(Gain(0)))
    jitted(model)
    for w in range(1, 4):
        weight = weakref.ref(jax.tree.leaves(model)[0])
        model.value = hold(Gain(w))
        assert jitted(model) == 2 * w
        assert weight() is None
        assert twice(jitted, model) == [2 * w] * 2


def test_children_that_take_turns_stay_warm():
    jitted, model, heads = om.filter_jit(lambda box: box.value.w), Box(None), (Gain(0), Gain(1))
    for turn in range(8):
        model.value = heads[turn % 2]
        assert is_slow(lambda: jitted(model)) == (turn < 3)
        assert jitted(model) == turn % 2


def test_a_named_module_at_a_dead_ones_address_is_not_taken_for_it():
    model, addresses = None, set()
    jitted = om.filter_jit(lambda: type(model).__name__)
    for cls in [Gain, Counter] * 4:
        model = None
        model = cls()
        addresses.add(id(model))
        assert twice(jitted) == [cls.__name__] * 2
    assert len(addresses) < 8


def test_a_new_module_at_a_dead_ones_address_is_not_taken_for_it():
    jitted, x = om.filter_jit(call), f32(1)
    addresses = set()
    for w in range(20):
        model = Gain(w)
        addresses.add(id(model))
        assert twice(jitted, model, x) == [w, w]
        del model
    assert len(addresses) < 20


def test_none_is_not_taken_for_a_named_module_that_has_died():
    model = Gain(1)
    jitted = om.filter_jit(lambda: type(model).__name__)
    assert twice(jitted) == ["Gain", "Gain"]
    model = None
    assert jitted() == "NoneType"


def test_changed_jax_settings_are_seen():
    jitted, model = om.filter_jit(lambda model: model.w * jnp.ones(())), Gain()
    assert [result.dtype for result in twice(jitted, model)] == [jnp.float32] * 2
    with jax.enable_x64(True):
        assert jitted(model).dtype == jnp.float64
    assert jitted(model).dtype == jnp.float32


def test_a_warm_function_keeps_no_module_or_array_alive():
    jitted, model = om.filter_jit(lambda model, x: model.value(x)), Box(Counter())
    twice(jitted, model, f32(1))
    child, weight = weakref.ref(model.value), weakref.ref(model.value.w)
    model.value = None
    gc.collect()
    assert (child(), weight()) == (None, None)


def test_a_container_read_out_before_a_warm_call_is_just_a_value():
    model, jitted = Everything(), om.filter_jit(call)
    for count in range(3):
        table, taps = model.table, model.taps
        warm(jitted, model, f32(1)) if count else jitted(model, f32(1))
        assert (table["p"], taps[0]) == (1 + count, 3 + count)


def test_donation_takes_only_what_is_overwritten():
    model, jitted = Counter(), om.filter_jit(call, donate=True)
    for count in range(1, 4):
        before, x = om.state(model), f32(1)
        warm(jitted, model, x) if count > 1 else jitted(model, x)
        assert [array.is_deleted() for array in (before["calls"], before["w"], x)] == [1, 0, 0]
        assert model.calls == count


def test_donation_spares_an_array_that_has_come_to_be_held_twice():
    def bump(pair):
        pair.left += 1

    pair, jitted = Pair(f32(0), f32(9)), om.filter_jit(bump, donate=True)
    twice(jitted, pair)
    pair.right = pair.left
    jitted(pair)
    assert (pair.left, pair.right) == (3, 2)
