"""What an executable tells of itself, for `explain` and `source`."""

from collections import Counter
from collections.abc import Sequence

import torch

from funcopt._engine.ir.program import ELEMENTS, STORE, Kernel, Pass


def _counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def _describe(kernel: Kernel) -> str:
    program, rows = kernel
    read = [str(dtype)[6:] for kind, dtype in program.inputs if kind == ELEMENTS]
    stored = sum(output.action == STORE for output in program.outputs)
    reduced = [x.action + " along axes" * x.along for x in program.outputs if x.action != STORE]
    does = [f"reads {len(read)} ({', '.join(sorted(set(read)))})"] * bool(read)
    does += [f"writes {stored}"] * bool(stored) + [f"takes a {op}" for op in reduced]
    elements = _counted(sum(row.size for row in rows), "element")
    return f"{_counted(len(rows), 'leaf', 'leaves')}, {elements}; {', '.join(does)}"


class Report:
    """Collects words while a step is scheduled.

    Attributes:
        remarks: Sentences, each with the number of times that it holds.
        operations: The torch operations that run between the kernels, by name.
    """

    def __init__(self) -> None:
        self.remarks: Counter[str] = Counter()
        self.operations: Counter[str] = Counter()
        self._sources: dict[str, None] = {}
        self._lines: list[str] = []
        self._passes = 0
        self._ways: dict[str, bool] = {}  # each way of running, and whether a line has named it

    def add(
        self, passes: Sequence[Pass], device: torch.device, how: str, sources: Sequence[str]
    ) -> None:
        self._sources.update(dict.fromkeys(sources))
        way = f"{how} on {device}"
        for kernels in passes:
            lines = [f"  {way}: {_describe(x)}" for x in kernels if not x.program.single]
            self._ways[way] = self._ways.get(way, False) or bool(lines)
            count = sum(len(x.rows) * len(x.program.outputs) for x in kernels if x.program.single)
            if lines:
                self._passes += 1
                self._lines += [f"Pass {self._passes}:", *lines]
                self._lines += [f"  and stores {_counted(count, 'scalar')}"] * bool(count)
            else:
                self._lines.append(f"A small kernel works out {_counted(count, 'scalar')}.")

    def without_kernels(self) -> "Report":
        other = Report()
        other.remarks, other.operations = self.remarks, self.operations
        return other

    def lines(self) -> list[str]:
        found = self._lines + [f"Scalars: {way}." for way, named in self._ways.items() if not named]
        if self.operations:
            count = _counted(self.operations.total(), "operation")
            found.append(f"Between the kernels, torch runs {count}: {', '.join(self.operations)}.")
        return found + [f"{text} (x{n})" if n > 1 else text for text, n in self.remarks.items()]

    def source(self) -> str:
        return "\n".join(self._sources)
