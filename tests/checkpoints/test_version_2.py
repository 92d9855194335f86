"""Checkpoints of format version 2 must load, and go on as they did, in every release.

`python -m tests.checkpoints.test_version_2` writes each fixture that is missing.
"""

import copy
import pickle
from collections import OrderedDict
from pathlib import Path

import torch
from torch.testing import assert_close

import funcopt as fo
from tests.checkpoints.released_1.program import Training, adamw, cosine, mlp

FIXTURE = Path(__file__).with_name("version_2.pt")
OF_GROUPS = Path(__file__).with_name("version_2_groups.pt")
OF_CODES = Path(__file__).with_name("version_2_codes.pt")
FLAT = fo.flatten(fo.adam(0.1))


def go(order, state=None):
    params = OrderedDict((k, torch.arange(1.0, ord(k) - 95)) for k in order)
    state = FLAT.init(params) if state is None else state(FLAT.init(params))
    for _ in range(2):
        params, state = fo.step(FLAT, params, fo.tree.map(torch.sin, params), state)
    return dict(params), state


def training(frozen, rate):
    model = mlp(frozen)
    tx = fo.partition({True: fo.sgd(0.02, 0.9), False: adamw(rate)}, fo.match("*.bias"))
    return Training(model, fo.Optimizer(model, tx, fused=False), None)


def resumed(saved):
    run = training(False, 0.03)
    (loading := training(False, 0.03).optimizer).load_state_dict(saved)
    # The recorded run gave the layer that was frozen the run's count, as an assignment does.
    run.optimizer.chain_state = loading.chain_state
    run.train(range(3, 5))
    return dict(run.model.state_dict()), [group["lr"] for group in loading.param_groups]


def test_vectors_are_in_sorted_order():
    saved = torch.load(FIXTURE, weights_only=True)
    assert saved["flat"]["funcopt_format_version"] == 2
    for order in ("abc", "bca", "cab"):
        assert_close(go(order, lambda x: fo.load_state_dict(x, saved["flat"]))[0], saved["later"])
    state = pickle.loads(saved["pickled"].numpy().tobytes())
    assert_close(fo.state_dict(state), saved["flat"])
    assert_close(go("cab", lambda _: state)[0], saved["later"])


def test_an_optimizers_notes():
    saved = torch.load(FIXTURE, weights_only=True)
    assert_close(resumed(saved["optimizer"]), (saved["weights"], [0.02, 0.03]))


def with_groups():
    model = mlp(False)
    groups = [{"params": [item]} for item in model.named_parameters()]
    factory, before = fo.contrib.schedule_free_adamw, fo.ema(0.5)
    return Training(model, fo.Optimizer(groups, factory, before=before, fused=False), None)


def later(run):
    run.optimizer.train()
    run.train(range(3, 5))
    return dict(run.model.state_dict())


def test_an_optimizer_with_a_factory_in_eval_mode():
    saved, run = torch.load(OF_GROUPS, weights_only=True), with_groups()
    run.model.load_state_dict(saved["model"])
    run.optimizer.load_state_dict(saved["optimizer"])
    assert_close(later(run), saved["later"])
    model, optimizer = pickle.loads(saved["pickled"].numpy().tobytes())
    assert_close(later(Training(model, optimizer, None)), saved["later"])


def compact_step(bits, load=None):
    """Rows of several blocks and of an odd length, in bfloat16 with a carry of one byte."""
    params = {"w": torch.linspace(-2, 3, 3 * 301).view(3, 301).bfloat16()}
    tx = fo.chain(
        fo.compact(fo.adam(0.01), bits, min_size=0), fo.compensate_rounding(carry_dtype=torch.int8)
    )
    state = tx.init(params) if load is None else load(tx.init(params))
    return fo.step(tx, params, {"w": params["w"] ** 3}, state)


def compact_drop_in():
    p = torch.nn.Parameter(torch.linspace(-2, 3, 4096).view(16, 256))
    p.grad = p.detach() ** 3
    return fo.optim.AdamW([p], 0.01, state_bits=8, backend="torch"), p


def test_codes_keep_their_meaning():
    saved = torch.load(OF_CODES, weights_only=True)
    for bits in (8, 4):
        own = saved[bits]
        state = fo.load_state_dict(compact_step(bits)[1], own["flat"])
        assert_close(fo.expand(state)[0][0][1:], own["moments"])
        flat = own["flat"] | {"compensate_rounding.0/draws": torch.zeros((), dtype=torch.int32)}
        assert_close(fo.state_dict(pickle.loads(own["pickled"].numpy().tobytes())), flat)
        assert_close(compact_step(bits, lambda _, state=state: state)[0], own["later"])
    optimizer, p = compact_drop_in()
    optimizer.load_state_dict(saved["drop-in"])
    optimizer.step()
    assert_close(p, saved["later"])


if __name__ == "__main__" and not OF_CODES.exists():
    optimizer, p = compact_drop_in()
    optimizer.step()
    contents = {"drop-in": copy.deepcopy(optimizer.state_dict())}
    p.data = compact_drop_in()[1].data
    optimizer.step()
    contents["later"] = p.detach()
    for bits in (8, 4):
        state = compact_step(bits)[1]
        contents[bits] = {
            "flat": fo.state_dict(state),
            "moments": tuple(fo.expand(state)[0][0][1:]),
            "pickled": torch.tensor(list(pickle.dumps(state)), dtype=torch.uint8),
            "later": compact_step(bits, lambda _, state=state: state)[0],
        }
    torch.save(contents, OF_CODES)

if __name__ == "__main__" and not OF_GROUPS.exists():
    (run := with_groups()).train(range(3))
    run.optimizer.eval()
    contents = copy.deepcopy(
        {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
    )
    contents["pickled"] = torch.tensor(
        list(pickle.dumps((run.model, run.optimizer))), dtype=torch.uint8
    )
    torch.save(contents | {"later": later(run)}, OF_GROUPS)

if __name__ == "__main__" and not FIXTURE.exists():
    (run := training(True, cosine())).train(range(3))
    state, moments = go("cab")[1], run.optimizer.state_dict()
    contents = {
        "flat": fo.state_dict(state),
        "pickled": torch.tensor(list(pickle.dumps(state)), dtype=torch.uint8),
        "later": go("cab", lambda _: state)[0],
        "optimizer": moments,
        "weights": resumed(moments)[0],
    }
    torch.save(contents, FIXTURE)
