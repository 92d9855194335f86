"""Write the archive with a release's code. Copy this folder into the release, and run it there:

    release=$(mktemp -d)
    git archive 8e75423 | tar -x -C "$release"
    cp -r --parents tests/checkpoints/released_1 tests/support "$release"
    python=$PWD/.venv/bin/python archive=$PWD/tests/checkpoints/released_1/saved.tar.xz
    (cd "$release" && PYTHONPATH=$PWD "$python" -m tests.checkpoints.released_1.write "$archive")

A later release gets a folder of its own, whose writer passes what is new in it to `main`.

Each case is a folder in the archive. A `.pkl` is a plain pickle. A `.pt` is from `torch.save`, and
loads with `weights_only=True`; `expected.pt` holds what the release computed.
"""

import contextlib
import functools
import inspect
import io
import pickle
import re
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

import funcopt as fo
from tests import registry
from tests.checkpoints.released_1 import program
from tests.checkpoints.released_1.program import AFTER, BEFORE, plain
from tests.registry import Entry

ROOT = Path(__file__).resolve().parents[3]


class Pickler(pickle.Pickler):
    """Swaps the registry's functions for their copies in `program`, and changes nothing else."""

    def reducer_override(self, thing):
        if inspect.isfunction(thing) and (
            thing.__module__.startswith("tests.registry") or thing.__name__ == "state_copy"
        ):
            program.function(thing.__name__)
            return program.function, (thing.__name__,)
        return NotImplemented


def put(case, name, thing):
    Path(case).mkdir(parents=True, exist_ok=True)
    with (Path(case) / name).open("wb") as file:
        if name.endswith(".pkl"):
            Pickler(file, protocol=4).dump(thing)
        else:
            torch.save(thing, file)


def is_between_windows(state):
    places = ("/mini_step", "/steps_since_sync")
    return any(path.endswith(places) and x == 0 for path, x in plain(state).items())


