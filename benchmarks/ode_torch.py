"""The flow of `benchmarks/ode.py` in torchdiffeq, which solves a batch as one system.

It is no part of `make benchmark`. Run `python -m benchmarks.ode_torch` where PyTorch and
torchdiffeq are installed.
"""

import jax
import torch
from torchdiffeq import odeint

from benchmarks.ode_problems import by_diffrax, by_objmod, flow
from benchmarks.timing import ratios

problem = flow()
leaves = jax.tree.leaves(problem.weights)
weights = [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in leaves]
points, probes = (torch.tensor(x, dtype=torch.float32) for x in problem.data)


def field(t, state):
    z = state[0] if state[0].requires_grad else state[0].clone().requires_grad_()
    x = torch.cat([z, t.expand(len(z), 1)], 1)
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = torch.tanh(x @ weight + bias)
    velocity = x @ weights[-2] + weights[-1]
    (pulled,) = torch.autograd.grad(velocity, z, probes, create_graph=True)
    return velocity, (pulled * probes).sum(1)


def gradient(tolerance):
    start, ts = (points, torch.zeros(len(points))), torch.tensor([0.0, 3])
    zs, changes = odeint(field, start, ts, rtol=tolerance, atol=tolerance, method="dopri5")
    loss = (0.5 * (zs[-1] ** 2).sum(1) - changes[-1]).mean()
    return [x.numpy() for x in torch.autograd.grad(loss, weights)]


error_of, tolerance = problem.error_of(), 1e-4
allowed = 2 * error_of(by_diffrax(tolerance))
while (error := error_of(gradient(tolerance))) > allowed:
    tolerance /= 2
theirs, ours = (problem.gradient(solver(1e-4)) for solver in (by_diffrax, by_objmod))
arguments = problem.arguments()
jobs = {"objmod": lambda: ours(*arguments), "torchdiffeq": lambda: gradient(tolerance)}
seconds, found = ratios(lambda: theirs(*arguments), jobs, rounds=11)
print(f"torchdiffeq errs by {error:.1e} at a tolerance of {tolerance:g}")
print(f"Diffrax takes {seconds * 1e3:.1f} ms; as multiples of that: {found}")
