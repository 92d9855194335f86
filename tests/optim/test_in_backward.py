"""`in_backward=True` takes the ordinary step, or refuses."""

import copy
import gc
import random
import weakref

import optree
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcopt as fo
from funcopt._engine.runtime import runner
from funcopt.optim import _in_backward
from funcopt.optim._in_backward import check_per_leaf
from tests.registry import entries
from tests.support import ranks
from tests.support.models import assert_same_weights, loss_at, mlp, train

KINDS = {
    "drop-in": lambda m, **x: fo.optim.AdamW(m.parameters(), 0.05, **x),
    "chain": lambda m, **x: fo.Optimizer(m, fo.adamw(0.05, mask=~fo.match("*.bias")), **x),
    "eager": lambda m, **x: fo.Optimizer(m, fo.adamw(0.05), fused=False, **x),
    "factory": lambda m, **x: fo.Optimizer(
        [{"params": [p]} for p in m.parameters()],
        fo.adamw,
        lr=0.05,
        before=fo.clip_by_block_rms(0.1),
        **x,
    ),
}
EACH_KIND = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@pytest.fixture
def bucket(monkeypatch):
    """Sets the elements in a bucket."""
    return lambda size: monkeypatch.setattr(_in_backward, "BUCKET", size)


@pytest.fixture
def traces(monkeypatch):
    seen, record = [], runner.record
    monkeypatch.setattr(runner, "record", lambda *args: seen.append(1) or record(*args))
    return seen


def deep(layers):
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Linear(3, 3) for _ in range(layers)]).double()


def is_admitted(entry):
    try:
        check_per_leaf(entry.make())
    except ValueError:
        return False
    return entry.extras is None


@pytest.mark.parametrize("entry", list(filter(is_admitted, entries())), ids=str)
def test_every_admitted_stage_takes_its_ordinary_steps(entry, bucket):
    results = []
    for in_backward, size in ((False, 1), (True, 1), (True, 2**20)):
        bucket(size)
        params = {k: nn.Parameter(x) for k, x in entry.params(torch.float64).items()}
        optimizer = fo.Optimizer(params, entry.make(), fused=False, in_backward=in_backward)
        for i in range(3):
            grads = entry.grads({k: p.detach() for k, p in params.items()}, i)
            optimizer.zero_grad()
            torch.autograd.backward(list(params.values()), list(grads.values()))
            optimizer.step()
        results.append((params, fo.state_dict(optimizer.chain_state)))
    assert_close(results[1:], results[:1] * 2, rtol=1e-12, atol=1e-12, equal_nan=True)


@EACH_KIND
def test_a_scheduled_run_resumes_and_equals_its_twin(make):
    models = mlp(), mlp()
    for model, in_backward in zip(models, (False, True)):
        first = make(model, in_backward=in_backward)
        train(model, first, range(3), torch.optim.lr_scheduler.ExponentialLR(first, 0.5))
        second = make(model, in_backward=in_backward)  # which takes the hooks over
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        train(model, second, range(3, 6))
    assert_same_weights(*models)
    assert "4 parameters step in backward" in second.explain()
    copied, twin = copy.deepcopy((model, second))
    train(copied, twin, range(6, 8))
    train(model, second, range(6, 8))
    assert_same_weights(copied, model)


@pytest.mark.full(kind="factory")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unused", [False, True])
def test_few_gradients_are_held_at_a_time(kind, unused, bucket):
    bucket(24)
    model, seen, held = deep(12), [], []

    def note(p):
        seen.append(weakref.ref(p.grad))
        held.append(sum(x().numel() for x in seen if x() is not None))

    for layer in model:
        layer.weight.register_post_accumulate_grad_hook(note)
        layer.bias.register_post_accumulate_grad_hook(note)
        if unused:  # so that no bucket is ever complete
            layer.spare = nn.Parameter(torch.zeros(4, dtype=torch.float64))
    optimizer = KINDS[kind](model, in_backward=True)
    for step in range(2):
        loss_at(model, step).backward()
        assert all(x() is None for x in seen)
        assert [p.numel() for p in model.parameters() if p.grad is not None] == [3]
        optimizer.step()
        assert all(p.grad is None for p in model.parameters())
    assert 9 < max(held) <= (2 * 24 + 9 if unused else 24)


