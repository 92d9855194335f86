"""The optimizers on matrices that optax lacks, and Muon's further options."""

from tests.registry import Entry

SHAPES = {"bias": (5,), "tall": (6, 3), "wide": (4, 5)}
NO_ORACLE = {"optax": "optax has no such optimizer."}
FACTORED = {
    **NO_ORACLE,
    "complex": "It needs real leaves.",
    "device": "torch's eigensolver waits for the device: at Shampoo's refreshes, and SOAP's first.",
    "derivatives": "Its factorisations count as constants, since repeated eigenvalues have none.",
}


def in_blocks(lib):
    return {
        "bias": None,
        "tall": lib.contrib.MatrixAxes(blocks=2),
        "wide": lib.contrib.MatrixAxes(),
    }


ENTRIES = [
    Entry(
        "contrib.muon:blocks",
        lambda lib: lib.contrib.muon(
            0.02, "polar_express", muon_weight_dimension_numbers=in_blocks(lib), debias=False
        ),
        shapes=SHAPES,
        exempt={"optax": "optax has none of these options."},
    ),
    Entry(
        "contrib.normuon", lambda lib: lib.contrib.normuon(0.02), shapes=SHAPES, exempt=NO_ORACLE
    ),
    Entry(
        "contrib.soap",
        lambda lib: lib.contrib.soap(0.02, precondition_every=3),
        shapes={**SHAPES, "tall": (4, 3)},  # rounding may pick a wider null space's axes
        exempt=FACTORED,
    ),
    Entry(
        "contrib.shampoo",
        lambda lib: lib.contrib.shampoo(0.02, precondition_every=3, matrix_eps=1e-2),
        shapes=SHAPES,
        exempt=FACTORED,
    ),
]
