"""Checkpoint and resume, in the CNN example."""

import pytest
from safetensors.numpy import load_file

import objmod as om
from examples import cnn


def run(folder):
    """The held-out accuracy, and the bytes of each array in the last checkpoint."""
    accuracy = cnn.main(["--quick", "--out", str(folder)])
    (checkpoint,) = folder.iterdir()
    return accuracy, {path: array.tobytes() for path, array in load_file(checkpoint).items()}


@pytest.mark.full_run
def test_an_interrupted_run_ends_bit_for_bit_like_an_unbroken_one(tmp_path, monkeypatch, capsys):
    accuracy, arrays = run(tmp_path / "unbroken")
    assert accuracy > 0.9

    def save_unless_interrupted(path, trainer, save=om.save):
        if trainer.epoch == 2:
            raise KeyboardInterrupt
        save(path, trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(om, "save", save_unless_interrupted)
        run(tmp_path / "interrupted")
    assert run(tmp_path / "interrupted") == (accuracy, arrays)
    assert "resuming after epoch 1 of 3" in capsys.readouterr().out

    assert run(tmp_path / "interrupted") == (accuracy, arrays)
    assert "resuming after epoch 3 of 3" in capsys.readouterr().out
