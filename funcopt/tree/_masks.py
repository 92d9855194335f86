"""Picking leaves, by a tree of booleans, a function of the tree, or their names."""

import fnmatch
import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

from funcopt._base import checks, compat, pytrees
from funcopt._base.pytrees import Tree


@dataclass(frozen=True, repr=False)
class Match:
    """A mask by name. Call it on a tree for the booleans; `~` inverts it."""

    patterns: tuple[str, ...]
    allow_unused: bool = False
    inverted: bool = False

    def __call__(self, tree: Tree) -> Tree:
        # Leaves that an outer mask hides keep their names, so a pattern for them is no typo.
        paths = pytrees.key_paths(tree, with_masked=True)
        names = tuple([pytrees.dotted(keys) for keys in paths])
        hits = dict(zip(paths, _constant_hits(self.patterns, names, self.allow_unused)))
        picked = [hits[keys] != self.inverted for keys in pytrees.key_paths(tree)]
        return pytrees.unflatten(pytrees.flatten(tree)[1], picked)

    def __invert__(self) -> "Match":
        return replace(self, inverted=not self.inverted)

    def __reduce__(self) -> Any:
        if self.inverted:
            return operator.invert, (~self,)
        return functools.partial(match, allow_unused=self.allow_unused), self.patterns

    def __repr__(self) -> str:
        arguments = [*map(repr, self.patterns), *["allow_unused=True"] * self.allow_unused]
        return f"{'~' * self.inverted}match({', '.join(arguments)})"


# Activation checkpointing, torch.compile and FSDP put these into a module's names.
WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")


@compat.constant_result
def _constant_hits(patterns: tuple[str, ...], names: tuple[str, ...], allow_unused: bool) -> Any:
    return _hits(patterns, names, allow_unused)


@functools.lru_cache(maxsize=64)
def _hits(patterns: tuple[str, ...], names: tuple[str, ...], allow_unused: bool) -> Any:
    bare = [".".join(p for p in name.split(".") if p not in WRAPPER_NAMES) for name in names]
    hits = [False] * len(names)
    for pattern in patterns:
        found = [any(fnmatch.fnmatchcase(n, pattern) for n in both) for both in zip(names, bare)]
        if not any(found) and not allow_unused:
            raise ValueError(
                f"The pattern {pattern!r} matches no leaf. A pattern covers a whole dotted path, "
                f"as in '*.bias'. The paths are {pytrees.some(names)}."
            )
        hits = [a or b for a, b in zip(hits, found)]
    return tuple(hits)


def match(*patterns: str, allow_unused: bool = False) -> Match:
    """A mask that picks the leaves whose dotted path matches any of the glob patterns.

    Args:
        patterns: Globs on whole paths, in which `*` also crosses dots.
        allow_unused: Accept a pattern that matches nothing, as it may on one stage of a pipeline.

    >>> params = {"head": {"bias": torch.zeros(1), "weight": torch.zeros(1)}}
    >>> (~fo.match("*.bias"))(params)
    {'head': {'bias': False, 'weight': True}}
    """
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`patterns` is {patterns!r}. Pass strings: match('*.bias', '*norm*').")
    return Match(patterns, checks.flag("allow_unused", allow_unused))


def per_leaf(given: Any, tree: Tree, name: str) -> list[Any]:
    """A value for each leaf, from a tree, a prefix of one, or a function that makes either."""
    if pytrees.is_named_tuple(tree) and not tree:  # the leafless stand-in of `tree.map_params`
        return []
    return pytrees.broadcast_prefix(given(tree) if callable(given) else given, tree, name)


def picks(mask: Any, tree: Tree, name: str = "mask") -> list[bool]:
    if isinstance(mask, str):
        raise TypeError(f"`{name}` is text. To pick leaves by name, pass match({mask!r}).")
    values = per_leaf(mask, tree, name)
    for index, value in enumerate(values):
        if not isinstance(value, bool):
            where = pytrees.leaf_name(name, pytrees.flatten(tree)[1], index)
            values[index] = value is not None and checks.flag(where, value)
    return values
