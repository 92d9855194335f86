"""Check funcopt on this machine, and print a table for a bug report.

It compares fused steps with eager ones and the optimizer classes with torch's, and times steps
beside torch's and a copy. The most important rows come first.
It exits with 1 if a row fails, and with 2 if the device or the back end cannot be used.
"""

import argparse
import functools
import gc
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.choice import NAMES
from funcopt._engine.runtime.fused import fuse
from funcopt._stages.sgd import sgd
from funcopt.testing import _classes, _machine, _timing
from funcopt.testing._catalogue import Case, mechanisms, optimizers
from funcopt.testing._compare import WRONG_KERNEL, compare, compare_compiled, compare_transformed
from funcopt.testing._races import races

Check = Callable[[list[str]], str]  # notes how it ran in the list, and returns a result or raises

_WIDTHS = 48, 16, 6
_LAST_ROW = 0.85  # no row begins after this part of the time


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _show(*cells: str) -> None:
    """Print a row at once, so that a crash leaves the table up to its cause."""
    padded = [_one_line(cell).replace("|", r"\|").ljust(n) for cell, n in zip(cells, _WIDTHS)]
    print(f"| {' | '.join(padded)} |", flush=True)


def _refusal(device: torch.device, backend: str) -> str | None:
    """Why a named back end cannot take the simplest step. A wrong kernel is for the table."""
    tx, params = sgd(0.1), [torch.ones(8, device=device)]
    try:
        fuse(tx, backend=backend)(params, [params[0].clone()], tx.init(params))
    except Exception as error:
        if isinstance(error.__cause__, Unavailable) and WRONG_KERNEL not in str(error):
            return _one_line(error)
    return None


def _time(race: _timing.Race, device: torch.device, backend: str, ran: list[str]) -> str:
    if device.type == "cpu" and backend == "triton":
        return "skipped: an interpreter's times mean nothing"
    gc.collect()  # or the last row's tensors may still be there
    try:
        return _timing.run(race, device, backend, ran)
    except torch.OutOfMemoryError:
        return "skipped: the device has too little free memory"


def _checks(device: torch.device, backend: str, quick: bool) -> dict[str, Check]:
    """The most important first. A failed capture may spoil what follows it, so graphs wait."""

    def rows(check: Callable[..., str], subjects: dict[str, Any]) -> dict[str, Check]:
        return {k: functools.partial(check, x, device, backend) for k, x in subjects.items()}

    def those(test: Callable[[Case], object]) -> dict[str, Check]:
        return rows(compare, {name: case for name, case in cases.items() if test(case)})

    cases = mechanisms(device)
    first, rest, graphs = (rows(_time, part) for part in races(device, quick))
    checks = those(lambda x: x.quick and not x.through) | first
    if not quick:
        usual = cases["clip with a schedule"]
        checks |= rows(_classes.compare, {f"optim.{name}": name for name in _classes.OPTIONS})
        checks |= rows(compare_compiled, {"a pure step under compile": usual})
        checks |= rows(compare_transformed, {"a pure step under vmap and grad": usual})
        checks |= those(lambda x: not x.through) | rest
    return (
        checks | those(lambda x: x.through) | graphs | rows(compare, {} if quick else optimizers())
    )


def _report(checks: dict[str, Check], facts: dict[str, str], deadline: float) -> int:
    """Print the table, and return the number of rows that failed."""
    _show("Check", "Ran as", "Result")
    _show(*["-" * width for width in _WIDTHS])
    for name, fact in facts.items():
        _show(name, "", fact)
    failed = fell_back = skipped = 0
    for name, check in checks.items():
        ran: list[str] = []
        with warnings.catch_warnings(record=True, action="default") as caught:
            try:
                is_late = time.monotonic() > deadline
                result = "skipped: out of time; raise --minutes" if is_late else check(ran)
            except Exception as error:
                result, failed = f"FAILED: {type(error).__name__}: {error}"[:1500], failed + 1
        fell_back += any("fallback" in way for way in ran)
        skipped += result.startswith("skipped")
        notes = [f"{warning.category.__name__}: {warning.message}" for warning in caught]
        _show(name, "; ".join(dict.fromkeys(ran)), "; ".join([result, *notes]))
    rest = f"{fell_back} had a fallback, and {skipped} were skipped"
    _show("In all", "", f"{failed} of {len(checks)} rows failed, {rest}")
    return failed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m funcopt.testing", description=__doc__)
    parser.add_argument("--device", help="default: the accelerator if there is one, else cpu")
    parser.add_argument("--backend", choices=NAMES, default="auto", help="default: auto")
    parser.add_argument("--quick", action="store_true", help="a few rows, and a small tree to time")
    parser.add_argument("--only", nargs="+", default=[""], help="the rows with any of these texts")
    parser.add_argument("--minutes", type=float, default=8.0, help="the time to take; default: 8")
    args = parser.parse_args(argv)
    if not args.minutes > 0:
        parser.exit(2, f"--minutes must be positive, not {args.minutes}.\n")
    deadline = time.monotonic() + 60 * args.minutes * _LAST_ROW
    if args.device is None:
        args.device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        probe = torch.zeros(1, device=args.device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # each kind fails in its own way
        reason = _one_line(error).partition(". ")[0]
        parser.exit(2, f"torch cannot compute on --device {str(args.device)!r}. {reason}\n")
    if probe.is_cuda:
        torch.cuda.set_device(probe.device)  # a graph captures the current one
    if args.backend != "auto" and (refusal := _refusal(probe.device, args.backend)):
        parser.exit(2, f"{refusal}\n")
    checks = _checks(probe.device, args.backend, args.quick)
    checks = {k: x for k, x in checks.items() if any(text in k for text in args.only)}
    if not checks:
        parser.exit(2, f"No row's name has any of {args.only}. Leave --only out to see them all.\n")
    return 1 if _report(checks, _machine.facts(probe.device, args.backend), deadline) else 0


if __name__ == "__main__":
    sys.exit(main())
