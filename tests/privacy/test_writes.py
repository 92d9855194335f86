"""A loss that changes a shared tensor is refused and undone, and one that only seems to is not."""

import copy
import functools
import io
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.func import functional_call
from torch.testing import assert_close

from funcopt.privacy import clipped_grad
from tests.support.privacy import (
    MODES,
    SMALL,
    Layer,
    Untouched,
    check,
    example_gradients,
    flat,
    next_token_loss,
    output_loss,
    refused,
    rows,
    tokens,
    trainable,
)

pytestmark = pytest.mark.filterwarnings("ignore")
every_mode = pytest.mark.parametrize("mode", MODES)


@torch.library.custom_op("funcopt_tests::declared", mutates_args=["to"])
def declared(to: torch.Tensor, x: torch.Tensor) -> None:
    to.add_(x)


@torch.library.custom_op("funcopt_tests::undeclared", mutates_args=[])
def undeclared(to: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    to.numpy()[:] = x.numpy()
    return x.clone()


SCRIPTED = torch.jit.CompilationUnit("def add_to(to: Tensor, x: Tensor):\n    to.add_(x)\n")


class Remembers(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda y, write: y.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: setattr(ctx, "write", inputs[1]))
    backward = staticmethod(lambda ctx, g: (ctx.write(g), (g, None))[1])


def once(write):
    def act(m, x):
        if not m.ready:
            m.ready = True
            write(m, x)

    return act


def observer(m, x):
    on, zero = torch.ones(1).long(), torch.zeros(1).int()
    low, high = m.mean[:1], m.mean[1:2]
    torch.fused_moving_avg_obs_fake_quant(x, on, on, low, high, torch.ones(1), zero, 0.5, 0, 255, 0)


WRITES = {
    "method": ("mean", lambda m, x: m.mean.add_(x)),
    "constant": ("mean", lambda m, x: m.mean.add_(1)),
    "view": ("mean", lambda m, x: m.mean.view(2, 2).T[0].copy_(x[:2]).sum()),
    "data": ("mean", lambda m, x: m.mean.data.add_(x)),
    "detach": ("mean", lambda m, x: m.mean.detach().add_(x)),
    "inplace-flag": ("frozen", lambda m, x: F.silu(m.frozen, inplace=True)),
    "inplace-by-position": ("frozen", lambda m, x: F.dropout(m.frozen, 0.5, True, True)),
    "out": ("mean", lambda m, x: torch.add(x, 1, out=m.mean)),
    "out-resizes": ("mean", lambda m, x: torch.cat([x, x], out=m.mean).resize_(4).sum()),
    "foreach": ("mean", lambda m, x: torch._foreach_add_([m.mean], [x])),
    "resize": ("frozen", lambda m, x: m.frozen.resize_(40)[:4].copy_(x)),
    "reshape": ("frozen", lambda m, x: m.frozen.unsqueeze_(0)),
    "set": ("mean", lambda m, x: m.mean.set_(x.clone())),
    "set-data": ("mean", lambda m, x: setattr(m.mean, "data", x + 1)),
    "set-data-then-write": (
        "mean",
        lambda m, x: (setattr(m.mean, "data", m.mean.clone()), m.mean.add_(x)),
    ),
    "storage": ("mean", lambda m, x: m.mean.untyped_storage().fill_(1)),
    "numpy": ("mean", lambda m, x: m.mean.numpy().__iadd__(x.numpy())),
    "from-numpy": ("mean", lambda m, x: torch.from_numpy(m.mean.numpy()).add_(x)),
    "dlpack": ("mean", lambda m, x: torch.from_dlpack(m.mean).add_(x)),
    "sparse": ("sparse", lambda m, x: m.sparse.mul_(x[0].item()).sum()),
    "sparse-values": ("", lambda m, x: m.sparse.values().add_(x)),
    "weight": ("weight", lambda m, x: m.weight.detach().add_(x)),
    "weight-data": ("weight", lambda m, x: setattr(m.weight, "data", m.weight + x)),
    "statistics": (
        "mean",
        lambda m, x: torch.batch_norm_update_stats(x.expand(2, 4), m.mean, m.plain, 0.5),
    ),
    "observer": ("mean", observer),
    "custom-op": ("mean", lambda m, x: declared(m.mean, x)),
    "custom-op-undeclared": ("mean", lambda m, x: undeclared(m.mean, x)),
    "scripted": ("mean", lambda m, x: SCRIPTED.add_to(m.mean, x)),
    "rebound": ("mean", lambda m, x: setattr(m, "mean", 0.9 * m.mean + x)),
    "rebound-unsaved": ("unsaved", lambda m, x: setattr(m, "unsaved", m.unsaved + x)),
    "rebound-plain": ("plain", lambda m, x: setattr(m, "plain", 0.9 * m.plain + x)),
    "plain-counter": ("plain", lambda m, x: setattr(m, "plain", m.plain + 1)),
    "unsaved-counter": ("unsaved", lambda m, x: m.unsaved.copy_(m.unsaved + 1)),
    "unsaved-copy": ("unsaved", lambda m, x: m.unsaved.copy_(x)),
    "by-number": ("mean", lambda m, x: setattr(m, "mean", torch.tensor(x.tolist()))),
    "registered": ("new", lambda m, x: m.register_buffer("new", x + 1)),
    "parameter": ("frozen", lambda m, x: setattr(m, "frozen", nn.Parameter(torch.rand(4)))),
    "child": ("child", lambda m, x: setattr(m, "child", nn.Linear(2, 2))),
    "once": ("mean", once(lambda m, x: m.mean.copy_(x))),
    "once-weight": ("bias", once(lambda m, x: m.bias.data.copy_(-x))),
}


@pytest.mark.torch_version
@every_mode
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_refused_and_undone(name, mode):
    target, act = WRITES[name]
    for size, microbatch_size in [(1, None), (3, None), (3, 2)]:
        model = Layer(act)
        message = f"{target}.*the examples share"
        refused(model, rows(size), message, mode=mode, microbatch_size=microbatch_size)
        assert model.ready is False


@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_a_write_for_one_example_or_at_a_later_call(mode):
    model, x = Layer(lambda m, x: x.max() > 5 and m.mean.add_(x)), rows()
    grad_fn = clipped_grad(output_loss(model), mode=mode)
    grad_fn(trainable(model), x)
    x[-1] *= 10
    with Untouched(model), pytest.raises(ValueError, match="`model.mean`"):
        grad_fn(trainable(model), x, mask=torch.tensor([True, True, False]))


@every_mode
def test_a_write_at_the_nth_run_of_the_loss_is_not_lost_with_a_failed_batching(mode):
    model = Layer(lambda m, x: setattr(m, "runs", m.runs + 1) or (m.runs == 1 and m.mean.add_(x)))
    model.runs = 0
    refused(model, rows(), mode=mode)


@every_mode
@pytest.mark.parametrize("from_gradient", [False, True])
@pytest.mark.parametrize("where", ["forward-hook", "tensor-hook", "module-hook", "backward"])
def test_a_write_in_a_hook_or_a_backward(where, from_gradient, mode):
    model = Layer(lambda m, x: None)

    def write(g):
        model.mean.add_(g[0].detach() if from_gradient else 1)

    def loss(params, x):
        y = functional_call(model, params, x)
        if where == "tensor-hook":
            y.register_hook(write)
        return (Remembers.apply(y, write) if where == "backward" else y).sum()

    if where == "forward-hook":
        model.register_forward_hook(lambda m, args, y: write(y))
    if where == "module-hook":
        model.register_full_backward_hook(lambda m, _, g: write(g[0]))
    refused(model, rows(), loss=loss, mode=mode)


@every_mode
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_loss_that_raises_is_undone(error, mode):
    def act(m, x):
        m.mean.add_(1)
        m.unsaved, m.frozen.data = m.unsaved + 1, torch.zeros(7)
        raise error

    model = Layer(act)
    with Untouched(model), pytest.raises(error):
        clipped_grad(output_loss(model), mode=mode)(trainable(model), rows())


RUNNING = torch.zeros(4)


def in_a_global(params, x):
    global RUNNING
    RUNNING = RUNNING + x[0]
    return (params * RUNNING).sum()


class Trainer:
    def __init__(self):
        self.state = types.SimpleNamespace(seen={"sum": [torch.zeros(4)]})

    def loss(self, scale, params, x):
        self.state.seen["sum"][0] = self.state.seen["sum"][0] + x[0]
        return scale * (params * x).sum()


@every_mode
def test_captured_variables(mode):
    total, bank, trainer, x = torch.zeros(4), [], Trainer(), rows()
    alias, before = total.numpy(), x.clone()
    hidden = iter([torch.zeros(4)] * 9)  # Nothing can be found through an iterator.

    def in_a_cell(params, x):
        nonlocal total
        total = total + x[0]
        return (params * x).sum()

    def in_a_list(params, x):
        bank.append(x)
        return (params * torch.cat(bank)).sum()

    def by_an_old_alias(params, x):
        alias[:] = x.numpy()
        return (params * total).sum()

    losses = {
        "`RUNNING`": in_a_global,
        "`total`": in_a_cell,
        "`bank.0`": in_a_list,
        "`total`, a": by_an_old_alias,
        "state.seen.sum.0": functools.partial(trainer.loss, 2.0),
        "`x`": lambda params, _: (params * x.mul_(2)).sum(),
        "changes a tensor of": lambda params, x: (params * next(hidden).add_(x[0])).sum(),
    }
    for message, loss in losses.items():
        with pytest.raises(ValueError, match=message):
            clipped_grad(loss, mode=mode, microbatch_size=2)(torch.ones(4), x)
    for tensor in (RUNNING, total, trainer.state.seen["sum"][0], next(hidden), x - before):
        assert not tensor.any()
    assert not bank


def test_a_backward_pass_into_a_captured_weight():
    critic = nn.Linear(4, 1)
    refused(Layer(lambda m, x: critic(x).sum().backward()), rows(), r"critic\.\w+\.grad")
    assert critic.weight.grad is critic.bias.grad is None


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


FORMS = {
    "scripted": lambda m, x: torch.jit.script(m),
    "reloaded": lambda m, x: reloaded(torch.jit.script(m)),
    "traced": lambda m, x: torch.jit.trace(m, x, check_trace=False),
    "exported": lambda m, x: torch.export.export(m, (x,)).module(),
    "compiled": lambda m, x: torch.compile(m, backend="aot_eager", fullgraph=True),
}


def before_a_weight(module):
    return lambda params, x: (params * module(x)).sin().sum()


def forms(*names):
    lacks = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script")
    jitted = ("scripted", "reloaded", "traced")
    return [pytest.param(name, marks=[lacks] if name in jitted else []) for name in names]


@pytest.mark.torch_version
@pytest.mark.parametrize("form", forms(*FORMS))
def test_batch_norm_in_any_form(form):
    x = torch.randn(3, 4, 5)
    training, frozen = (FORMS[form](nn.BatchNorm1d(4).train(on), x[:1]) for on in (True, False))
    for mode in MODES:
        with Untouched(training), pytest.raises(ValueError, match="BatchNorm in training mode"):
            clipped_grad(before_a_weight(training), mode=mode)(torch.ones(5), x)
    loss = before_a_weight(frozen)
    check(lambda p, x: loss(p["w"], x), {"w": torch.ones(5)}, x, MODES, tolerance=1e-5)


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x[0]
        return x - self.mean


@pytest.mark.torch_version
@pytest.mark.parametrize("form", forms("scripted", "reloaded", "exported", "compiled"))
def test_rebinding_in_any_form(form):
    module = FORMS[form](Averages(), rows(1))
    for mode in MODES:
        with Untouched(module), pytest.raises(ValueError, match="mean`"):
            clipped_grad(before_a_weight(module), mode=mode)(torch.ones(4), rows())


def test_a_write_by_another_thread_is_refused():
    model = Layer(lambda m, x: pool.submit(m.mean.add_, 1).result())
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="mean` .* another thread"):
        clipped_grad(output_loss(model))(trainable(model), rows())


