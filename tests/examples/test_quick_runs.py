"""Each example must learn its task in quick mode. The flow's run is in tests/transforms."""

import numpy as np
import pytest
from matplotlib.image import imread

from examples import diffrax_trajectories, latent_ode, lazy_recurrent, maml, population

pytestmark = pytest.mark.full_run


@pytest.fixture
def run(tmp_path):
    """Runs an example into a folder that does not exist yet, and checks its picture."""

    def run(example):
        out = tmp_path / "new" / "folder"
        results = example.main(["--quick", "--out", str(out)])
        picture = imread(out / f"{example.__name__.removeprefix('examples.')}.png")
        assert np.ptp(picture[..., :3], axis=-1).max() > 0.5, "there are only grey axes"
        return results

    return run


def test_the_population_learns_and_its_saved_member_holds_the_pendulum_up(run):
    first_median, last_median, final_height = run(population)
    assert first_median < -0.3 and last_median > 0.3  # hanging still gives -1
    assert final_height > 0.9


def test_the_diffrax_model_follows_new_swings(run):
    assert run(diffrax_trajectories) < 0.3  # predicting zeros gives 1


def test_the_latent_ode_forecasts_new_series(run):
    error, error_of_zeros = run(latent_ode)
    assert error < error_of_zeros / 2


def test_maml_adapts_to_new_tasks(run):
    before, after = run(maml)
    assert after < before / 2


def test_every_lazy_recurrent_replica_learns_digits():
    assert min(lazy_recurrent.main(["--quick"])) > 0.5  # guessing gives 0.1
