"""GaLore, SAM, Sophia, Mechanic and cautious updates."""

import types
from unittest import mock

from funcopt._distributed import layout
from tests.registry import Entry, _slope, loss
from tests.registry.shaped import MIXED

FILTERS = {"bias": (5,), "conv": (4, 3, 2, 2), "heads": (7, 2, 3)}
REAL = {"complex": "It needs real leaves."}
SOLVES = {**REAL, "device": "The SVD of a refresh waits for the device."}
CALLS = {"to_optax": "It calls a function of the user's on torch tensors."}
BENDS = {**REAL, **CALLS, "compile": "On DTensors, the Hessian's product breaks the graph."}


def _signed_svd(x, full_matrices):
    """Each vector with its largest entry positive. LAPACK leaves the signs open."""
    import jax.numpy as jnp

    def signed(columns):
        largest = jnp.take_along_axis(columns, abs(columns).argmax(0)[None], 0)
        return columns * jnp.sign(largest)

    u, s, vh = jnp.linalg.svd(x, full_matrices=full_matrices)
    return signed(u), s, signed(vh.T).T


def with_our_svd(tx):
    """optax's GaLore with those signs, and with no cast to float32 before its SVD."""
    import optax

    jnp = types.SimpleNamespace(float32=float, linalg=types.SimpleNamespace(svd=_signed_svd))

    def update(updates, state, params=None):
        with mock.patch("optax.contrib._galore.jnp", jnp):
            return tx.update(updates, state, params)

    return optax.GradientTransformation(tx.init, update)


def galore(lib, **options):
    return lib.contrib.galore(0.02, 2, 3, 0.5, weight_decay=0.1, **options)


def galore_outputs_first(lib):
    numbers = lib.contrib.GaLoreDimensionNumbers(1, 0)
    return with_our_svd(galore(lib, weight_dimension_numbers=numbers))


def galore_on_filters(lib):
    numbers = lib.contrib.GaLoreDimensionNumbers
    tree = {"bias": None, "conv": numbers((3, 1, 2), 0), "heads": numbers((1, -1), 0)}
    return lib.contrib.scale_by_galore(2, 2, -0.1, lib.trace(0.5), tree)


def sam(lib, *args):
    adversary = lib.chain(lib.clip_by_global_norm(1.0), lib.sgd(0.2, 0.5))
    return lib.contrib.sam(lib.adamw(0.05, weight_decay=0.1), adversary, *args)


def slope(params, number):
    return {name: (1 + number) * _slope(p) for name, p in params.items()}


def with_slope(call):
    return {"grad_fn": slope}


def whole_loss(params):
    return loss({name: layout.gather(p) for name, p in params.items()})


# The Hessian of `loss` is diagonal, so any random signs give the same estimate.
def with_objective(call):
    return {"obj_fn": whole_loss}


def scale_by_sophia(lib):
    if lib.__name__ == "optax":  # which does not export it
        from optax.contrib._sophia import scale_by_sophia as make
    else:
        make = lib.contrib.scale_by_sophia
    return lib.chain(make(0.8, 0.5, 0.1, 2.0, None, 3, lib.ema(0.5)), lib.scale(-0.01))


def estimator(lib):
    return lib.chain(lib.contrib.hutchinson_estimator_diag_hessian(), lib.scale(-0.1))


ENTRIES = [
    Entry("contrib.galore", galore, galore_outputs_first, shapes=MIXED, exempt=SOLVES),
    Entry(
        "contrib.scale_by_galore",
        galore_on_filters,
        lambda lib: with_our_svd(galore_on_filters(lib)),
        shapes=FILTERS,
        exempt=SOLVES,
    ),
    Entry("contrib.sam", lambda lib: sam(lib, 3), chains=False),
    Entry(
        "contrib.sam:opaque",
        lambda lib: sam(lib, 3, False, True),
        extras=with_slope,
        steps=4,
        exempt=CALLS,
    ),
    Entry(
        "contrib.sophia",
        lambda lib: lib.contrib.sophia(0.05, b2=0.5, gamma=2.0, update_interval=3),
        extras=with_objective,
        exempt=BENDS,
    ),
    Entry("contrib.scale_by_sophia", scale_by_sophia, chains=False, exempt=REAL),
    Entry(
        "contrib.hutchinson_estimator_diag_hessian",
        estimator,
        extras=with_objective,
        steps=3,
        exempt=BENDS,
    ),
    # From its default start, the first steps are as small as float32's rounding of the parameters.
    Entry(
        "contrib.mechanize",
        lambda lib: lib.contrib.mechanize(lib.adam(1.0), 0.5, 1e-3, 0.1),
        slack=10,  # the scale feeds back through the distance moved, which magnifies rounding
    ),
    Entry(
        "contrib.cautious",
        lambda lib: lib.contrib.cautious(lib.adamw(0.3)),
        exempt={"optax": "optax lacks it; the paper's formula is its oracle."},
    ),
]
