"""What only a GPU can show. Elsewhere these are skipped."""

import pytest
import torch

import funcopt as fo
from tests.registry import entries
from tests.support.engine import assert_same, clipped_adamw, copied, follow, tree
from tests.support.formulas import FUNCTIONS, run_all, samples
from tests.support.kernels import assert_within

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
        expected = fo.step(tx, expected[0], grads, expected[1])
        graph.replay()
        assert_same((params, state), expected)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_model_on_two_devices(other):
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def both(_=None):
        return [make(), make(device=other)]

    assert follow(CHAINS["adamw"](), both(), both).explain().count("takes a sum") == 2


def test_a_leaf_of_over_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB")
    size, tx = 2**31 + 300, fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(1.0))
    params, grads = ([torch.zeros(size, dtype=torch.bfloat16, device="cuda")] for _ in range(2))
    grads[0][5], grads[0][-1] = 3, 4
    fo.fuse(tx, donate=True, backend="triton")(params, grads, tx.init(params))
    assert params[0][[5, -1, -2]].tolist() == pytest.approx([-0.6, -0.8, 0], rel=0.01)
