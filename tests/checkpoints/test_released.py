"""What a release pickled or saved loads whole, and its run goes on as it did under that release.

The cases are those in the archives, whatever the registry holds now. Each begins with its release.
"""

import functools
import io
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

import funcopt as fo
from funcopt._checkpoint import vectors
from tests.checkpoints.released_1 import program
from tests.checkpoints.released_1.program import AFTER, Training, go_on, plain
from tests.checkpoints.released_2 import program as runs
from tests.support.checkpoints import assert_same
from tests.support.released import FILES, RELEASES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def cases(folder):
    found = sorted({name.rpartition("/")[0] for name in FILES if name.split("/")[1] == folder})
    assert found
    return found


def read(case, name):
    data = FILES[f"{case}/{name}"]
    if name.endswith(".pkl"):
        return pickle.loads(data)
    return torch.load(io.BytesIO(data), weights_only=True)


def assert_has(got, expected, exactly=False):
    """Every leaf of the release's, in its dtype. Another machine's arithmetic rounds otherwise."""
    assert not expected.keys() - got.keys()
    for path, theirs in expected.items():
        ours = got[path]
        if isinstance(theirs, torch.Tensor):
            slack = 0
            if not exactly and (theirs.is_floating_point() or theirs.is_complex()):
                largest = theirs.abs().nan_to_num(0, 0).max().item() if theirs.numel() else 0
                slack = largest * max(1e-4, torch.finfo(theirs.dtype).eps)
            torch.testing.assert_close(
                ours, theirs, rtol=0, atol=slack, equal_nan=True, msg=lambda m, p=path: f"{p}: {m}"
            )
        elif isinstance(theirs, float) and not exactly:
            assert ours == pytest.approx(theirs, rel=1e-5), path
        else:
            assert ours == theirs, path


# Release 1 weighed each schedule-free iterate by the next step's rate, and these were saved in
# their warm-up. They load as they are, but go on by the paper: with this peak rate, b1 and power.
CORRECTED = {
    "released_1/stages/contrib.schedule_free_sgd-warmup": (0.5, 0.8, 1.0),
    "released_1/stages/contrib.schedule_free_adamw-warmup": (0.25, 0.8, 2.0),
}


def by_the_paper(case, expected):
    """The end of a corrected run. Its base optimizer's state is the release's."""
    (peak, b1, power), saved = CORRECTED[case], expected["saved"]
    total, top = saved["/weight_sum"].double(), saved["/max_lr"].double()
    y = {name: p.double() for name, p in expected["params"].items()}
    z = {name: saved[f"/z/{name}"].double() for name in y}
    x = {name: (y[name] - (1 - b1) * z[name]) / b1 for name in y}
    nu = {name: saved.get(f"/base_optimizer_state/0/nu/{name}") for name in y}
    for step, (grads, _) in enumerate(expected["calls"], int(saved["/step_count"])):
        rate = peak * min((step - 1) / 4, 1)
        top = top.clamp_min(rate)
        total = total + top**power
        for name, g in grads.items():
            if "adamw" in case:
                nu[name] = 0.9 * nu[name] + 0.1 * g**2
                g = g / ((nu[name] / (1 - 0.9**step)).sqrt() + 1e-3)
            z[name] = z[name] - rate * (g + 0.1 * y[name])
            x[name] = x[name] + top**power / total * (z[name] - x[name])
            y[name] = b1 * x[name] + (1 - b1) * z[name]
    end = plain({"params": y, "state": {"z": z, "weight_sum": total, "max_lr": top}})
    return expected["end"] | {path: value.float() for path, value in end.items()}


def check_run(case, tx, step=None):
    """Go on from the pickled state, and from the flat one."""
    for source in ("state.pkl", "state_dict.pt"):
        expected, state = read(case, "expected.pt"), read(case, source)
        params, calls = expected["params"], expected["calls"]
        if source == "state_dict.pt":
            state = fo.load_state_dict(tx.init(params), state)
            # Only the fresh state of `flatten` knows its leaves' names.
            assert_same(vectors.with_order(state, None), read(case, "state.pkl"))
        assert_has(plain(state), expected["saved"], exactly=True)
        end = go_on(step or functools.partial(fo.step, tx), params, state, calls)
        assert_has(end, by_the_paper(case, expected) if case in CORRECTED else expected["end"])


@pytest.mark.parametrize("case", cases("stages"))
def test_a_chain_and_its_state(case):
    check_run(case, read(case, "chain.pkl"))


@pytest.mark.slow
@pytest.mark.parametrize("case", cases("optax"))
def test_the_state_of_a_stage_from_optax(case):
    pytest.importorskip("optax")
    check_run(case, program.from_optax())


