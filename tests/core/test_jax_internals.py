"""What objmod assumes of JAX. If a new JAX fails a test here, mend `core/jax_internals.py`."""

import functools
import re
import sys
import threading
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType

import objmod as om
from objmod.core.jax_internals import (
    array_types,
    callbacks,
    comparing,
    exporting,
    interpreting,
    jaxprs,
    primitives,
    reading,
    traces,
    tree_walks,
)
from objmod.core.jax_internals.traces import EAGER, current_trace, staging_trace
from tests.models import f32
from tests.sharding.meshes import make_mesh


def seen_under(transform, look, x=1.0):
    """`look(tracer)`, called inside `transform`, which is only traced."""
    found = []
    jax.eval_shape(transform(lambda x: found.append(look(x)) or x), x)
    return found[0]


def with_placeholders(fn, *examples):
    def traced(anchor):
        return fn(*jaxprs.placeholders(anchor, [*map(jax.typeof, examples)]))

    closed = jax.make_jaxpr(traced)(False)
    return jaxprs.placeholders_as_inputs(closed), closed.consts


def test_no_other_file_imports_jaxs_internals():
    uses = re.compile(r"jax\.(extend|interpreters)|jax\._src|equinox\.internal|\.eqns\b")
    package = Path(om.__file__).parent
    files = {
        path.parent.name for path in package.rglob("*.py") if uses.search(path.read_text("utf-8"))
    }
    assert files == {"jax_internals"}


def test_every_thread_starts_under_the_one_eager_trace():
    found = []
    thread = threading.Thread(target=lambda: found.append(current_trace()))
    thread.start()
    thread.join()
    assert found[0] is current_trace() is EAGER


def test_take_current_trace_finds_the_same_trace_and_puts_it_back():
    assert seen_under(jax.grad, lambda _: traces._take_trace(()) is current_trace() is not EAGER)


def test_a_transform_has_one_trace_of_its_own_that_can_be_entered_again():
    def look(_):
        outer = current_trace()

        def back(_):
            inner = current_trace()
            with traces.under_trace(outer):
                return inner is not outer, current_trace() is outer

        return outer is not EAGER, *seen_under(jax.grad, back), current_trace() is outer

    assert seen_under(jax.jit, look) == (True,) * 4


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.cond(x > 0, f, jnp.sin, x)],
    ids=["jit", "checkpoint", "cond"],
)
def test_cached_transforms_share_one_class_of_trace(transform):
    assert seen_under(transform, lambda _: type(current_trace()) is traces._staging_type())


def test_other_traces_name_the_trace_around_them_as_parent_trace():
    found = []

    def look(x):
        found.append(staging_trace(current_trace()) is not None)
        return x

    derivatives = jax.vmap(jax.grad(lambda x: jax.jvp(look, (x,), (x,))[0]))
    derivatives(f32([1]))
    jax.eval_shape(derivatives, f32([1]))
    assert found == [False, True]


def test_jit_keeps_one_abstract_result_for_each_set_of_settings():
    first = traces.settings_fingerprint()
    with jax.enable_x64(True):
        assert traces.settings_fingerprint() != first
    assert traces.settings_fingerprint() == first


def test_a_user_context_is_part_of_what_traces_are_cached_by():
    context, traces = jax.make_user_context(), []
    jitted = jax.jit(lambda: traces.append(None))
    for value in (1, 1, 2):
        with context(value):
            jitted.eval_shape()
    assert len(traces) == 2


@pytest.mark.leaks_by_itself
def test_binding_a_primitive_reports_a_dead_tracer_and_records_nothing():
    dead, found = seen_under(jax.vmap, lambda x: x, f32([1])), []
    traced = jax.make_jaxpr(lambda x: found.extend(traces.any_escaped([y]) for y in (x, dead)))
    assert traced(1.0).eqns == []
    assert found == [False, True]


def test_a_batching_rule_is_told_which_operands_are_batched():
    found = seen_under(jax.vmap, lambda x: traces.are_batched([x, f32(1)]), f32([1]))
    assert found == [True, False]
    assert seen_under(jax.vmap, lambda _: traces.are_batched([f32(1)]), f32([1])) == [False]


