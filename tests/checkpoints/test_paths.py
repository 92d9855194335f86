"""New pickles hold public paths, and the first release's private ones still load."""

import io
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch

import funcopt as fo
from tests.registry import entries
from tests.support.released import FILES


def private_paths(value):
    texts = [x for _, x, _ in pickletools.genops(pickle.dumps(value)) if isinstance(x, str)]
    return {text for text in texts if text.startswith("funcopt") and "._" in text}


@pytest.mark.parametrize(
    "tx",
    [
        fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1, mask=~fo.match("b"))),
        fo.inject_hyperparams(fo.sgd)(fo.linear_schedule(1.0, 0.0, 5)),
        fo.MultiSteps(fo.contrib.muon(0.1), 2),
    ],
    ids=["chain", "injected", "window"],
)
def test_a_chain_pickles_by_public_paths(tx):
    assert not private_paths((tx, fo.fuse(tx)))
    assert repr(pickle.loads(pickle.dumps(tx))) == repr(tx)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Muon"])
def test_an_optimizer_pickles_by_public_paths(name):
    weight = torch.zeros(2, 2, requires_grad=True)
    assert not private_paths(getattr(fo.optim, name)([weight]))


def test_every_state_pickles_by_public_paths():
    paths = {x for entry in entries() for x in private_paths(entry.make().init(entry.params()))}
    assert paths == {"funcopt.privacy._noise"}  # its state's class is not exported


@pytest.mark.slow
def test_an_old_pickle_loads_before_funcopt_is_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    name = next(x for x in FILES if "1/stages/adamw/" in x and b"everyday" in FILES[x])
    done = subprocess.run(
        [sys.executable, "-c", script], input=FILES[name], capture_output=True, check=True
    )
    assert b"adamw(" in done.stdout


def test_an_old_state_loads_as_weights_only(monkeypatch):
    state, file = fo.scale_by_adam().init([torch.ones(1)]), io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(fo.ScaleByAdamState, "__module__", "funcopt._transforms.adam")
        torch.save(state, file)
    assert b"funcopt._transforms.adam" in file.getvalue()
    with torch.serialization.safe_globals([fo.ScaleByAdamState]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state
