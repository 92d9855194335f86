"""torch's recurrent layers in terms of `F.linear`, since `vmap` cannot run their fused kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A cell maps (the input's projection, the hidden state's projection, the state) to the next state.
State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    write, keep, content, read = (from_input + from_hidden).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * content.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    return (keep * state[0] + (1 - keep) * (x[2] + reset * h[2]).tanh(),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _one_step(
    cell: Cell,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = tuple(hx) if cell is _lstm else (hx,)
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if cell is _lstm else state[0]


def _scan(
    cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], biased: bool, backwards: bool
) -> tuple[Tensor, State]:
    b_ih, b_hh = weights[2:4] if biased else (None, None)
    steps = F.linear(x, weights[0], b_ih).unbind()
    order = slice(None, None, -1 if backwards else 1)
    outputs = []
    for step in steps[order]:
        state = cell(step, F.linear(state[0], weights[1], b_hh), state)
        if len(weights) % 2:  # An LSTM with proj_size has one more weight.
            state = (F.linear(state[0], weights[-1]), state[1])
        outputs.append(state[0])
    return torch.stack(outputs[order]), state


def _layers(cell: Cell, x: Tensor, hx: Any, weights: Any, *options: Any) -> State:
    if not isinstance(options[0], bool):
        raise NotImplementedError("a PackedSequence cannot be batched")
    biased, layers, dropout, training, bidirectional, batch_first = options
    initial = tuple(hx) if cell is _lstm else (hx,)
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    finals: list[State] = []
    for layer in range(layers):
        x = F.dropout(x, dropout, training) if layer else x
        outputs = []
        for direction in range(directions):
            i = len(finals)
            own, start = weights[i * each : (i + 1) * each], tuple(h[i] for h in initial)
            output, final = _scan(cell, x, start, own, biased, backwards=direction == 1)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


_CELLS: dict[str, Cell] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
_FORMS: dict[str, Callable] = {"": _layers, "_cell": _one_step}
RECURRENT: dict[Callable, Callable] = {
    getattr(torch, name + suffix): partial(run, cell)
    for name, cell in _CELLS.items()
    for suffix, run in _FORMS.items()
}
