"""The average of the weights, and cautious decay."""

from tests.registry import Entry


def warming(count):
    return (1 + count) / (10 + count)


def cautious_decay(optax, rate):
    """The paper's formula, as an optax stage."""

    def decayed(update, param):
        return update + rate * (update * param >= 0) * param

    return optax.stateless_with_tree_map(decayed)


OWN = {"optax": "optax lacks it; the average worked out in float64 is its oracle."}

ENTRIES = [
    Entry(
        "average_weights",
        lambda lib: lib.chain(lib.adam(0.05), lib.average_weights(0.9)),
        exempt=OWN,
    ),
    Entry(
        "average_weights:after_a_window",
        lambda lib: lib.chain(
            lib.apply_if_finite(lib.accumulate(lib.sgd(0.05), 2)), lib.average_weights(warming)
        ),
        exempt=OWN,
    ),
    Entry(
        "add_decayed_weights:cautious",
        lambda lib: lib.add_decayed_weights(0.1, cautious=True),
        oracle=lambda lib: cautious_decay(lib, 0.1),
        chains=False,  # its result jumps where an update is near zero
    ),
    Entry(
        "adamw:cautious_decay",
        lambda lib: lib.adamw(0.05, weight_decay=0.1, cautious_decay=True),
        oracle=lambda lib: lib.chain(
            lib.scale_by_adam(), cautious_decay(lib, 0.1), lib.scale(-0.05)
        ),
        chains=False,
    ),
]