def run_experts(model, optimizer, steps):
    for step in steps:
        chosen = random.Random(step).sample(list(model), 3)
        loss_at(nn.Sequential(*chosen), step).backward()
        optimizer.step()
        optimizer.zero_grad()


ON_EXPERTS = KINDS | {
    "muon": lambda m, **x: fo.Optimizer(m, fo.contrib.muon, lr=0.05, **x),
    "average": lambda m, **x: fo.Optimizer(
        m, fo.chain(fo.lamb(0.05), fo.average_weights(0.9)), **x
    ),
}


@pytest.mark.slow
@pytest.mark.full(kind="factory")
@pytest.mark.full(kind="chain")
@pytest.mark.full(kind="eager")
@pytest.mark.full(kind="average")
@pytest.mark.parametrize("kind", ON_EXPERTS)
def test_gradients_that_come_and_go(kind, traces):
    make = ON_EXPERTS[kind]
    run_experts(twin := deep(8), ordinary := make(twin), range(12))
    run_experts(model := deep(8), optimizer := make(model, in_backward=True), range(12))
    assert_same_weights(model, twin, 1e-9)
    assert_close(optimizer.state_dict()["state"], ordinary.state_dict()["state"])
    resumed = make(other := copy.deepcopy(model), in_backward=True)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_experts(model, optimizer, range(12, 20))
    run_experts(other, resumed, range(12, 20))
    assert_same_weights(model, other, 0)
    traces.clear()
    run_experts(model, optimizer, range(20, 40))
    assert not traces


@pytest.mark.slow
@pytest.mark.full(kind="chain")
@pytest.mark.full(kind="factory")
@pytest.mark.parametrize("kind", ["drop-in", "chain", "factory"])
def test_the_traces_of_a_first_step_are_bounded(kind, traces, bucket, monkeypatch):
    train(model := deep(20), KINDS[kind](model, in_backward=True), [0])
    assert len(traces) == 2  # the bucket, and the closing step
    bucket(1), monkeypatch.setattr(_in_backward, "_MOST_BUCKETS", 4), traces.clear()
    train(model, KINDS[kind](model, in_backward=True), [0])
    assert 4 <= len(traces) <= 6


def clip_data(params):
    for p in params:
        if p.grad is not None:
            p.grad.data.clamp_(-1, 1)


def replace_grads(params):
    for p in params:
        p.grad = None if p.grad is None else p.grad.clamp(-1, 1)


CLIPS = {
    "norm": lambda params: nn.utils.clip_grad_norm_(params, 1e6),
    "value": lambda params: nn.utils.clip_grad_value_(params, 1e3),
    "data": clip_data,
    "new tensors": replace_grads,
}


@EACH_KIND
@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_a_clip_after_backward_is_refused(make, clip):
    train(twin := mlp(), make(twin), range(3))
    optimizer = make(model := mlp(), in_backward=True)
    for step in range(2):
        loss_at(model, step).backward()
        clip(model.parameters())
        with pytest.raises(RuntimeError, match="clip_grad_norm_.*clip_by_block_rms"):
            optimizer.step()
        optimizer.step()
    train(model, optimizer, [2])
    assert_same_weights(model, twin)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_norm_may_be_read(dtype):
    p = torch.zeros(1000, dtype=dtype, requires_grad=True)
    optimizer = fo.optim.SGD([p], 1.0, in_backward=True)
    p.sum().backward()
    assert nn.utils.clip_grad_norm_([p], float("inf")).isfinite()
    optimizer.step()
    assert (p == -1).all()


@pytest.mark.parametrize("newer", [None, fo.optim.SGD])
def test_no_other_optimizer_inherits_the_stand_in(newer):
    p = torch.zeros(2, requires_grad=True)
    optimizers = [fo.optim.SGD([p], 1.0, in_backward=True)]
    p.sum().backward()
    optimizers = [*optimizers, newer([p], 1.0)] if newer else []
    gc.collect()
    assert p.grad is None


