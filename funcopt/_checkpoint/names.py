"""The ways in which the names of the same parameters may differ."""

import itertools
from collections.abc import Callable, Iterator

from funcopt._base.pytrees import bare


def are_numbers(names: list[str]) -> bool:
    """Whether these are what an optimizer gives to parameters that have no names."""
    return set(names) == set(map(str, range(len(names))))


def matched(theirs: list[str], ours: list[str], *, partly: bool = False) -> dict[str, str] | None:
    """Our name for each of theirs, or None. With `partly`, ours may be more.

    Wrappers' names are passed over, and so is a prefix that all of one side have, as when a
    trainer holds the model in an attribute.
    """
    for spell in (str, bare):
        for prefix, stem in itertools.chain([("", "")], _prefixes(theirs, ours, spell)):
            known = {prefix + spell(name): name for name in ours}
            found = {name: known.get(stem + spell(name)) for name in theirs}
            hits = set(found.values()) - {None}
            if len(hits) == len(found) and (partly or len(hits) == len(ours)):
                return found  # type: ignore[return-value]
    return None


def _prefixes(
    theirs: list[str], ours: list[str], spell: Callable[[str], str]
) -> Iterator[tuple[str, str]]:
    """What to put before our names, or before theirs, that the other side's all begin with."""
    for side, names in enumerate((theirs, ours)):
        prefix = ""
        for column in zip(*[spell(name).split(".")[:-1] for name in names]):
            if len(set(column)) > 1:
                break
            prefix += f"{column[0]}."
            yield ("", prefix) if side else (prefix, "")
