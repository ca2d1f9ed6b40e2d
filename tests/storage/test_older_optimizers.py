"""A file of commit d40b801, whose optimizers trained arrays that today's rules do not.

It was made on Python 3.11 and JAX 0.10.2, with that commit checked out in RELEASED. Never make it
again.

    PYTHONPATH=RELEASED python -P tests/storage/test_older_optimizers.py
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import objmod as om

FILE = Path(__file__).with_name("older_optimizers.safetensors")


class Critic(om.Module):
    online: jax.Array
    discount: float
    target: jax.Array = om.buffer()


class Layer(om.Module):
    weight: object


def new_run(value):
    def array():
        return jnp.full((), value)

    tied = om.Shared(array())
    models = {
        "buffer": {"critic": Critic(array(), 0.5, array())},
        "annotated": Critic(array(), array(), array()),
        "excluded": {"layers": [Layer(array()), Layer(array())]},
        "tied": om.freeze(
            {"a": Layer(tied), "b": Layer(tied), "c": Layer(array()), "d": om.Shared(array())},
            "*.weight",
        ),
    }
    wrts = {"buffer": "critic.*", "excluded": om.Not("layers.1")}
    return {
        name: {
            "model": model,
            "optimizer": om.Optimizer(model, optax.adam(0.1), wrts.get(name, om.Param)),
            "average": om.MovingAverage(model, wrt=wrts.get(name, om.Param)),
        }
        for name, model in models.items()
    }


@pytest.mark.parametrize(
    ("name", "passed_over"),
    [
        ("buffer", "critic.target"),
        ("annotated", "discount"),
        ("excluded", "layers.1.weight"),
        ("tied", "a.weight.value"),
    ],
)
def test_it_loads_whole_but_for_the_state_of_those_arrays(name, passed_over):
    stored = {x: v for x, v in safetensors.numpy.load_file(FILE).items() if x.startswith(name)}
    run = om.load(FILE, {name: new_run(0.0)[name]}, rename={f"^(?!{name})": None})
    loaded = om.state(run)
    states = ["optimizer.state.0.mu", "optimizer.state.0.nu", "average.average"]
    states = states[:2] if name == "buffer" else states  # an average may follow a buffer
    assert stored.keys() - loaded.keys() == {f"{name}.{x}.{passed_over}" for x in states}
    for path, array in loaded.items():
        np.testing.assert_array_equal(array, stored[path], strict=True)


def test_the_state_of_any_other_array_is_still_unexpected():
    run = new_run(0.0)["buffer"]
    with pytest.raises(om.CheckpointError, match=r"mu\.critic\.other .*: unexpected"):
        om.load(
            FILE,
            run,
            rename={"^(?!buffer)": None, r"^buffer\.": "", "mu.critic.target": "mu.critic.other"},
        )


if __name__ == "__main__":
    run = new_run(1.0)
    for part in run.values():
        model, optimizer, average = part.values()
        optimizer.update(model, om.state(model, optimizer.wrt))
        average.update(model)
    om.save(FILE, run)
