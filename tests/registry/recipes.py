"""The average of the weights, and cautious decay."""

from tests.registry import Entry


def warming(count):
    return (1 + count) / (10 + count)


def cautious_decay(optax, rate):
    """The paper's formula, as an optax stage."""

    def decayed(update, param):
        return update + rate * (update * param >= 0) * param

    return optax.stateless_with_tree_map(decayed)


def averaged(name, build, decay, **options):
    """The updates are those of the chain without it. `test_averaging.py` checks the average."""
    return Entry(
        name,
        lambda lib: lib.chain(build(lib), lib.average_weights(decay)),
        **{"oracle": build, "chains": False} | options,
    )


ENTRIES = [
    averaged("average_weights", lambda lib: lib.adam(0.05), 0.9),
    averaged(
        "average_weights:after_a_window",
        lambda lib: lib.accumulate(lib.sgd(0.05), 2),
        warming,
        oracle=lambda lib: lib.MultiSteps(lib.sgd(0.05), 2, accumulator_dtype=float),
    ),
    Entry(
        "add_decayed_weights:cautious",
        lambda lib: lib.add_decayed_weights(0.1, cautious=True),
        oracle=lambda lib: cautious_decay(lib, 0.1),
        chains=False,  # its result jumps where an update is near zero
    ),
    Entry(
        "adamw:cautious_decay",
        lambda lib: lib.adamw(0.05, weight_decay=lib.constant_schedule(0.1), cautious_decay=True),
        oracle=lambda lib: lib.chain(
            lib.scale_by_adam(), cautious_decay(lib, 0.1), lib.scale(-0.05)
        ),
        chains=False,
    ),
]