@pytest.mark.parametrize("name", ["method", "data", "set-data", "numpy", "rebound-plain", "once"])
def test_a_write_by_compiled_code(name):
    torch.compiler.reset()
    target, act = WRITES[name]
    refused(Layer(torch.compile(act)), rows(), f"{target}.*the examples share")


def test_a_cond_reaches_the_weights_that_its_branches_capture():
    def loss(params, x):
        w = params["w"]
        return torch.cond(x.sum() > 6, lambda x: (x @ w).sin(), lambda x: x @ w, (x,)).sum()

    check(loss, {"w": torch.eye(4)}, rows(), ["auto", "loop"], tolerance=1e-5)
    with pytest.raises(ValueError, match="Take torch.compile out"):
        clipped_grad(torch.compile(loss))({"w": torch.eye(4)}, rows())


def test_inside_a_compiled_step():
    def step(w, x):
        return clipped_grad(lambda w, x: (w * x).sum())(2 * w, x)[0] + 1

    w, x = torch.ones(4), rows()
    assert_close(torch.compile(step, backend="eager")(w, x), step(w, x))


def test_compiled_code_still_compiles_afterwards():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(1) or graph)
    clipped_grad(before_a_weight(double))(torch.ones(4), rows())
    double(rows())
    assert graphs == [1]


