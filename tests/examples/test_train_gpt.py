import math
import os
import subprocess
import sys
from unittest import mock

import compare_optimizers
import gpt
import pytest
import torch
import train_gpt

pytestmark = pytest.mark.slow

SMALL = ["--width=16", "--layers=1", "--context=16", "--batch-size=8", "--steps=40"]


def losses_of(*options):
    args = train_gpt.parse([*SMALL, *options])
    corpus = train_gpt.load(args)
    return train_gpt.train(train_gpt.make_model(corpus, args), corpus, args).losses


@pytest.fixture(scope="module")
def torch_losses():
    """The same run, written with torch.optim."""
    args = train_gpt.parse(SMALL)
    corpus = train_gpt.load(args)
    model = train_gpt.make_model(corpus, args)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer = torch.optim.AdamW(groups, train_gpt.RATES["adamw"], betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: t / 2 if t < 2 else 0.55 + 0.45 * math.cos(math.pi * (t - 2) / 38)
    )
    losses = []
    for _, (x, y) in zip(range(40), gpt.batches(corpus.train, 8, 16)):
        optimizer.zero_grad()
        loss = gpt.loss_of(model(x), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def test_the_main_job_follows_torch_optim(torch_losses, tmp_path, capsys):
    history = train_gpt.main([*SMALL, f"--out={tmp_path}"])
    assert history.losses == pytest.approx(torch_losses, rel=1e-5)
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ("Held-out loss", "Sample", "fused AdamW"))
    assert all(word in printed.err for word in ("loss ", "norm ", "rate "))
    assert (tmp_path / "train_gpt.png").stat().st_size > 5000


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (["--accumulate=4"], 1e-5),
        (["--precision=bfloat16-mixed"], 1e-2),
        pytest.param(["--precision=bfloat16"], 1e-2, marks=pytest.mark.full),
        pytest.param(["--precision=float16-mixed", "--accumulate=2"], 1e-2, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_accumulation_and_precision_keep_the_run(torch_losses, options, tolerance):
    assert losses_of(*options) == pytest.approx(torch_losses, rel=tolerance)


def test_every_back_end_gives_the_same_losses(tmp_path, capsys, monkeypatch):
    pytest.importorskip("triton")
    fuse = mock.Mock(wraps=train_gpt.fo.fuse)
    monkeypatch.setattr(train_gpt.fo, "fuse", fuse)
    gpu = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    losses = {}
    for backend, device, title in [
        ("cpp", "cpu", "C++ kernel"),
        ("torch", "cpu", "torch operations"),
        ("triton", gpu, "Triton kernel"),
    ]:
        fuse.reset_mock()
        options = [f"--backend={backend}", f"--device={device}", "--steps=4", f"--out={tmp_path}"]
        losses[backend] = train_gpt.main([*SMALL, *options]).losses
        assert f"Back end: {title} on {device}" in capsys.readouterr().out
        assert {call.kwargs["backend"] for call in fuse.call_args_list} == {backend}
    assert losses["torch"] == pytest.approx(losses["cpp"], rel=1e-5)
    assert losses["triton"] == pytest.approx(losses["cpp"], rel=1e-5)


def test_a_back_end_that_cannot_serve_stops_the_run_early(tmp_path):
    command = [sys.executable, train_gpt.__file__, "--backend=triton", f"--out={tmp_path}"]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and not done.stdout and "Traceback" not in done.stderr
    assert "backend='triton' cannot step leaves on cpu" in done.stderr


def test_a_text_of_ones_own(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("déjà vu " * 40, encoding="utf-16")
    losses = losses_of(f"--text={path}", "--learning-rate=0.02")
    assert losses[0] == pytest.approx(math.log(7), abs=0.3) and losses[-1] < 0.3
    path.write_text("too little", encoding="utf-8")
    with pytest.raises(SystemExit, match="too short"):
        losses_of(f"--text={path}")


@pytest.mark.parametrize(
    "option",
    [
        "--steps=0",
        "--accumulate=3",
        "--width=6",
        "--learning-rate=nan",
        "--optimizer=x",
        "--device=cuda:99",
        "--backend=x",
    ],
)
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        train_gpt.parse([option])
    assert option.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_comparison_takes_a_back_end_and_picks_the_best_rate(tmp_path, capsys):
    options = ["--steps=2", "--backend=torch", "--optimizers", "adamw", "lion"]
    runs = compare_optimizers.main([*SMALL, *options, "--rates", "0", "0.001", f"--out={tmp_path}"])
    printed = capsys.readouterr().out
    assert printed.count("Back end: torch operations on cpu\n") == 2
    assert f"| adamw | 0.001 | {runs['adamw'].held_out[2]:.3f} | 2 |" in printed


def test_every_optimizer_learns(tmp_path):
    options = ["--learning-rate=0.01", f"--out={tmp_path}", "--optimizers", *train_gpt.RATES]
    runs = compare_optimizers.main([*SMALL, *options])
    assert len({run.held_out[40] for run in runs.values()}) == len(train_gpt.RATES)
    for run in runs.values():
        assert run.held_out[40] < run.losses[0] - 1
    assert (tmp_path / "compare_optimizers.png").exists()
