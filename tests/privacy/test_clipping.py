"""`clipped_grad` on small losses that show one difficulty each."""

import copy
from collections import OrderedDict, UserDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcopt as fo
from funcopt.privacy import clipped_grad
from tests.support.privacy import MODES, check, flat, output_loss, randn, trainable
from tests.support.pure import spying

every_mode = pytest.mark.parametrize("mode", MODES)


def scaled(params, x):
    return (params["s"] * x).sum()


def language_model(params, batch):
    ids, strength = batch
    h = F.embedding(ids, params["table"]) * strength[:, None, None]
    h = F.linear(h, params["w"], params["b"]).tanh()
    logits = F.linear(h @ params["w"], params["table"])
    return (strength * F.cross_entropy(logits[0], ids[0].roll(1))).sum()


def language_problem(size=6):
    params = {"table": randn(20, 16) / 4, "w": randn(16, 16) / 4, "b": randn(16)}
    return params, (torch.randint(20, (size, 3)), randn(size).mul(2).exp())


@every_mode
def test_a_weight_used_twice(mode):
    def loss(params, x):
        return F.linear(F.linear(x, params), params).sum()

    grad, aux = clipped_grad(loss, mode=mode)(torch.ones(1, 1), torch.ones(1, 1))
    assert_close((aux.norms, grad), (tensor([2.0]), tensor([[1.0]])))


def test_tied_with_no_second_module():
    told = check(language_model, *language_problem(), MODES)
    assert "table: ghost (embedding and linear, used 2 times)" in told["auto"]


@every_mode
def test_broadcast_positions(mode):
    def loss(params, x):
        return (F.embedding(torch.arange(1), params) * x).sum()

    grad, aux = clipped_grad(loss, mode=mode)(torch.ones(1, 1), tensor([3.0, 4.0]))
    assert_close((aux.norms, grad), (tensor([3.0, 4.0]), tensor([[2.0]])))


@every_mode
def test_a_bare_parameter(mode):
    grads, aux = clipped_grad(scaled, mode=mode)({"s": tensor(1.0)}, tensor([3.0, 4.0]))
    assert_close((aux.norms, grads["s"]), (tensor([3.0, 4.0]), tensor(2.0)))