@every_mode
def test_lazy_modules(mode):
    lazy = nn.LazyLinear(4)
    with pytest.raises(ValueError, match="lazy module.*made-up data"):
        clipped_grad(before_a_weight(lazy), mode=mode)(torch.ones(4), rows())
    with pytest.raises(ValueError, match="lazy module.*made-up data"):
        clipped_grad(output_loss(lazy), mode=mode)(trainable(lazy), rows())
    assert lazy.has_uninitialized_params() and lazy.in_features == 0
    lazy(rows())
    assert clipped_grad(output_loss(lazy), mode=mode)(trainable(lazy), rows())[1].norms.all()


@every_mode
def test_quantization_is_taken_once_its_observers_are_off(mode):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model, x = quantization.prepare_qat(model), rows()
    x[0] *= 1000
    refused(model, x, "activation_post_process.*observers", mode=mode)
    model(rows())
    model.apply(quantization.disable_observer)
    with Untouched(model):
        check(output_loss(model), trainable(model), x, ["loop" if mode == "loop" else "auto"], 1e-5)


def grown_table(m, x):
    if len(m.unsaved) < 8:
        m.register_buffer("unsaved", torch.cat([m.unsaved, torch.arange(4).to(x)]), False)
    return m.unsaved[4:]


def cached(m, x):
    if not m.ready:
        m.ready, m.slot = True, torch.arange(4).type_as(x)
    return m.slot


