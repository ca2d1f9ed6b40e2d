"""The README's command."""

import re
import subprocess
import sys

import pytest

from examples import neural_ode_ensemble


@pytest.mark.full_run
def test_the_full_run_prints_eight_replicas_and_an_ensemble_of_at_least_96_percent(tmp_path):
    command = [sys.executable, "-W", "error", neural_ode_ensemble.__file__]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    printed = dict(re.findall(r"^(.+): +([\d.]+)%$", run.stdout, re.MULTILINE))
    assert list(printed) == [*(f"replica {index}" for index in range(8)), "ensemble"]
    assert float(printed["ensemble"]) >= 96
    assert "training: 100%" in run.stderr


@pytest.mark.full_run
def test_the_quick_run_trains_every_replica_differently():
    replicas, ensemble = neural_ode_ensemble.main(["--quick"])
    assert min(*replicas, ensemble) > 0.85
    assert len(set(replicas)) > 1