@every_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("length", "width"), [(2, 16), (2, 4096), (16, 64)])
def test_cancellation_never_exceeds_the_bound(mode, dtype, length, width):
    grad_fn = clipped_grad(lambda w, xg: (F.linear(xg[0], w) * xg[1]).sum(), mode=mode)
    largest = 0.0
    for spread in torch.logspace(-7, -1, 25):
        x = 1e3 * (torch.rand(1, 1, width) + spread * torch.randn(1, length, width))
        g = 1e3 * torch.randn(1, length // 2, 32)
        batch = (x.to(dtype), torch.cat([g, -g], 1).to(dtype))
        grad, _ = grad_fn(torch.zeros(32, width, dtype=dtype), batch)
        assert grad.dtype == torch.float32
        largest = max(largest, grad.double().norm().item())
    assert 0.99 < largest <= 1 + 1e-6


def test_a_long_float32_leaf_is_clipped_to_the_bound():
    x = torch.rand(1, 2**22)
    grads, _ = clipped_grad(scaled)({"s": torch.zeros(2**22)}, x)
    assert grads["s"].double().norm().item() == pytest.approx(1, abs=1e-6)


@every_mode
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_one_nan_example_adds_nothing(mode, poison):
    params, (ids, strength) = language_problem()
    grad_fn = clipped_grad(language_model, mode=mode)
    wanted, others = grad_fn(params, (ids[1:], strength[1:]))
    strength[0] = poison
    grads, aux = grad_fn(params, (ids, strength))
    assert_close((grads, aux.norms[1:]), (wanted, others.norms))
    assert not aux.norms[0].isfinite()


@every_mode
def test_freezing_mid_run(mode):
    a, b, x = tensor(1.0), tensor(1.0), torch.ones(1)
    grad_fn = clipped_grad(lambda p, x: (3 * p["a"] * x + 4 * p.get("b", b) * x).sum(), mode=mode)
    trees = [{"a": a, "b": b}, {"a": a}, {"a": a, "b": b}]
    assert [grad_fn(params, x)[1].norms.item() for params in trees] == [5, 3, 5]


@every_mode
def test_frozen_unused_and_integer_leaves(mode):
    params = OrderedDict(
        s=nn.Parameter(tensor(1.0)),
        frozen=nn.Parameter(tensor(2.0), requires_grad=False),
        unused=torch.ones(2),
        count=tensor(3),
        absent=None,
    )
    grad_fn = clipped_grad(lambda p, x: scaled(p, x) * p["frozen"] * p["count"], 10, mode)
    grads, aux = grad_fn(params, torch.ones(1))
    assert type(grads) is OrderedDict and list(grads) == list(params)
    assert grads["s"] == aux.norms == 6 and grads["unused"].tolist() == [0, 0]
    assert grads["frozen"] is grads["count"] is grads["absent"] is params["s"].grad is None
    assert "frozen: frozen" in grad_fn.explain() and "unused: unused" in grad_fn.explain()


@every_mode
def test_an_empty_batch_gives_zeros(mode):
    params, batch = language_problem(size=0)
    grads, aux = clipped_grad(language_model, mode=mode)(params, batch)
    assert_close(grads, {name: torch.zeros_like(p) for name, p in params.items()})
    assert aux.losses.shape == aux.norms.shape == (0,)


@pytest.mark.parametrize("mode", ["auto", "ghost", "vmap"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_removing_one_example_moves_the_sum_by_at_most_the_bound(mode, dtype):
    for seed in range(12):
        torch.manual_seed(seed)
        size, bound = 1 + seed % 5, 10 ** torch.empty(()).uniform_(-2, 1).item()
        params, (ids, strength) = language_problem(size)
        params, strength = {k: p.to(dtype) for k, p in params.items()}, strength.to(dtype)
        grad_fn = clipped_grad(language_model, bound, mode, microbatch_size=[None, 2][seed % 2])
        whole, aux = grad_fn(params, (ids, strength))
        for i in range(size):
            keep = torch.arange(size) != i
            moved = (flat(whole) - flat(grad_fn(params, (ids[keep], strength[keep]))[0])).norm()
            slack = bound * 100 * torch.finfo(dtype).eps
            assert 0.99 * min(bound, aux.norms[i]) - slack <= moved <= bound + slack


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: -g)


def transposed_without_grad(w):
    with torch.no_grad():
        return w.T.detach()


USES = {
    "matmul": lambda w, b, x, ids: x @ w + torch.matmul(x, w.T) + x[0].mm(w.t().permute(1, 0)),
    "addmm": lambda w, b, x, ids: torch.addmm(b, x[0], w) + b.addmm(x[0], w.mT, alpha=2),
    "no-op-transpose": lambda w, b, x, ids: x @ w.transpose(1, 1),
    "vector": lambda w, b, x, ids: F.linear(x[0, 0], weight=w, bias=b) + x[0, 1] @ b,
    "from-the-left": lambda w, b, x, ids: w @ x.mT,
    "by-itself": lambda w, b, x, ids: F.linear(x, F.linear(w, w)),
    "einsum-too": lambda w, b, x, ids: F.linear(x, w) * torch.einsum("btd,de->bte", x, w),
    "penalty-too": lambda w, b, x, ids: F.linear(x, w, b) + w.square().sum() + b.sum(),
    "sliced": lambda w, b, x, ids: F.linear(x, w[2:], b[2:]),
    "made-bias": lambda w, b, x, ids: F.linear(x, w, b.exp()),
    "detached": lambda w, b, x, ids: F.linear(F.linear(x, w.detach(), b), w, b.detach()),
    "no-grad-view": lambda w, b, x, ids: F.linear(x @ transposed_without_grad(w), w),
    "no-grad-call": lambda w, b, x, ids: F.linear(torch.no_grad()(F.linear)(x, w, b), w),
    "own-backward": lambda w, b, x, ids: F.linear(x, Reversed.apply(w)) * F.linear(x, w).cos(),
    "dropped-output": lambda w, b, x, ids: (F.linear(x, w), F.linear(x[:, 0], w))[1],
    "in-place": lambda w, b, x, ids: F.linear(x.mul_(2), w, b).relu_().mul(2).add_(1),
    "shared-input": lambda w, b, x, ids: F.linear(torch.ones(8).double(), w) * x,
    "own-vmap": lambda w, b, x, ids: torch.vmap(lambda row: F.linear(row, w, b))(x[0]),
    "two-lookups": lambda w, b, x, ids: F.embedding(ids, w) * F.embedding(ids.int() // 2, w),
    "indexed": lambda w, b, x, ids: w[ids - 4] * F.linear(w[ids], w) + b[ids][..., None],
    "one-lookup": lambda w, b, x, ids: F.embedding(ids[0, 0], w) * x,
    "padding-row": lambda w, b, x, ids: F.embedding(ids % 2, w, padding_idx=-7) * x,
    "raw-lookup": lambda w, b, x, ids: torch.embedding(w, ids % 2, 1) * torch.embedding(w, ids),
    "asks-for-grad": lambda w, b, x, ids: (x @ w) * (w.requires_grad + 2 * x.requires_grad),
    "sparse": lambda w, b, x, ids: F.embedding(ids, w, sparse=True) * x,
    "made-table": lambda w, b, x, ids: F.embedding(ids % 2, w * 2, padding_idx=0) * x,
    "own-vmap-lookup": lambda w, b, x, ids: torch.vmap(lambda i: F.embedding(i, w, 1))(ids % 2),
    "attention-3d": lambda w, b, x, ids: F.scaled_dot_product_attention(x @ w, x, x, b[:3, None].T),
    "attention-2d": lambda w, b, x, ids: F.scaled_dot_product_attention(x[0], w, w, scale=0.1),
}


@pytest.mark.parametrize("name", USES)
def test_any_use_of_a_weight_is_exact(name):
    def loss(params, batch):
        return USES[name](params["w"], params["b"], *batch).sin().sum()

    params = {"w": randn(8, 8).T / 3, "b": randn(8)}
    batch = (randn(4, 3, 8), torch.randint(8, (4, 3)))
    before = copy.deepcopy((params, batch))
    told = check(loss, params, batch, MODES)
    assert "loop" not in told["auto"]
    assert_close((params, batch), before, rtol=0, atol=0)


def test_complex_leaves():
    params, batch = {"w": torch.complex(randn(3, 4), randn(3, 4))}, torch.complex(*randn(2, 5, 4))
    check(lambda p, x: F.linear(x, p["w"]).abs().sum(), params, batch, MODES)


def input_gradient(w, x):
    return torch.autograd.grad(F.linear(x.requires_grad_(), w).sin().sum(), x, create_graph=True)[0]


def hooked(y):
    if y.requires_grad:
        y.register_hook(lambda g: 2 * g)
    return y


UNBATCHABLE = {
    "hook": lambda w, x: hooked(F.linear(x, w)),
    "scratch": lambda w, x: torch.DoubleTensor(1, 4).zero_().add_(F.linear(x, w)),
    "if": lambda w, x: F.linear(x, w) if x.sum() > 0 else F.linear(x.cos(), w.T),
    "item": lambda w, x: F.linear(x, w) * x.max().item(),
    "numpy": lambda w, x: F.linear(torch.from_numpy(x.numpy().cumsum(1)), w),
    "selection": lambda w, x: F.linear(x, w)[x > x.min()],
    "frequencies": lambda w, x: F.embedding((x > 0).long(), w, scale_grad_by_freq=True),
    "inner-gradient": input_gradient,
    "checkpoint": lambda w, x: checkpoint(lambda x: F.linear(x, w).tanh(), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", UNBATCHABLE)
def test_what_cannot_be_batched_falls_back_to_the_loop(name):
    def loss(params, x):
        return UNBATCHABLE[name](params["w"], x).sin().sum()

    params, batch = {"w": randn(4, 4)}, randn(6, 4)
    told = check(loss, params, batch, ["auto"])["auto"]
    assert "loop ran over single examples, because" in told and "w: loop" in told
    assert name != "if" or "data-dependent control flow" in told
    with pytest.raises(RuntimeError, match='cannot batch this loss.*Use mode="auto"'):
        clipped_grad(loss, mode="ghost")(params, batch)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return self[1](checkpoint(self[0], x.requires_grad_(), use_reentrant=self.reentrant))


@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_a_checkpointed_module_is_exact_or_refused(mode):
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model, x = Checkpointed(block, nn.Linear(4, 2)).double(), randn(3, 4)
    block[0].bias.requires_grad_(False)
    grad_fn, params = clipped_grad(output_loss(model), mode=mode), trainable(model)
    assert_close(grad_fn(params, x), clipped_grad(output_loss(nn.Sequential(*model)))(params, x))
    with pytest.raises(ValueError, match="model's own weights.*donate=True"):
        grad_fn({name: p + 1 for name, p in params.items()}, x)
    model.reentrant = True
    with pytest.raises(ValueError, match="use_reentrant=False"):
        grad_fn(params, x)


@every_mode
def test_a_branch_may_give_a_constant_loss(mode):
    grad_fn = clipped_grad(lambda p, n: scaled(p, n) if n > 0 else torch.zeros(()), mode=mode)
    assert grad_fn({"s": tensor(1.0)}, tensor([0, 0]))[0] == {"s": 0}


@pytest.mark.parametrize(("most", "wanted"), [(3, "passes: 3."), (9, "single examples")])
def test_branches_on_integers_run_in_groups(most, wanted):
    def loss(params, batch):
        x, n = batch
        while n > 0:
            x, n = F.linear(x, params["w"]).sin(), n - 1
        return x.sum()

    batch = (randn(9, 4), torch.arange(9) % most + 1)
    assert wanted in check(loss, {"w": randn(4, 4)}, batch, ["auto"])["auto"]


@pytest.mark.parametrize("coin", [lambda: torch.rand(()) < 0.5, lambda: torch.randint(2, ()) > 0])
def test_a_random_branch_is_not_regrouped(coin):
    grad_fn = clipped_grad(lambda p, x: scaled(p, x) * (2 if coin() else 1))
    grad_fn({"s": tensor(1.0)}, torch.ones(2))
    assert "single examples" in grad_fn.explain()


@every_mode
def test_dropout_differs_by_example_and_is_the_same_in_norm_and_sum(mode):
    grad_fn = clipped_grad(lambda w, x: F.dropout(F.linear(x, w)).sum(), mode=mode)
    grad, aux = grad_fn(torch.ones(64, 8), torch.eye(8))  # Example i reaches column i alone.
    assert_close(grad.norm(dim=0), torch.ones(8))
    assert_close(aux.norms, 2 * (grad != 0).sum(0).sqrt())
    assert len(grad.ne(0).T.unique(dim=0)) == 8


@every_mode
@pytest.mark.parametrize("where", ["around", "inside"])
def test_autocast(mode, where):
    layers = [nn.Conv1d(3, 8, 2), nn.Linear(15, 32), nn.LayerNorm(32), nn.Linear(32, 32)]
    model, x, seen = nn.Sequential(*layers), torch.randn(5, 3, 16), set()
    model.register_forward_hook(lambda module, args, y: seen.add(y.dtype))

    def loss(params, x):
        return functional_call(model, params, x).float().square().sum()

    wanted, exact = clipped_grad(loss, mode="loop")(trainable(model), x)
    seen.clear()
    autocast = torch.autocast("cpu", torch.bfloat16)
    grad_fn = clipped_grad(autocast(loss) if where == "inside" else loss, mode=mode)
    run = autocast(grad_fn) if where == "around" else grad_fn
    grads, aux = run(trainable(model), x)
    assert seen == {torch.bfloat16} and ("loop" in grad_fn.explain()) == (mode == "loop")
    assert_close(aux.norms, exact.norms, rtol=0.03, atol=0)
    assert (flat(grads) - flat(wanted)).norm() < 0.03 * flat(wanted).norm()
    assert 0.999 < flat(run(trainable(model), x[:1])[0]).double().norm() <= 1 + 1e-6


@every_mode
@pytest.mark.parametrize("microbatch_size", [None, 1, 4])
def test_mask_and_microbatches(mode, microbatch_size):
    params, (ids, strength) = language_problem()
    mask = tensor([True, False, True, True, False, True])
    wanted, kept = clipped_grad(language_model, mode="loop")(params, (ids[mask], strength[mask]))
    strength[1] = float("nan")
    grad_fn = clipped_grad(language_model, 1.0, mode, microbatch_size)
    grads, aux = grad_fn(params, (ids, strength), mask=mask)
    assert_close((grads, aux.norms[mask], aux.losses[mask]), (wanted, kept.norms, kept.losses))
    assert aux.norms[~mask].tolist() == aux.losses[~mask].tolist() == [0, 0]


def test_batches_and_params_are_any_tree():
    Pair = namedtuple("Pair", "x y")

    def loss(params, batch):
        assert batch["pair"].x.shape == (1, 2) and batch["none"] is None
        return (params[0]["s"] * batch["pair"].x * batch["pair"].y[0]).sum()

    batch = UserDict(pair=Pair(torch.ones(3, 2), [torch.ones(3)]), none=None)
    assert clipped_grad(loss)([{"s": tensor(1.0)}], batch)[0] == [{"s": 3}]


def test_each_call_is_one_forward_and_one_backward_pass_at_any_batch_size():
    calls = []

    class Counted(Reversed):
        backward = staticmethod(lambda ctx, g: calls.append("backward") or g)

    def loss(w, x):
        calls.append("forward")
        return Counted.apply(F.linear(x, w)).sum()

    grad_fn = clipped_grad(loss, mode="ghost")
    for size in (5, 9, 1, 7):
        grad_fn(torch.ones(3, 4), torch.ones(size, 4))
    assert calls == ["forward", "backward"] * 4


def test_ghost_mode_never_holds_a_gradient_for_each_example():
    params, batch = (
        {"table": randn(200, 64), "w": randn(64, 64), "b": randn(64)},
        language_problem(32)[1],
    )

    def largest_allocation(mode):
        with torch.profiler.profile(profile_memory=True) as profile:
            clipped_grad(language_model, mode=mode)(params, batch)
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation("ghost") < 32 * params["w"].nbytes / 4
    assert largest_allocation("vmap") >= 32 * params["table"].nbytes


def test_nothing_goes_stale_between_calls():
    model, factor = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0)), 1.0
    grad_fn = clipped_grad(lambda p, x: factor * functional_call(model, p, x).sum())
    params, x = trainable(model), torch.zeros(1, 2)
    assert grad_fn(params, x)[1].norms == 0
    model.eval()
    assert_close(grad_fn(params, x)[1].norms, tensor([2**0.5]))
    factor = 3.0
    with torch.no_grad():
        assert_close(grad_fn(params, x)[1].norms, tensor([3 * 2**0.5]))


def test_results_have_no_history_and_the_model_is_untouched():
    model = nn.Linear(3, 2)
    before = copy.deepcopy(model.state_dict())
    grads, aux = clipped_grad(output_loss(model), tensor(0.5))(trainable(model), torch.ones(2, 3))
    assert not any(x.requires_grad for x in (*grads.values(), *aux))
    assert type(model.weight) is nn.Parameter and model.weight.grad is None
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1}, {"weight": torch.arange(1.0, 4).double()}]
)
def test_cross_entropy(options, reduction):
    def loss(params, batch):
        logits, labels = batch[0][0] @ params["w"], batch[1][0]
        each = F.cross_entropy(logits, labels, ignore_index=1, reduction=reduction, **options)
        return each.square().sum()

    labels = torch.tensor([[0, 1, 2], [2, 2, 0], [1, 1, 0]])
    check(loss, {"w": randn(4, 3)}, (randn(3, 3, 4), labels))


@every_mode
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_within_the_loss_runs_where_the_watch_can_see_it(mode, fused):
    tx, w, x = fo.sgd(0.5), randn(5000), randn(3, 5000)
    step = fo.fuse(tx) if fused else lambda *trees: fo.step(tx, *trees)

    def adapted(w, x):
        return (step(w, w - x[0], tx.init(w))[0] * x[0]).sum()

    with spying() as seen:
        grad, aux = clipped_grad(adapted, mode=mode)(w, x)
    assert seen.refused and not seen.finished
    assert_close((aux.norms, grad), (x.norm(dim=1) / 2, F.normalize(x).sum(0)))
