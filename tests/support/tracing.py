"""What the tests of users' rules and stages under `fuse` share."""

from torch.utils._python_dispatch import TorchDispatchMode

SHAPES = {"matrix": (5, 7), "twin": (5, 7), "stack": (2, 3, 4), "bias": (3,), "scalar": ()}
SHAPES |= {"empty": (0, 2), "thin": (1, 6)}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))
