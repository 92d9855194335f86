"""`funcopt.optim` against torch.optim, on the inputs with which torch tests its own classes."""

import copy
import inspect
import io

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import funcopt as fo

pytestmark = pytest.mark.torch_version

FUSED = [
    info for info in optim_db if getattr(fo.optim, info.optim_cls.__name__) is not info.optim_cls
]
INFOS = [info for info in FUSED if info.optim_cls is not torch.optim.Muon]  # it takes matrices
CONFIGURATIONS = [
    pytest.param(info.optim_cls, given.kwargs, id=f"{info.optim_cls.__name__}-{i}-{given.desc}")
    for info in INFOS
    # Those for CUDA add `capturable` and tensor options, which we take on any device.
    for i, given in enumerate(info.optim_inputs_func(device="cuda", dtype=torch.float32))
]


def ours(cls):
    return getattr(fo.optim, cls.__name__)


def leaves(dtype):
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in [(3, 5), (4,), ()]]


def step_both(ours, theirs, step):
    """The second leaf has a gradient only at odd steps."""
    pairs = zip(ours.param_groups[0]["params"], theirs.param_groups[0]["params"], strict=True)
    for i, (p, q) in enumerate(pairs):
        p.grad = None if i == 1 and step % 2 == 0 else torch.randn_like(p)
        q.grad = copy.deepcopy(p.grad)
    ours.step()
    theirs.step()


def test_all_are_in_torchs_list():
    assert len(FUSED) == 10


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize(("cls", "options"), CONFIGURATIONS)
def test_each_step_is_torchs(cls, options, dtype):
    a = leaves(dtype)
    b = copy.deepcopy(a)
    backend = "auto" if dtype == torch.float64 else "torch"
    optimizer = ours(cls)(a, **copy.deepcopy(options), backend=backend)
    twin = cls(b, **{k: x for k, x in options.items() if k != "capturable"})  # it needs a GPU
    # torch works out what follows from a float32 tensor option in float32, and we in float64.
    narrow = any(isinstance(x, torch.Tensor) for x in options.values())
    close = (
        {"rtol": 1e-4, "atol": 1e-5}
        if narrow or dtype.is_complex
        else {"rtol": 1e-11, "atol": 1e-12}
    )
    for step in range(6):
        step_both(optimizer, twin, step)
        assert_close(a, b, **close)
        assert_close(optimizer.state_dict()["state"], twin.state_dict()["state"], **close)
    assert "fallback" not in optimizer.explain()


@pytest.mark.parametrize("info", FUSED, ids=lambda info: info.optim_cls.__name__)
def test_each_invalid_input_gets_torchs_error(info):
    cases = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(cases) > 5
    for case in cases:
        given = case.optimizer_error_input
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        params = [torch.nn.Parameter(torch.ones(1))] if given.params is None else given.params
        with expect(case.error_type, match=case.error_regex):
            optimizer = ours(info.optim_cls)(params, **given.kwargs)
            if case.error_on == OptimizerErrorEnum.STEP_ERROR:
                optimizer.step()


@pytest.mark.parametrize("cls", [info.optim_cls for info in INFOS])
class TestEachClass:
    def test_the_signature_and_the_groups_are_torchs(self, cls):
        own, theirs = (inspect.signature(c).parameters.values() for c in (ours(cls), cls))
        own, theirs = ([(p.name, p.kind, p.default) for p in x] for x in (own, theirs))
        assert own[: len(theirs)] == theirs
        params = leaves(torch.float32)
        assert (
            ours(cls)(params, max_grad_norm=1).state_dict()["param_groups"]
            == cls(params).state_dict()["param_groups"]
        )
        assert isinstance(ours(cls)(params), cls)

    @pytest.mark.parametrize("flag", ["foreach", "fused", "capturable"])
    def test_the_flags_that_pick_torchs_kernels_change_nothing(self, cls, flag):
        a = leaves(torch.float32)
        b = copy.deepcopy(a)
        options = {flag: True} if flag in inspect.signature(cls).parameters else {}
        step_both(ours(cls)(a, **options), cls(b), 1)
        assert_close(a, b)

    def test_a_differentiable_step_is_torchs(self, cls):
        def slope(cls):
            start = torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
            optimizer, calls = cls([p := start.clone()], 0.1, differentiable=True), []
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
            p.grad = start.sin()
            optimizer.step()
            return (
                torch.autograd.grad(p.square().sum(), start),
                calls,
                optimizer.state_dict()["state"],
            )

        assert_close(slope(cls), slope(ours(cls)))
        with pytest.raises(ValueError, match="funcopt.step"):
            ours(cls)(leaves(torch.float32), differentiable=True, max_grad_norm=1.0)

    def test_sparse_gradients_are_refused(self, cls):
        params = leaves(torch.float32)
        optimizer, before = ours(cls)(params, weight_decay=0.1), copy.deepcopy(params)
        for _ in range(2):  # at the first step, and at a later one
            params[0].grad = torch.ones(3, 5).to_sparse()
            with pytest.raises(RuntimeError, match="parameter 0 of group 0.*sparse=False"):
                optimizer.step()
            assert_close(params, before, rtol=0, atol=0)
            params[0].grad = torch.zeros(3, 5)
            optimizer.step()
            before = copy.deepcopy(params)

    @pytest.mark.parametrize("saver", ["ours", "torch"])
    def test_checkpoints_go_both_ways(self, cls, saver):
        options = {"momentum": 0.9} if "momentum" in inspect.signature(cls).parameters else {}
        a = leaves(torch.float64)
        b = copy.deepcopy(a)
        pair = ours(cls)(a, lr=0.1, **options), cls(b, lr=0.1, **options)
        for step in range(3):
            step_both(*pair, step)
        torch.save(pair[saver == "torch"].state_dict(), file := io.BytesIO())
        resumed = ours(cls)(a) if saver == "torch" else cls(b)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        pair = (resumed, pair[1]) if saver == "torch" else (pair[0], resumed)
        for step in range(3):
            step_both(*pair, step)
        # A load into torch's NAdam widens the float32 `mu_product`, which then rounds otherwise.
        widens = cls is torch.optim.NAdam and saver == "ours"
        assert_close(a, b, rtol=1e-7 if widens else 1e-11, atol=1e-12)
        assert_close(*(x.state_dict()["state"] for x in pair), check_dtype=not widens)