@EACH_KIND
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("gain", [1.0, 1e30, 1e38])
def test_a_grad_scaler_is_refused_before_an_overflow_is_written(make, unscales, gain, bucket):
    bucket(8)
    optimizer = make(model := mlp(torch.float32), in_backward=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_at(model, 0) + gain * model[0].weight.sum()).backward()
    if unscales:
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="GradScaler.*bfloat16"):
        scaler.step(optimizer)
    optimizer.step()
    train(model, optimizer, [1])
    held = [*model.parameters(), *optree.tree_leaves(optimizer.state_dict()["state"])]
    assert all(x.isfinite().all() for x in held if isinstance(x, torch.Tensor))


@EACH_KIND
def test_with_no_scaler_an_overflow_is_stepped_on_as_ever(make):
    models = mlp(), mlp()
    for model, in_backward in zip(models, (False, True)):
        optimizer = make(model, in_backward=in_backward)
        (loss_at(model, 0) + torch.inf * model[0].bias.sum()).backward()
        optimizer.step()
    assert_close(models[0].state_dict(), models[1].state_dict(), equal_nan=True)
    assert models[1][0].bias.isnan().all()


@EACH_KIND
def test_step_goes_on_from_a_backward_that_failed(make):
    models = mlp(), mlp()
    for model, in_backward in zip(models, (False, True)):
        optimizer = make(model, in_backward=in_backward)
        hidden = model[:2](torch.ones(3, dtype=torch.float64))
        hidden.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model[2](hidden).sum().backward()
        optimizer.step()
        train(model, optimizer, [1])
    assert_same_weights(*models)


