"""Pure formulas of a matrix that write to their temporaries, or call unusual operations."""

from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import funcopt as fo


@dataclass(frozen=True)
class OfGradient(fo.Rule):
    fn: object

    def update_leaf(self, grad, param, shared):
        return self.fn(grad)


@dataclass(frozen=True)
class OfGradients(fo.Stage):
    fn: object

    def update(self, updates, state, params):
        return fo.tree.map(self.fn, updates), state


def writing(make, *writes):
    """A formula that makes a temporary, writes to it, and returns it."""

    def formula(g):
        t = make(g)
        for write in writes:
            write(t, g)
        return t

    return formula


def copy(g):
    return g * 1


def add(t, g):
    t += g


def gram(g):
    return g.mT @ g + torch.eye(g.shape[1])


def views_see_later_writes(g):
    t = g + 1
    row, turned, before = t[0], t.t(), t.clone()
    t.mul_(2)
    turned[1].sub_(row[0] * 1)
    return turned.t() + row + before


def entries(g):
    t = torch.stack([g.sum(), g.amax()])
    a, b = t.unbind()
    a += b
    b *= 2
    return g * t[0] + t[1]


def constant(g):
    t = torch.tensor([1.0, 2.0])
    t[0] = 3
    t *= g[0, :2]
    return g * t.sum() + sum(torch.tensor([1, 2]).tolist()) + float(torch.tensor(4.0).sqrt())


def metadata(g):
    t = g * 2
    same = t.detach()
    t.unsqueeze_(0).transpose_(0, 2)
    t.squeeze_().t_().add_(t.ndim)
    return same + g.detach().t_().t()


def into(g):
    values, indices, t = torch.empty(0), torch.empty(0, dtype=torch.int64), torch.empty_like(g)
    torch.max(g, 0, out=(values, indices))
    torch.add(g, values, out=t)
    torch.mul(indices, 2, out=t[0])
    return t + torch.sum(g, 0, out=torch.empty(0)) + torch.matmul(g, gram(g), out=torch.empty(0))


def foreach(g):
    ts = torch._foreach_mul([g, g[0]], 2.0)
    torch._foreach_add_(ts, [g, g[1]], alpha=3)
    return ts[0] * ts[1] / torch._foreach_norm(ts)[0]


def statistics(g):
    mean, variance = torch.zeros(g.shape[1]), torch.ones(g.shape[1])
    return F.batch_norm(g, mean, variance, training=True) + mean + variance


def conjugate(g):
    z = torch.complex(g, g * 2)
    z.conj().mul_(1j)
    z.imag.add_(1)
    return z.real * z.conj().imag + torch.view_as_real(z).sum(-1)


# These stay one kernel.
PER_ELEMENT = {
    "zeros": writing(lambda g: torch.zeros(g.shape), add),
    "new_zeros": writing(lambda g: g.new_zeros(g.shape), add, add),
    "ones": writing(lambda g: torch.ones(g.shape), add),
    "empty_like": writing(torch.empty_like, lambda t, g: t.copy_(g).mul_(2)),
    "dtype view": writing(copy, lambda t, g: t.view(torch.int32).bitwise_and_(-65536)),
    "detach": writing(copy, lambda t, g: t.detach().mul_(2), lambda t, g: t.data.add_(1)),
    "ellipsis": writing(lambda g: g[...] * 2, lambda t, g: t[...].sub_(1)),
    "powers": lambda g: g.abs().pow_(1.5).square_().pow_(g.abs()),
    "mask": writing(copy, lambda t, g: t.__setitem__(g > 0, 2.0)),
    "out": lambda g: torch.add(g, 1, out=torch.empty_like(g)),
    "narrower": lambda g: g.half().add_(g).gt_(0).float() + g.clone().zero_().fill_(2),
    "operators": lambda g: (g * 9).int().__iand__(6).__ilshift__(1).float(),
}
OTHERS = {
    "vmap": lambda g: torch.vmap(lambda row: row * 2 + 0.5)(g),
    "views see later writes": views_see_later_writes,
    "entries": entries,
    "constant": constant,
    "metadata": metadata,
    "into": into,
    "foreach": foreach,
    "statistics": statistics,
    "conjugate": conjugate,
    "cumsum_": lambda g: g * g.clone().cumsum_(0).sum(),
    "normalised": lambda g: (t := g * 2).div_(t.norm()).sub_(t.mean(0)),
    "fill by a tensor": lambda g: g + torch.empty_like(g).fill_(g.mean()),
    "rows": writing(copy, lambda t, g: [row.mul_(k) for k, row in enumerate(t.unbind())]),
    "chunks": writing(copy, lambda t, g: t.chunk(2, 1)[1].neg_()),
    "slices": writing(torch.zeros_like, lambda t, g: t.__setitem__((slice(1, None), 0), g[1:, 1])),
    "indices": writing(copy, lambda t, g: t.__setitem__([0, 2], g[1])),
    "at a 0-d index": writing(
        copy,
        lambda t, g: t.__setitem__(g[:, 0].argmax(), g[g[:, 1].argmin()]),
        lambda t, g: t.__setitem__((..., g[0].argmax()), (g * 2)[None, 1, g[1].argmax()]),
        lambda t, g: t.__setitem__((g[:, 2].argmax(), g[2].argmin()), 7.0),
    ),
    "deepcopy": lambda g: deepcopy(g).mul_(2) + g,
    "rows by a mask": writing(copy, lambda t, g: t.__setitem__(g[:, 0] > 0, 0.0)),
    "diagonal": writing(copy, lambda t, g: t.diagonal().add_(1), lambda t, g: t.fill_diagonal_(2)),
    "bytes": writing(lambda g: g.flatten() * 1, lambda t, g: t.view(torch.int16)[::2].zero_()),
    "as_strided": writing(copy, lambda t, g: t.as_strided((2,), (2,), 1).zero_()),
    "resize_": writing(copy, lambda t, g: t.detach().resize_(2).zero_()),
    "data": writing(copy, lambda t, g: setattr(t, "data", g * 3)),
    # Whether each of these is a view depends on the strides.
    "reshape": writing(copy, lambda t, g: t.reshape(-1).mul_(2)),
    "contiguous": writing(
        lambda g: g.t() + 1, lambda t, g: t.contiguous().zero_(), lambda t, g: t.t_()
    ),
    "to": writing(copy, lambda t, g: t.to(torch.float32).add_(1), lambda t, g: t.double().zero_()),
    "of a solver": lambda g: (
        g @ writing(lambda g: gram(g).inverse(), lambda t, g: t.flatten().zero_())(g)
    ),
    "products": lambda g: g * (torch.dot(g[0], g[1]) + g[0] @ g[0] + torch.inner(g[1], g[2])),
    "tensordot": lambda g: g * torch.tensordot(g, g, 2),
    "solvers": lambda g: torch.linalg.solve(gram(g), g.mT).mT @ torch.linalg.cholesky(gram(g)),
    "lstsq": lambda g: g @ torch.linalg.lstsq(gram(g), gram(g).flip(0)).solution,
}
OTHERS["bytes"] = lambda g, flat=OTHERS["bytes"]: flat(g).view(g.shape)
