"""The Triton source of a launch.

A launch works through *pieces*, each a few words of a table. The first word picks one of the
kernel's *cases*, so leaves that follow different programs share a launch. A reduction goes to
`partials`, and a later case joins those. There are no atomics, so the order of a sum is fixed.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from funcopt._engine.backends.triton.body import (
    GROUP,
    THIN_TILE,
    TILE,
    Body,
    added,
    finished,
    flat,
    indented,
    pointer,
    reduced,
    zeros,
)
from funcopt._engine.ir.program import STORE, Program

BLOCK = math.prod(TILE)
PACKED = "_packed"  # in the name of a kernel that works on blocks
WORDS = 6  # of a piece
# A tile's entries of a reduction along axes, by whether it is wide. The rest of it is their terms.
ENTRIES = {True: TILE[2] * GROUP, False: TILE[1]}
JOIN_TILES = {True: (16, 64), False: (1024, 1)}  # partials and entries, by whether it is along axes


class Walk(NamedTuple):
    """The piece `(case, row, begin, end, number)`: elements of a row, in order.

    On a grid, `begin` and `end` count its blocks.
    """

    program: Program


class WalkAlong(NamedTuple):
    """The piece `(case, row, begin, end, number, entry)`: some terms of a tile of entries."""

    program: Program
    output: int
    wide: bool


class Join(NamedTuple):
    """The piece `(case, slot, begin, end, entry, count)`: results, of partials `count` apart."""

    action: str
    along: bool


Case = Walk | WalkAlong | Join


_HEAD = """import triton
import triton.language as tl


@triton.jit
def {}(pieces, rows, addresses, partials):"""


def _words(first: int, *names: str) -> list[str]:
    return [f"{name} = tl.load(piece + {k}).to(INDEX)" for k, name in enumerate(names, first)]


def _axes(rows: str, columns: str, shape: tuple[int, int]) -> list[str]:
    return [
        f"{rows} = tl.arange(0, {shape[0]}).to(INDEX)[:, None]",
        f"{columns} = tl.arange(0, {shape[1]}).to(INDEX)[None, :]",
    ]


_OPEN_ROW = ["row = rows + tl.load(piece + 1)", "present = tl.load(addresses + tl.load(row)) != 0"]


def _loop(
    body: Body, tile: Sequence[int], before: list[str], each: list[str], step: int
) -> list[str]:
    return [
        *_OPEN_ROW,
        *_words(2, "i", "end"),
        "end = tl.where(present, end, i)",
        *body.setup(),
        *_axes("group", "lane", flat(tile)),
        f"turn = group // {tile[1] * tile[2]}",
        f"down = group // {tile[2]} % {tile[1]}",
        f"across = group % {tile[2]}",
        *before,
        *[f"total{k} = {zeros(x.action, flat(tile))}" for k, x in body.reductions.items()],
        "while i < end:",
        *indented([*each, f"i += {step}"]),
    ]


def _padding(element: str) -> str:
    """The unused nibbles before an element: one for each row of a grid whose width is odd."""
    return f"pad = {element} // width * (width % 2)"


def _walk(program: Program) -> list[str]:
    body = Body(program, [k for k, output in enumerate(program.outputs) if not output.along])
    if program.single:
        stores = [f"tl.store({body.at(k)}, {body.result(x.node)})" for k, x in body.stored.items()]
        return [*_OPEN_ROW, "if present:", *indented([*body.setup(), *stores])]
    start = f"tl.minimum(first, stop - {GROUP})"
    if program.gridded() is None:
        index = "tl.minimum(first + lane, stop - 1)"
        tile = THIN_TILE if body.is_long() else TILE
        each = [f"first = i + group * {tile[3]}", "stop = end", "inside = first + lane < stop"]
        if not body.reductions:  # any order will do, so neighbouring threads take neighbours
            index = f"tl.minimum(i + lane * {flat(tile)[0]} + group, stop - 1)"
        each += body.tile(start if tile[3] == GROUP else None, [f"index = {index}"])
        lines = _loop(body, tile, [body.whole("end")], each, math.prod(tile))
    else:
        _, downs, acrosses, _ = TILE
        # The same index, in a form that the compiler does not work out ahead and keep in registers.
        unaligned = [
            "index = tl.minimum(first, stop - 1)",
            "index = index + tl.minimum(lane, stop - 1 - index)",
        ]
        each = [
            "block = tl.minimum(i + down, end - 1)",
            f"blocks = tl.minimum(i + tl.arange(0, {downs}), end - 1)[None, :, None, None]",
            "line = block // per_row",
            "first = line * width + (block - line * per_row) * size",
            "stop = tl.minimum(first + size, (line + 1) * width)",
            f"first += (turn * {acrosses} + across) * {GROUP}",
            "inside = (first + lane < stop) & (i + down < end)",
            *body.tile(start, [*unaligned, _padding("(stop - 1)")], by_blocks=True),
        ]
        lines = _loop(body, TILE, [body.whole("width | size")], each, downs)
    for k, (action, _, _) in body.reductions.items():
        total = finished(action, f"tl.{action}(total{k})")
        lines.append(f"tl.store(partials + tl.load(piece + 4) + {body.word(k, 0)}, {total})")
    return lines


def _element(entry: str, term: str) -> str:
    """Where an entry's term is."""
    return f"tl.minimum({entry}, count - 1) * run + {term} // run * (run * count - run) + {term}"


