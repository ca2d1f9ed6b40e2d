"""Population-based training of Q-learning agents that swing a pendulum up.

The members differ in seed and learning rate. After each generation the worst are replaced by copies
of the best, with a new rate. The whole run is one scan, and the best member is saved alone.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int
from matplotlib.figure import Figure

import objmod as om
from objmod import nn

TORQUES = jnp.array([-0.5, 0.0, 0.5])  # too weak to lift the pendulum without a swing back
TIME_STEP, DISCOUNT, PENDULUMS = 0.25, 0.95, 64
RATE = "hyperparams.learning_rate"


def move(state: Float[Array, "... 2"], action: Int[Array, "..."]):
    """The next angle from upright and speed, and the height from -1 to 1, which is the reward."""
    angle, speed = jnp.unstack(state, axis=-1)
    speed += TIME_STEP * (jnp.sin(angle) + TORQUES[action] - 0.05 * speed)
    angle += TIME_STEP * speed
    return jnp.stack([angle, speed], -1), jnp.cos(angle)


def random_states(rng):
    return jax.random.uniform(rng(), (PENDULUMS, 2), minval=-1) * jnp.array([jnp.pi, 2.5])


class QNetwork(om.Module):
    net: nn.MLP

    def __init__(self, rng: om.Rng):
        self.net = nn.MLP(3, len(TORQUES), 32, 2, key=rng)

    def __call__(self, state: Float[Array, "... 2"]) -> Float[Array, "... torques"]:
        angle, speed = jnp.unstack(state, axis=-1)
        return self.net(jnp.stack([jnp.cos(angle), jnp.sin(angle), speed], -1))


class Agent(om.Module):
    online: QNetwork
    target: QNetwork
    optimizer: om.Optimizer
    rng: om.Rng
    states: Float[Array, "pendulums 2"] = om.buffer()

    def __init__(self, seed: Int[Array, ""], rate: Float[Array, ""]):
        self.rng = om.Rng(seed)
        self.online = QNetwork(self.rng)
        self.target = om.clone(self.online)
        self.optimizer = om.Optimizer(self.online, optax.inject_hyperparams(optax.adam)(rate))
        self.states = random_states(self.rng)

    def learn(self):
        """Act once on each pendulum, and take one step of Q-learning on what happened."""
        actions = jax.random.categorical(self.rng(), self.online(self.states))
        following, rewards = move(self.states, actions)
        goals = rewards + DISCOUNT * self.target(following).max(-1)

        def loss(online):
            values = online(self.states)[jnp.arange(PENDULUMS), actions]
            return optax.huber_loss(values, goals).mean()

        self.optimizer.update(self.online, om.filter_grad(loss)(self.online))
        om.blend(self.target, self.online, 0.05)
        restarts = jax.random.bernoulli(self.rng(), 0.2, (PENDULUMS, 1))
        self.states = jnp.where(restarts, random_states(self.rng), following)


def swing(network):
    """The heights over 20 seconds, from eight starts near the bottom."""
    starts = jnp.stack([jnp.pi + jnp.linspace(-0.5, 0.5, 8), jnp.zeros(8)], -1)
    return om.filter_scan(lambda s, _: move(s, network(s).argmax(-1)), starts, length=80)[1]


@om.filter_jit
def evolve(agents, rng, generations, steps):
    """Gives the members' scores and learning rates in each generation."""

    def train(agent):
        om.filter_fori_loop(0, steps, lambda *_: agent.learn(), None)
        return swing(agent.online).mean()

    def generation(_, is_last):
        scores, rates = om.filter_vmap(train)(agents), agents.optimizer.state[RATE]
        om.filter_cond(is_last, lambda: None, lambda: replace_worst(agents, scores, rng))
        return None, (scores, rates)

    return om.filter_scan(generation, None, jnp.arange(generations) == generations - 1)[1]


def replace_worst(agents, scores, rng, count=3):
    ranks = jnp.argsort(scores)
    winners = om.take(agents, ranks[-count:])
    winners.optimizer.state[RATE] *= 2 ** jax.random.uniform(rng(), (count,), minval=-1)
    om.put(agents, ranks[:count], winners, filter=om.Not(om.RngState))  # each keeps its own noise


def plot(scores, rates, heights, path):
    figure = Figure(figsize=(10, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    generations = range(1, len(scores) + 1)
    left.plot(generations, scores, lw=1)
    left.set(xlabel="generation", ylabel="mean height", title="Each member's score")
    middle.semilogy(generations, rates, lw=1)
    middle.set(xlabel="generation", ylabel="learning rate", title="Each member's rate")
    right.plot(TIME_STEP * jnp.arange(1, len(heights) + 1), heights, color="C0", lw=1)
    right.set(xlabel="seconds", ylabel="height", title="The saved member")
    figure.savefig(path)
    print(f"saved {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for the results")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    size, generations = (8, 6) if args.quick else (12, 20)

    build = om.filter_jit(om.filter_vmap(Agent))
    agents = build(jnp.arange(size), jnp.logspace(-5, -1, size))
    scores, rates = evolve(agents, om.Rng(size), generations, 100)

    checkpoint = args.out / "population_best.safetensors"
    om.save(checkpoint, om.take(agents.online, scores[-1].argmax()))
    best = om.load(checkpoint, om.filter_eval_shape(lambda: QNetwork(om.Rng(0))))
    heights = om.filter_jit(swing)(best)
    first, last = (float(jnp.median(scores[index])) for index in (0, -1))
    final_height = float(heights[-20:].min())
    print(f"median score: {first:.2f} in the first generation, and {last:.2f} in the last")
    print(
        f"the best member scores {heights.mean():.2f}; its last 5 s stay above {final_height:.2f}"
    )
    plot(scores, rates, heights, args.out / "population.png")
    return first, last, final_height


if __name__ == "__main__":
    main()
