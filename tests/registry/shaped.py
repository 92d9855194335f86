"""Stages with reductions or shapes, line searches, and the wrappers that call a user's function."""

import functools

from funcopt._base.numerics import state_copy
from tests.registry import Entry, loss

MATRICES = {"square": (4, 4), "tall": (7, 3), "twin": (7, 3), "wide": (5, 6)}
MIXED = {"bias": (5,), **MATRICES}
NO_SCALAR = {"bias": (5,), "kernel": (3, 4, 2), "weight": (6, 5)}  # optax's SM3 fails on one
# optax works out Adafactor's decay in float32 whatever the leaves are, unless given a function.
SINGLE = 1e3

READS = "It branches on the loss, which it reads on the host."
SEARCH = dict.fromkeys(("vmap", "derivatives", "compile", "device", "to_optax"), READS)
SEARCH["half"] = "It evaluates the loss at rounded parameters, and so picks other steps."


def real_loss(params):
    return loss(params).real


def with_value(call):
    return {"value": real_loss(call.params)}


def with_loss(call):
    return {**with_value(call), "grad": call.grads, "value_fn": real_loss}


def growing(name, build):
    """A stage that, with no rate after it, would overflow the parameters within a few steps."""
    return Entry(name, lambda lib: lib.chain(build(lib), lib.scale(-0.05)), chains=False)


def search(name, build):
    return Entry(name, build, extras=with_loss, noise=0, steps=5, exempt=SEARCH)


def slow_decay(step, rate):
    return rate * (step > 0)


def is_even(step):
    return step % 2 == 0


def is_small(step, *, size):
    return size < 2


def with_size(call):
    return {"size": call.step % 3}


def toward_zero(update, param):
    return update + 0.1 * param


def doubled(updates, params):
    return {name: None if u is None else 2 * u for name, u in updates.items()}


def squares(updates):
    return sum((abs(u) ** 2).sum() for u in updates.values() if u is not None)


def flax_layout(lib):
    return lib.contrib.MuonDimensionNumbers(0, 1)


def outputs_first(params):
    import optax

    numbers = optax.contrib.MuonDimensionNumbers(1, 0)
    return {name: numbers if getattr(p, "ndim", 0) == 2 else None for name, p in params.items()}


def muon(name, **options):
    return Entry(
        name,
        lambda lib: lib.contrib.muon(0.02, **options),
        lambda lib: lib.contrib.muon(0.02, muon_weight_dimension_numbers=outputs_first, **options),
        shapes=MIXED,
    )


def scale_by_muon(name, **options):
    def build(lib):
        return lib.contrib.scale_by_muon(weight_dimension_numbers=flax_layout(lib), **options)

    return Entry(name, build, oracle=lambda lib: _on_each_leaf(lib, options), shapes=MATRICES)


def _on_each_leaf(lib, options):
    numbers = dict.fromkeys(MATRICES, flax_layout(lib))
    return lib.contrib.scale_by_muon(weight_dimension_numbers=numbers, **options)


def muon_on_filters(lib):
    numbers = lib.contrib.MuonDimensionNumbers
    tree = {"bias": None, "conv": numbers((1, 2, 3), 0), "experts": numbers(0, 2)}
    return lib.contrib.muon(0.02, muon_weight_dimension_numbers=tree)


def clip_by_rows(lib):
    """optax's default is for Flax's layout, so it is told the axes of each leaf's units."""
    axes = {"bias": None, "gain": None, "kernel": (1, 2), "weight": 1}
    stages = {name: lib.adaptive_grad_clip(0.8, axis=axis) for name, axis in axes.items()}
    return lib.partition(stages, {name: name for name in axes})


def searching(lib, linesearch, rate=1.0):
    return lib.chain(lib.sgd(rate), linesearch)


def _start_slow(copy, tx, params):
    return tx.init(params), {name: copy(p) for name, p in params.items()}


def _step_both(pair, add, tx, grads, state, params):
    updates, inner = tx.update(grads, state[0], pair(params, state[1]))
    return updates.fast, (inner, add(state[1], updates.slow))


