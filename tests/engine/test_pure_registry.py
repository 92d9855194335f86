"""Every chain of the registry gives its eager values through the pure calls, and by kernels."""

import re

import pytest
import torch
from torch.distributed.tensor import Shard

import funcopt as fo
from funcopt.testing._trial import each
from tests.registry import MECHANISMS, entries, tiered
from tests.support import ranks, sharding, transformed
from tests.support.pure import spying
from tests.support.simulator import UPLOAD, Accelerator
from tests.support.transformed import WAYS, cases, compare, enlarged

BY_NAME = {entry.name: entry for entry in entries()}

# What must be among the functions that the engine finishes.
RUNS = {
    "plain": {"step", "update", "apply"},
    "vmap": {"vmap of the step"},
    "shared": {"vmap of the step"},
    "nested": {"vmap of vmap of the step"},
    "autograd": {"the step", "the backward of the step"},
    "grad": {"the step", "the backward of the step"},
    "both": {"vmap of the backward of the step", "the backward of vmap of the step"},
    "hyperparameters": set(),  # some stages have none
    "gradcheck": {"the step", "the backward of the step"},
}

TRANSFORMED = [way for way in RUNS if way != "plain"]
SEARCHES = "lbfgs", "scale_by_zoom_linesearch", "scale_by_backtracking_linesearch"
WITH_A_LOSS = "contrib.sophia", "contrib.hutchinson_estimator_diag_hessian", "contrib.sam:opaque"
SCHEDULED = "MultiSteps", "average_weights:after_a_window", "scale_by_factored_rms:function"
CONDITIONAL = "conditionally_mask", "conditionally_transform"
WITH_A_NUMBER = "contrib.reduce_on_plateau", "conditionally_transform:extra"

# The entries that run partly as written: a pattern for the reason, and the ways.
AS_WRITTEN = {
    **dict.fromkeys([*SEARCHES, *WITH_A_LOSS], ("holds a function|a Python value", RUNS)),
    "lbfgs:rate": ("", []),  # it has no line search
    **dict.fromkeys(["stateless", "stateless_with_tree_map"], ("not declared pure", RUNS)),
    **dict.fromkeys(["snapshot", "monitor", "measure_with_ema"], ("a user's function", RUNS)),
    "flatten": ("copies the leaves", RUNS),
    **dict.fromkeys(WITH_A_NUMBER, ("a Python value among its arguments", TRANSFORMED)),
    # Only a plain step calls a user's schedule or predicate, or a reset's `init`, between kernels.
    **dict.fromkeys([*SCHEDULED, *CONDITIONAL, "contrib.sam"], ("cannot be traced", TRANSFORMED)),
    "lookahead:reset": ("cannot be traced|not declared pure", TRANSFORMED),
    # The entry holds its stage in a function, where a tensor cannot be replaced.
    "lookahead": ("not declared pure", ["hyperparameters"]),
    # `WithTensors` wraps the factory in a function that has a side effect.
    "inject_hyperparams": ("can go stale", ["hyperparameters"]),
}


def assert_ran(seen, entry, way):
    reasons = [why for _, why in seen.refused] + list(seen.fallbacks)
    name = entry.name if entry.name in AS_WRITTEN else entry.name.partition(":")[0]
    words, ways = AS_WRITTEN.get(name, ("", []))
    if way in ways:
        assert reasons and all(re.search(words, why) for why in reasons), reasons
    else:
        assert not reasons, set(reasons)
        assert seen.finished and RUNS[way] <= set(seen.finished), set(seen.finished)


def check(entry, way, backend, dtype=torch.float64):
    with spying(backend) as seen:
        for case in cases(enlarged(entry), way, dtype):
            compare(entry.tolerance(dtype), *case)
    assert_ran(seen, entry, way)


def sweep(*sample):
    """Each entry with each way that suits it. Those named run without --full too."""
    pairs = [(entry, way) for way, (needs, _) in WAYS.items() for entry in entries(*needs)]
    assert set(sample) <= {f"{entry}-{way}" for entry, way in pairs}
    return [
        pytest.param(*x, id=name, marks=() if name in sample else pytest.mark.full)
        for x in pairs
        for name in ["{}-{}".format(*x)]
    ]


