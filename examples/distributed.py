"""Two processes train one model and checkpoint with Orbax; two more resume on another mesh.

`main` stands in for a cluster's scheduler, and `connect` for its set-up. `train` is what every
process of a real job would run. Running this again goes on from the last checkpoint.
"""

import argparse
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import P

import objmod as om
from objmod import nn

PROCESSES = 2
DEVICES_EACH = 2
BATCH = 64

# The mesh's (data, model) sizes and the rules. Optimizer state follows the parameters.
PLANS = {
    "fully-sharded": ((4, 1), {"*.weight": P("data"), ...: P()}),
    "tensor-parallel": (
        (2, 2),
        {"*.layers.0.weight": P(None, "model"), "*.layers.3.weight": P("model"), ...: P()},
    ),
}


def build():
    rng = om.Rng(jax.random.key(0))
    model = nn.Sequential(
        nn.Linear(4, 128, key=rng()),
        jax.nn.gelu,
        nn.Dropout(0.05, key=rng()),
        nn.Linear(128, 1, key=rng()),
    )
    return {"model": model, "optimizer": om.Optimizer(model, optax.adam(1e-2))}


def batch_for(step):
    """A function of the step alone, so that a resumed run sees the data that it would have."""
    x = np.random.default_rng(step).normal(size=(BATCH, 4)).astype(np.float32)
    return x, np.sin(x).sum(axis=1, keepdims=True)


@om.filter_jit(donate=True)
def train_step(model, optimizer, x, y):
    loss, grads = om.filter_value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def start_or_resume(manager, mesh, rules):
    if manager.latest_step() is None:
        return om.init_sharded(build, mesh, rules)
    run = om.shard(om.filter_eval_shape(build), mesh, rules)  # shapes and places, but no memory
    restore = ocp.args.StandardRestore(om.state(run))
    om.update(run, manager.restore(manager.latest_step(), args=restore))
    return run


def global_array(rows, sharding):
    """Each process gives only its own rows, as it would read only its own files."""
    own = np.split(rows, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(sharding, own)


def train(folder, plan, steps):
    sizes, rules = PLANS[plan]
    mesh = jax.make_mesh(sizes, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=True)
    # Leaving the block waits for the last save.
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        run = start_or_resume(manager, mesh, rules)
        done = int(run["optimizer"].step)
        sharding = jax.NamedSharding(mesh, P("data"))
        for step in range(done + 1, done + steps + 1):
            x, y = (global_array(rows, sharding) for rows in batch_for(step))
            loss = train_step(run["model"], run["optimizer"], x, y)
            if (step - done) % (steps // 2) == 0:
                manager.save(step, args=ocp.args.StandardSave(om.state(run)))
                if jax.process_index() == 0:
                    print(f"{plan}, step {step}: loss {loss:.7f}", flush=True)


def connect(port, process_id):
    """On a real cluster this is `jax.distributed.initialize()`, with no arguments."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES_EACH)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        PROCESSES,
        process_id,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def launch(*command):
    """Run `command PORT PROCESS_ID` in each process, and stop them all if one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    workers = [subprocess.Popen([*command, str(port), str(i)]) for i in range(PROCESSES)]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    if any(codes):
        raise RuntimeError(f"A worker failed; the exit codes are {codes}.")


def main(argv=None):
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    parser.add_argument("--out", type=Path, default="outputs", help="the folder for checkpoints")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    folder = args.out / "distributed"
    if args.worker:
        plan, port, process_id = args.worker
        connect(port, int(process_id))
        train(folder, plan, steps=10 if args.quick else 200)
    else:
        for plan in PLANS:
            launch(sys.executable, __file__, *argv, "--worker", plan)
        print(f"the last two checkpoints are in {folder}")


if __name__ == "__main__":
    main()
