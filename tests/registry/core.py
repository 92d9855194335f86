"""The stages of everyday training, and the ways of combining them."""

import math

import funcopt as fo
from tests.registry import Entry

MATRICES = {"bias": False, "gain": False, "kernel": True, "weight": True}
LABELS = {"bias": "slow", "gain": "slow", "kernel": "fast", "weight": "fast"}
TORCH = {"optax": "optax lacks this option; torch is its oracle."}


def warm_cosine(lib):
    return lib.warmup_cosine_decay_schedule(0.0, 0.05, 2, 6, 0.01)


def groups(lib):
    return {"fast": lib.adam(0.05), "slow": lib.sgd(0.01, momentum=0.9)}


def zeros(params):
    return fo.tree.zeros_like(params)


def add_last(updates, last, params=None):
    return fo.tree.add_scale(updates, 0.5, last), fo.tree.add_scale(updates, 0.5, last)


ENTRIES = [
    Entry("sgd", lambda lib: lib.sgd(0.05)),
    Entry("sgd:nesterov", lambda lib: lib.sgd(0.05, momentum=0.8, nesterov=True)),
    Entry("adam", lambda lib: lib.adam(0.05)),
    Entry("adam:nesterov", lambda lib: lib.adam(0.05, 0.8, 0.9, 1e-3, 1e-4, nesterov=True)),
    Entry("adam:amsgrad", lambda lib: lib.adam(0.05, b2=0.5, amsgrad=True), exempt=TORCH),
    Entry("adamw", lambda lib: lib.adamw(0.05)),
    Entry("adamw:masked", lambda lib: lib.adamw(warm_cosine(lib), weight_decay=0.1, mask=MATRICES)),
    Entry("scale_by_adam", lambda lib: lib.scale_by_adam(b2=0.9)),
    Entry("trace", lambda lib: lib.trace(0.5)),
    Entry("scale", lambda lib: lib.scale(-0.1)),
    Entry("scale_by_learning_rate", lambda lib: lib.scale_by_learning_rate(warm_cosine(lib))),
    Entry("scale_by_schedule", lambda lib: lib.scale_by_schedule(lib.linear_schedule(-0.1, 0, 9))),
    Entry("add_decayed_weights", lambda lib: lib.add_decayed_weights(0.1)),
    Entry("add_decayed_weights:schedule", lambda lib: lib.add_decayed_weights(warm_cosine(lib))),
    Entry("clip", lambda lib: lib.clip(0.5)),
    Entry("clip_by_global_norm", lambda lib: lib.clip_by_global_norm(1.0)),
    Entry(
        "clip_by_global_norm:3", lambda lib: lib.clip_by_global_norm(1, norm_type=3), exempt=TORCH
    ),
    Entry(
        "clip_by_global_norm:inf",
        lambda lib: lib.clip_by_global_norm(1.0, norm_type=math.inf, eps=1e-6),
        exempt=TORCH,
    ),
    Entry("identity", lambda lib: lib.identity()),
    Entry("set_to_zero", lambda lib: lib.set_to_zero()),
    Entry("chain", lambda lib: lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(0.05))),
    Entry(
        "pure",
        lambda lib: lib.pure(lib.GradientTransformation(zeros, add_last)),
        oracle=lambda lib: lib.trace(0.5),
    ),
    Entry("named_chain", lambda lib: lib.named_chain(("z", lib.clip(1.0)), ("a", lib.adam(0.05)))),
    Entry("masked", lambda lib: lib.masked(lib.adam(0.05), MATRICES)),
    Entry("partition", lambda lib: lib.partition(groups(lib), LABELS)),
    Entry("freeze", lambda lib: lib.freeze(MATRICES)),
    Entry(
        "selective_transform",
        lambda lib: lib.selective_transform(lib.adamw(0.05), freeze_mask=MATRICES),
    ),
    Entry(
        "inject_hyperparams",
        lambda lib: lib.inject_hyperparams(lib.adamw)(warm_cosine(lib), b1=0.8, b2=0.9),
    ),
]
