"""Two real processes on 127.0.0.1."""

import re
import sys
import warnings

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import objmod as om
from tests.models import assert_close, plain, refused
from tests.sharding.meshes import assert_all_placed, make_mesh
from tests.storage.checkpointed import ROOT, Classifier

with warnings.catch_warnings():
    # Orbax names things that the newest JAX deprecates.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
    import orbax.checkpoint as ocp

    from examples import distributed


@pytest.fixture(autouse=True)
def _workers_compile_quickly(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
@pytest.mark.full_run
def test_the_example_trains_checkpoints_and_resumes_as_one_device_would(tmp_path, capfd):
    distributed.main(["--quick", "--out", str(tmp_path)])
    pattern = rf"({'|'.join(distributed.PLANS)}), step (\d+): loss ([\d.]+)"
    reports = re.findall(pattern, capfd.readouterr().out)
    assert [(plan, int(step)) for plan, step, _ in reports] == [
        ("fully-sharded", 5),
        ("fully-sharded", 10),
        ("tensor-parallel", 15),
        ("tensor-parallel", 20),
    ]
    assert sorted(path.name for path in (tmp_path / "distributed").iterdir()) == ["15", "20"]
    run = om.filter_jit(distributed.build)()

    def train(steps):
        return [distributed.train_step(*run.values(), *distributed.batch_for(n)) for n in steps]

    losses = train(range(1, 16))
    # This one was written in the background, while later steps donated the arrays.
    with ocp.CheckpointManager(tmp_path / "distributed") as manager:
        stored = manager.restore(15, args=ocp.args.StandardRestore(om.state(run)))
    for path, array in om.state(run).items():
        assert_close(stored[path], array)
    losses += train(range(16, 21))
    assert_close([float(loss) for *_, loss in reports], losses[4::5])


def test_a_failed_worker_stops_the_other():
    code = "import sys, time; time.sleep(600) if sys.argv[2] == '0' else sys.exit(3)"
    with pytest.raises(RuntimeError, match="3"):
        distributed.launch(sys.executable, "-c", code)


def in_each_process(path, port, process_id):
    distributed.connect(port, int(process_id))
    saved = Classifier()
    whole = {name: plain(array) for name, array in om.state(saved).items()}
    rules = {"*.weight": P("x"), ...: P()}
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = make_mesh(axis_type, x=4)
        with jax.set_mesh(mesh):
            built = om.init_sharded(Classifier, mesh, rules)
        loaded = om.load(path, om.shard(om.filter_eval_shape(Classifier, seed=1), mesh, rules))
        for model in (built, loaded, om.shard(om.clone(saved), mesh, rules)):
            assert_all_placed(model, mesh, {"body.weight": P("x"), "head.weight": P("x")})
            for name, array in om.state(model).items():
                for shard in array.addressable_shards:
                    assert_close(shard.data, whole[name][shard.index])
        with refused(om.CheckpointError, "span several", "body.weight", "Orbax"):
            om.save(f"{path}.never", loaded)

    def keys_of_all_devices(_):
        return jax.lax.all_gather(jax.random.key_data(loaded.dropout.rng()), "x")

    with jax.set_mesh(mesh):
        run = om.filter_shard_map(keys_of_all_devices, in_specs=P("x"), out_specs=P("x"))
        drawn = om.filter_jit(run)(loaded.body.weight)
    assert len(np.unique(drawn.addressable_data(0), axis=0)) == 4


@pytest.mark.full_run
def test_sharding_loading_and_saving_across_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    om.save(path := tmp_path / "model.safetensors", Classifier())
    code = "import sys, tests.sharding.test_distributed as t; t.in_each_process(*sys.argv[1:])"
    distributed.launch(sys.executable, "-c", code, path)
    assert list(tmp_path.iterdir()) == [path]
