"""Taking a model of 1,000 arrays apart, against Equinox; and how the cost grows with size."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import objmod as om
from benchmarks.models import WIDTH, Net
from benchmarks.peers import EquinoxNet
from benchmarks.timing import Job, ratios, report


class Link(om.Module):
    weight: jax.Array
    other: Any = None


def sharing(count: int, weight: jax.Array) -> Link:
    shared = Link(weight)
    return Link(weight, [Link(weight, shared) for _ in range(count)])


def pointing_back(count: int, weight: jax.Array) -> Link:
    parent = Link(weight)
    parent.other = [Link(weight, parent) for _ in range(count)]
    return parent


def chain(count: int, weight: jax.Array) -> Link:
    return functools.reduce(lambda below, _: Link(weight, below), range(count), Link(weight))


SHAPES = {"ties": (sharing, 100), "back-references": (pointing_back, 100), "depth": (chain, 30)}
WALKS: dict[str, Callable[[Link], Any]] = {
    "jax.tree.map": lambda model: jax.tree.map(lambda leaf, _: leaf, model, model) and None,
    "pickling": lambda model: pickle.dumps(model.other) and None,
}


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
        rounds = 7 if name == "tracing" else 21  # a trace of the larger model takes seconds
        report(name, ratios(baseline, {name: larger[name]}, rounds, seconds=0.05)[1][name], 14)
    print("10 times as many")
    for shape, (build, count) in SHAPES.items():
        small, large = (build(n, jnp.ones(())) for n in (count, 10 * count))
        for name, walk in WALKS.items():
            jobs = {name: functools.partial(walk, large)}
            found = ratios(functools.partial(walk, small), jobs, rounds=21)[1]
            report(f"{shape}: {name}", found[name], 14)