SAMPLE = [
    *[f"chain-{way}" for way in WAYS],
    *[f"{name}-vmap" for name in ("lamb", "apply_if_finite", "MultiSteps", "inject_hyperparams")],
    *[f"{name}-plain" for name in ("adamw:masked", "partition", "snapshot", "compact")],
    *[f"{name}-autograd" for name in ("adafactor:factored", "polyak_sgd", "lookahead")],
    *["accumulate:counted-shared", "sm3-nested", "contrib.prodigy-grad", "contrib.soap-shared"],
    "privacy.add_noise-nested",
]


@pytest.mark.parametrize(("entry", "way"), sweep(*SAMPLE))
def test_entry(entry, way):
    check(entry, way, "torch")


@pytest.mark.full
@pytest.mark.parametrize("entry", entries(), ids=str)
def test_entry_in_float32(entry):
    check(entry, "plain", "torch", torch.float32)


@pytest.mark.parametrize("entry", tiered(entries("derivatives"), "chain", "lamb", "MultiSteps"))
def test_gradcheck(entry):
    with spying("torch", fewest=0) as seen:
        transformed.gradcheck(entry)
    assert_ran(seen, entry, "gradcheck")


def kernels(*sample):
    """`MECHANISMS`, in the ways that between them use every kind of plan."""
    return [
        x
        for x in sweep(*sample)
        if x.values[0].name in MECHANISMS.values() and x.values[1] in ("plain", "vmap", "autograd")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("entry", "way"), kernels("chain-plain", "chain-vmap", "chain-autograd"))
def test_in_cpp(entry, way):
    check(entry, way, "cpp")


@pytest.mark.slow
@pytest.mark.parametrize(("entry", "way"), kernels("chain-vmap"))
def test_in_triton(interpreter, entry, way):
    check(entry, way, "triton")


@pytest.mark.full(name="adafactor:factored")
@pytest.mark.full(name="apply_if_finite")
@pytest.mark.parametrize("way", ["plain", "vmap", "autograd"])
@pytest.mark.parametrize("name", ["chain", "adafactor:factored", "apply_if_finite"])
def test_on_the_simulated_accelerator(name, way):
    """Once it is traced, a call neither waits for the device nor copies to it."""
    entry, gpu = BY_NAME[name], Accelerator()
    with spying() as seen:
        for when, fn, *args in list(cases(enlarged(entry), way))[-2:]:
            wanted = fo.eager()(fn)(*args)
            with gpu:
                given = each(gpu.put, args)
                with gpu.allowing(UPLOAD):
                    fn(*given)
                found = each(gpu.get, fn(*given))
            transformed.assert_agree(found, wanted, entry.tolerance(torch.float64), when)
    assert_ran(seen, entry, way)


def on_shards(name):
    entry = enlarged(BY_NAME[name])
    tx = entry.make()

    def placed(tree):
        return {
            k: sharding.spread(x, ranks.mesh(), Shard(0)) if x.ndim else x for k, x in tree.items()
        }

    with spying("torch") as seen:
        for fn in (transformed.step, transformed.in_two_calls):
            params = placed(entry.params(torch.float64))
            state = tx.init(params)
            for i in range(entry.steps):
                given = tx, params, placed(entry.grads(sharding.whole(params), i)), state, {}
                found, wanted = fn(*given), fo.eager()(fn)(*given)
                assert sharding.layouts(found) == sharding.layouts(wanted)
                params, state, *_ = found
                wholes = sharding.whole(found), sharding.whole(wanted)
                transformed.assert_agree(*wholes, entry.tolerance(torch.float64), f"At step {i}")
    gathering = {x for x in seen.fallbacks if "needs whole leaves" in x}  # as matrix rules do
    assert_ran(seen._replace(fallbacks=seen.fallbacks - gathering), entry, "plain")


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry", tiered([x for x in entries("sharded") if not x.extras], "chain", "adafactor:factored")
)
def test_on_two_ranks(entry):
    ranks.run(2, on_shards, entry.name)