@pytest.mark.torch_version
@EACH_KIND
def test_a_cast_that_swaps_tensors(make, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    models = mlp(torch.float32), mlp(torch.float32)
    for model, in_backward in zip(models, (False, True)):
        train(model, optimizer := make(model, in_backward=in_backward), range(2))
        train(model.double(), optimizer, range(2, 4))
        optimizer.zero_grad()
        loss_at(model, 4).backward()
        assert (model[0].weight.grad is None) == in_backward
        optimizer.step()
    assert_same_weights(*models, 1e-6)


@pytest.mark.slow
@pytest.mark.torch_version
@pytest.mark.full(kind="chain")
@pytest.mark.full(kind="eager")
@pytest.mark.full(kind="factory")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_torch_compile_round_backward_and_step(kind, compiled_autograd):
    make = KINDS[kind]
    train(twin := mlp(), make(twin), [0] * 3)
    optimizer = make(model := mlp(), in_backward=True)
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def iteration():
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        compiled = torch.compile(iteration, backend="aot_eager")
        for _ in range(3):
            compiled()
    assert_same_weights(model, twin)
    assert "4 parameters step in backward" in optimizer.explain()


@pytest.mark.slow
@pytest.mark.full(kind="chain")
@pytest.mark.parametrize("kind", ["drop-in", "chain"])
def test_the_trainers_clip_is_refused(kind, tmp_path):
    from transformers import Trainer, TrainingArguments

    class Task(nn.Sequential):
        def forward(self, step):
            return {"loss": loss_at(self[0], int(step))}

    def run(in_backward, **settings):
        arguments = TrainingArguments(
            tmp_path, 1, max_steps=3, use_cpu=True, report_to="none", save_strategy="no", **settings
        )
        optimizers = KINDS[kind](model := Task(mlp()), in_backward=in_backward), None
        rows = [{"step": i} for i in range(3)]
        Trainer(model, arguments, train_dataset=rows, optimizers=optimizers).train()
        return model

    with pytest.raises(RuntimeError, match="max_grad_norm=0"):
        run(True)
    assert_same_weights(run(True, max_grad_norm=0), run(False, max_grad_norm=0))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
@pytest.mark.full(kind="drop-in")
@pytest.mark.parametrize("kind", ["drop-in", "chain"])
def test_lightnings_clips_and_scaler_are_refused(kind):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Task(lightning.LightningModule):
        def training_step(self, step):
            return loss_at(self.model, int(step))

        def configure_optimizers(self):
            return KINDS[kind](self, in_backward=True)

    def run(**settings):
        task, off = Task(), ("logger", "enable_checkpointing", "enable_progress_bar")
        task.model = mlp(torch.float32)
        settings |= dict.fromkeys(off, False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **settings)
        trainer.fit(task, torch.utils.data.DataLoader(range(3)))
        return task.model

    train(twin := mlp(torch.float32), KINDS[kind](twin), range(3))
    assert_same_weights(run(), twin, 1e-6)
    for algorithm in ("norm", "value"):
        with pytest.raises(RuntimeError, match="clip_grad_norm_"):
            run(gradient_clip_val=0.5, gradient_clip_algorithm=algorithm)
    with pytest.raises(RuntimeError, match="GradScaler"):
        run(plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**40)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shared, self.late, self.unused = (nn.Linear(3, 3).double() for _ in range(3))
        self.late.requires_grad_(False)

    def forward(self, x):
        for layer in (self.shared, self.late, self.shared):
            x = checkpoint(layer, x, use_reentrant=False).tanh()
        return x


@pytest.mark.parametrize("kind", ["drop-in", "factory"])
def test_tied_checkpointed_unused_and_late_parameters(kind):
    models = Tied(), Tied()
    for model, in_backward in zip(models, (False, True)):
        train(model, optimizer := KINDS[kind](model, in_backward=in_backward), range(2))
        model.late.requires_grad_(True)
        train(model, optimizer, range(2, 5))
    assert_same_weights(*models)


@pytest.mark.slow
def test_compact_state_and_stochastic_rounding_draw_the_same():
    def tx():
        return fo.chain(fo.compact(fo.adam(1e-3), 4, min_size=8), fo.round_stochastically(0))

    for make in (
        lambda m, **x: fo.Optimizer(m, tx(), **x),
        lambda m, **x: fo.optim.Adam(m.parameters(), state_bits=8, rounding="stochastic", **x),
    ):
        first = nn.Sequential(nn.Linear(3, 128), nn.Linear(128, 40)).bfloat16()
        models = first, copy.deepcopy(first)
        for model, in_backward in zip(models, (False, True)):
            train(model, make(model, in_backward=in_backward), range(4))
        assert_same_weights(*models, 0)


@EACH_KIND
def test_a_second_backward_is_refused_and_changes_nothing(make):
    train(twin := mlp(), make(twin), range(2))
    optimizer = make(model := mlp(), in_backward=True)
    loss_at(model, 0).backward()
    with pytest.raises(RuntimeError, match="second gradient.*drop `in_backward`"):
        loss_at(model, 7).backward()
    with pytest.raises(RuntimeError, match=r"Call optimizer.step\(\) first"):
        optimizer.state_dict()
    optimizer.step()
    train(model, optimizer, [1])
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [("drop-in", "lr", 1), ("drop-in", "betas", (0.5, 0.5)), ("eager", "lr", torch.tensor(0.5))],
)
def test_an_option_that_comes_too_late_is_refused(kind, option, value):
    train(twin := mlp(), ordinary := KINDS[kind](twin), [0])
    optimizer = KINDS[kind](model := mlp(), in_backward=True)
    loss_at(model, 0).backward()
    optimizer.param_groups[0][option] = ordinary.param_groups[0][option] = value
    with pytest.raises(RuntimeError, match=rf"\[0\]\['{option}'\].*Set it before backward"):
        optimizer.step()
    optimizer.step()
    train(model, optimizer, [1]), train(twin, ordinary, [1])
    assert_same_weights(model, twin)


def test_the_hooks_go_with_the_optimizer():
    KINDS["chain"](model := mlp(), in_backward=True)
    gc.collect()
    loss_at(model, 0).backward()
    assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (
            lambda m, **x: fo.Optimizer(m, fo.adam(0.1), before=fo.clip_by_global_norm(1.0), **x),
            "clip_by_global_norm",
        ),
        (lambda m, **x: fo.Optimizer(m, fo.contrib.prodigy, **x), "rodigy"),
        (lambda m, **x: fo.Optimizer(m, fo.accumulate(fo.adam(0.1), 2), **x), "accumulate"),
        (lambda m, **x: fo.optim.SGD(m.parameters(), max_grad_norm=1.0, **x), "max_grad_norm"),
    ],
)
def test_a_chain_that_needs_all_gradients_is_refused(make, name):
    with pytest.raises(ValueError, match=f"{name}.*clip_by_block_rms"):
        make(mlp(), in_backward=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["drop-in", "chain"])
