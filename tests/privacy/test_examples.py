import runpy
import sys

import pytest

from tests.support.language_model import saved_gpt2

pytestmark = pytest.mark.slow


def test_digits_are_learned_as_well_as_by_opacus(capsys):
    import private_digits

    accuracy = private_digits.main(["--steps", "60", "--runs", "1"])
    assert min(accuracy.values()) > 0.75 and abs(accuracy["funcopt"] - accuracy["Opacus"]) < 0.1
    assert "epsilon 3.00 at delta 1e-05" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "missing", "remedy"),
    [
        ("private_digits", "sklearn.datasets", "scikit-learn"),
        ("private_digits", "opacus", "opacus.*--no-opacus"),
        ("private_finetune", "transformers", "transformers"),
        ("private_finetune", "dp_accounting", "privacy"),
    ],
)
def test_a_missing_package_is_named_before_any_work(script, missing, remedy, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.setattr(sys, "argv", [script])
    with pytest.raises(SystemExit, match=f"pip install .*{remedy}"):
        runpy.run_module(script, run_name="__main__")


@pytest.fixture
def tiny_model(tmp_path):
    return saved_gpt2(tmp_path / "model")


@pytest.mark.full
def test_fine_tuning_learns_within_its_budget_and_saves(tiny_model, tmp_path):
    import private_finetune

    options = ["--steps", "10", "--learning-rate", "1e-2", "--epsilon", "1"]
    before, after, spent = private_finetune.main([*tiny_model, *options, "--save", str(tmp_path)])
    assert after < before - 0.1 and 0.99 < spent <= 1
    assert (tmp_path / "model.safetensors").exists()


def test_fine_tuning_refuses_a_text_shorter_than_a_batch(tiny_model, tmp_path):
    import private_finetune

    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(SystemExit, match="0 passages.*longer text"):
        private_finetune.main([str(tmp_path / "short.txt"), *tiny_model])