def test_an_array_holds_its_type_as_an_attribute():
    array = f32([1, 2])
    assert getattr(array, array_types.TYPE_ATTRIBUTE) == jax.typeof(array)


def test_a_type_can_be_sliced_and_changed():
    assert array_types.slice_type(f32([[1, 2]])) == jax.typeof(f32([1, 2]))
    assert array_types.retyped(jax.typeof(1), np.float32, False, frozenset()) == jax.typeof(f32(1))


def test_a_type_under_shard_map_lists_the_axes_that_it_varies_over():
    def sharded(fn):
        mesh = make_mesh(AxisType.Auto, x=2)
        return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))

    def look(x):
        whole = array_types.type_on_mesh(f32([1]), jax.sharding.get_abstract_mesh(), jax.P())
        return array_types.varying_axes(jax.typeof(x)), whole == jax.typeof(jax.lax.psum(x, "x"))

    assert seen_under(sharded, look, f32([1, 2])) == ({"x"}, True)


def test_a_replay_stops_at_a_nan_under_a_shard_map_that_is_not_compiled():
    jaxpr, mesh = jax.make_jaxpr(jnp.log)(f32([1])).jaxpr, make_mesh(AxisType.Auto, x=2)
    logs = jax.shard_map(
        lambda x: jaxprs.replay(jaxpr, x), mesh=mesh, in_specs=jax.P(), out_specs=jax.P()
    )
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="sharded computation"):
        logs(f32([-1]))


@pytest.mark.parametrize("replay", [jaxprs.replay, jaxprs.replay_whole])
def test_placeholders_and_constants_can_become_a_jaxprs_inputs(replay):
    table = f32([1, 2])
    jaxpr, constants = with_placeholders(lambda x, y: [x - y, x * table, y], f32(0), f32(0))
    inputs, outputs = jaxprs.input_and_output_types(jaxpr)
    assert [aval.shape for aval in inputs + outputs] == [(), (), (2,), (), (2,), ()]
    found = jax.jit(lambda *arrays: replay(jaxpr, *arrays))(f32(5), f32(3), *constants)
    assert [array.tolist() for array in found] == [2, [5, 10], 3]


def test_explicit_axes_are_found_only_in_equations_contexts_shardings_and_inner_jaxprs():
    mesh = make_mesh(AxisType.Explicit, x=2)
    with jax.set_mesh(mesh):
        inner = jax.checkpoint(jax.jit(lambda x: x + jnp.ones(2, out_sharding=jax.P("x"))))
        jaxpr, _ = with_placeholders(lambda: [inner(jnp.zeros(2))])
    with jax.set_mesh(jaxprs.auto_mesh(mesh)):
        (result,) = jax.jit(lambda: jaxprs.replay_on_auto_axes(jaxpr))()
    assert (result.tolist(), result.sharding.mesh.axis_types) == ([1, 1], (AxisType.Auto,))


def test_a_weak_value_yields_to_another_dtype_by_a_conversion_in_the_jaxpr():
    jaxpr, _ = with_placeholders(jax.jit(lambda x, y: x * y), 1.0, np.float16(1))
    assert reading.weak_conversions(jaxpr) == [(np.float32, np.float16)]


def test_equations_hold_all_that_a_jaxpr_computes_but_for_functions():
    def fingerprint(fn):
        return comparing.jaxpr_fingerprint(with_placeholders(fn, f32(0))[0])

    doubled, again, tripled = (fingerprint(jax.jit(lambda x, n=n: x * n)) for n in (2, 2, 3))
    assert doubled == again != tripled
    _, left_out = fingerprint(jax.nn.relu)
    assert left_out and all(name.startswith("custom_") for name in left_out)


@pytest.mark.parametrize("kind", ["scalar", "key", "committed"])
def test_a_twin_is_placed_alike_and_lives_as_long_as_the_trace_that_used_it(kind):
    array = jax.random.key(1) if kind == "key" else f32(3)
    array = jax.device_put(array, jax.devices()[1]) if kind == "committed" else array
    twins = []

    def use():
        twin = traces.twin_of(array)
        assert twin is not array
        assert (twin.committed, twin.sharding) == (array.committed, array.sharding)
        twins.append(weakref.ref(twin))
        return twin == array

    assert jax.jit(use)()
    assert twins[0]() is not None
    del use
    assert twins[0]() is None


