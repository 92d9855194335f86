"""The smaller optimizers of optax.contrib."""

from tests.registry import Entry
from tests.registry.shaped import with_value

MATRICES = {"bias": False, "gain": False, "kernel": True, "weight": True}


def entry(name, *args, **options):
    """`contrib.<name>(*args)`. An argument that is a function is called with the library."""

    def build(lib):
        make = getattr(lib.contrib, name.partition(":")[0])
        return make(*[x(lib) if callable(x) else x for x in args])

    return Entry(f"contrib.{name}", build, **options)


def ramp(first, last):
    return lambda lib: lib.linear_schedule(first, last, 4)


ENTRIES = [
    entry("acprop", 1e-2, 0.8, 0.9, 1e-3, 1e-4, 0.1, MATRICES),
    entry(
        "rowwise_adagrad", 0.05, 0.1, exempt={"optax": "optax lacks it; its formula is its oracle."}
    ),
    entry("scale_by_acprop", chains=False),
    entry("cocob", ramp(1.0, 0.5), 3.0, 0.5, 0.1, MATRICES, chains=False),
    entry("scale_by_cocob", chains=False),
    # At the default second beta, optax's bias correction has too few digits in float32.
    entry("dadapt_adamw", 1.0, (0.9, 0.99), chains=False),
    entry(
        "dadapt_adamw:decay", ramp(0.5, 1.0), (0.8, 0.9), 1e-3, 1e-2, 0.1, MATRICES, chains=False
    ),
    entry("dog", 1.0, ("heuristic", 1e-2), chains=False),
    entry("dog:distance", 0.8, ("distance", 0.5), 1.0, 0.1, MATRICES, chains=False),
    entry("dog:rate", 1.0, ("learning_rate", 0.05), chains=False),
    entry("dowg", 0.8, 0.1, 1e-2, 0.1, MATRICES, chains=False),
    entry("madgrad", ramp(0.3, 0.1), 0.5, 0.1, 1e-2, chains=False),
    entry("scale_by_madgrad", 0.5, chains=False),
    entry("momo", extras=with_value),
    entry("momo:adaptive", ramp(0.3, 1.0), 0.7, 60.0, 0.1, True, extras=with_value),
    entry("momo_adam", extras=with_value),
    entry("momo_adam:adaptive", ramp(0.3, 1.0), 0.7, 0.9, 1e-3, 60.0, 0.1, True, extras=with_value),
    entry("normalize"),
    entry("simplified_ademamix", 1e-2, 0.8, 0.9, ramp(0.5, 2.0), 1e-3, 1e-4, 0.1, MATRICES),
    entry("scale_by_simplified_ademamix"),
]
