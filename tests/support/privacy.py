"""The slow, plain way to clip, which every mode must agree with."""

import optree
import torch
from torch.func import functional_call
from torch.testing import assert_close

from funcopt.privacy import clipped_grad

MODES = ["auto", "ghost", "vmap", "loop"]


def example_gradients(loss_fn, params, batch):
    """Each example's loss, and its gradient as one row. `params` is a flat dict."""
    losses, rows = [], []
    for i in range(len(optree.tree_leaves(batch)[0])):
        own = {name: p.detach().clone().requires_grad_() for name, p in params.items()}
        loss = loss_fn(own, optree.tree_map(lambda x, i=i: x[i : i + 1].clone(), batch))
        grads = torch.autograd.grad(loss, list(own.values()), materialize_grads=True)
        losses.append(loss.detach())
        rows.append(torch.cat([g.to_dense().flatten() for g in grads]))
    return torch.stack(losses), torch.stack(rows)


def flat(grads):
    return torch.cat([g.flatten() for g in grads.values()])


def check(loss_fn, params, batch, modes=("auto", "ghost", "vmap"), tolerance=1e-10, **options):
    """Compare with the loop, at a bound that clips half the examples. Returns explanations."""
    losses, rows = example_gradients(loss_fn, params, batch)
    norms = rows.norm(dim=1)
    bound = norms.quantile(0.5).item()
    assert bound > 0
    total = (bound / norms).clamp(max=1).to(rows) @ rows
    told = {}
    for mode in modes:
        grad_fn = clipped_grad(loss_fn, bound, mode, **options)
        grads, aux = grad_fn(params, batch)
        assert [(k, g.shape) for k, g in grads.items()] == [(k, p.shape) for k, p in params.items()]
        for got, wanted in [(aux.losses, losses), (aux.norms, norms), (flat(grads), total)]:
            assert_close(got, wanted, rtol=tolerance, atol=tolerance, check_dtype=False)
        told[mode] = grad_fn.explain()
    return told


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def output_loss(model):
    """A loss that depends on everything the model returns."""

    def loss(params, inputs):
        outputs = optree.tree_leaves(functional_call(model, params, inputs))
        return sum((3 * y + 1).sin().mean() for y in outputs)

    return loss


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Untouched:
    """Checks that a block leaves the same tensors in a model, with the same values."""

    def __init__(self, model):
        self.model = model

    def tensors(self):
        found = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        for path, module in self.model.named_modules():
            found |= {f"{path}:{k}": x for k, x in vars(module).items() if torch.is_tensor(x)}
        return found

    def __enter__(self):
        self.before = self.tensors()
        self.values = {name: x.detach().clone() for name, x in self.before.items()}

    def __exit__(self, *_):
        after = self.tensors()
        assert_close(after, self.values, rtol=0, atol=0, equal_nan=True)
        assert all(after[name] is x for name, x in self.before.items())
