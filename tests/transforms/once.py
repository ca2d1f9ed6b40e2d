"""Each transform, arranged so that `run(fn, x)` means one eager call `fn(x)` on a scalar."""

import jax.numpy as jnp
import pytest

import objmod as om


def _with_aux(derivative):
    def run(fn, x):
        def twice(x):
            y = fn(x)
            return y, y

        return derivative(twice, has_aux=True)(x)[1]

    return run


def _while_loop(fn, x):
    return om.filter_while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, fn(c[1])), (0, x))[1]


def _vmap(fn, x):
    return om.filter_vmap(fn, in_axes=None, out_axes=None, axis_size=2, rng="same")(x)


CALLS = {
    "jit": lambda fn, x: om.filter_jit(fn)(x),
    "grad": lambda fn, x: om.filter_value_and_grad(fn)(x)[0],
    "vjp": lambda fn, x: om.filter_vjp(fn, x)[0],
    "jvp": lambda fn, x: om.filter_jvp(fn, (x,), (jnp.ones_like(x),))[0],
    "jacfwd": _with_aux(om.filter_jacfwd),
    "jacrev": _with_aux(om.filter_jacrev),
    "hessian": _with_aux(om.filter_hessian),
    "checkpoint": lambda fn, x: om.filter_checkpoint(fn)(x),
    "vmap": _vmap,
}
CONTROL_FLOW = {
    "scan": lambda fn, x: om.filter_scan(lambda c, _: (fn(c), None), x, length=1)[0],
    "while_loop": _while_loop,
    "fori_loop": lambda fn, x: om.filter_fori_loop(0, 1, lambda _, c: fn(c), x),
    "cond": lambda fn, x: om.filter_cond(True, fn, lambda x: x, x),
    "switch": lambda fn, x: om.filter_switch(1, [lambda x: x, fn], x),
}
ONCE = CALLS | CONTROL_FLOW
# One for each way of lifting.
MAIN = {name: ONCE[name] for name in ("jit", "grad", "checkpoint", "vmap", "scan", "cond")}


def each(table, name="run"):
    return pytest.mark.parametrize(name, table.values(), ids=table)
