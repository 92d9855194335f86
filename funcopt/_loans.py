"""Handing out a state's scalars, which a donated step updates in place.

Whoever reads one expects it to keep its value, and whoever fills a new state's expects the step to
see that. So a scalar is lent until a step has overwritten it, and copied from then on. A step does
not overwrite one that is lent: it goes on with a copy.
"""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

lent, overwritten = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def hand_out(x: Tensor) -> Tensor:
    if x in overwritten:
        return x.clone()
    lent[x] = True
    return x
