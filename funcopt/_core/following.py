"""Slots that follow their parameters at every step, whether or not those have a gradient."""

from typing import Any

from funcopt._base import pytrees
from funcopt._base.descriptions import followers
from funcopt._base.pytrees import Tree


def with_followers_of(source: Any, state: Tree) -> Tree:
    """`state`, with each slot that is described as `Follows` taken from `source`."""
    own = followers(type(state)) if pytrees.is_named_tuple(state) else ()
    return pytrees.map_fields(
        lambda key, x, other: other if key in own else with_followers_of(other, x), state, source
    )
