import compiled_step
import ensemble_sweep
import fit_sine
import learn_schedule
import learned_optimizer
import maml
import pytest
import torch
import tune_decay

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(example, *options):
        result = example.main([*options, f"--out={tmp_path}"])
        assert (tmp_path / f"{example.__name__}.png").stat().st_size > 5000
        return result

    return run


@pytest.mark.parametrize("example", [compiled_step, ensemble_sweep, learn_schedule, maml])
def test_bad_options_are_refused_before_any_work(example, capsys):
    for option, cause in (("--steps=0", "at least 1"), (f"--out={__file__}", "cannot write")):
        with pytest.raises(SystemExit):
            example.main([option])
        assert cause in capsys.readouterr().err


def test_fit_sine():
    params = fit_sine.fit()
    assert params["b"].item() == pytest.approx(0.84311, abs=1e-5)
    assert params["d"].item() == pytest.approx(-0.09139, abs=1e-5)
    assert fit_sine.loss(params).item() == pytest.approx(9.01295, abs=1e-4)


def test_the_sweep_equals_a_loop(run):
    together, looped = run(ensemble_sweep, "--rates=3", "--seeds=2", "--steps=8")
    torch.testing.assert_close(together, looped, rtol=1e-3, atol=0)
    assert len(together.unique()) == 6


def test_the_meta_gradient_equals_finite_differences():
    exact, estimate = maml.slopes()
    assert exact == pytest.approx(estimate, rel=1e-6) and abs(exact) > 0.01


def test_maml_helps_on_new_waves(run):
    before, after = run(maml, "--steps=60", "--tasks=8")
    assert after < 0.9 * before


def test_the_learned_schedule_beats_any_constant(run):
    before, after = run(learn_schedule, "--horizon=15", "--steps=30")
    assert after < 0.9 * before


def test_meta_training_improves_the_learned_optimizer(run):
    before, after = run(learned_optimizer, "--horizon=8", "--steps=8")
    assert after < before - 0.1


def test_a_decay_for_each_feature_beats_any_single_one(run):
    before, after = run(tune_decay, "--steps=5")
    assert after < 0.9 * before


def test_the_compiled_step_equals_the_eager_one(run):
    losses = run(compiled_step, "--steps=20")
    assert losses["compiled"] == pytest.approx(losses["eager"], rel=1e-3)
