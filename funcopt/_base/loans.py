"""Handing out parts of a state, which a donated step updates in place.

Whoever reads a count expects it to keep its value, and whoever fills a new state's expects the step
to see that. So its memory is lent until a step has overwritten it, and copied from then on. A step
does not overwrite lent memory: it moves the state's tensor to new memory, as it does with whatever
a stage returns as written. Such a move must not reach a tensor that was handed out.
"""

from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcopt._base import compat
from funcopt._base.compat.optim import writes_to

lent = WeakIdKeyDictionary()  # someone else has its memory
overwritten = WeakIdKeyDictionary()  # scalars; False for the slot of a parameter with no axes
# These go by id, which is quicker, since a step asks them of each leaf that it moves.
shown: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # someone else has the tensor
moved: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def hand_out(x: Tensor, *, itself: bool = False) -> Tensor:
    """A scalar that no step changes. A setting is lent `itself`, so that it can be made learned."""
    if x in overwritten:
        return x.clone()
    lent[x] = True
    return show(x) if itself or x.requires_grad else x.view(())


def show(x: Any) -> Any:
    """A leaf of a larger part. A slot that is updated in place follows the steps."""
    if not isinstance(x, Tensor) or x.requires_grad or compat.under_torch_func():
        return x
    if x in overwritten:
        return x.clone() if overwritten[x] else x
    # A step inside torch.compile leaves no mark but the version.
    if id(x) in moved or (not x.ndim and not x.is_inference() and writes_to(x)):
        return x.detach()
    shown[id(x)] = x
    return x


def note_move(x: Tensor, source: Tensor) -> None:
    """A step has given `x` the memory of `source`, which nobody else has."""
    if id(x) not in moved:
        moved[id(x)] = x
    if not x.ndim:
        lent.pop(x, None)
        if source in overwritten:
            overwritten[x] = overwritten[source]
