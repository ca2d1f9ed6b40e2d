"""What the stored files hold. The pickle names the functions here, so keep their names."""

import functools
import pickle
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify

import objmod as om
from objmod import nn
from tests.models import Box, Counter, Gain, Noisy, Pair, key

FOLDER = Path(__file__).parent
_ADAM = optax.adam(0.1)


def unpickled(name):
    return pickle.loads((FOLDER / name).read_bytes())


def adam_update(*args):
    """Pickle cannot name the closures that optax makes."""
    return _ADAM.update(*args)


def times(gain, x):
    return gain(x)


def cube(x):
    return x**3


def cube_forward(x):
    return x**3, None


def cube_backward(_, cotangent):
    return (7 * cotangent,)


def cube_jvp(primals, tangents):
    return primals[0] ** 3, 5 * tangents[0]


def decay(y, t):
    return -y


def loss(model):
    return jnp.sum(model.left(jnp.ones(2)) ** 2) + jnp.sum(model.right["tied"].value)


def new_model(seed=0):
    """Ties, a cycle, a frozen array, a built lazy layer, a stream and decorated activations."""
    lazy, tied = nn.LazyLinear(2, key=key(seed)), om.Shared(jnp.full(2, seed + 1.0))
    layers = nn.Sequential(lazy, jax.nn.relu, nn.Linear(2, 1, key=key(seed + 1)), jnp.tanh)
    om.materialize(layers, jnp.ones(2))
    counts = om.Shared(jnp.full(2, seed + 3.0), kind=om.Buffer)
    parts = {"tied": tied, "again": tied, "counts": counts, "noisy": Noisy(seed=seed)}
    model = Pair(layers, parts | {"cycle": Box()})
    model.right["cycle"].value = model
    return om.freeze(model, "*noisy.w")


def new_run(seed=0):
    model = new_model(seed)
    return {
        "model": model,
        "optimizer": om.Optimizer(model, optax.GradientTransformation(_ADAM.init, adam_update)),
        "average": om.MovingAverage(model, 0.5, om.All(om.Param, om.Not("*.bias"))),
        "metrics": om.metrics.Collection(loss=om.metrics.Mean(), hits=om.metrics.Accuracy()),
    }


def step(run):
    value, grads = om.filter_value_and_grad(loss)(run["model"])
    run["optimizer"].update(run["model"], grads)
    run["average"].update(run["model"])
    run["metrics"].update(loss=value, hits=(jnp.eye(2), jnp.zeros(2, int)))
    run["model"].right["noisy"].rng()
    return run


def new_transforms():
    custom_vjp, custom_jvp = om.filter_custom_vjp(cube), om.filter_custom_jvp(cube)
    custom_vjp.defvjp(cube_forward, cube_backward)
    custom_jvp.defjvp(cube_jvp)
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x")}
    return {
        "jit": om.filter_jit(Counter(3.0), donate=True),
        "method": om.filter_jit(Counter(3.0).__call__),
        "partial": om.filter_jit(functools.partial(times, Gain(3.0))),
        "checkpoint": om.filter_checkpoint(Gain(3.0), prevent_cse=False),
        "vmap": om.filter_vmap(times, (om.Axes({om.Param: 0, ...: None}), None), axis_name="n"),
        "shard_map": om.filter_shard_map(Gain(3.0), **specs),
        "grad": om.filter_grad(cube),
        "value_and_grad": om.filter_value_and_grad(times, wrt=om.Not(om.Buffer)),
        "jacfwd": om.filter_jacfwd(cube),
        "jacrev": om.filter_jacrev(cube),
        "hessian": om.filter_hessian(cube),
        "make_jaxpr": om.filter_make_jaxpr(cube),
        "custom_vjp": custom_vjp,
        "custom_jvp": custom_jvp,
        "nested": om.filter_jit(om.filter_vmap(om.filter_grad(cube))),
    }


def new_containers():
    partial = functools.partial(Gain(4), x=Gain(5))
    return [{"b": Gain(1), "a": Gain(2)}, defaultdict(None, b=Gain(3)), partial]


def new_objects():
    public = {
        f"{prefix}{name}": getattr(package, name)
        for prefix, package in {"": om, "nn.": nn, "metrics.": om.metrics}.items()
        for name in package.__all__
        if name not in ("nn", "metrics")
    }
    return {
        "run": step(new_run()),
        "split": om.split(new_model()),
        "unbuilt": Pair(nn.LazyLinear(3, key=key()), nn.LazyConv1d(2, 1, key=key())),
        "axes": jax.tree.map(lambda _: 0, Gain()),
        "structure": jax.tree.structure(Gain()),
        "structures": [jax.tree.structure(Box(value)) for value in new_containers()],
        "transforms": Box(new_transforms()),
        "snapshot": om.pure(Noisy(3.0)),
        "ode": nn.NeuralODE(decay),
        "summary": om.summary(Gain()),
        "public": public,
        "held_functions": Box([om.filter_odeint, om.filter_scan, om.save, om.summary]),
    }


def grouped_run(seed=0):
    """An optimizer with a second group, and an annotated model."""
    run = new_run(seed)
    om.annotate(run["model"], {"left.layers.2.weight": jax.P("hidden", None)})
    tx = optax.GradientTransformation(_ADAM.init, adam_update)
    step(run)["optimizer"].add(om.unfreeze(run["model"]), "*noisy.w", tx)
    run["average"] = om.MovingAverage(run["model"], 0.5)
    return run


def checked(x):
    checkify.check(x > 0, "not positive")
    return x


def halve(path, call, x):
    return call(x) / 2


def new_errors():
    failures = [
        lambda: om.Shared("text"),
        lambda: om.freeze(Gain(), "absent"),
        lambda: setattr(Gain(), "absent", 1),
        lambda: nn.Linear(0, 1, key=key()),
        lambda: om.load("absent.safetensors", Gain()),
    ]
    errors = []
    for fail in failures:
        try:
            fail()
        except om.ObjmodError as error:
            errors.append(error.with_traceback(None))
    return errors


def new_layers():
    return {
        "window": nn.MultiheadAttention(4, 2, window=1, key=key()),
        "ode": nn.NeuralODE(decay, mxstep=500, writes="discard"),
        "stack": nn.Stack(functools.partial(nn.Linear, 4, 4), 2, key=key()),
        "mlp": nn.MLP(4, 4, 3, 1, key=key()),
    }


def second_objects():
    """`new_objects`, and what d40b801 added. Only its own release's pickle has these."""
    counter = Counter(3.0)
    options = {"keep_unused": True, "out_shardings": None}
    return new_objects() | {
        "grouped": step(grouped_run()),
        "methods": {"bound": counter.__call__, "module": counter, "held": Box(counter.__call__)},
        "more_transforms": {
            "checkify": om.filter_checkify(checked),
            "jit": om.filter_jit(cube, **options),
            "grad": om.filter_grad(cube, allow_int=True),
            "capture": om.capture(nn.Sequential(Gain(2.0), Gain(3.0)), "layers.0"),
            "intercept": om.intercept(nn.Sequential(Gain(2.0), Gain(3.0)), "layers.0", halve),
        },
        "layers": new_layers(),
        "stats": om.filter_odeint(decay, 1.0, [0, 1], stats=True)[1],
        "errors": new_errors(),
    }