def test_the_nodes_of_one_tree_call_share_notes_and_no_others_do():
    found = []

    class Node(list):
        pass

    def flatten(node):
        found.append(tree_walks.notes_of_walk(sys._getframe().f_back))
        return node, None

    jax.tree_util.register_pytree_node(Node, flatten, lambda _, children: Node(children))
    tree = Node([Node([1.0])])
    jax.tree.leaves(tree)
    jax.tree.leaves(tree)
    assert found[0] is found[1] is not found[2] is found[3]


def test_a_user_context_that_is_entered_and_dropped_keeps_its_value():
    context = jax.make_user_context()
    context(1).__enter__()
    assert context.value == 1
    context(None).__enter__()
    assert context.value is None


def test_lowering_knows_whether_it_is_for_export():
    negated = functools.partial(jnp.negative)
    fn, x = jax.jit(jax.vmap(lambda x: exporting.unless_exported(negated, x))), np.int32([1, 2])
    assert fn(x).tolist() == [-1, -2]
    assert jax.export.export(fn)(x).call(x).tolist() == [1, 2]


def test_a_jaxpr_can_lose_outputs_and_the_inputs_that_only_they_need():
    table = f32([1, 2])
    traced = jax.make_jaxpr(lambda unused, x, y: (x * table, y))(1.0, 2.0, 3.0)
    jaxpr, kept = jaxprs.pruned(jaxprs.constants_as_inputs(traced), outputs=1, inputs=2)
    assert kept == [True, True, True, False]
    assert jaxprs.replay(jaxpr, *traced.consts, 0.0, 3.0)[0].tolist() == [3, 6]


def test_types_can_be_stacked_and_filled_with_zeros():
    zeros = array_types.zeros_of_type(array_types.stacked_type(jax.typeof(f32([1, 2])), 3, 1))
    assert (zeros.tolist(), zeros.dtype) == ([[0, 0, 0]] * 2, np.float32)


def test_the_type_of_a_cotangent_is_that_of_a_gradient():
    for x in (1.0, f32(1)):
        assert array_types.cotangent_type(jax.typeof(x)) == jax.typeof(jax.grad(jnp.sin)(x))


def test_a_ref_that_a_jaxpr_makes_itself_is_an_effect_of_a_known_class():
    jaxpr = jax.make_jaxpr(lambda x: jax.new_ref(x)[...])(f32(1))
    assert jaxpr.effects and not reading.outward_effects(jaxpr)


def test_a_custom_vjp_and_a_check_show_in_a_jaxpr():
    def jaxpr_of(fn):
        return with_placeholders(jax.jit(fn), f32(0))[0]

    custom = jax.custom_vjp(jnp.sin)
    custom.defvjp(lambda x: (x, None), lambda _, bar: (bar,))
    jaxprs = [*map(jaxpr_of, [custom, lambda x: checkify.check(x > 0, "no"), jax.nn.relu])]
    assert ["custom_vjp_call" in reading.operation_names(x) for x in jaxprs] == [True, False, False]
    assert [*map(reading.holds_checks, jaxprs)] == [False, True, False]


def test_an_operation_that_names_an_axis_has_an_effect_with_that_name():
    def fn(x):
        return jax.lax.pmean(x, "a") + jax.lax.axis_index("b")

    traced = jax.make_jaxpr(jax.jit(fn), axis_env=[("a", 2), ("b", 2)])(1.0)
    assert {*map(reading.axis_of, traced.effects)} == {"a", "b"}
    assert reading.collective_axes(jaxprs.constants_as_inputs(traced)) == ("a",)


class SineMarker:
    """Its fact is whether a value depends on the input, and it marks each sine of such a value."""

    constant, join = False, any

    def leave(self, operation, given, found):
        return found

    def apply(self, operation, facts):
        mark = "sine" if operation.name == "sin" and any(facts) else None
        return None if operation.bodies else ([any(facts)] * len(operation.out_types), mark)