def write_run(case, entry, dtype=torch.float32, donate=None):
    tx, params = entry.make(), entry.params(dtype)
    step = functools.partial(fo.step, tx) if donate is None else fo.fuse(tx, donate=donate)
    state, done = tx.init(params), 0
    while done < max(2, entry.steps // 2 - 1) or (is_between_windows(state) and done < 9):
        [(params, state)] = entry.run(step, params, state, [done])
        done += 1
    if entry.build is not from_optax:
        put(case, "chain.pkl", tx)
    if donate is not None:
        put(case, "fused.pkl", step)
    put(case, "state.pkl", state)
    put(case, "state_dict.pt", fo.state_dict(state))
    expected = {"params": fo.tree.map(torch.clone, params), "saved": plain(state), "calls": []}
    for i in range(done, max(entry.steps, done + 2)):
        grads = entry.grads(params, i)
        extra = entry.extra(params, grads, i)
        expected["calls"].append((grads, {k: None if callable(x) else x for k, x in extra.items()}))
        params, state = step(params, fo.tree.map(torch.clone, grads), state, **extra)
    put(case, "expected.pt", expected | {"end": plain({"params": params, "state": state})})


def from_optax(lib):
    return program.from_optax()


def from_torch_optim(lib):
    params = {name: torch.nn.Parameter(p) for name, p in Entry("", None).params().items()}
    groups = [{"params": [params["bias"]], "lr": 0.01}, {"params": [params["weight"]]}]
    return fo.interop.from_torch_optim(torch.optim.AdamW(groups, 0.05), params)[0]


def write_stages():
    for entry in registry.entries():
        write_run(f"stages/{entry.name.replace(':', '-')}", entry)
    total, rate = (program.start_total, program.add_to_total), fo.scale(-0.1)
    others = {
        "rule": lambda _: fo.chain(program.Average(0.5), rate),
        "functions": lambda _: fo.chain(fo.GradientTransformation(*total), rate),
        "extra_args": lambda _: fo.chain(fo.GradientTransformationExtraArgs(*total), rate),
        "duck": lambda _: fo.chain(program.Duck(), rate),
        "methods": lambda _: fo.GradientTransformation(*fo.adam(0.05)),
        "match": lambda _: fo.adamw(0.05, weight_decay=0.1, mask=~fo.match("bias", "g*")),
        "tensor_rate": lambda _: fo.adam(torch.tensor(0.05), mu_dtype=torch.bfloat16),
        "global_norm": lambda _: fo.chain(fo.sgd(0.1), fo.snapshot("size", fo.global_norm)),
        "multi_steps": lambda _: fo.MultiSteps(fo.adam(0.05), 2).gradient_transformation(),
        "from_torch_optim": from_torch_optim,
    }
    for name, build in others.items():
        write_run(f"stages/user.{name}", Entry(name, build))
    half = Entry("", lambda _: fo.chain(fo.adamw(0.05), fo.compensate_rounding()))
    write_run("stages/user.bfloat16", half, torch.bfloat16)
    write_run("stages/user.float64", half, torch.float64)
    write_run("stages/user.complex64", Entry("", lambda _: fo.adam(0.05)), torch.complex64)
    write_run("optax/adamw", Entry("", from_optax))
    for name, donate in (("keeping", False), ("donating", True)):
        write_run(f"fused/{name}", Entry("", lambda _: fo.adamw(0.05)), donate=donate)


def schedules():
    cosine = {"init_value": 0.1, "peak_value": 1.0, "warmup_steps": 1, "decay_steps": 5}
    arguments = {
        "constant_schedule": (0.5,),
        "cosine_decay_schedule": (1.0, 9, 0.1, 2.0),
        "cosine_onecycle_schedule": (10, 1.0),
        "exponential_decay": (1.0, 2, 0.5, 1, True, 0.1),
        "join_schedules": ([fo.constant_schedule(0.5), fo.linear_schedule(1.0, 0.0, 5)], [4]),
        "linear_onecycle_schedule": (10, 1.0),
        "linear_schedule": (1.0, 0.1, 7, 2),
        "piecewise_constant_schedule": (1.0, {3: 0.5, 7: 0.1}),
        "piecewise_interpolate_schedule": ("cosine", 1.0, {3: 0.5, 7: 0.1}),
        "polynomial_schedule": (1.0, 0.1, 2, 7, 2),
        "sgdr_schedule": ([cosine, cosine | {"peak_value": 0.5}],),
        "warmup_constant_schedule": (0.0, 1.0, 4),
        "warmup_cosine_decay_schedule": (0.0, 1.0, 3, 10, 0.1),
        "warmup_exponential_decay_schedule": (0.0, 1.0, 3, 2, 0.5),
    }
    return {name: getattr(fo.schedules, name)(*given) for name, given in arguments.items()}


def write_objects():
    used = fo.privacy.clipped_grad(program.example_loss, 0.5, "ghost", 3)
    program.use("clipped_grad", used)
    sampler = fo.privacy.PoissonSampler(30, 0.2, 3, key=7)
    list(sampler)
    one, two = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    objects = {
        "schedule": schedules(),
        "mask": {
            "match": fo.match("b*"),
            "inverted": ~fo.match("bias"),
            "unused": fo.match("weight", "absent", allow_unused=True),
        },
        "factory": {"inject_hyperparams": fo.inject_hyperparams(fo.adam, "eps", torch.float64)},
        "clipped_grad": {"new": fo.privacy.clipped_grad(program.example_loss), "used": used},
        "sampler": {"second_pass": sampler},
        "collate": {"default": sampler.collate_fn([torch.zeros(2)])},
        "data": {
            "aux": used({"bias": torch.ones(2), "weight": torch.eye(2)}, torch.eye(2))[1],
            "lookahead_params": fo.LookaheadParams(one, two),
            "muon_dimension_numbers": fo.contrib.MuonDimensionNumbers((1, 2), 0),
        },
    }
    for kind, things in objects.items():
        for name, thing in things.items():
            put(case := f"objects/{kind}.{name}", "object.pkl", thing)
            put(case, "expected.pt", program.use(kind, thing))


def write_names():
    """A pickle holds a function or a class, such as a measure or a state's, by its private path."""
    pickles = {}
    for line in (ROOT / "tests/package/public_api.txt").read_text().splitlines():
        _, *path = line.replace("[", "(").partition("(")[0].split(".")
        home = functools.reduce(getattr, path[:-1], fo)
        needs_jax = path[0] == "interop" and path[1] != "from_torch_optim"
        if inspect.ismodule(home) and not needs_jax and callable(thing := getattr(home, path[-1])):
            pickles[".".join(path)] = pickle.dumps(thing, protocol=4)
    put("names", "pickles.pkl", pickles)


def write_optimizers():
    for name in program.CHAINS:
        for mode in ("eager", "fused"):
            case, run = f"optimizers/{name}.{mode}", program.Training.of(name, mode == "fused")
            saved = run.train(BEFORE)
            put(case, "whole.pkl", tuple(run))
            put(case, "state_dicts.pt", [None if x is None else x.state_dict() for x in run])
            put(case, "expected.pt", {"saved": saved, "end": run.train(AFTER)})


def write_distributed():
    for name in program.JOBS:
        for world in (1, 2):
            case = f"distributed/{name}.{world}"  # relative, since .metadata keeps it
            put(case, "expected.pt", program.on(world, program.save_job, name, case))


def pack(archive, folder):
    with tarfile.open(archive, "w:xz") as tar:
        files = [file for file in Path().rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: (file.name, file)):  # like beside like
            data = file.read_bytes()
            for path in (folder, ROOT, sys.prefix, sys.base_prefix, Path.home(), archive.parent):
                assert not re.search(re.escape(bytes(Path(path))) + rb"\b", data), (file, path)
            member = tarfile.TarInfo(file.as_posix())
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def main(archive, *more):
    assert Path(fo.__file__).resolve().parents[1] == ROOT, f"funcopt is from {fo.__file__}"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_distributed()
        write_names()
        write_objects()
        write_stages()
        write_optimizers()
        for write in more:
            write()
        pack(archive, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
