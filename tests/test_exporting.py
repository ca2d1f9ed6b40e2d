"""The files that the manual exports run in a process that cannot import objmod."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import objmod as om
from tests.manual import ROOT, blocks_of, run_page
from tests.models import Counter

PAGE = ROOT / "docs" / "exporting.md"


def test_the_exported_files_run_without_objmod(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(PAGE, page := {"__name__": __name__})
    (serve,) = [block.text for block in blocks_of(PAGE) if "serve.py" in block.info]
    script = [
        "import sys; sys.modules['objmod'] = sys.modules['equinox'] = None",
        serve,
        "np.savez('found.npz', scores=scores, decoded=np.concatenate([prompt, following]))",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(script)], check=True)
    page["attention"].cache = None
    decoded = page["attention"](jnp.eye(4, 8), is_causal=True)
    with np.load("found.npz") as found:
        np.testing.assert_allclose(found["scores"], page["model"](jnp.ones((2, 5, 3))), atol=1e-5)
        np.testing.assert_allclose(found["decoded"], decoded, atol=1e-5)


def test_transforms_export_with_symbolic_sizes_again_and_again():
    @om.filter_jit
    @om.filter_grad
    def gradient(model, x):
        return om.filter_vmap(om.filter_checkpoint(model))(x).sum()

    def step(state, x):
        model = om.merge(graph, state)
        return gradient(model, x).w, om.state(model)

    graph, state = om.split(Counter())
    for size in 2, 3:  # each export has symbols of its own
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, time"), jnp.float32)
        program = jax.export.export(jax.jit(lambda *args: step(*args)))(state, x)
        slope, state = program.call(state, jnp.ones((size, 2)))
        assert slope == 2 * size
    assert state["calls"] == 2
