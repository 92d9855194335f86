"""What `step` and `update` keep between calls, for which `fuse` has an object of its own.

What is known of a chain lives on the chain. Equal chains share a runner, so one that is built anew
for each call costs only a walk.
"""

import contextlib
import weakref
from typing import Any

import torch

from funcopt._core import sums
from funcopt._core.dispatch import Trees
from funcopt._distributed.groups import job_size
from funcopt._engine.backends.base import Unavailable
from funcopt._engine.guards import Walk
from funcopt._engine.guards.findings import Guard
from funcopt._engine.runtime import cache
from funcopt._engine.runtime.runner import HasHistory, Runner
from funcopt._engine.schedule.report import Report
from funcopt._engine.trace.errors import AsWritten

RUNNERS_KEPT = 32


class Known(Walk):
    """A chain's walk, and the runners that serve no other chain."""

    def __init__(self, tx: Any) -> None:
        super().__init__(tx)
        self.loosen()
        self.epoch = cache.shared().epoch
        self.has_noise, self.runners = sums.has_noise(tx), dict[Any, Runner]()


class Caller:
    """Pure calls with one chain. `ran` gets the report of each function's last run."""

    def __init__(self, tx: Any, backend: str, ran: dict[Any, Report] | None = None) -> None:
        chain: Any = getattr(tx, "__walk__", None)
        is_current = chain is not None and chain.epoch is cache.shared().epoch
        if not (is_current and (chain.stale or all(map(Guard.holds, chain.guards)))):
            try:
                object.__setattr__(tx, "__walk__", chain := Known(tx))
            except Exception as error:
                raise AsWritten(f"its stages cannot be read: {error}") from None
        self.tx, self.chain, self._backend, self._ran = tx, chain, backend, ran

    def fell_back(self, function: Any, reason: AsWritten) -> None:
        if self._ran is not None:
            self._ran[function] = report = Report()
            report.remarks[f"fallback: it ran as written, since {reason}."] = 1

    def run(self, function: Any, trees: Trees) -> Any:
        """The results. It raises `AsWritten` or `HasHistory` if they must be had in another way."""
        chain, shared = self.chain, cache.shared().runners
        own = function, self._backend
        name = own, chain.key, *chain.floats
        # A runner is taken out while it is in use, so threads need no lock.
        kept = chain.runners.pop(own, None)
        runner = kept or shared.pop(name, [None])[0] or Runner(function, False, self._backend, True)
        try:
            if (results := runner.step(chain, trees, None)) is None:
                raise AsWritten("a leaf has no dense memory of its own", has_parts=False)
            if self._ran is not None and runner.last is not None:
                self._ran[function] = runner.last.report
            return results
        except (AsWritten, HasHistory, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # A step that has begun may have met other ranks, which would not meet it again.
            if isinstance(error.__cause__, Unavailable) or (runner.last and job_size() > 1):
                raise
            raise AsWritten(str(error)) from None
        finally:
            runner.chain = runner.last = None
            if kept or runner.is_bound:
                chain.runners[own] = runner
            else:
                shared[name] = runner, own, weakref.ref(chain)
                if len(shared) > RUNNERS_KEPT:
                    _evict(shared)


def _evict(shared: dict[Any, Any]) -> None:
    """The oldest goes to its last chain, so any number of chains may take turns."""
    with contextlib.suppress(KeyError, RuntimeError):  # another thread has come between
        runner, own, last = shared.pop(next(iter(shared)))
        if (chain := last()) is not None:
            chain.runners[own] = runner
