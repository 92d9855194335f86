"""Accumulating, skipping and half precision."""

import functools

import torch

from tests.registry import Entry

WATCHED = {"optax": "optax lacks it; its formula is its oracle."}
OWN = {"optax": "optax lacks it; one big batch, or torch's GradScaler, is its oracle."}


def clipped_adamw(lib):
    return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(0.05, weight_decay=0.1))


def ragged(call):
    return {"count": torch.tensor(1 + call.step % 3), "flush": call.step == 4}


def longer_windows(step):
    return 1 + 2 * (step > 1)


def multi_steps(name, arguments):
    """optax accumulates in float32 unless it is told the dtype."""
    return Entry(
        name,
        lambda lib: lib.MultiSteps(*arguments(lib)),
        oracle=lambda lib: lib.MultiSteps(*arguments(lib), accumulator_dtype=float),
        chains=False,
    )


def skip_large(lib):
    return functools.partial(lib.skip_large_updates, max_squared_norm=1e3)


ENTRIES = [
    Entry(
        "accumulate",
        lambda lib: lib.accumulate(clipped_adamw(lib), 2),
        oracle=lambda lib: lib.MultiSteps(clipped_adamw(lib), 2, accumulator_dtype=float),
        chains=False,
    ),
    Entry(
        "accumulate:counted",
        lambda lib: lib.accumulate(lib.adam(0.05), 3, loss="sum", target="mean", group=None),
        extras=ragged,
        exempt=OWN,
    ),
    Entry("apply_if_finite", lambda lib: lib.apply_if_finite(clipped_adamw(lib), 3)),
    Entry("skip_spikes", lambda lib: lib.skip_spikes(clipped_adamw(lib), 0.5, 3), exempt=WATCHED),
    Entry("sparse_rows", lambda lib: lib.sparse_rows(clipped_adamw(lib)), oracle=clipped_adamw),
    Entry("track_norms", lambda lib: lib.track_norms(clipped_adamw(lib)), exempt=WATCHED),
    multi_steps("MultiSteps", lambda lib: (lib.adam(0.05), longer_windows)),
    multi_steps("skip_not_finite", lambda lib: (lib.sgd(0.05), 2, False, lib.skip_not_finite)),
    multi_steps("skip_large_updates", lambda lib: (lib.sgd(0.05, 0.9), 2, True, skip_large(lib))),
    Entry(
        "apply_every",
        lambda lib: lib.chain(lib.sgd(0.05), lib.apply_every(4)),
        exempt={"none": "A new window clears the last one's sum, for every leaf."},
    ),
    Entry(
        "dynamic_loss_scale",
        lambda lib: lib.dynamic_loss_scale(lib.sgd(0.05), init_scale=2.0, growth_interval=3),
        exempt=OWN,
    ),
    Entry(
        "dynamic_loss_scale:around_a_window",
        lambda lib: lib.dynamic_loss_scale(
            lib.accumulate(lib.sgd(0.05), 2), init_scale=2.0, growth_interval=2
        ),
        exempt=OWN,
    ),
    Entry(
        "compensate_rounding",
        lambda lib: lib.chain(lib.adam(0.05), lib.compensate_rounding()),
        chains=False,
        oracle=lambda lib: lib.adam(0.05),
    ),
    Entry(
        "round_stochastically",
        lambda lib: lib.chain(lib.adam(0.05), lib.round_stochastically(0)),
        chains=False,
        oracle=lambda lib: lib.adam(0.05),
    ),
    # These leaves are too small to pack. `test_compact.py` and `test_packing.py` have larger.
    Entry("compact", lambda lib: lib.compact(lib.adam(0.05)), oracle=lambda lib: lib.adam(0.05)),
]