def test_calls_branches_and_scans_can_be_followed_and_run_with_an_operation_replaced():
    def fn(x, sine=jnp.sin):
        jax.debug.callback(printed.append, x)
        custom = jax.custom_jvp(lambda x: sine(x))
        custom.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
        x = jax.jit(jax.checkpoint(lambda x: custom(x)))(x) + jnp.sin(f32(1))
        x = jax.lax.cond(x > 0, lambda: sine(x), lambda: x)
        return jax.lax.scan(lambda total, row: (sine(total) + x * row, None), 0.0, f32([1, 2]))[0]

    def doubled(x):
        def visit(mark, run, inputs, hint):
            return [2 * inputs[0]], inputs[0]

        return interpreting.evaluate(jaxpr, plan, [x], visit)

    printed = []
    jaxpr = jax.make_jaxpr(fn)(f32(0))
    _, plan = interpreting.survey(jaxpr, [True], SineMarker())
    (found,), notes = interpreting.essential(doubled, [jax.typeof(f32(0))])(f32(3))
    jax.effects_barrier()
    assert (interpreting.marks_of(plan), printed) == (["sine"] * 3, [])
    assert [note.shape for note in notes] == [(), (), (2,)]
    np.testing.assert_allclose(found, fn(f32(3), lambda x: 2 * x))


def test_searchsorted_is_one_call_with_that_name():
    (eqn,) = jax.make_jaxpr(lambda x: jnp.searchsorted(x, x))(f32([0])).eqns
    assert (eqn.primitive.name, eqn.params["name"], len(eqn.invars)) == ("jit", "searchsorted", 2)


def test_a_primitives_rules_are_given_what_they_expect():
    axes = []

    def batch(axis, operands, dims):
        axes.append((axis.name, axis.spmd_name, dims))
        return add.bind(*map(primitives.lanes_first, [axis] * 2, operands, dims)), [0]

    def jvp(primals, tangents):
        assert [*map(primitives.is_zero, tangents)] == [False, True]
        assert primitives.is_zero(primitives.zero_tangent(primals[0]))
        return add.bind(*primals), add.bind(*map(primitives.as_array, tangents))

    add = primitives.define_primitive(
        "add_for_a_test",
        run=lambda x, y: [x + y],
        types=lambda x, y: ([x], set()),
        batch=batch,
        jvp=jvp,
        transpose=lambda bars, *xs: [bars[0] if primitives.is_linear(x) else None for x in xs],
    )
    two = f32(2)
    assert jax.jit(jax.value_and_grad(lambda x: 3 * add.bind(x, two)[0]))(f32(1)) == (9, 3)
    assert jax.vmap(lambda _: add.bind(two, two)[0], axis_name="i")(f32([0, 0])).tolist() == [4, 4]
    assert axes == [("i", None, (None, None))]


def test_callbacks_and_rules_can_be_taken_out_of_jaxs_wrappers():
    def pure(x): ...
    def debug(x): ...
    def tangent(factor, primals, tangents): ...
    def forward(x): ...
    def backward(residuals, g): ...

    by_jvp, by_vjp = (
        jax.custom_jvp(lambda _, x: x, nondiff_argnums=[0]),
        jax.custom_vjp(lambda x: x),
    )
    by_jvp.defjvp(tangent)
    by_vjp.defvjp(forward, backward)

    def fn(x):
        jax.debug.callback(debug, x)
        return jax.jit(by_vjp)(by_jvp("static", jax.pure_callback(pure, x, x)))

    called, rules = callbacks.kept_by(jax.make_jaxpr(fn)(f32(0)))
    assert all(any(x is wanted for x in called) for wanted in (pure, debug))
    assert all(any(x is wanted for x in rules) for wanted in (tangent, forward, backward))
    assert "static" in [x for x in rules if type(x) is str]


@pytest.mark.parametrize("unroll", [1, 3, 9, True])
def test_a_scan_says_how_often_it_runs_and_is_spelt_out(unroll):
    def fn(x):
        return jax.lax.scan(lambda x, _: (x @ x, None), x, length=8, unroll=unroll)[0]

    x = jnp.ones((32, 32))
    ((_, runs, copies),) = reading.nested_in(jax.make_jaxpr(fn)(x))
    assert (runs, copies) == (8, jax.jit(fn).lower(x).cost_analysis()["flops"] // (2 * 32**3))
