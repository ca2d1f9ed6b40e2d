"""What XLA is given, and how often: counts, never times."""

import functools

import jax
import jax.monitoring
import jax.numpy as jnp
import optax
import pytest

import objmod as om
from objmod import nn
from tests.counting import compilations, equations
from tests.models import Cell, Counter, Gain, f32, key, keys

WIDTH, DEPTH = 32, 3
ADAM = optax.adam(1e-3)


def assert_costs_alike(ours, by_hand):
    ours, by_hand = ours.compile(), by_hand.compile()
    flops, memory = by_hand.cost_analysis()["flops"], by_hand.memory_analysis().temp_size_in_bytes
    assert min(flops, memory) > 0
    assert ours.cost_analysis()["flops"] == pytest.approx(flops, rel=0.01)
    assert ours.memory_analysis().temp_size_in_bytes == pytest.approx(memory, rel=0.01)


def mlp_and_optimizer():
    model = nn.MLP(WIDTH, WIDTH, WIDTH, DEPTH - 1, jnp.tanh, key=key())
    return model, om.Optimizer(model, ADAM)


def step(model, optimizer, x):
    loss, grads = om.filter_value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def test_a_train_step_costs_what_a_hand_written_one_does():
    def loss_of(params, x):
        for weight, bias in params[:-1]:
            x = jnp.tanh(x @ weight + bias)
        return jnp.mean((x @ params[-1][0] + params[-1][1]) ** 2)

    def by_hand(params, opt_state, x):
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        updates, opt_state = ADAM.update(grads, opt_state, params)
        return loss, optax.apply_updates(params, updates), opt_state

    (model, optimizer), x = mlp_and_optimizer(), jnp.ones((64, WIDTH))
    params = [(layer.weight, layer.bias) for layer in model.layers]
    assert_costs_alike(
        om.filter_jit(step).lower(model, optimizer, x),
        jax.jit(by_hand).lower(params, ADAM.init(params), x),
    )


def test_a_checkpointed_scan_over_layers_costs_what_a_hand_written_one_does():
    def loss(layers, x):
        block = om.filter_checkpoint(lambda x, layer: (jnp.tanh(layer(x)), None))
        return jnp.mean(om.filter_scan(block, x, layers)[0] ** 2)

    def by_hand(params, x):
        block = jax.checkpoint(lambda x, pair: (jnp.tanh(x @ pair[0] + pair[1]), None))
        return jnp.mean(jax.lax.scan(block, x, params)[0] ** 2)

    build = om.filter_vmap(lambda key: nn.Linear(WIDTH, WIDTH, key=key))
    layers, x = om.filter_eval_shape(build, keys(8)), jnp.ones((64, WIDTH))
    assert_costs_alike(
        om.filter_jit(om.filter_grad(loss)).lower(layers, x),
        jax.jit(jax.grad(by_hand)).lower((layers.weight, layers.bias), x),
    )


def test_a_donating_step_holds_one_copy_of_parameters_and_optimizer_state():
    (model, optimizer), x = mlp_and_optimizer(), jnp.ones((4, WIDTH))
    jitted, before = om.filter_jit(step, donate=True), om.state((model, optimizer))
    memory = jitted.lower(model, optimizer, x).compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(array.nbytes for array in before.values())
    jitted(model, optimizer, x)
    assert all(array.is_deleted() for array in before.values())


def wide_counter():
    counter = Counter()
    counter.w = jnp.arange(7.0)
    return counter


def test_weights_that_are_only_read_are_inputs_but_neither_outputs_nor_constants():
    counter = wide_counter()
    lowered = om.filter_jit(lambda x: counter(x).sum()).lower(f32(1))
    assert [output.shape for output in lowered.out_info] == [(), ()]
    assert (7,) in [argument.shape for argument in jax.tree.leaves(lowered.args_info)]
    assert "constant dense<[" not in lowered.as_text()


LOOPS = {
    "scan": lambda f, x: om.filter_scan(lambda x, _: (f(x).sum(), None), x, length=3),
    "carried": lambda f, x: om.filter_fori_loop(
        0, 3, lambda _, c: (c[0], c[0](c[1]).sum()), (f, x)
    ),
    "while": lambda f, x: om.filter_while_loop(lambda x: x < 9, lambda x: f(x).sum(), x),
    "cond": lambda f, x: om.filter_cond(x > 0, lambda: f(x).sum(), lambda: x),
}


@pytest.mark.parametrize("name", LOOPS)
def test_weights_that_are_only_read_are_not_carried(name):
    jaxpr = om.filter_make_jaxpr(LOOPS[name])(wide_counter(), f32(1)).jaxpr
    (loop,) = [eqn for eqn in equations(jaxpr) if eqn.primitive.name in ("scan", "while", "cond")]
    assert (7,) in [variable.aval.shape for variable in loop.invars]
    assert {variable.aval.shape for variable in loop.outvars} == {()}


def scan_step(x, cell):
    return jax.nn.relu(cell(x)), None


EAGER_CALLS = {
    **LOOPS,
    "scan over layers": lambda _, x: om.filter_scan(scan_step, x, Gain([1, 2])),
    "grad": lambda cell, x: om.filter_grad(lambda cell: jax.nn.relu(cell(x)))(cell),
    "grad of jit": om.filter_grad(om.filter_jit(lambda cell, x: cell(x))),
    "grad of scan": om.filter_grad(lambda cell, x: LOOPS["scan"](cell, x)[0]),
    "vmap": lambda cell, x: om.filter_vmap(lambda x: cell.gain(x) + jax.random.uniform(cell.rng()))(
        x[None]
    ),
    "odeint": lambda cell, x: om.filter_odeint(lambda y, t: cell.gain(y), x, [0.0, 1.0]),
}


@pytest.mark.full_run(but=["scan", "cond"])
@pytest.mark.leaks_by_itself  # under the leak checker, JAX 0.10 compiles every eager call anew
@pytest.mark.parametrize("name", EAGER_CALLS)
def test_a_repeated_eager_call_compiles_nothing(name):
    cell = Cell(2, key=key())
    EAGER_CALLS[name](cell, f32(1))
    cell.gain.w = f32(3)
    with compilations() as found:
        EAGER_CALLS[name](cell, f32(2))
    assert found == []


def test_compilations_are_counted():
    with compilations() as found:
        jax.jit(lambda x: x + 1)(1)
    assert len(found) == 1


def test_captured_modules_add_no_trace_of_the_body():
    cell, runs = Cell(key=key()), []

    def body(x):
        runs.append(None)
        return cell(x)

    def scanned(fn, x):
        return om.filter_scan(lambda x, _: (fn(x), None), x, length=2)[0]

    for _ in range(2):
        body = om.filter_jit(om.filter_checkpoint(functools.partial(scanned, body)))
    om.filter_grad(body)(f32(1))
    assert (len(runs), cell.calls) == (1, 4)
