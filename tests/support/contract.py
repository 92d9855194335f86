"""Putting an entry through `check_transform`."""

import funcopt as fo


def check(entry, *only):
    fo.testing.check_transform(
        entry.make(),
        entry.params(),
        grads=entry.grads,
        extras=entry.extra,
        steps=entry.steps,
        slack=entry.slack,
        only=only,
        skip=[name for name in entry.exempt if name in fo.testing.CHECKS],
    )
