"""The pure calls: as written, for an oracle; and on the engine, with a record of what it took."""

import contextlib
from typing import NamedTuple
from unittest import mock

import funcopt as fo
from funcopt._engine.backends import choice
from funcopt._engine.runtime import pure
from funcopt._engine.runtime.callers import Caller
from funcopt._engine.trace.errors import AsWritten


def eager_step(tx, params, grads, state, **extra):
    """`fo.step` as it is written. On a large tree `fo.step` itself is the engine."""
    with fo.eager():
        return fo.step(tx, params, grads, state, **extra)


class Seen(NamedTuple):
    """Functions go by names such as "step", "apply" and "vmap of the step"."""

    finished: list  # of names
    refused: list  # of (name, reason)
    fallbacks: set  # the lines of the finished plans' reports that name one


def _name(function):
    return getattr(function, "title", None) or function.run.__name__.strip("_")


@contextlib.contextmanager
def spying(backend=None, fewest=None):
    """Gives a `Seen` of the block's pure calls, which use `backend` from `fewest` elements up."""
    seen, run, on_engine = Seen([], [], set()), Caller.run, pure.on_engine

    def noting(call, function, *args):
        count = len(seen.refused)
        try:
            return call(*args)
        except AsWritten as refusal:
            seen.refused[count:] = seen.refused[count:] or [(_name(function), str(refusal))]
            raise

    def running(self, function, trees):
        self._ran = {} if self._ran is None else self._ran
        results = noting(run, function, self, function, trees)
        seen.finished.append(_name(function))
        seen.fallbacks.update(x for x in self._ran[function].lines() if "fallback" in x)
        return results

    with (
        mock.patch.object(Caller, "run", running),
        mock.patch.object(pure, "on_engine", lambda *args: noting(on_engine, args[0], *args)),
        mock.patch.object(pure, "FEWEST", pure.FEWEST if fewest is None else fewest),
        mock.patch.dict(choice._BEST, {"cpu": backend} if backend else {}),
    ):
        yield seen