@ranks.on(2)
def test_fsdp2_works_and_ddp_is_refused(kind):
    train(twin := mlp(), KINDS[kind](twin), range(3))
    model = mlp()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=ranks.mesh())
    train(model, optimizer := KINDS[kind](model, in_backward=True), range(3))
    assert "4 parameters step in backward" in optimizer.explain()
    assert_close([p.full_tensor() for p in model.parameters()], list(twin.parameters()))
    with pytest.raises(RuntimeError, match="DDP.*fully_shard"):
        KINDS[kind](nn.parallel.DistributedDataParallel(mlp()), in_backward=True)


@pytest.mark.full(kind="chain")
@pytest.mark.full(kind="factory")
@pytest.mark.parametrize("kind", ["drop-in", "chain", "factory"])
@ranks.on(2)
def test_fsdp2_with_a_cast_a_clip_and_an_overflow(kind):
    train(twin := mlp(torch.float32).double(), KINDS[kind](twin), range(5))
    model = mlp(torch.float32)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=ranks.mesh())
    optimizer, scaler = KINDS[kind](model, in_backward=True), torch.amp.GradScaler("cpu")
    train(model.to(torch.float64), optimizer, range(2))
    train(model.to("cpu"), optimizer, range(2, 4))
    loss_at(model, 4).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    with pytest.raises(RuntimeError, match="clip_grad_norm_"):
        optimizer.step()
    optimizer.step()
    found = [p.full_tensor() for p in model.parameters()]
    assert_close(found, list(twin.parameters()), rtol=0, atol=1e-6)

    optimizer = KINDS[kind](model, in_backward=True)
    scaler.scale(loss_at(model, 5) * torch.inf).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    assert all(p.full_tensor().isfinite().all() for p in model.parameters())


@EACH_KIND
def test_a_load_frees_the_old_state(make):
    train(model := mlp(), optimizer := make(model, in_backward=True), [0])
    old = [weakref.ref(x) for x in optimizer.state[model[0].weight].values() if x.ndim]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    gc.collect()
    assert old and all(x() is None for x in old)


@EACH_KIND
def test_a_layer_is_unfrozen_between_backward_and_step(make):
    models = mlp(), mlp()
    for model, in_backward in zip(models, (False, True)):
        model[0].requires_grad_(False)
        optimizer = make(model, in_backward=in_backward)
        loss_at(model, 0).backward()
        model[0].requires_grad_(True)
        optimizer.step()
        train(model, optimizer, [1, 2])
    assert_same_weights(*models)


@EACH_KIND
def test_gradients_of_another_dtype(make):
    models = mlp(torch.float32), mlp(torch.float32)
    for model, in_backward in zip(models, (False, True)):
        for p in model.parameters():
            p.grad_dtype = torch.bfloat16
        train(model, make(model, in_backward=in_backward), range(2))
    assert_same_weights(*models, 1e-6)


def test_a_complex_parameter_is_stepped_once():
    found = []
    for in_backward in (False, True):
        params = [torch.full((2,), x, requires_grad=True) for x in (1.0, 1 + 2j)]
        optimizer = fo.optim.AdamW(params, 0.1, in_backward=in_backward)
        for _ in range(3):
            sum(p.abs().square().sum() for p in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(params)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("make", [fo.optim.SGD, lambda p, lr: fo.Optimizer(p, fo.sgd, lr=lr)])
def test_a_newer_optimizer_takes_the_parameters_over(make):
    p = torch.ones(2, requires_grad=True)
    older, newer = fo.optim.SGD([p], 1.0, in_backward=True), make([p], 0.25)
    p.sum().backward()
    newer.step()
    assert p.tolist() == [0.75, 0.75] and not older.state