@pytest.mark.parametrize("case", cases("fused"))
def test_a_fused_step(case):
    step, tx = read(case, "fused.pkl"), read(case, "chain.pkl")
    assert isinstance(step, fo.FusedStep)
    assert repr(step) == repr(fo.fuse(tx, donate=case.endswith("donating")))
    check_run(case, tx, step)


@pytest.mark.parametrize("case", cases("objects"))
def test_other_objects(case):
    kind = Path(case).stem
    got, expected = program.use(kind, read(case, "object.pkl")), read(case, "expected.pt")
    assert got.keys() == expected.keys()
    assert_has(got, expected)


@pytest.mark.parametrize("release", RELEASES)
def test_a_used_clipped_grad_still_explains_its_last_call(release):
    assert "weight" in read(f"{release}/objects/clipped_grad.used", "object.pkl").explain()


@pytest.mark.parametrize("case", cases("names"))
def test_public_functions_and_classes(case):
    for name, data in read(case, "pickles.pkl").items():
        assert pickle.loads(data) == functools.reduce(getattr, name.split("."), fo), name


def check_training(case, run):
    expected = read(case, "expected.pt")
    assert_has(run.record(), expected["saved"], exactly=True)
    assert_has(run.train(AFTER), expected["end"])


@pytest.mark.parametrize("case", cases("optimizers"))
def test_a_whole_optimizer(case, request):
    run = Training(*read(case, "whole.pkl"))
    assert run.optimizer.explain().endswith("runs eagerly.") == case.endswith("eager")
    if case.endswith(("eager", "constant.fused")) or request.config.getoption("--full"):
        check_training(case, run)
    else:  # each chain would compile its own kernels
        assert_has(run.record(), read(case, "expected.pt")["saved"], exactly=True)


@pytest.mark.parametrize("case", cases("optimizers"))
def test_an_optimizers_state_dict(case):
    run = Training.of(Path(case).stem, fused=False, seed=1)
    for part, saved in zip(run, read(case, "state_dicts.pt")):
        if part is not None:
            part.load_state_dict(saved)
    check_training(case, run)


def tier(case, world):
    """One process reads it all. By default, two ranks read only the nested dicts that two wrote."""
    if world == 1:
        return ()
    return pytest.mark.slow if case.endswith(".2") and "flat." not in case else pytest.mark.full


def resumptions():
    for case in cases("distributed"):
        name, written_by = Path(case).stem, int(case[-1])
        for world in (1, 2):
            # `dcp.load` cannot move an open window to another number of ranks. Nor can it read
            # the state that 0.1.0 filed under wrong names, which 0.1.0 could not load either.
            is_moved = world != written_by and name.endswith(("window", "own_sums"))
            misfiled = "interleaved" in name and case.startswith("released_1")
            marks = tier(case, world)
            if not is_moved and not misfiled:
                yield pytest.param(case, world, "dcp.load", marks=marks)
            yield pytest.param(case, world, "load_distributed_checkpoint", marks=marks)


def unpacked(case, folder):
    for name, data in FILES.items():
        if name.startswith(f"{case}/"):
            (folder / Path(name).name).write_bytes(data)
    return folder


def resume(name, path, reader):
    if reader == "dcp.load" or name.startswith("functional"):
        return program.resume_job(name, path, reader == "dcp.load")
    job = program.Job(name, seed=1)
    dcp.load({"model": job.model.state_dict()}, checkpoint_id=path)
    job.optimizer.load_distributed_checkpoint(path, "optimizer")
    return job.train(AFTER)


@pytest.mark.full(world=2, reader="load_distributed_checkpoint")
@pytest.mark.parametrize(("case", "world", "reader"), list(resumptions()))
def test_a_distributed_checkpoint(case, world, reader, tmp_path):
    ends = program.on(world, resume, Path(case).stem, unpacked(case, tmp_path), reader)
    expected = read(case, "expected.pt")
    if len(expected) != world:  # a window's counts and sums are each rank's own
        expected = [{k: x for k, x in expected[0].items() if k.startswith("/params")}] * world
    for ours, theirs in zip(ends, expected):
        assert_has(ours, theirs)


def whole(case, folder):
    dcp_to_torch_save(unpacked(case, folder), folder / "whole.pt")
    return torch.load(folder / "whole.pt", weights_only=True)


