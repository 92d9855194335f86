import pytest

from tests.support.language_model import saved_gpt2

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    import finetune_with_trainer

    (tmp_path / "text.txt").write_text("The same line, again and again.\n" * 40)
    model = saved_gpt2(tmp_path / "model")
    common = [*model, "--length=16", "--learning-rate=0.02", f"--output={tmp_path / 'out'}"]
    return lambda *options: finetune_with_trainer.main(
        [str(tmp_path / "text.txt"), *common, *options]
    )


@pytest.mark.full
def test_it_learns_and_resumes(run, tmp_path):
    before, after = run("--steps=8")
    assert after < before - 0.5
    assert run("--steps=16", "--resume")[1] < after
    assert (tmp_path / "out/checkpoint-16/optimizer.pt").is_file()


def test_bad_input_gets_one_line(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("--resume")
    assert "no checkpoint to resume from" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="--length of at most 32"):
        run("--length=64")
    (tmp_path / "text.txt").write_text("Too short.")
    with pytest.raises(SystemExit, match="10 tokens and 32 are needed"):
        run()
