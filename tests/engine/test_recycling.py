"""A pure step's new memory: whose it is, when it is used again, and when it goes back."""

import gc
import io
import sys
from array import array
from collections import OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import funcopt as fo
from funcopt._base.compat.native import allocator_interface
from funcopt._engine.backends.cpp import launch
from funcopt._engine.runtime import cache
from funcopt._engine.schedule.builder import Kernels
from funcopt._engine.schedule.layouts import Buffer
from tests.support.engine import assert_same, assert_unchanged, clipped_adamw, run_python, tree

pytestmark = [
    pytest.mark.torch_version,
    pytest.mark.skipif(sys.platform != "linux", reason="other systems use torch's allocator"),
]

SHAPES = {"w": (64, 80), "v": (64, 80), "b": (5,), "none": (0, 3)}


class Loop:
    def __init__(self):
        self.tx, self.params = clipped_adamw(), tree(shapes=SHAPES)
        self.grads, self.state = tree(shapes=SHAPES), self.tx.init(self.params)

    def run(self, steps):
        for _ in range(steps):
            self.params, self.state = fo.step(self.tx, self.params, self.grads, self.state)
        return self.params["w"]


@pytest.fixture
def loop():
    assert allocator_interface() is not None
    made = Loop()
    made.run(2)
    return made


def saved_by_autograd(x):
    weight = torch.ones_like(x, requires_grad=True)
    total = (weight * x).sum()
    return lambda: torch.autograd.grad(total, weight)[0]


def holding(hold, read=lambda x: x):
    return lambda x: lambda held=hold(x): read(held)  # noqa: B008


HOLDERS = {
    "itself": holding(lambda x: x),
    "view": holding(lambda x: x.T, lambda x: x.T),
    "data": holding(lambda x: x.data),
    "detach": holding(torch.detach),
    "numpy": holding(torch.Tensor.numpy, torch.from_numpy),
    "dlpack": holding(torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "storage": holding(torch.Tensor.untyped_storage, lambda x: torch.empty(0).set_(x).view(64, 80)),
    "shared": holding(torch.Tensor.share_memory_),
    "lazy clone": holding(torch._lazy_clone),
    "written lazy clone": holding(lambda x: torch._lazy_clone(x).mul_(1)),
    "autograd": saved_by_autograd,
}


def test_no_result_that_can_be_reached_is_overwritten(loop):
    held = {}
    for name, hold in HOLDERS.items():
        held[name] = loop.run(1).clone(), hold(loop.params["w"])
    loop.run(6)
    for name, (expected, read) in held.items():
        assert torch.equal(read(), expected), name


def test_results_are_ordinary_tensors(loop):
    for _ in range(3):
        loop.run(1).add_(1)
    x = loop.run(1)
    assert type(x) is torch.Tensor and x._version == 0 and x._base is None and not vars(x)
    assert x.untyped_storage().nbytes() == x.nbytes and x.data_ptr() % 64 == 0
    assert loop.params["none"].data_ptr() == 0 and gc.isenabled()
    before, saved = x.clone(), [io.BytesIO(), io.BytesIO()]
    torch.save(x, saved[0]), torch.save(before, saved[1])
    assert len(saved[0].getvalue()) == len(saved[1].getvalue())
    assert torch.equal(torch.load(io.BytesIO(saved[0].getvalue())), before)
    assert torch.equal(x.resize_(200, 80)[:64], before)
    assert x.untyped_storage().resize_(0).data_ptr() == 0


def test_a_result_is_an_inference_tensor_only_if_it_is_made_in_that_mode(loop):
    for is_on in (True, True, True, False, False, False):
        with torch.inference_mode(is_on):
            assert loop.run(1).is_inference() == is_on


def test_the_memory_profiler_sees_results(loop):
    with torch.profiler.profile(profile_memory=True) as profile:
        x = loop.run(1)
    assert sum(max(e.cpu_memory_usage, 0) for e in profile.events()) >= 6 * x.nbytes


def test_threads_keep_their_own_results(loop):
    def run(_):
        params, state = loop.params, loop.state
        for _ in range(200):
            params, state = fo.step(loop.tx, params, loop.grads, state)
        return params, state

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(4)))
    assert_unchanged(results, [run(None)] * 4)


