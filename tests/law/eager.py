"""The reference: each transform as a Python loop, branch or call over plain objects.

It adds only the law's stated exceptions: an error rolls writes back, lanes are simultaneous, and
what cannot be staged is `Illegal`, even in a branch that is not taken. With jit disabled, only
a branch or a while loop on traced values is staged.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools

import jax

import objmod as om
from tests.law.duals import Dual, parts
from tests.law.graphs import LANES, Affine, Behaviour, picture, walk


class Illegal(Exception):
    """objmod must raise here."""


class Stream:
    def __init__(self, key):
        self.key = om.Rng(key).key
        self.was_drawn_from = False

    def __call__(self):
        self.key, drawn = jax.random.split(self.key)
        self.was_drawn_from = True
        return drawn


@dataclasses.dataclass(eq=False)
class PlainUnit(Behaviour):
    weight: float
    affine: Affine | None
    rng: Stream
    children: list
    named: dict
    total: float
    count: int
    taps: list
    table: dict
    scale: float = 1.0
    is_frozen: bool = False

    stream = Stream

    @staticmethod
    def hold(number):
        return number

    def draw(self):
        return key_number(self.rng()) / 2**32

    def freeze(self):
        self.is_frozen = True


class Replicas(list):
    """Stands for a stacked module."""


def key_number(key):
    return jax.random.key_data(key).item()


def _copied(fields):
    return {n: copy.copy(v) if isinstance(v, list | dict) else v for n, v in fields.items()}


def _atomic(transform):
    @functools.wraps(transform)
    def run(self, *args, **kwargs):
        with self.rolled_back_on_error():
            return transform(self, *args, **kwargs)

    return run


class Eager:
    """Has objmod's transforms as methods. `roots` reach every unit there is."""

    def __init__(self, roots, is_jit_disabled=False):
        self.roots = roots
        self.is_jit_disabled = is_jit_disabled
        self.is_traced = not is_jit_disabled
        self.levels = itertools.count()

    def streams(self, roots=None):
        return [*{id(u.rng): u.rng for u in walk(roots or self.roots)}.values()]

    def save(self, roots=None):
        objects = [*walk(roots or self.roots), *self.streams(roots)]
        return [(each, _copied(vars(each))) for each in objects]

    def restore(self, saved):
        for each, fields in saved:
            vars(each).update(_copied(fields))

    @contextlib.contextmanager
    def rolled_back_on_error(self):
        saved = self.save()
        try:
            yield
        except Exception:
            self.restore(saved)
            raise

    @contextlib.contextmanager
    def traced(self):
        was, self.is_traced = self.is_traced, True
        try:
            yield
        finally:
            self.is_traced = was

    @contextlib.contextmanager
    def keeping_structure(self, roots):
        def structure():
            return picture(roots)[0], [unit.links() for unit in walk(roots)]

        before = structure()
        yield
        if structure() != before:
            raise Illegal("a loop or a branch changes the structure")

    def stage(self, fn, *args):
        """A run that leaves nothing behind, but that the streams were drawn from."""
        if self.is_traced:
            with self.undone(), self.keeping_structure(self.roots):
                fn(*args)

    def counted_step(self, is_first, layers=()):
        """The first step may change any structure, and the others only that of their layers."""
        if is_first or self.is_jit_disabled:
            return contextlib.nullcontext()
        return self.keeping_structure([root for root in self.roots if root not in layers])

    @contextlib.contextmanager
    def undone(self):
        saved, streams = self.save(), self.streams()
        yield
        drawn = [stream for stream in streams if stream.was_drawn_from]
        self.restore(saved)
        for stream in drawn:
            stream.was_drawn_from = True

    @_atomic
    def call(self, fn, *args):
        return fn(*args)

    def filter_jit(self, fn, donate=False):
        return functools.partial(self.call, fn)

    def filter_checkpoint(self, fn):
        return self.traced()(functools.partial(self.call, fn))

    def filter_eval_shape(self, fn, *args):
        saved = self.save()
        with self.traced():
            self.call(fn, *args)
        self.restore(saved)

    @_atomic
    def filter_switch(self, index, branches, *operands):
        for branch in branches:
            self.stage(branch, *operands)
        return branches[index](*operands)

    def filter_cond(self, pred, true_fn, false_fn, *operands):
        return self.filter_switch(int(not pred), [true_fn, false_fn], *operands)

    @_atomic
    def filter_while_loop(self, cond_fn, body_fn, carry, max_steps=None):
        self.stage(body_fn, carry)
        steps = 0
        while steps != max_steps and cond_fn(carry):
            carry, steps = body_fn(carry), steps + 1
        return carry

    @_atomic
    def filter_fori_loop(self, lower, upper, body_fn, carry):
        for index in range(lower, upper):
            with self.counted_step(index == lower):
                carry = body_fn(index, carry)
        return carry

    @_atomic
    def filter_scan(self, fn, carry, xs, reverse):
        ys, order = [None] * LANES, range(LANES)[:: -1 if reverse else 1]
        for index in order:
            with self.counted_step(index == order[0], xs if isinstance(xs, Replicas) else ()):
                carry, ys[index] = fn(carry, xs[index])
        return carry, ys

    @_atomic
    def filter_odeint(self, fn, y0, ts, writes, at_break=None, event=None, **fixed_steps):
        """By the midpoint rule, which is exact for a slope that is linear in the time."""
        kept = contextlib.nullcontext() if writes == "once" else self.undone()
        with self.streams_of_lane(self.streams(), None), kept, self.traced():
            before = picture(self.roots)[:2]
            slopes = fn(y0, 0.5)
            if writes == "raise" and picture(self.roots)[:2] != before:
                raise Illegal("a vector field writes")
        end = [y + slope for y, slope in zip(y0, slopes, strict=True)]
        if jump := at_break or event:  # it adds to the part that the slope does not read
            end = jump(end, 0)
        return [*zip(y0, end, strict=True)]

    def filter_sdeint(self, drift, no_diffusion, *args, **options):
        return self.filter_odeint(drift, *args, **options)

    @staticmethod
    def Event(condition, reset):
        return reset

    def filter_vmap(self, fn, in_axes, rng):
        return lambda unit, xs: self.in_lanes(fn, unit, xs, rng)

    @_atomic
    def in_lanes(self, fn, argument, xs, rng):
        replicas = argument if isinstance(argument, Replicas) else []
        unmapped = [root for root in self.roots if root not in replicas]
        forked = self.streams(unmapped) if rng == "split" else []
        before, ys, ends = self.save(unmapped), [], []
        for lane, x in enumerate(xs):
            self.restore(before)
            with self.streams_of_lane(forked, lane), self.traced():
                ys.append(fn(replicas[lane] if replicas else argument, x))
            ends.append(picture(unmapped, key=key_number))
        if any(end != ends[0] for end in ends):
            raise Illegal("the lanes disagree on unmapped state")
        return ys

    @contextlib.contextmanager
    def streams_of_lane(self, streams, lane):
        """A lane has `Rng(fold_in(rng(), lane))`; a stream that it never draws from stays put.

        A solve, for which `lane` is `None`, has `Rng(rng())`.
        """
        untouched = [dict(vars(stream)) for stream in streams]
        advanced = []
        for stream in streams:
            own = Stream(stream() if lane is None else jax.random.fold_in(stream(), lane))
            advanced.append(dict(vars(stream)))
            vars(stream).update(vars(own))
        yield
        for stream, old, new in zip(streams, untouched, advanced, strict=True):
            vars(stream).update(new if stream.was_drawn_from else old)

    @_atomic
    def differentiate(self, fn, unit, x, trained):
        """`fn(unit, x)`, and its slopes in x and in the parameters of the units `trained`."""
        level = next(self.levels)
        for each in trained:
            if not each.is_frozen:
                each.weight = Dual(level, each.weight, {(id(each), "weight"): 1.0})
            if each.affine is not None:
                each.affine = Affine(Dual(level, each.affine.slope, {(id(each), "slope"): 1.0}))
        value, slopes = parts(fn(unit, Dual(level, x, {"x": 1.0})), level)

        def constant(number):
            return parts(number, level)[0]

        for each in walk(self.roots):
            each.weight, each.total = constant(each.weight), constant(each.total)
            each.affine, each.taps = jax.tree.map(constant, (each.affine, each.taps))
            each.table = {name: constant(number) for name, number in each.table.items()}
        return value, slopes

    def value_and_gradients(self, fn, unit, x):
        units = walk([unit])
        gradients = {id(each): copy.copy(each) for each in units}
        for gradient in gradients.values():
            gradient.children = [gradients[id(link)] for link in gradient.children]
            gradient.named = {name: gradients[id(link)] for name, link in gradient.named.items()}
        value, slopes = self.differentiate(fn, unit, x, units)
        for key, gradient in gradients.items():
            gradient.weight = slopes.get((key, "weight"))
            gradient.affine = Affine(slopes.get((key, "slope")))
        return value, (gradients[id(unit)], slopes.get("x", 0.0))

    def filter_value_and_grad(self, fn, argnums):
        return functools.partial(self.value_and_gradients, fn)

    def filter_grad(self, fn, argnums):
        return lambda unit, x: self.value_and_gradients(fn, unit, x)[1]

    filter_jacfwd = filter_jacrev = filter_grad

    def filter_vjp(self, fn, unit, x):
        value, gradients = self.value_and_gradients(fn, unit, x)
        return value, lambda one: gradients

    def filter_jvp(self, fn, primals, tangents):
        value, slopes = self.differentiate(fn, *primals, [])
        return value, slopes.get("x", 0.0) * tangents[1]

    def filter_hessian(self, fn, argnums):
        def slope(fn):
            return lambda unit, x: self.filter_jvp(fn, (unit, x), (None, 1.0))[1]

        return slope(slope(fn))
