"""The slow, plain way to clip, which every mode must agree with."""

import optree
import pytest
import torch
import torch.nn.functional as F
from torch import nn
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


def tokens(padded):
    batch = {"input_ids": torch.randint(1, 50, (4, 6))}
    batch["labels"] = batch["input_ids"]
    if padded:
        batch["attention_mask"] = (torch.arange(6) < torch.tensor([6, 4, 6, 3])[:, None]).long()
        batch["labels"] = batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def next_token_loss(model):
    """The models' own losses round their logits to float32."""

    def loss(params, batch):
        inputs = {name: x for name, x in batch.items() if name != "labels"}
        logits = functional_call(model, params, (), inputs).logits
        return F.cross_entropy(logits[0, :-1], batch["labels"][0, 1:])

    return loss


SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def rows(size=3):
    return torch.rand(size, 4) + 1


class Layer(nn.Linear):
    """Calls `act` with itself and its input, before it computes."""

    def __init__(self, act):
        super().__init__(4, 4)
        self.act, self.ready, self.slot, self.plain = act, False, None, torch.zeros(4)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("unsaved", torch.zeros(4), persistent=False)
        self.register_buffer("sparse", torch.eye(4).to_sparse())
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, x):
        extra = self.act(self, x[0].detach())
        return super().forward(x - self.mean + (extra if isinstance(extra, torch.Tensor) else 0))


def refused(model, x, message="the examples share", loss=None, **options):
    with Untouched(model), pytest.raises(ValueError, match=message):
        clipped_grad(loss or output_loss(model), **options)(trainable(model), x)
