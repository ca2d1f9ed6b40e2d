"""Taking a model of 1,000 arrays apart, against Equinox; and how the cost grows with size."""

import equinox as eqx
import jax
import jax.numpy as jnp

import objmod as om
from benchmarks.models import WIDTH, Net
from benchmarks.peers import EquinoxNet
from benchmarks.timing import Job, ratios, report


def jobs_for(model: Net) -> dict[str, Job]:
    x = jnp.ones((4, WIDTH))
    return {
        "split and merge": lambda: om.merge(*om.split(model, om.Param, ...)) and None,
        "jax.tree.map": lambda: jax.tree.map(lambda leaf: leaf, model) and None,
        "tracing": lambda: om.filter_eval_shape(model, x),
    }


def main() -> None:
    model = Net(500)
    peer, ours, larger = EquinoxNet(model), jobs_for(model), jobs_for(Net(5000))
    theirs = {
        "split and merge": (lambda: eqx.combine(*eqx.partition(peer, eqx.is_array)) and None, 0.5),
        "jax.tree.map": (lambda: jax.tree.map(lambda leaf: leaf, peer) and None, 2),
    }
    print("1,000 arrays, against Equinox")
    for name, (baseline, target) in theirs.items():
        report(name, ratios(baseline, {name: ours[name]})[1][name], target)
    print("10,000 arrays, against 1,000")
    for name, baseline in ours.items():
        report(name, ratios(baseline, {name: larger[name]}, rounds=21, seconds=0.05)[1][name], 14)
