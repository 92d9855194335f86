"""Warning of a parameter that comes back to a count that has gone on without it."""

import warnings
from collections.abc import Callable

from funcopt._base import pytrees
from funcopt.optim._cohorts import Cohort
from funcopt.optim._stepper import Named

_LONG = 100  # steps; an expert that is passed over now and then is no cause for a warning


class Pauses:
    def __init__(self) -> None:
        self._steps, self._has_warned = 0, False
        self._since: dict[str, int] = {}  # the first step of each pause that still lasts

    def note(self, params: Named, started: Callable[[], list[tuple[int, Cohort]]]) -> None:
        """Before a step. A pause matters if it is longer than all that came before it."""
        if self._has_warned:
            return
        now, before = self._steps, self._since
        self._since = {name: before.get(name, now) for name, p in params.items() if p.grad is None}
        self._steps += 1
        back = [x for x in before.keys() - self._since if now - before[x] > max(_LONG, before[x])]
        cohorts = [x for _, x in started() if x.counts_age_slots()] if back else []
        if late := [x for x in back if before[x] and any(x in own.params for own in cohorts)]:
            self._has_warned = True
            warnings.warn(
                f"The parameters {pytrees.some(sorted(late))} have gradients again after a long "
                "pause, in which the count that they share went on. Their bias correction is "
                "gone, so their next steps may be too large. Delete optimizer.state[p] to start "
                "one afresh, or use a class of funcopt.optim, which counts for each parameter.",
                stacklevel=7,
            )
