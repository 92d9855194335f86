"""`optim.Muon` beside torch's."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.front_ends import give, run, weights
from tests.support.optimizers import WithoutBfloat16

SHAPES = {"a": (8, 4), "b": (8, 4), "c": (3, 12), "d": (5, 5)}
EXACT = {"ns_dtype": torch.float32, "backend": "torch"}


def made(cls, model, **options):
    groups = [
        {"params": [model["a"], model["c"]]},
        {"params": [model["b"], model["d"]], "lr": 0.3, "momentum": 0.5, "weight_decay": 0.0},
    ]
    ours = cls is fo.optim.Muon
    optimizer = cls(groups, 0.1, **(EXACT if ours else {}) | options)
    return optimizer, contextlib.nullcontext() if ours else WithoutBfloat16()


@pytest.mark.torch_version
def test_the_signature_and_the_groups_are_torchs():
    ours, theirs = (inspect.signature(x.Muon).parameters for x in (fo.optim, torch.optim))
    assert [(k, ours[k].default) for k in ours][: len(theirs)] == [
        (k, x.default) for k, x in theirs.items()
    ]
    model = weights(SHAPES)
    ours, theirs = (x.Muon(model.parameters()).state_dict() for x in (fo.optim, torch.optim))
    assert ours == theirs


@pytest.mark.torch_version
@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "eps": 0.5}, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 2}],
    ids=str,
)
@pytest.mark.parametrize("saver", [fo.optim.Muon, torch.optim.Muon], ids=["ours", "torchs"])
def test_steps_and_checkpoints_are_torchs(options, saver):
    def after(*classes):
        model, saved = weights(SHAPES), None
        for cls in classes:
            optimizer, mode = made(cls, model, **options)
            if saved is not None:
                optimizer.load_state_dict(saved)
            with mode:
                run(model, optimizer, [0], without="d")
                optimizer.param_groups[0] |= {"lr": 0.05, "ns_coefficients": (2.0, -1.5, 0.5)}
                run(model, optimizer, [1, 2])
            saved = copy.deepcopy(optimizer.state_dict())
        return dict(model), saved["state"]

    loader = torch.optim.Muon if saver is fo.optim.Muon else fo.optim.Muon
    assert_close(after(saver, loader), after(torch.optim.Muon, torch.optim.Muon))


@pytest.mark.parametrize(
    "options",
    [{}, {"max_grad_norm": 1.0}, {"state_bits": 8}, {"rounding": "compensated"}],
    ids=str,
)
def test_it_fuses_and_resumes_with_our_options(options):
    model = weights({"a": (64, 64), "b": (64, 64)}, torch.bfloat16)
    optimizer = fo.optim.Muon(model.parameters(), 0.1, ns_dtype=torch.bfloat16, **options)
    run(model, optimizer, [0, 1])
    assert "as written" not in optimizer.explain()
    twin, copied = pickle.loads(pickle.dumps((model, optimizer)))
    run(model, optimizer, [2]), run(twin, copied, [2])
    assert_close(dict(twin), dict(model), rtol=0, atol=0)


@pytest.mark.torch_version
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e-8, 1e-6])
def test_eps_is_a_floor_under_the_norm_as_in_torch(size, dtype):
    grad = size * torch.randn(4, 12, generator=torch.Generator().manual_seed(0))
    ours, theirs = (torch.zeros_like(grad, requires_grad=True) for _ in range(2))
    ours.grad = theirs.grad = grad
    fo.optim.Muon([ours], 1.0, ns_dtype=dtype, backend="torch").step()
    torch.optim.Muon([theirs], 1.0).step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_in_backward():
    def after(**options):
        optimizer, _ = made(fo.optim.Muon, model := weights(SHAPES), **options)
        for _ in range(2):
            sum(p.sin().sum() for p in model.values()).backward()
            optimizer.step(), optimizer.zero_grad()
        return dict(model)

    assert_close(after(in_backward=True), after())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": [torch.zeros(3, requires_grad=True)]}, "only supports 2D"),
        ({"ns_steps": 0}, "ns_steps"),
        ({"ns_coefficients": (1.0, 2.0)}, "`ns_coefficients` is .* three numbers"),
        ({"adjust_lr_fn": "other"}, "adjust_lr_fn"),
    ],
)
def test_a_group_that_it_cannot_step_is_refused(change, message):
    optimizer, _ = made(fo.optim.Muon, model := weights(SHAPES))
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [torch.zeros(2, 2, requires_grad=True)]} | change)
    assert len(optimizer.param_groups) == 2
    optimizer.param_groups[0] |= change
    with pytest.raises(ValueError, match=message):
        run(model, optimizer, [0])
    assert_close(dict(model), dict(weights(SHAPES)), rtol=0, atol=0)


@pytest.mark.slow
@ranks.on(2)
def test_on_shards_and_replicas():
    def after(spread, **options):
        whole = weights(SHAPES)
        model = {name: torch.nn.Parameter(spread(p.detach())) for name, p in whole.items()}
        optimizer, _ = made(fo.optim.Muon, model, **options)
        for step in range(2):
            give(whole, step)
            for name, p in model.items():
                p.grad = spread(whole[name].grad)
            optimizer.step()
        return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.values()]

    expected = after(torch.clone)
    assert_close(after(lambda x: distribute_tensor(x, ranks.mesh(), [Shard(0)])), expected)
    assert_close(after(torch.clone, group=torch.distributed.group.WORLD), expected)


def test_a_checkpoint_leaves_the_dtype_of_the_products_to_the_loader():
    model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(3)])
    optimizer = fo.optim.MuonAdamW(model, ns_dtype=torch.float32)
    optimizer.load_state_dict(fo.optim.MuonAdamW(model).state_dict())
    assert optimizer.param_groups[0]["ns_dtype"] is torch.float32