def test_a_request_that_cannot_be_met_is_left_to_torch():
    buffer = Buffer(torch.Size([2**58]), (1,), torch.float32, torch.device("cpu"))
    kernels = Kernels([], {0: buffer}, [0], True, {}).recycling()
    assert kernels.recycled and gc.isenabled()
    with pytest.raises(RuntimeError, match="allocate"):
        kernels([None], array("q", [0]))
    assert gc.isenabled()


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *[pytest.param(x, marks=pytest.mark.full) for x in (torch.half, torch.double)]],
)
def test_streamed_stores_give_the_same_bits(monkeypatch, dtype):
    shapes = {"long": (70_001,), "whole": (4, 256), "short": (255,), "last": (8, 9, 5, 5)}
    tx, params, grads = clipped_adamw(), tree(dtype, shapes=shapes), tree(dtype, shapes=shapes)
    params["last"] = params["last"].contiguous(memory_format=torch.channels_last)
    expected = fo.step(tx, params, grads, tx.init(params))
    monkeypatch.setattr(launch, "STREAMED_BYTES", 0)
    cache.clear()
    assert_unchanged(fo.fuse(tx)(params, grads, tx.init(params)), expected)
    with fo.eager():
        assert_same(expected, fo.step(tx, params, grads, tx.init(params)))


# With a fixed threshold, malloc gives each of these leaves back to the system when it is freed.
RESIDENT = """
import os, resource, torch, funcopt as fo
torch.set_num_threads(1)
def copies():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 2**23
def faults(): return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
def leaves(extra=0): return [torch.ones(2**17 + extra) for _ in range(16)]
def chain(): return fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.01, weight_decay=0.1))
def run(params, state, steps):
    for _ in range(steps):
        params, state = fo.step(chain(), params, grads, state)
    return params, state

grads = leaves()
run(grads, chain().init(grads), 2)
start = copies()
results = run(grads, chain().init(grads), 3)
before = faults()
for _ in range(50):
    results = run(*results, 1)
assert faults() - before < 1000, "a steady loop touches no new page"
assert copies() - start < 6.5, "it holds its results, and room for the next"

history = [run(*results, 1) for _ in range(12)]
del history[6:]
assert copies() - start < 3 * 7 + 6.5, "what is kept does not grow with what is held"
del history

expected = run(*results, 2)[0][0].clone()
if not (child := os.fork()):
    os._exit(not torch.equal(run(*results, 2)[0][0], expected))
assert os.waitpid(child, 0)[1] == 0

for extra in range(1, 6):
    grads = leaves(extra)
    results = run(grads, chain().init(grads), 3)
assert copies() - start < 7, "the memory of other shapes has gone"
del results
assert copies() - start < 1, "and all goes with the results"

params, state = leaves(5), chain().init(grads)
for _ in range(2):
    run(params, state, 1)
before = faults()
for _ in range(20):
    run(params, state, 1)
assert faults() - before < 1000, "nor does a loop that drops its results touch one"
del params, state
assert copies() - start < 1, "whose room goes with its parameters"
"""


@pytest.mark.slow
def test_memory_is_used_again_and_goes_back_with_the_results():
    run_python(RESIDENT, MALLOC_MMAP_THRESHOLD_=2**17)


Pair = namedtuple("Pair", ["first", "second"])


def test_results_come_in_the_containers_that_were_given():
    def many(kind, *factory):
        return kind(*factory, {(k, "'"): torch.randn(500) for k in range(12, 0, -1)})

    few = OrderedDict(b=Pair(torch.randn(3), [torch.randn(3)]), a=deque([torch.randn(2)]), c={})
    params = {"z": many(dict), "y": (many(defaultdict, list), few), "x": [*many(dict).values()]}
    tx = clipped_adamw()
    results = fo.fuse(tx)(params, params, tx.init(params))
    with fo.eager():
        assert_same(results, fo.step(tx, params, params, tx.init(params)))
    assert repr(fo.tree.map(len, results[0])) == repr(fo.tree.map(len, params))
    assert list(results[0]["z"]) == list(params["z"])