def looking_ahead(lib, *args):
    """Lookahead on plain parameters, with the slow weights moved into the state."""
    tx = lib.lookahead(lib.sgd(0.1, 0.9), *args)
    stage = lib.GradientTransformation(
        functools.partial(
            _start_slow, state_copy if lib.__name__ == "funcopt" else lambda p: p, tx
        ),
        functools.partial(_step_both, lib.LookaheadParams, lib.apply_updates, tx),
    )
    return lib.pure(stage) if lib.__name__ == "funcopt" else stage


ENTRIES = [
    Entry("lookahead", lambda lib: looking_ahead(lib, 2, 0.5), chains=False),
    Entry("lookahead:reset", lambda lib: looking_ahead(lib, 3, 0.3, True), chains=False),
    Entry("lamb", lambda lib: lib.lamb(1e-2)),
    Entry("lamb:decay", lambda lib: lib.lamb(1e-2, 0.8, 0.9, 1e-3, 1e-4, 0.1)),
    Entry("lars", lambda lib: lib.lars(1.0)),
    Entry(
        "lars:masks",
        lambda lib: lib.lars(
            0.1,
            0.1,
            {"bias": False, "gain": True, "kernel": True, "weight": True},
            0.5,
            1e-3,
            {"bias": False, "gain": False, "kernel": True, "weight": True},
            0.8,
            True,
        ),
    ),
    Entry("fromage", lambda lib: lib.fromage(0.1)),
    Entry("fromage:schedule", lambda lib: lib.fromage(lib.linear_schedule(0.3, 0.1, 4), 2.0)),
    Entry("novograd", lambda lib: lib.novograd(1e-2)),
    Entry("novograd:decay", lambda lib: lib.novograd(1e-2, 0.8, 0.9, 1e-2, 1e-2, 0.1)),
    Entry("scale_by_novograd", lambda lib: lib.scale_by_novograd()),
    Entry("scale_by_trust_ratio", lambda lib: lib.scale_by_trust_ratio()),
    Entry("scale_by_trust_ratio:floor", lambda lib: lib.scale_by_trust_ratio(3.0, 0.1, 0.1)),
    Entry("clip_by_block_rms", lambda lib: lib.clip_by_block_rms(1.1)),
    growing("scale_by_param_block_norm", lambda lib: lib.scale_by_param_block_norm()),
    growing("scale_by_param_block_norm:floor", lambda lib: lib.scale_by_param_block_norm(3.0)),
    growing("scale_by_param_block_rms", lambda lib: lib.scale_by_param_block_rms()),
    growing("scale_by_param_block_rms:floor", lambda lib: lib.scale_by_param_block_rms(0.8)),
    # optax's update for a 0-d leaf has the shape (1,).
    Entry(
        "scale_by_distance_over_gradients",
        lambda lib: lib.scale_by_distance_over_gradients(),
        shapes=NO_SCALAR,
        exempt={
            "derivatives": "By default it rounds the start to float32, which finite differences "
            "see. They agree with `param_dtype=None`."
        },
    ),
    Entry(
        "scale_by_distance_over_gradients:far",
        lambda lib: lib.scale_by_distance_over_gradients(0.01, 1e-2, None, -2.0),
        shapes=NO_SCALAR,
    ),
    Entry("normalize_by_update_norm", lambda lib: lib.normalize_by_update_norm()),
    Entry("normalize_by_update_norm:eps", lambda lib: lib.normalize_by_update_norm(-0.5, 0.1)),
    Entry("polyak_sgd", lambda lib: lib.polyak_sgd(), extras=with_value),
    Entry(
        "polyak_sgd:plus",
        lambda lib: lib.polyak_sgd(0.5, 0.7, 90.0, 0.1, "sps+"),
        extras=with_value,
    ),
    Entry("scale_by_polyak", lambda lib: lib.scale_by_polyak(100.0, 0.3), extras=with_value),
    Entry("centralize", lambda lib: lib.centralize()),
    Entry("adaptive_grad_clip", lambda lib: lib.adaptive_grad_clip(0.8), clip_by_rows),
    Entry(
        "adaptive_grad_clip:axis",
        lambda lib: lib.adaptive_grad_clip(0.8, 1.5, -1),
        shapes=NO_SCALAR,
    ),
    Entry("adafactor", lambda lib: lib.adafactor(1e-2), slack=SINGLE),
    Entry("adafactor:factored", lambda lib: lib.adafactor(1e-2, 3), slack=SINGLE),
    Entry(
        "adafactor:momentum",
        lambda lib: lib.adafactor(0.1, 3, 0.6, -2, False, 0.5, 0.9, None, 0.01, 1e-3),
        slack=SINGLE,
    ),
    Entry("scale_by_factored_rms", lambda lib: lib.scale_by_factored_rms(False), slack=SINGLE),
    Entry(
        "scale_by_factored_rms:function",
        lambda lib: lib.scale_by_factored_rms(True, 0.75, 0, 2, 1e-3, slow_decay),
    ),
    Entry("sm3", lambda lib: lib.sm3(0.1), shapes=NO_SCALAR),
    Entry("scale_by_sm3", lambda lib: lib.scale_by_sm3(0.5, 0.9, 1e-3), shapes=NO_SCALAR),
    Entry("scale_by_lbfgs", lambda lib: lib.scale_by_lbfgs(), noise=0, steps=4, chains=False),
    Entry("lbfgs:rate", lambda lib: lib.lbfgs(0.3, 2, False, None), noise=0, steps=5, chains=False),
    search("lbfgs", lambda lib: lib.lbfgs()),
    search(
        "scale_by_zoom_linesearch",
        lambda lib: searching(lib, lib.scale_by_zoom_linesearch(15), 5.0),
    ),
    search(
        "scale_by_zoom_linesearch:strict",
        lambda lib: searching(lib, lib.scale_by_zoom_linesearch(4, 9.0, 0, 3, 0.1, 0.1, None), 0.1),
    ),
    search(
        "scale_by_backtracking_linesearch",
        lambda lib: searching(lib, lib.scale_by_backtracking_linesearch(15), 5.0),
    ),
    search(
        "scale_by_backtracking_linesearch:grad",
        lambda lib: searching(
            lib, lib.scale_by_backtracking_linesearch(2, 0.3, 0.5, 2.0, 4.0, 1e-3, 1e-4, True), 3.0
        ),
    ),
    Entry("conditionally_mask", lambda lib: lib.conditionally_mask(lib.adam(0.1), is_even)),
    Entry(
        "conditionally_transform", lambda lib: lib.conditionally_transform(lib.trace(0.5), is_even)
    ),
    Entry(
        "conditionally_transform:extra",
        lambda lib: lib.conditionally_transform(lib.trace(0.5), is_small, True),
        extras=with_size,
    ),
    Entry("flatten", lambda lib: lib.flatten(lib.lamb(1e-2))),
    Entry("stateless", lambda lib: lib.stateless(doubled)),
    Entry("stateless_with_tree_map", lambda lib: lib.stateless_with_tree_map(toward_zero)),
    Entry(
        "with_extra_args_support",
        lambda lib: lib.with_extra_args_support(lib.sgd(0.1, 0.9)),
        extras=with_value,
    ),
    Entry("snapshot", lambda lib: lib.snapshot("squares", squares)),
    Entry("monitor", lambda lib: lib.monitor({"squares": squares})),
    Entry(
        "measure_with_ema", lambda lib: lib.monitor({"mean": lib.measure_with_ema(squares, 0.5)})
    ),
    muon("contrib.muon"),
    muon(
        "contrib.muon:rms",
        ns_coeffs="dion",
        weight_decay=0.1,
        nesterov=False,
        adam_weight_decay=0.2,
        adam_learning_rate=0.01,
        consistent_rms=0.2,
    ),
    Entry(
        "contrib.muon:filters",
        muon_on_filters,
        shapes={"bias": (5,), "conv": (4, 3, 2, 2), "experts": (5, 2, 3)},
    ),
    scale_by_muon("contrib.scale_by_muon"),
    scale_by_muon("contrib.scale_by_muon:aol", preconditioning="aol", ns_steps=4, beta=0.5),
    scale_by_muon("contrib.scale_by_muon:schatten", preconditioning="schatten", adaptive=True),
    scale_by_muon("contrib.scale_by_muon:spectral", preconditioning="spectral", eps=0.1),
    Entry("contrib.prodigy", lambda lib: lib.contrib.prodigy(), steps=12, chains=False),
    Entry(
        "contrib.prodigy:safeguard",
        lambda lib: lib.contrib.prodigy(
            lib.linear_schedule(0.5, 1.0, 4), (0.8, 0.9), 0.7, 1e-3, 1e-2, 2.0, 0.1, True
        ),
        chains=False,
    ),
]
