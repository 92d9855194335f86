"""Check funcopt on this machine, and print a table for a bug report.

It compares fused steps with eager ones, donated, pure and transformed, and times clip + AdamW
beside torch's.
It exits with 1 if a row fails, and with 2 if the device or the back end cannot be used.
"""

import argparse
import functools
import math
import sys
import warnings
from collections.abc import Callable, Sequence

import torch

from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.choice import NAMES
from funcopt._engine.runtime.fused import fuse
from funcopt._stages.sgd import sgd
from funcopt.testing import _machine, _timing
from funcopt.testing._catalogue import catalogue
from funcopt.testing._compare import WRONG_KERNEL, compare, compare_transformed

Check = Callable[[list[str]], str]  # notes how it ran in the list, and returns a result or raises

_WIDTHS = 38, 16, 6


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


def _checks(device: torch.device, backend: str, quick: bool) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    if device.type == "cpu" and backend == "triton":
        checks["time of clip + AdamW"] = lambda ran: "skipped: an interpreter's times mean nothing"
    else:
        for sizes in (_timing.shapes(128, 4), _timing.shapes(512, 8))[: 1 if quick else 2]:
            name = f"time of clip + AdamW, {sum(map(math.prod, sizes)) / 1e6:.1f}M elements"
            checks[name] = functools.partial(_timing.race, sizes, device, backend)
    cases = catalogue(device)
    if not quick and (usual := cases.get("clip with a schedule")):
        checks["vmap and grad"] = functools.partial(compare_transformed, usual, device, backend)
    return checks | {
        name: functools.partial(compare, case, device, backend)
        for name, case in cases.items()
        if case.quick or not quick
    }


def _report(device: torch.device, backend: str, quick: bool) -> int:
    """Print the table, and return the number of rows that failed."""
    _show("Check", "Ran as", "Result")
    _show(*["-" * width for width in _WIDTHS])
    for name, fact in _machine.facts(device, backend).items():
        _show(name, "", fact)
    checks, failed, fell_back = _checks(device, backend, quick), 0, 0
    for name, check in checks.items():
        ran: list[str] = []
        with warnings.catch_warnings(record=True, action="default") as caught:
            try:
                result = check(ran)
            except Exception as error:
                result, failed = f"FAILED: {type(error).__name__}: {error}"[:1500], failed + 1
        fell_back += any("fallback" in way for way in ran)
        notes = [f"{warning.category.__name__}: {warning.message}" for warning in caught]
        _show(name, "; ".join(dict.fromkeys(ran)), "; ".join([result, *notes]))
    _show("In all", "", f"{failed} of {len(checks)} rows failed, and {fell_back} had a fallback")
    return failed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m funcopt.testing", description=__doc__)
    parser.add_argument("--device", help="default: the accelerator if there is one, else cpu")
    parser.add_argument("--backend", choices=NAMES, default="auto", help="default: auto")
    parser.add_argument("--quick", action="store_true", help="a few rows, and a small tree to time")
    args = parser.parse_args(argv)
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
    return 1 if _report(probe.device, args.backend, args.quick) else 0


if __name__ == "__main__":
    sys.exit(main())
