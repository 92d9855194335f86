from tests.registry import Entry

ENTRIES = [
    Entry(
        "privacy.add_noise",
        lambda lib: lib.privacy.add_noise(0.5, 1.1, 8, key=0),
        exempt={
            "optax": "optax has no such stage.",
            "none": "A None gradient gets noise too, since its absence could reveal the data.",
        },
    )
]
