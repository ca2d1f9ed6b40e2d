"""The examples of doses, a CDE and an SDE must each learn its task in quick mode."""

import numpy as np
import pytest
from matplotlib.image import imread

from examples import digits_cde, latent_sde, pharmacokinetics

pytestmark = pytest.mark.full_run


def run(example, folder):
    results = example.main(["--quick", "--out", str(folder)])
    picture = imread(folder / f"{example.__name__.removeprefix('examples.')}.png")
    assert np.ptp(picture[..., :3], axis=-1).max() > 0.5, "there are only grey axes"
    return results


def test_the_kinetics_predict_new_patients_within_twice_the_noise(tmp_path):
    assert run(pharmacokinetics, tmp_path) < 2 * pharmacokinetics.NOISE


def test_the_cde_reads_digits_with_missing_pixels(tmp_path):
    assert run(digits_cde, tmp_path) > 0.5  # guessing gives 0.1


def test_the_latent_sde_learns_the_drift(tmp_path):
    error, error_of_zeros = run(latent_sde, tmp_path)
    assert error < 0.7 * error_of_zeros
