import gc
import pickle
import traceback
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import pytest

import objmod as om
from objmod import nn

X = jnp.ones(2)


class Leaf(om.Module):
    weight: Any
    fails: bool = False

    def __call__(self, x):
        if self.fails:
            raise KeyError("from the leaf")
        return x * self.weight


class Block(om.Module):
    parts: dict

    def __call__(self, x):
        return self.parts["b"](self.parts["a"](x))


class Model(om.Module):
    blocks: Any

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x.sum()


def block(fails):
    return Block({"a": Leaf(X), "b": Leaf(X, fails)})


def broken():
    return Model([block(False), block(True)])


def caught(fn, *args, cls=KeyError):
    with pytest.raises(cls) as info:
        fn(*args)
    return info.value


def paths(error):
    notes = getattr(error, "__notes__", [])
    return [note.split(" at ")[1] for note in notes if note.startswith("Raised in")]


def frames(error):
    """Below this file's `caught`."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]


def own_frames(error):
    return [f.f_code.co_name for f in frames(error) if f.f_globals["__name__"].startswith("objmod")]


CALLS = {
    "jit": lambda m: om.filter_jit(m)(X),
    "jit of a closure": lambda m: om.filter_jit(lambda: m(X))(),
    "grad": lambda m: om.filter_grad(lambda m: m(X))(m),
    "vjp": lambda m: om.filter_vjp(m, X),
    "jvp": lambda m: om.filter_jvp(m, (X,), (X,)),
    "vmap": lambda m: om.filter_vmap(m)(jnp.ones((3, 2))),
    "checkpoint": lambda m: om.filter_checkpoint(m)(X),
    "scan": lambda m: om.filter_scan(lambda c, _: (c, m(X)), 0, length=2),
    "while": lambda m: om.filter_while_loop(lambda c: c < 1, lambda c: m(X), 0.0),
    "cond": lambda m: om.filter_cond(True, m, m, X),
    "odeint": lambda m: om.filter_odeint(lambda y, t: m(y), 1.0, [0.0, 1.0]),
    "eval_shape": lambda m: om.filter_eval_shape(m, X),
    "pure": lambda m: om.pure(m)(X),
    "materialize": lambda m: om.materialize(m, X),
    "nested": lambda m: om.filter_jit(om.filter_grad(lambda m: om.filter_checkpoint(m)(X)))(m),
    "through plain jax": lambda m: om.filter_jit(lambda m: jax.jit(lambda m: m(X))(m))(m),
    "a part called directly": lambda m: om.filter_jit(lambda m: m.blocks[1](X))(m),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_one_note_gives_the_path_and_no_frame_of_objmod_is_left(call):
    error = caught(call, broken())
    assert paths(error) == ["Model.blocks.1.parts.b (Leaf)."]
    assert error.args == ("from the leaf",)
    assert own_frames(error) == []
    assert [f.f_code.co_qualname for f in frames(error)[-2:]] == ["Block.__call__", "Leaf.__call__"]


def test_the_path_runs_through_the_stand_ins_of_inner_transforms():
    class Scanned(Model):
        def __call__(self, x):
            return om.filter_scan(lambda x, layer: (layer(x), None), x, self.blocks)[0].sum()

    error = caught(om.filter_jit(om.filter_grad(lambda m: m(X))), Scanned(block(True)))
    assert paths(error) == ["Scanned.blocks.parts.b (Leaf)."]


def test_modules_in_a_container_or_a_global(monkeypatch):
    error = caught(om.filter_jit(lambda models: models[1](X)), [Leaf(X), Leaf(X, True)])
    assert paths(error) == ["models.1 (Leaf)."]
    monkeypatch.setitem(globals(), "GLOBAL", broken())
    error = caught(om.filter_jit(lambda: GLOBAL.blocks[1](X)))  # noqa: F821
    assert paths(error) == ["Model.blocks.1.parts.b (Leaf)."]


def test_no_note_without_a_nested_module():
    assert paths(caught(om.filter_jit(Leaf(X, True)), X)) == []
    assert paths(caught(om.filter_jit(lambda model: {}[0]), broken())) == []


def test_cycles_and_variables_that_cannot_be_walked():
    model = broken()
    model.blocks[1].parts["owner"] = model

    def call():
        endless = []
        endless.append(endless)
        return model(X)

    assert paths(caught(om.filter_jit(call))) == ["Model.blocks.1.parts.b (Leaf)."]


def test_objmods_own_errors_end_at_the_line_to_change():
    class Writer(om.Module):
        def __call__(self, x):
            self.undeclared = x

    error = caught(om.filter_jit(Model([Writer()])), X, cls=om.StructureError)
    assert paths(error) == ["Model.blocks.0 (Writer)."]
    assert frames(error)[-1].f_code.co_qualname.endswith("Writer.__call__")
    assert paths(pickle.loads(pickle.dumps(error))) == paths(error)


def test_an_unbuilt_lazy_layer_is_located():
    model = Model([nn.LazyLinear(2, key=jax.random.key(0))])
    error = caught(om.filter_jit(om.filter_checkpoint(model)), X, cls=om.StructureError)
    assert paths(error) == ["Model.blocks.0 (LazyLinear)."]


def test_a_foreign_error_from_inside_objmod_keeps_the_frames_that_led_to_it():
    error = caught(om.filter_jit(lambda model: hash(model)), broken(), cls=TypeError)
    assert own_frames(error) == ["__hash__"]


def test_filtering_can_be_turned_off():
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", "off")
    try:
        error = caught(om.filter_jit(broken()), X)
    finally:
        jax.config.update("jax_traceback_filtering", before)
    assert "stage" in own_frames(error)
    assert paths(error) == ["Model.blocks.1.parts.b (Leaf)."]


def test_an_error_caught_inside_a_transform_leaks_no_tracer():
    model = broken()

    @om.filter_jit
    def recover(x):
        try:
            return om.filter_jit(model)(x)
        except KeyError:
            return x + 1

    with jax.checking_leaks():
        assert recover(X).tolist() == [2, 2]


def test_a_handled_error_is_freed_without_the_collector():
    class Failure(Exception):
        pass

    class Failing(om.Module):
        def __call__(self, x):
            raise Failure

    gc.disable()
    try:
        try:
            om.filter_jit(om.filter_checkpoint(Model([Failing()])))(X)
        except Failure as error:
            reference = weakref.ref(error)
        assert reference() is None
    finally:
        gc.enable()
