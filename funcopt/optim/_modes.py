"""Putting the weights to evaluate into a model, and the weights to train back."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import numerics, pytrees
from funcopt._base.compat.optim import drop_gathered_weights
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._core import Field, GradientTransformation, describe
from funcopt._core.protocol import Context
from funcopt._core.recipes import frozen
from funcopt._core.step import add_update
from funcopt._core.wrapper import Wrapper, rebuilt
from funcopt._engine.runtime.interrupts import uninterrupted
from funcopt._stages.averaging import averages_in
from funcopt._stages.common import each, slot_tree
from funcopt._stages.wrappers.lookahead import Lookahead, LookaheadParams
from funcopt._stages.wrappers.schedule_free import is_schedule_free, schedule_free_eval_params
from funcopt.optim._stepper import Named
from funcopt.tree import _leafwise

TRAINING_WEIGHTS = "training_weights"  # their key in a checkpoint from eval mode
Parts = list[tuple[Tree, Named]]  # each state, and the parameters that it is for


@describe(slow=Field("slot", raw=False), inner_state="inner")
class SlowWeightsState(NamedTuple):
    slow: Any
    inner_state: Any


@frozen
class SlowWeights(Wrapper):
    """A `lookahead` whose slow weights are in the state, since a model holds only one set."""

    inner: GradientTransformation
    State = SlowWeightsState
    elementwise = True

    def __repr__(self) -> str:
        return repr(self.inner)

    def _init(self, params: Tree) -> Tree:
        slow = slot_tree(lambda p: numerics.state_copy(p, p.dtype), params)
        return self.State(slow, self.inner._init(params))

    def _update(self, updates: Tree, state: Any, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        fast, spec = pytrees.flatten(params)
        held = pytrees.line_up(spec, state.slow, "state")
        slow = [x if isinstance(x, Tensor) else p for x, p in zip(held, fast)]
        both = LookaheadParams(params, pytrees.unflatten(spec, slow))
        moves, inner = ctx.run(self.inner, both._as_gradients(updates), state.inner_state, both)
        follow = [None if _leafwise.is_no_update(x) else x for x in pytrees.leaves(moves.slow)]
        moved = pytrees.overlay(each(add_update, follow, slow), held)
        return moves.fast, self.State(pytrees.unflatten(spec, moved), inner)


def with_slow_weights(tx: GradientTransformation) -> GradientTransformation:
    if not any(isinstance(stage, Lookahead) for stage in tx._walk()):
        return tx
    return rebuilt(tx, lambda stage: SlowWeights(stage) if isinstance(stage, Lookahead) else stage)


def _with_b1(node: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if is_schedule_free(node):
        return node._replace(b1=change(node.b1))
    return pytrees.map_fields(lambda _, child: _with_b1(child, change), node)


def _evaluation_slots(state: Tree) -> list[tuple[str, Tree]]:
    """Each slot that holds a second set of weights, with its stage's name."""
    found = [("average_weights", average) for average in averages_in(state)]
    for _, node in pytrees.walk(state):
        if is_schedule_free(node):
            found.append(("schedule_free", node.z))
        elif isinstance(node, SlowWeightsState):
            found.append(("lookahead", node.slow))
    return found


def _by_parameter(parts: Parts, stage: str) -> list[tuple[Tensor, Tensor]]:
    return [
        (p, slot[n])
        for state, params in parts
        for name, slot in _evaluation_slots(state)
        if name == stage and pytrees.mirrors(params, slot)
        for n, p in params.items()
        if isinstance(slot[n], Tensor)
    ]


def _check_reachable(parts: Parts) -> None:
    for state, params in parts:
        for name, slot in _evaluation_slots(state):
            if not pytrees.mirrors(params, slot):
                raise ValueError(
                    f"eval() cannot find the weights that {name} keeps inside flatten or the like. "
                    f"Put {name} outside that wrapper."
                )


def _moving_averages(parts: Parts) -> dict[Tensor, Tensor]:
    """For each parameter, the slot of its last `average_weights`."""
    return dict(_by_parameter(parts, "average_weights"))


def _wider(averages: dict[Tensor, Tensor]) -> list[Tensor]:
    """The parameters that cannot hold their averages exactly, and so cannot change places."""
    return [p for p, average in averages.items() if average.dtype != p.dtype]


def _averages(parts: Parts, undo: bool = False) -> dict[Tensor, Tensor]:
    """Schedule-free's x from its y. With 1 / b1 for b1, the same formula gives y from x."""
    found = {}
    for state, params in parts:
        for own in [node for _, node in pytrees.walk(state) if is_schedule_free(node)]:
            new = schedule_free_eval_params(
                _with_b1(own, torch.reciprocal) if undo else own, params
            )
            found.update({p: new[name] for name, p in params.items() if new[name] is not p})
    return found


