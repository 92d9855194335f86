"""Running an executable in a workspace: the checks, all that may raise, and then the writes."""

from collections.abc import Callable, Set
from typing import Any

from funcopt._base import pytrees
from funcopt._base.pytrees import Tree
from funcopt._engine.backends import streams
from funcopt._engine.runtime.donation import alias
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._engine.runtime.memory import WriteChecks
from funcopt._engine.runtime.signature import Arguments
from funcopt._engine.schedule.branches import Found
from funcopt._engine.schedule.builder import Builder
from funcopt._engine.schedule.executable import Workspace

# A donated step calls this as one of its writes, if its new state is not the object that it got.
# With None, no tensor of the state is pointed elsewhere: the caller copies what was made anew.
Keep = Callable[[Tree], None]

STEP_FIRST = "Take an ordinary step first, and capture one on the state that it returns"


class Replay:
    """A workspace, last used on the streams `last`. `captured` keeps it alive for a CUDA graph.

    If that is None, nothing could.
    """

    def __init__(
        self, workspace: Workspace, last: dict[Any, Any], donate: bool, captured: Any
    ) -> None:
        self.workspace, self.executable = workspace, workspace.executable
        self._donate, self._captured, self._checks = donate, captured, WriteChecks(workspace)
        self._streams = dict(last)

    def run(
        self,
        arguments: Arguments,
        keep: Keep | None,
        found: Found,
        placeholders: Set[int] = frozenset(),
        begun: Builder | None = None,
    ) -> Any:
        """All of a step or none. A trace has `begun` the first, and has run what it needed."""
        workspace, executable = self.workspace, self.executable
        with workspace.in_use:
            self._checks.run(arguments, placeholders)
            if self._streams:
                self._follow_streams(arguments)
            if begun is None:
                slots, addresses = workspace.prepare(arguments.inputs, arguments.addresses, found)
            else:
                slots, addresses = begun.resume(workspace, arguments.inputs, arguments.addresses)
            gates = arguments.addresses if placeholders else None
            changed = executable.changed(arguments.leaves, arguments.inputs, gates)
            arguments.signature.bump_versions(changed)
            is_pure = not (self._donate or executable.written)
            if is_pure or (executable.atomic and not arguments.is_renewed):
                workspace.write(slots, addresses)
                return executable.results(slots, arguments, gates)
            return uninterrupted(self._write, arguments, keep, slots, addresses, gates)

    def _write(
        self, arguments: Arguments, keep: Keep | None, slots: Any, addresses: Any, gates: Any
    ) -> Any:
        self.workspace.write(slots, addresses)
        params, new = self.executable.results(slots, arguments, gates)
        state, extra = arguments.trees[2:4]
        if self._donate and new is not state and keep is not None:
            others = arguments.leaves[: arguments.signature.state_start] + pytrees.leaves(extra)
            if (new := alias(state, new, others + self.workspace.held)) is not state:
                keep(new)
        return params, new

    def _follow_streams(self, arguments: Arguments) -> None:
        for device, last in self._streams.items():
            if streams.is_capturing(device):
                if self._captured is None:
                    raise no_capture("only `fuse` keeps a step's memory for as long as a graph")
                if self.executable.uncapturable is not None:
                    raise no_capture(self.executable.uncapturable)
                if arguments.is_renewed:
                    raise no_capture("a count in its state must be replaced", STEP_FIRST)
                self._captured.add(self)
            elif (current := streams.current(device)) != last:
                current.wait_stream(last)  # which may still be using the scratch memory
                self._streams[device] = current


def no_capture(reason: Any, remedy: str = "Take the step outside the graph") -> RuntimeError:
    return RuntimeError(f"This step cannot be captured in a graph, since {reason}. {remedy}.")
