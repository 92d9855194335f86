"""examples/train_fsdp.py, started by torchrun and killed while it saves."""

import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
import train_fsdp

from tests.support import ranks
from tests.support.checkpoints import assert_same
from tests.support.sharding import whole

SMALL = ["--width", "8", "--layers", "1", "--context", "8", "--batch-size", "6", "--steps", "30"]


def finish(folder, *options):
    model = train_fsdp.train(train_fsdp.parse([*SMALL, "--out", str(folder), *options]))
    return whole(dict(model.state_dict()))


def refusal(folder, *options):
    with pytest.raises(SystemExit) as refused:
        finish(folder, *options)
    return str(refused.value)


def is_saving(folder):
    found = train_fsdp.checkpoints(folder)
    return len(found) > 2 and not train_fsdp.is_whole(found[-1]) and any(found[-1].iterdir())


def kill_while_saving(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(port), train_fsdp.__file__]
    command += [*SMALL, "--save-every", "1", "--out", str(folder)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": ranks.LOOPBACK, "OMP_NUM_THREADS": "1"}
    launcher = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    deadline, workers = time.monotonic() + ranks.TIMEOUT, []
    try:
        while launcher.poll() is None and time.monotonic() < deadline:
            if len(workers) < 2:
                workers = launcher.children()
                time.sleep(0.2)
            elif is_saving(folder):
                for worker in workers:
                    worker.suspend()
                time.sleep(0.1)
                if is_saving(folder):
                    return
                for worker in workers:
                    worker.resume()
            time.sleep(0.001)
        pytest.fail("The run was never caught saving.")
    finally:
        started = [*launcher.children(recursive=True), launcher] if launcher.poll() is None else []
        for process in started:
            process.kill()
        launcher.wait()


@pytest.mark.full
def test_a_run_killed_while_saving_ends_as_if_it_never_was(tmp_path):
    expected = ranks.run(2, finish, tmp_path / "undisturbed")[0]
    killed, copy = tmp_path / "killed", tmp_path / "copy"
    kill_while_saving(killed)
    assert is_saving(killed)
    shutil.copytree(killed, copy)
    last_whole = train_fsdp.checkpoints(killed)[-2]

    assert_same(ranks.run(2, finish, killed)[0], expected)
    # The keys' bias has a gradient of pure rounding error, which Adam scales up to full steps.
    on_four = ranks.run(4, finish, copy, "--save-every", "100")[0]
    assert [path.name for path in train_fsdp.checkpoints(copy)] == [
        last_whole.name,
        "step-000000030",
    ]
    for tree in (on_four, expected):
        tree["blocks.0.qkv.bias"][8:16] = 0
    torch.testing.assert_close(on_four, expected, rtol=0, atol=1e-5)
    assert "another --width" in ranks.run(2, refusal, killed, "--width", "16")[0]


def test_it_says_how_to_start_it(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train_fsdp.py", f"--out={tmp_path}"])
    with pytest.raises(SystemExit, match="torchrun --nproc-per-node 2"):
        train_fsdp.main()
