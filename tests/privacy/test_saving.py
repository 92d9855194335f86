"""No saved form of a private run holds its secret key, or anything that has had no noise."""

import copy
import io
import pickle
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.testing import assert_close

import funcopt as fo
from funcopt.privacy import PoissonSampler, add_noise
from tests.support.pure import eager_step

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

ZEROS = {"weight": torch.zeros(1, 64)}
SUMS = {"weight": torch.linspace(1, 2, 64)[None] / 7}


def private(key=None):
    return fo.chain(add_noise(1.0, 1.0, 1, key=key), fo.sgd(1.0))


def watched(key=None):
    measures = {"mean": fo.measure_with_ema(fo.global_norm, 0.5)}
    first = fo.clip_by_global_norm(9.0), fo.snapshot("sum", lambda x: x), fo.monitor(measures)
    return fo.chain(*first, private(key))


def written(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def read(file):
    return torch.load(io.BytesIO(file), weights_only=False)


def holds(file, tensor):
    values = tensor.flatten()[:4]
    return values.numpy().tobytes() in file or str(values.tolist())[1:-1].encode() in file


def key_of(state):
    return fo.tree.get(state, "noise_key").clone()


def noise_of(tx, state):
    return tx.update(ZEROS, state, ZEROS)[0]["weight"]


def through_files(tx, state, folder):
    dcp.save(fo.state_dict(state), checkpoint_id=folder)
    return b"".join(x.read_bytes() for x in folder.iterdir())


# How a state is saved, and how it is loaded into `like`.
STATE_FORMS = {
    "flat": (
        lambda tx, state, _: written(fo.state_dict(state)),
        lambda like, file, _: fo.load_state_dict(like, read(file)),
    ),
    "saved": (lambda tx, state, _: written(state), lambda like, file, _: read(file)),
    "pickled": (
        lambda tx, state, _: pickle.dumps(state),
        lambda like, file, _: pickle.loads(file),
    ),
    "distributed": (
        through_files,
        lambda like, _, folder: fo.load_distributed_checkpoint(like, folder),
    ),
}
every_state_form = pytest.mark.parametrize(("save", "load"), STATE_FORMS.values(), ids=STATE_FORMS)


@every_state_form
def test_a_secret_key_is_not_saved_and_each_load_draws_another(save, load, tmp_path):
    tx = fo.chain(add_noise(1.0, 1.0, 1), fo.clip_by_global_norm(1e3), fo.trace(0.5))
    state = tx.update(SUMS, tx.init(ZEROS))[1]
    file = save(tx, state, tmp_path)
    assert not holds(file, key_of(state))
    runs = [state, load(state, file, tmp_path), load(state, file, tmp_path)]
    assert len(torch.cat([noise_of(tx, x) for x in runs]).unique()) == 3 * 64
    assert_close((runs[1][0].draws, runs[1][1:]), (state[0].draws, state[1:]), rtol=0, atol=0)


@every_state_form
@pytest.mark.parametrize("key", [0, 3**80])
def test_with_a_key_of_ones_own_all_is_saved(save, load, key, tmp_path):
    tx = fo.accumulate(watched(key), 2, loss="sum")
    state = tx.init(ZEROS)
    for _ in range(3):
        state = tx.update(SUMS, state, ZEROS)[1]
    assert_close(load(tx.init(ZEROS), save(tx, state, tmp_path), tmp_path), state, rtol=0, atol=0)


@every_state_form
@pytest.mark.parametrize("around", [lambda tx: tx, lambda tx: fo.accumulate(tx, 1, loss="sum")])
def test_records_before_the_noise_are_not_saved(save, load, around, tmp_path):
    tx = around(watched())
    state = tx.update(SUMS, tx.init(ZEROS), ZEROS)[1]
    norm = fo.tree.get(state, "grad_norm")
    assert_close(norm, SUMS["weight"].norm())
    file = save(tx, state, tmp_path)
    assert not any(holds(file, x) for x in (SUMS["weight"], norm, norm / 2))
    assert noise_of(tx, load(state, file, tmp_path)).std() > 0.5
    assert_close(copy.deepcopy(state), state, rtol=0, atol=0)


WINDOWS = {
    "accumulate": lambda tx: fo.accumulate(tx, 2, loss="sum"),
    "MultiSteps": lambda tx: fo.MultiSteps(tx, 2, use_grad_mean=False),
}


@every_state_form
@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
@pytest.mark.parametrize("sums", [SUMS, ZEROS])
def test_saving_inside_a_window_is_refused(save, load, window, sums, tmp_path):
    tx = window(private())
    state = tx.update(sums, tx.init(ZEROS))[1]
    with pytest.raises(ValueError, match="acc_grads holds a sum with no noise.*closes the window"):
        save(tx, state, tmp_path)
    assert_close((copy.deepcopy(state), copy.copy(state)), (state, state), rtol=0, atol=0)
    state = tx.update(sums, state)[1]
    assert load(state, save(tx, state, tmp_path), tmp_path).gradient_step == 1


def test_what_has_had_its_noise_is_saved():
    for tx in (
        fo.chain(add_noise(1.0, 1.0, 1), fo.accumulate(fo.adam(0.1), 2)),
        fo.contrib.schedule_free(private(), 1.0),
    ):
        state = tx.update(SUMS, tx.init(SUMS), SUMS)[1]
        loaded = fo.load_state_dict(tx.init(SUMS), fo.state_dict(state))
        assert_close(fo.tree.set(loaded, noise_key=key_of(state)), state, rtol=0, atol=0)


def test_a_users_window_is_refused_too():
    @fo.describe(inner="inner")
    class WindowState(NamedTuple):
        total: Any
        inner: Any

    inner = private().init(ZEROS)
    assert "window.0/total/weight" in fo.state_dict(WindowState(ZEROS, inner))
    with pytest.raises(ValueError, match="WindowState.total holds a sum"):
        fo.state_dict(WindowState(SUMS, inner))


def test_a_file_that_holds_a_key_loads_without_it_and_a_blank_is_never_a_key():
    secret, own = private(), private(3**80)
    state = own.init(ZEROS)
    loaded = fo.load_state_dict(secret.init(ZEROS), fo.state_dict(state))
    assert (key_of(loaded) != key_of(state)).all()
    assert_close(fo.load_state_dict(state, fo.state_dict(loaded)), state, rtol=0, atol=0)


@pytest.mark.parametrize("key", [None, 5, 3**80])
def test_a_pickle_that_does_not_say_whose_key_it_holds(key):
    tx = add_noise(1.0, 1.0, 1, key=key)
    state = tx.init(ZEROS)
    old = pickle.dumps(tuple(state), 2)
    file = old[:2] + b"cfuncopt.privacy._noise\nPrivateNoiseState\n" + old[2:-1] + b"\x81."
    assert torch.equal(noise_of(tx, pickle.loads(file)), noise_of(tx, state)) == (key is not None)


def make(learning_rate, key=None):
    return fo.chain(add_noise(1.0, 1.0, 1, key=key), fo.sgd(learning_rate))


def optimizer_of(kind, key=None, every=1):
    model, clip = nn.Linear(64, 1, bias=False), fo.clip_by_global_norm(9.0)
    if kind == "factory":
        watch = fo.clip_by_global_norm(torch.inf)
        return model, fo.Optimizer(model, make, lr=1.0, key=key, before=watch, fused=False)
    tx = fo.accumulate(fo.chain(clip, private(key)), every, loss="sum")
    return model, fo.Optimizer(model, tx, fused=False)


def move_of(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.detach().zero_()
    weight.grad = SUMS["weight"].clone()
    optimizer.step()
    return weight.detach().clone()


every_kind = pytest.mark.parametrize("kind", ["chain", "factory"])


@every_kind
def test_an_optimizer_saves_no_secret(kind):
    model, optimizer = optimizer_of(kind)
    move_of(optimizer)
    secrets = key_of(optimizer.chain_state), fo.tree.get(optimizer.chain_state, "grad_norm")
    forms = optimizer.state_dict(), optimizer, get_state_dict(model, optimizer)[1]
    files = list(map(written, forms))
    assert not any(holds(file, x) for file in files for x in secrets)
    twin = copy.deepcopy(optimizer)
    moves = [move_of(optimizer)]
    assert torch.equal(move_of(twin), moves[0])
    for _ in range(2):
        optimizer.load_state_dict(read(files[0]))
        moves += [move_of(optimizer), move_of(read(files[1]))]
    assert len(torch.cat(moves).unique()) == 5 * 64


@every_kind
def test_an_optimizer_with_its_own_key_is_exact(kind):
    _, optimizer = optimizer_of(kind, key=3**80)
    move_of(optimizer)
    saved, pickled = written(optimizer.state_dict()), written(optimizer)
    wanted = move_of(optimizer)
    optimizer.load_state_dict(read(saved))
    assert torch.equal(move_of(optimizer), wanted) and torch.equal(move_of(read(pickled)), wanted)


@every_kind
def test_a_template_that_is_filled_and_never_loaded_repeats_no_noise(kind, tmp_path):
    model, optimizer = optimizer_of(kind)
    dcp.save(get_state_dict(model, optimizer)[1], checkpoint_id=tmp_path)
    first = move_of(optimizer)
    dcp.load(get_state_dict(model, optimizer)[1], checkpoint_id=tmp_path)
    assert (move_of(optimizer) != first).all()


def test_an_optimizer_is_not_saved_inside_a_window():
    _, optimizer = optimizer_of("chain", every=2)
    move_of(optimizer)
    for save in (optimizer.state_dict, lambda: pickle.dumps(optimizer)):
        with pytest.raises(ValueError, match="sum with no noise"):
            save()
    assert torch.equal(move_of(copy.deepcopy(optimizer)), move_of(optimizer))


@pytest.mark.parametrize("path", ["fuse", "vmap", pytest.param("compile", marks=pytest.mark.full)])
def test_a_secret_state_stays_secret_on_every_path(path):
    tx = fo.chain(fo.clip_by_global_norm(9.0), private())
    state = tx.init(ZEROS)
    wanted, key = eager_step(tx, ZEROS, SUMS, state), key_of(state)
    if path == "vmap":
        stacked = fo.tree.map(lambda x: x[None], (ZEROS, SUMS, state))
        got = fo.tree.map(lambda x: x[0], torch.vmap(lambda *xs: fo.step(tx, *xs))(*stacked))
    elif path == "fuse":
        got = fo.fuse(tx, donate=True, backend="torch")(copy.deepcopy(ZEROS), SUMS, state)
    else:
        step = torch.compile(lambda *xs: fo.step(tx, *xs), backend="eager", fullgraph=True)
        got = step(ZEROS, SUMS, state)
    assert_close(got, wanted)
    file = written(got[1])
    assert not holds(file, key) and not holds(file, got[1][0].grad_norm)


@pytest.mark.parametrize("key", [None, 7])
def test_a_pickled_sampler_keeps_only_a_key_of_ones_own(key):
    file = pickle.dumps(PoissonSampler(200, 0.5, key=key))
    assert (list(pickle.loads(file)) == list(pickle.loads(file))) == (key is not None)


@pytest.mark.slow
def test_the_key_does_not_cross_to_jax_or_back():
    from funcopt.interop import from_jax, state_from_optax, state_to_optax, to_jax, to_optax

    tx = fo.chain(fo.clip_by_global_norm(9.0), private())
    state = tx.update(SUMS, tx.init(ZEROS))[1]
    theirs = state_to_optax(state, to_optax(tx).init(to_jax(ZEROS)))
    assert theirs[0].grad_norm == 0 and theirs[1][0].draws == 1
    copies = theirs, pickle.loads(pickle.dumps(theirs))
    keys = [from_jax(x[1][0].noise_key) for x in copies]
    keys += [key_of(state), key_of(state_from_optax(theirs, state))]
    assert len(torch.cat(keys).unique()) == 16