def written_and_restored(m, x):
    m.mean.add_(1).sub_(1)


def reset_first(name, reset):
    def act(m, x):
        setattr(m, name, reset(getattr(m, name)))
        for _ in range(2):
            setattr(m, name, 0.5 * getattr(m, name) + x)
        return getattr(m, name)

    return act


def cast(name):
    return lambda m, x: setattr(m, name, getattr(m, name).to(x.dtype)) or getattr(m, name)


@functools.cache
def ramp(length):
    return torch.arange(length).float()


HARMLESS = {
    "number-then-cache": lambda m, x: x.max().item() * cached(m, x),
    "number-then-lru-cache": lambda m, x: x.max().item() * ramp(4),
    "shape-then-table": lambda m, x: len(x[x > 1.5]) * grown_table(m, x),
    "temporaries": lambda m, x: torch.zeros(4).add_(1).mul_(m.frozen) + (x * 2).relu_(),
    "literal": lambda m, x: torch.tensor([1.0, 2, 3, 4]).add_(x),
    "own-numpy": lambda m, x: torch.from_numpy(x.numpy() * 2).add_(1),
    "own-buffer": lambda m, x: torch.frombuffer(bytearray(16), dtype=torch.float32).add_(x),
    "deep-copy": lambda m, x: copy.deepcopy(m.mean).add_(x),
    "reads-numpy": lambda m, x: torch.tensor(m.frozen.numpy() * 2),
    "same-value": lambda m, x: m.frozen.clamp_(-5, 5),
    "same-data": lambda m, x: setattr(m.frozen, "data", m.frozen.clamp(-5, 5)),
    "same-binding": lambda m, x: setattr(m, "mean", m.mean.clone()),
    "restored": written_and_restored,
    "custom-op": lambda m, x: undeclared(torch.zeros(4), x),
    "sparse": lambda m, x: (m.sparse * 2).mul_(2).to_dense()[0],
    "cond": lambda m, x: torch.cond(x.sum() > 6, torch.sin, torch.cos, (x,)),
    "grown-table": grown_table,
    "cache": cached,
    "refilled": lambda m, x: m.unsaved.copy_(torch.arange(4)),
    "branch-then-cache": lambda m, x: cached(m, x) * (2 if x.sum() > 6 else 1),
    "branch-then-table": lambda m, x: (2 if x.sum() > 6 else 1) * grown_table(m, x),
    "scratch-attribute": lambda m, x: setattr(m, "slot", x * 2) or m.slot,
}


@pytest.mark.parametrize("mode", ["auto", "loop"])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_harmless_is_exact(name, mode):
    model, x = Layer(HARMLESS[name]), rows()
    twin = copy.deepcopy(model)
    _, wanted = example_gradients(output_loss(twin), trainable(twin), x)
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        grads, _ = clipped_grad(output_loss(model), 1e6, mode)(trainable(model), x)
        assert_close(flat(grads), wanted.sum(0))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert name == "cache" or model.slot is None