@pytest.mark.torch_version
@pytest.mark.parametrize("through_torch", [False, True])
def test_state_under_wrong_names_is_recovered_from_a_whole_dict(through_torch, tmp_path):
    case = "released_1/distributed/optimizer_interleaved.1"
    job, saved = program.Job(Path(case).stem, seed=1), whole(case, tmp_path)
    job.model.load_state_dict(saved["model"])
    if through_torch:
        set_optimizer_state_dict(job.model, job.optimizer, saved["optimizer"])
    else:
        job.optimizer.load_state_dict(saved["optimizer"])
    assert_has(job.train(AFTER), read(case, "expected.pt")[0])


# The three kinds of optimizer, in few bits, in eval mode and in private runs.

STORAGE = ("state_bits", "rounding")


def moves(record):
    """How far each element of the parameters went after the saving."""
    paths = [path for path in record["saved"] if path.startswith("/params")]
    return torch.cat([(record["end"][x].double() - record["saved"][x]).flatten() for x in paths])


@functools.cache
def moves_in_float32(name):
    """Those of the same run with float32 weights and state, which was never saved."""
    key, model = name.partition("-")[2], runs.Run.of(name).model.float()
    options = {k: x for k, x in runs.CLASSES.get(key, {}).items() if k not in STORAGE}
    with (
        mock.patch.dict(runs.CLASSES, {key: options}),
        mock.patch.dict(runs.OPTIONS, {key: (fo.adamw, {})}),
    ):
        run = runs.Run(model, runs.optimizer_for(name, model))
    run.start(name)
    return moves(run.finish())


def secret_key(case):
    """Loading draws another. A run that is given this one back must go on as the release's did."""
    expected = read(case, "expected.pt")
    saved = (expected[0] if isinstance(expected, list) else expected)["saved"]
    return next((x for path, x in saved.items() if is_secret(case, path)), None)


def is_secret(case, path):
    return "keyless" in case and path.endswith("/noise_key")


def check_record(case, got, expected):
    name, saved = Path(case).name.partition(".")[0], expected["saved"]
    assert not any(torch.equal(got["saved"][k], saved[k]) for k in saved if is_secret(case, k))
    if name.startswith("optim"):  # the classes now hold float32 moments beside 16-bit weights
        saved = saved | {
            path: x.float() for path, x in saved.items() if path.startswith("/state") and is_half(x)
        }
    assert_has(
        got["saved"], {k: x for k, x in saved.items() if not is_secret(case, k)}, exactly=True
    )
    if "bits" not in name and "float16" not in name:
        return assert_has(got["end"], expected["end"])
    # It rounds otherwise than the release did, but strays from float32 about as little.
    ours, theirs = ((moves(x) - moves_in_float32(name)).norm() for x in (got, expected))
    assert ours <= 1.5 * theirs + 1e-4 * moves(expected).norm()
    counts = {path: x for path, x in expected["end"].items() if path.endswith(("count", "step"))}
    assert_has(got["end"], counts)


def is_half(x):
    return isinstance(x, torch.Tensor) and x.dtype in (torch.bfloat16, torch.float16)


@pytest.mark.parametrize("case", cases("runs"))
def test_a_pickled_run(case):
    run = runs.Run(*read(case, "whole.pkl"))
    check_record(case, run.finish(secret_key(case)), read(case, "expected.pt"))


@pytest.mark.parametrize("case", cases("runs"))
def test_a_runs_state_dicts(case):
    run = runs.Run.of(Path(case).name, seed=1)
    for part, saved in zip(run, read(case, "state_dicts.pt")):
        part.load_state_dict(saved)
    check_record(case, run.finish(secret_key(case)), read(case, "expected.pt"))


def jobs():
    for case in cases("jobs"):
        name, _, written_by = Path(case).name.split(".")
        for world in (1, 2):
            if "private" in name and world != int(written_by):  # it would be another run
                continue
            marks = tier(case, world)
            # A flat dict has gained a key: the digest of the names, or the count of draws.
            gained = name.startswith("functional") and name.endswith(("flatten", "carry8"))
            reader = "partial dcp.load" if gained else "dcp.load"
            yield pytest.param(case, world, reader, marks=marks)
            if name.startswith(("chain", "factory", "functional")):  # the rest are torch's
                yield pytest.param(case, world, "load_distributed_checkpoint", marks=marks)


@pytest.mark.full(world=2, reader="load_distributed_checkpoint")
@pytest.mark.parametrize(("case", "world", "reader"), list(jobs()))
def test_a_runs_distributed_checkpoint(case, world, reader, tmp_path):
    name, form, _ = Path(case).name.split(".")
    arguments = name, form == "flat", unpacked(case, tmp_path), reader
    expected = read(case, "expected.pt")
    for rank, got in enumerate(program.on(world, runs.resume_job, *arguments, secret_key(case))):
        check_record(case, got, expected[rank % len(expected)])
