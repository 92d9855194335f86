"""What only a GPU can show. Elsewhere these are skipped."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import funcopt as fo
from funcopt.testing._cuda import unsynced
from funcopt.testing._trial import each
from tests.registry import entries
from tests.support import transformed
from tests.support.engine import assert_same, assert_unchanged, clipped_adamw, copied, follow, tree
from tests.support.formulas import FUNCTIONS, run_all, samples
from tests.support.kernels import LAID_OUT, assert_layout_changes_no_bit, assert_within
from tests.support.pure import eager_step, spying

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

RATE = fo.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)
CHAINS = {
    "adamw": lambda: fo.apply_if_finite(clipped_adamw(RATE)),
    "per-leaf scalars": lambda: fo.lamb(0.01),
    "broadcasts": lambda: fo.adafactor(0.01, min_dim_size_to_factor=4),
    "positions": lambda: fo.noisy_sgd(RATE, key=1),
}
SHAPES = {"large": (1400, 1401), "a": (5, 7), "b": (33,), "c": (4, 2, 6), "d": ()}


def make(_=None, device="cuda"):
    return tree(device=device, shapes=SHAPES) | {"odd": torch.randn(5001, device=device)[1:]}


@pytest.mark.parametrize("chosen", ["auto", "torch"])
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_it_gives_steps_values(name, donate, chosen):
    told = follow(CHAINS[name](), make(), make, donate=donate, steps=3, backend=chosen).explain()
    assert f"{'Triton kernel' if chosen == 'auto' else 'torch operations'} on cuda" in told


@pytest.mark.parametrize("entry", [x for x in entries("fuse") if not x.extras], ids=str)
def test_the_registry(entry):
    def on_gpu(values):
        return {name: x.cuda() for name, x in values.items()}

    def grads(i):
        return on_gpu(entry.grads(entry.params(), i))

    slack = dict.fromkeys(["rtol", "atol"], 5 * entry.tolerance(torch.float32))
    follow(entry.make(), on_gpu(entry.params()), grads, backend="triton", **slack)


@pytest.mark.parametrize("way", ["plain", "vmap", "shared", "nested", "autograd", "grad", "both"])
@pytest.mark.parametrize("name", ["chain", "lamb", "adafactor:factored", "apply_if_finite"])
def test_the_pure_calls(name, way):
    entry = transformed.enlarged(next(x for x in entries() if x.name == name))
    with spying() as seen:
        for when, fn, *args in transformed.cases(entry, way):
            args = each(torch.Tensor.cuda, args)
            transformed.compare(entry.tolerance(torch.float64), when, fn, *args)
    assert seen.finished and not (seen.refused or seen.fallbacks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions(dtype):
    x = samples(dtype)
    x = x[~((x != 0) & (x.abs() < torch.finfo(dtype).tiny))]  # libdevice flushes these in a sine
    for name, found in run_all(FUNCTIONS, "triton", x.cuda()).items():
        assert_within(found.cpu(), FUNCTIONS[name](x), 6, name)


def test_a_step_never_waits_for_the_device():
    tx, params = fo.accumulate(CHAINS["adamw"](), 2), make()
    fused, state, batches = fo.fuse(tx, donate=True), tx.init(params), [make() for _ in range(6)]
    try:
        for i, grads in enumerate(batches):
            torch.cuda.set_sync_debug_mode("error" if i >= 2 else "default")
            params, state = fused(params, grads, state, count=3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fo.tree.get(state, "count") == 3


def test_a_steady_step_allocates_nothing():
    tx, params, grads = CHAINS["adamw"](), make(), make()
    fused, state, counts = fo.fuse(tx, donate=True), tx.init(params), []
    for _ in range(3):
        fused(params, grads, state)
        counts.append(torch.cuda.memory_stats()["allocation.all.allocated"])
    assert counts[0] == counts[2]


@pytest.mark.parametrize("chosen", ["triton", "torch"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_graph_replays(name, chosen):
    tx, params, grads, graph = CHAINS[name](), make(), make(), torch.cuda.CUDAGraph()
    fused, state = fo.fuse(tx, donate=True, backend=chosen), tx.init(params)
    fused(params, make(), state)
    expected = copied((params, state))
    with torch.cuda.graph(graph):
        fused(params, grads, state)
    for _ in range(4):
        for grad in grads.values():
            grad.normal_()
        expected = eager_step(tx, expected[0], grads, expected[1])
        graph.replay()
        assert_same((params, state), expected)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_model_on_two_devices(other):
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def both(_=None):
        return [make(), make(device=other)]

    # Each device reads its gradients once. A third sum, in float64, is of the leaves' totals.
    assert follow(CHAINS["adamw"](), both(), both).explain().count("(float32), takes a sum") == 2


def test_a_leaf_of_over_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB")
    size, tx = 2**31 + 300, fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(1.0))
    params, grads = ([torch.zeros(size, dtype=torch.bfloat16, device="cuda")] for _ in range(2))
    grads[0][5], grads[0][-1] = 3, 4
    fo.fuse(tx, donate=True, backend="triton")(params, grads, tx.init(params))
    assert params[0][[5, -1, -2]].tolist() == pytest.approx([-0.6, -0.8, 0], rel=0.01)


@pytest.mark.parametrize("name", LAID_OUT)
def test_alignment_changes_no_bit(name):
    assert_layout_changes_no_bit(name, "cuda")


def test_a_profile_names_each_kernel():
    tx, params, grads = clipped_adamw(), make(), make()
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    fused(params, grads, state)
    with torch.profiler.profile(acc_events=True) as profile:
        fused(params, grads, state)
        torch.cuda.synchronize()
    names = {event.name for event in profile.events() if event.name.startswith("funcopt_")}
    assert names == {"funcopt_sum", "funcopt_join_scalars", "funcopt_store3_scalars"}


def test_a_step_runs_on_the_current_stream():
    tx, params, grads, side = clipped_adamw(), make(), make(), torch.cuda.Stream()
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    fused(params, grads, state)
    expected = eager_step(tx, params, fo.tree.scale(-1.0, grads), state)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        torch._foreach_neg_(list(grads.values()))
        fused(params, grads, state)
    torch.cuda.synchronize()
    assert_same((params, state), expected)


class Drawing(fo.Rule):
    def update_leaf(self, grad, param, _):
        again = torch.Generator(grad.device).manual_seed(3)
        fixed = torch.randn(grad.shape, generator=again, device=grad.device)
        return torch.nn.functional.dropout(grad, 0.3) + torch.empty_like(grad).normal_() + fixed


def test_draws_are_the_eager_ones():
    params, grads, fused = make(), make(), fo.fuse(Drawing())
    found = []
    for step in (functools.partial(eager_step, Drawing()), fused):
        torch.manual_seed(1)
        found.append([step(params, grads, fo.EmptyState())[0] for _ in range(3)])
    assert_same(*found)


def test_new_chains_share_a_trace_and_keep_their_own_rates_in_graphs():
    runs, grads = [], make()
    for rate in (0.1, 0.03):
        tx, params, graph = clipped_adamw(rate), make(), torch.cuda.CUDAGraph()
        fused, state = fo.fuse(tx, donate=True), tx.init(params)
        fused(params, grads, state)
        with torch.cuda.graph(graph):
            fused(params, grads, state)
        runs.append((tx, params, state, graph, fused))
    assert "The cache of executables gave 1" in fused.explain()
    for tx, params, state, graph, _ in runs:
        expected = eager_step(tx, params, grads, state)
        graph.replay()
        assert_same((params, state), expected)


@pytest.mark.parametrize("name", ["muon", "muon in bfloat16", "soap", "shampoo"])
def test_temporaries_stay_within_256_megabytes(name):
    shapes = [(512, 2048), (2048, 512), (512, 512)] * 40  # 377 MB
    params, grads = ([torch.randn(x, device="cuda") for x in shapes] for _ in range(2))
    if not name.startswith("muon"):  # a solver on the longer sides would take minutes
        params, grads = ([x.view(128, -1) for x in own] for own in (params, grads))
        tx = getattr(fo.contrib, name)(0.02, precondition_every=2, max_factor_size=128)
    else:
        tx = fo.contrib.muon(0.02, ns_dtype=torch.bfloat16 if "bfloat16" in name else None)
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    (params[0] @ grads[0].T).sum().item()  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        params, state = fused(params, grads, state)
    assert torch.cuda.max_memory_allocated() - before <= 256e6
    assert "in batches" in fused.explain() and "is kept" not in fused.explain()


def model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Linear(96, 300), torch.nn.LayerNorm(300), torch.nn.Linear(300, 40)
    return torch.nn.Sequential(*layers).to("cuda", dtype)


def train(net, optimizer, scaler=None, strict=False):
    """The weights after four steps. If `strict`, none after the first may wait or fall back."""
    step = unsynced(optimizer.step) if strict else optimizer.step
    for i in range(4):
        torch.manual_seed(i)
        loss = net(torch.randn(16, 96).to("cuda", net[0].weight.dtype)).square().mean()
        optimizer.zero_grad()
        if scaler is None:
            loss.backward()
            step()
        else:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert not strict or "fallback" not in optimizer.explain()
    return [getattr(p, "full_tensor", p.detach)().detach().float() for p in net.parameters()]


def assert_trains_as_torch(weights, name="AdamW"):
    net = model()
    expected = train(net, getattr(torch.optim, name)(net.parameters(), lr=1e-3))
    assert_same(weights, expected, rtol=1e-4, atol=2e-5)


def assert_moves_alike(weights, expected, start, slack):
    """The distance between two runs is within `slack` of the distance that one has gone."""
    found, wanted, first = (
        torch.cat([x.flatten() for x in own]) for own in (weights, expected, start)
    )
    assert (found - wanted).norm() < slack * (wanted - first).norm()


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad"])
def test_torchs_classes(name):
    net = model()
    optimizer = getattr(fo.optim, name)(net.parameters(), lr=1e-3)
    assert_trains_as_torch(train(net, optimizer, strict=True), name)


ADAMWS = {
    "chain": lambda net: fo.Optimizer(net, fo.adamw(1e-3, weight_decay=0.01)),
    "factory": lambda net: fo.Optimizer(net, fo.adamw, lr=1e-3, weight_decay=0.01),
    "class": lambda net, **options: fo.optim.AdamW(net.parameters(), lr=1e-3, **options),
}


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", ADAMWS)
def test_adamw_with_and_without_a_scaler(name, scaled):
    net, scaler = model(), torch.amp.GradScaler() if scaled else None
    assert_trains_as_torch(train(net, ADAMWS[name](net), scaler, strict=not scaled))


def test_a_step_in_backward():
    net = model()
    assert_trains_as_torch(train(net, ADAMWS["class"](net, in_backward=True)))


@pytest.mark.parametrize(
    ("dtype", "options", "slack"),
    [
        (torch.float32, {"state_bits": 8}, 0.05),
        (torch.float32, {"state_bits": 4}, 0.4),
        (torch.bfloat16, {"rounding": "compensated"}, 0.2),
        (torch.bfloat16, {"rounding": "stochastic"}, 0.3),
    ],
)
def test_compact_state_and_rounding_follow_float32(dtype, options, slack):
    net = model(dtype)
    wide, start = copy.deepcopy(net).float(), [p.detach().float().clone() for p in net.parameters()]
    weights = train(net, ADAMWS["class"](net, **options), strict=True)
    assert_moves_alike(weights, train(wide, torch.optim.AdamW(wide.parameters())), start, slack)


def test_a_checkpoint_on_the_cpu_resumes():
    net, file = model(), io.BytesIO()
    train(net, optimizer := ADAMWS["class"](net))
    torch.save(optimizer.state_dict(), file)
    resumed = ADAMWS["class"](twin := copy.deepcopy(net))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    assert_unchanged(train(twin, resumed), train(net, optimizer))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_compile():
    tx, params, grads = clipped_adamw(), make(), make()
    compiled = torch.compile(lambda *trees: fo.step(tx, *trees), fullgraph=True)
    assert_same(
        compiled(params, grads, tx.init(params)), eager_step(tx, params, grads, tx.init(params))
    )


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_adamw_under_fsdp2(one_rank):
    net = fully_shard(model())
    assert_trains_as_torch(train(net, ADAMWS["class"](net, max_grad_norm=1e9)))


def test_muon_whole_and_under_fsdp2(one_rank):
    start, whole, sharded = (
        [p.detach() for p in model().parameters()],
        model(),
        fully_shard(model()),
    )
    plain = model()
    expected = train(plain, fo.optim.MuonAdamW(plain, lr=1e-3, backend="torch"))
    assert_moves_alike(
        train(whole, fo.optim.MuonAdamW(whole, lr=1e-3), strict=True), expected, start, 0.05
    )
    assert_moves_alike(train(sharded, fo.optim.MuonAdamW(sharded, lr=1e-3)), expected, start, 0.05)