def _swapped(
    parts: Parts, moving: dict[Tensor, Tensor], kept: Collection[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """The weights that change places with a slot. A moving average comes last, so it wins."""
    slow = [(p, slot) for p, slot in _by_parameter(parts, "lookahead") if p not in moving]
    return slow + [(p, slot) for p, slot in moving.items() if p not in kept]


def _swap(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for p, other in pairs:
        held = p.clone()
        p.copy_(other)
        other.copy_(held)


class Mode:
    """Which weights the model holds. A chain with one set of weights is never `evaluating`.

    Attributes:
        kept: The training weights that evaluation weights have overwritten. Others change places
            with a slot: lookahead's slow weights, or a moving average in their own dtype.
    """

    def __init__(self) -> None:
        self.evaluating = False
        self.kept: dict[Tensor, Tensor] = {}

    @classmethod
    @torch.inference_mode(False)
    def loaded(cls, evaluating: bool, kept: dict[Tensor, Tensor]) -> "Mode":
        """That of a checkpoint, with copies of its training weights."""
        if any(x.shape != p.shape for p, x in kept.items()):
            raise ValueError(
                f"The state_dict's {TRAINING_WEIGHTS!r} do not have the shapes of the parameters. "
                "Load it with the model that was saved."
            )
        mode = cls()
        if evaluating:
            mode.evaluating, mode.kept = True, {p: _flat.loaded(p, [x]) for p, x in kept.items()}
        return mode

    @torch.no_grad()
    def to_save(self, parts: Parts) -> dict[Tensor, Tensor]:
        """The training weights of a checkpoint.

        `dcp.load` reads only the keys that it is asked for, in whatever mode. So those that nothing
        else could bring back are there in both modes, as copies that it may fill.
        """
        needed = [p for p in _wider(_moving_averages(parts)) if p not in self.kept]
        return self.kept | {p: p.detach().clone() for p in needed}

    def check_arrived(self, parts: Parts, delivered: Collection[Tensor]) -> None:
        """Of a checkpoint's mode. `delivered` are the parameters for which it has state."""
        needed = _wider(_moving_averages(parts)) if self.evaluating else []
        if lost := [p for p in needed if p in delivered and p not in self.kept]:
            raise ValueError(
                f"The state_dict is from eval mode, but lacks the {TRAINING_WEIGHTS!r} that "
                f"average_weights needs for {lost[0].dtype} parameters. Load it in the dtype that "
                "was saved, and without flatten_optimizer_state_dict, which drops them. Or save "
                "after optimizer.train()."
            )

    def _traded(self, parts: Parts) -> dict[Tensor, Tensor]:
        """The slots of moving averages that now hold training weights."""
        return {p: x for p, x in _moving_averages(parts).items() if p not in self.kept}

    def shown(self, state: Tree, parts: Parts) -> Tree:
        """The state in eval mode, for `averaged_params` and `schedule_free_eval_params`."""
        homes = {id(slot): p.detach() for p, slot in self._traded(parts).items()}
        leaves, spec = pytrees.flatten(_with_b1(state, torch.ones_like))
        return pytrees.unflatten(spec, [homes.get(id(x), x) for x in leaves])

    @contextlib.contextmanager
    def assigning(self, parts: Callable[[], Parts]) -> Iterator[None]:
        """While a state like the one `shown` is copied in, which would lose training weights."""
        traded = self._traded(parts()) if self.evaluating else {}
        training = {p: slot.clone() for p, slot in traded.items()}
        yield

        def write() -> None:
            for p, slot in self._traded(parts()).items():
                p.copy_(slot)
                slot.copy_(training[p])

        if training:
            with torch.inference_mode(False), torch.no_grad():
                uninterrupted(write)

    @torch.inference_mode(False)
    @torch.no_grad()
    def eval(self, parts: Parts) -> None:
        _check_reachable(parts)
        moving = _moving_averages(parts)
        averages = {p: x for p, x in _averages(parts).items() if p not in moving}
        averages |= {p: moving[p].to(p.dtype) for p in _wider(moving)}
        pairs = _swapped(parts, moving, averages)

        def write() -> None:
            _swap([*averages.items(), *pairs])
            self.evaluating, self.kept = bool(averages or pairs), averages
            if self.evaluating:
                drop_gathered_weights()

        uninterrupted(write)

    @torch.inference_mode(False)
    @torch.no_grad()
    def train(self, parts: Parts) -> None:
        moving = _moving_averages(parts)

        def write() -> None:
            _swap(_swapped(parts, moving, self.kept)[::-1])
            # `dcp.load` reads only the keys that it is asked for, so they may not have arrived.
            arrived = any(p not in moving for p in self.kept)
            undone = {} if arrived else _averages(parts, undo=True)
            for p, value in (
                {p: x for p, x in undone.items() if p not in moving} | self.kept
            ).items():
                p.copy_(value)
            self.evaluating, self.kept = False, {}
            drop_gathered_weights()

        uninterrupted(write)