@every_mode
@pytest.mark.parametrize("name", ["plain", "unsaved"])
@pytest.mark.parametrize("reset", [torch.zeros_like, lambda v: v.new_zeros(v.shape)])
def test_state_that_is_reset_first(reset, name, mode):
    model, x = Layer(reset_first(name, reset)), rows(5)
    twin = copy.deepcopy(model)
    _, wanted = example_gradients(output_loss(twin), trainable(twin), x)
    for microbatch_size in (None, 3):
        with Untouched(model):
            grad_fn = clipped_grad(output_loss(model), 1e6, mode, microbatch_size)
            assert_close(flat(grad_fn(trainable(model), x)[0]), wanted.sum(0))


@every_mode
@pytest.mark.parametrize("name", ["plain", "unsaved", "mean"])
def test_a_table_that_is_cast(name, mode):
    model, x = Layer(cast(name)), rows()
    setattr(model, name, torch.arange(4).double())
    twin = copy.deepcopy(model)
    _, wanted = example_gradients(output_loss(twin), trainable(twin), x)
    grads, _ = clipped_grad(output_loss(model), 1e6, mode)(trainable(model), x)
    assert_close(flat(grads), wanted.sum(0))
    assert_close(getattr(model, name), torch.arange(4.0))


@every_mode
def test_frozen_spectral_norm_that_has_never_run(mode):
    model, x = nn.utils.spectral_norm(nn.Linear(4, 4)).eval(), rows()
    grads, _ = clipped_grad(output_loss(model), 1e6, mode)(trainable(model), x)
    assert_close(flat(grads), example_gradients(output_loss(model), trainable(model), x)[1].sum(0))


@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_a_cache_that_an_example_chooses_does_not_reach_the_next(mode):
    def act(m, x):
        if x.max() > 5:
            m.slot = torch.full((4,), 100.0)
        return m.slot

    model, x = Layer(act), rows()
    x[0] *= 10
    grad_fn = clipped_grad(output_loss(model), mode=mode)
    with Untouched(model):
        assert_close(*(grad_fn(trainable(model), part)[1].norms[-2:] for part in (x, x[1:])))


def test_a_log_keeps_one_entry_for_each_example_and_dropout_is_undisturbed():
    def run(log):
        def loss(params, x):
            y = F.dropout(params * x).sum()
            return y if log is None else log.append(y.detach()) or y

        torch.manual_seed(0)
        return clipped_grad(loss, mode="loop")(torch.ones(4), rows())[1].losses, torch.rand(())

    log = []
    assert_close(run(log), run(None))
    assert_close(torch.stack(log), run(None)[0])


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_tables_that_follow_the_length(kind, padded):
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        rope |= {"original_max_position_embeddings": 4}
    sizes = {"intermediate_size": 8, "max_position_embeddings": 4, "rope_parameters": rope}
    model = LlamaForCausalLM(LlamaConfig(**SMALL, **sizes)).double()
    twin, batch = copy.deepcopy(model), tokens(padded)
    _, wanted = example_gradients(next_token_loss(twin), trainable(twin), batch)
    grad_fn = clipped_grad(next_token_loss(model), 1e6, "ghost")
    assert_close(flat(grad_fn(trainable(model), batch)[0]), wanted.sum(0))


def test_no_weight_is_copied():
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(True), nn.Linear(512, 1))
    model[0].requires_grad_(False)
    for mode in MODES:
        with torch.profiler.profile(profile_memory=True) as profile:
            clipped_grad(output_loss(model), mode=mode)(trainable(model), torch.ones(2, 512))
        assert max(e.self_cpu_memory_usage for e in profile.events()) < model[0].weight.nbytes / 8


def test_a_number_that_a_module_takes_from_an_example_reaches_no_other():
    def act(layer, x):
        earlier, layer.peak = layer.peak, x.max().item()
        return torch.full((4,), earlier)

    model, x = Layer(act), rows()
    model.peak = 0.0
    clipped = clipped_grad(output_loss(model), 1.0)
    whole, *parts = (clipped(trainable(model), part)[0] for part in (x, x[:1], x[1:2], x[2:]))
    assert model.peak == 0.0
    assert_close(whole, {name: sum(part[name] for part in parts) for name in whole})
