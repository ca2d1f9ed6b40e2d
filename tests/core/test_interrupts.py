"""Ctrl-C at each moment of objmod's own part of a write, one moment at a time."""

import itertools
import sys
from pathlib import Path

import jax
import pytest

import objmod as om
from objmod.core.scopes import scope, tokens
from objmod.lifting.lift import atomically
from tests.models import Box, Gain, Pair, f32

ONE, TWO = f32(1), f32(2)
CORE = Path(scope.__file__).parent
WATCHED = {str(CORE / f"{name}.py") for name in ("scope", "tokens", "fields", "modes")}


def completes(action, moment):
    """Run `action`, and interrupt it at that call, line or return of the watched files."""
    moments, previous = itertools.count(), sys.gettrace()

    def interrupt(frame, *_):
        if frame.f_code.co_filename not in WATCHED or frame.f_code.co_name == "<genexpr>":
            return None  # an error is ignored when a generator is closed
        if next(moments) == moment:
            raise KeyboardInterrupt
        return interrupt

    sys.settrace(interrupt)
    try:
        action()
    except KeyboardInterrupt:
        return False
    finally:
        sys.settrace(previous)
    return True


class Moded(Box):
    training: bool = True


def write_both(pair):
    pair.left.value = pair.right.value[0] = TWO
    return 1.0


def pair_of_boxes():
    return Pair(Moded(ONE), Moded([ONE]))


CASES = {
    "update": (pair_of_boxes, lambda m: om.update(m, {"left.value": TWO, "right.value.0": TWO})),
    "freeze": (pair_of_boxes, om.freeze),
    "unfreeze": (lambda: om.freeze(pair_of_boxes()), om.unfreeze),
    "eval": (pair_of_boxes, om.Module.eval),
    "a place": (lambda: jax.tree.map(lambda _: "label", Gain()), lambda m: setattr(m, "w", TWO)),
    "a transform": (pair_of_boxes, lambda m: atomically(lambda: write_both(m))),
}


def seen(model):
    graph, state = om.split(model)
    return graph, [*map(float, state.values())]


@pytest.mark.parametrize("case", CASES)
def test_modules_are_as_before_or_as_after_and_no_scope_stays_open(case):
    make, change = CASES[case]
    before, changed = seen(make()), make()
    change(changed)
    after, outcomes = seen(changed), set()
    for moment in itertools.count():
        model = make()
        is_done = completes(lambda: change(model), moment)  # noqa: B023
        assert (scope.local.scope, tokens._token_context.value) == (None, None)
        outcomes.add([before, after].index(seen(model)))
        if is_done:
            break
    assert outcomes == {0, 1}
    assert moment > 10