def _walk_along(program: Program, output: int, wide: bool) -> list[str]:
    """A group is of neighbouring entries if the tile is `wide`, and else of one entry's terms."""
    body, (_, downs, acrosses, _) = Body(program, [output]), TILE
    ((k, (action, _, _)),) = body.outputs
    before = [f"run = {body.word(k, 1)}", f"count = {body.word(k, 2)}", *_words(5, "entry")]
    if wide:
        before += [f"first = entry + across * {GROUP}", body.whole("tl.where(run == 1, count, 1)")]
        each, entries, terms = [f"term = i + turn * {downs} + down"], "first + lane", "term"
        start = f"tl.minimum(first, count - {GROUP}) + tl.minimum(term, end - 1) * count"
    else:
        before += ["first = entry + down", body.whole("run")]
        each = [f"term = i + (turn * {acrosses} + across) * {GROUP}"]
        entries, terms = "first", "term + lane"
        start = _element("first", f"tl.minimum(term, end - {GROUP})")
    index = [f"index = {_element(entries, f'tl.minimum({terms}, end - 1)')}"]
    if gridded := program.gridded() is not None:
        index += [
            "blocks = index // width * per_row + index % width // size",
            _padding("index"),
        ]
    each += [f"inside = {terms} < end", *body.tile(None if gridded else start, index)]
    reductions = reduced(action, f"tl.reshape(total{k}, {TILE})", (0, 1) if wide else (0, 3, 2))
    return [
        *_loop(body, TILE, before, each, BLOCK // ENTRIES[wide]),
        f"own_partials = partials + {body.word(k, 0)} + tl.load(piece + 4) * count",
        f"reductions = tl.reshape({finished(action, reductions)}, ({ENTRIES[wide]},))",
        f"own = entry + tl.arange(0, {ENTRIES[wide]})",
        "tl.store(own_partials + own, reductions, own < count)",
    ]


def _join(action: str, along: bool) -> list[str]:
    tile = JOIN_TILES[along]
    target = pointer("tl.load(addresses + tl.load(piece + 1))", torch.float64)
    return [
        "i = tl.load(piece + 2)",
        "end = tl.load(piece + 3)",
        f"count = {'tl.load(piece + 5)' if along else 1}",
        *_axes("partial", "across", tile),
        "entries = tl.load(piece + 4) + across",
        f"total = {zeros(action, tile)}",
        "index = partial * count + across",
        "while i < end:",
        f"    last = {'end - i - 1' if along else f'tl.minimum(end - i - 1, {tile[0]}).to(INDEX)'}",
        "    inside = index <= last",
        "    terms = tl.load(partials + i + tl.minimum(index, last))",
        f"    {added(action, 'total', 'terms')}",
        f"    i += {tile[0]} * count",
        f"reductions = {finished(action, reduced(action, 'total', [0]))}",
        f"tl.store({target} + entries, reductions{', entries < count' * along})",
    ]


@functools.lru_cache(maxsize=1024)
def _case(case: Case) -> tuple[str, ...]:
    if isinstance(case, Walk):
        return tuple(_walk(*case))
    return tuple(_walk_along(*case) if isinstance(case, WalkAlong) else _join(*case))


def _doings(case: Case) -> list[str]:
    """What a case does, for the name that a profile shows."""
    if isinstance(case, Join):
        return ["join"]
    program = case.program
    if isinstance(case, WalkAlong):
        return [f"{program.outputs[case.output].action}_along"]
    if program.single:
        return ["scalars"]
    actions = [output.action for output in program.outputs if not output.along]
    stores = f"store{actions.count(STORE)}{PACKED * (program.gridded() is not None)}"
    return [stores if action == STORE else action for action in actions]


def module(cases: Sequence[Case], serial: bool, huge: bool) -> str:
    """A module that defines one kernel. It counts in 32 bits, unless a row is `huge`.

    Each program of a launch takes one piece. If the kernel is `serial`, a single program takes them
    all in turn, up to one whose case is -1, and each piece sees what those before it stored.
    """
    choose = []
    for number, case in enumerate(cases):
        choose += [f"if case == {number}:", *indented(_case(case))]
    find = [f"piece = pieces + number * {WORDS}", "case = tl.load(piece)"]
    body = ["number = tl.program_id(0).to(tl.int64)"]
    if serial:
        body.append(f"while tl.load(pieces + number * {WORDS}) >= 0:")
        body += indented([*find, *choose, "tl.debug_barrier()", "number += 1"])
    else:
        body += [*find, *choose]
    name = "_".join(["funcopt", *dict.fromkeys(word for case in cases for word in _doings(case))])
    text = "\n".join([_HEAD.format(name), *indented(body), ""])
    return text.replace("INDEX", "tl.int64" if huge else "tl.uint32")
