"""The Triton back end with no GPU: its launches, its self-check, and its code for real GPUs."""

import json
import re
import sys
from array import array
from unittest import mock

import numpy as np
import optree
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import funcopt as fo
from funcopt._engine.backends import base, choice, streams
from funcopt._engine.backends.triton import body, launch, source, tables
from funcopt._engine.ir.nodes import Builder
from funcopt._engine.ir.program import Input, Kernel, Output, Program, Row
from funcopt.optim._table import Table
from funcopt.testing._races import TREES
from tests.support.engine import (
    assert_same,
    assert_unchanged,
    clipped_adamw,
    copied,
    follow,
    run_python,
    tree,
)
from tests.support.formulas import every_kind_of_kernel
from tests.support.kernels import LAID_OUT, Formula, assert_layout_changes_no_bit
from tests.support.pure import eager_step

pytestmark = [pytest.mark.usefixtures("interpreter"), pytest.mark.slow]
RATE = fo.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)


def make(_=None):
    return tree(shapes={"a": (40, 30), "b": (3,), "c": ()})


class Device(TorchDispatchMode):
    """Lists what a device would be given: launches, and torch's operations outside them.

    While it is `capturing`, launches are only recorded, as in a CUDA graph.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.work, self.graph, self.capturing, self._inside = [], [], False, False
        kernel_of, device = launch.kernel_of, self

        class Watched:
            def __init__(self, text):
                self.kernel = kernel_of(text)

            def __getitem__(self, grid):
                return lambda *args, **options: device.launch(self.kernel[grid], args)

        monkeypatch.setattr(launch, "kernel_of", Watched)
        monkeypatch.setattr(streams, "pinned_like", self.on_host)

    def on_host(self, like):
        with mock.patch.object(self, "_inside", True):
            return torch.empty_like(like)

    def launch(self, kernel, args):
        self.work.append("launch")
        if self.capturing:
            self.graph.append((kernel, args))
            return
        with mock.patch.object(self, "_inside", True):
            kernel(*args)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not self._inside and not op.is_view:
            self.work.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


@pytest.fixture
def stream(monkeypatch, device):
    """The CPU passes for a device with streams and graphs."""
    current = mock.Mock()
    monkeypatch.setattr(streams, "has_streams", lambda d: d.type == "cpu")
    monkeypatch.setattr(streams, "is_capturing", lambda _: device.capturing)
    monkeypatch.setattr(streams, "current", current)
    return current


def steady_work(device, tx, count, fresh=False, dtype=None, size=4):
    names = [f"{k}.{'bias' if k % 2 else 'weight'}" for k in range(count)]
    params = {name: torch.ones(k % 3 * [size], dtype=dtype) for k, name in enumerate(names)}
    fused, grads, state = (
        fo.fuse(tx, donate=True, backend="triton"),
        copied(params),
        tx.init(params),
    )
    fused(params, grads, state)
    given = copied(grads) if fresh else grads
    device.work.clear()
    with device:
        fused(params, given, state)
    return device.work


@pytest.mark.torch_version
@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        lambda: fo.adamw(RATE),
        lambda: fo.adamw(RATE, mask=~fo.match("*.bias")),
        lambda: fo.partition({True: fo.lion(RATE), False: fo.radam(RATE)}, fo.match("*.bias")),
    ],
    ids=["plain", "masked", "partitioned"],
)
def test_a_steady_step_is_three_launches_and_nothing_else(device, rule, guarded):
    tx = fo.chain(fo.clip_by_global_norm(1.0), rule())
    assert steady_work(device, fo.apply_if_finite(tx) if guarded else tx, 3) == ["launch"] * 3


@pytest.mark.full
@pytest.mark.parametrize("bits", [8, 4])
def test_compact_state_and_rounding_add_no_launch(device, bits):
    tx = fo.compact(fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(RATE)), bits, min_size=0)
    assert steady_work(device, tx, 3, size=16) == ["launch"] * 3
    for last in (fo.round_stochastically(0), fo.compensate_rounding(carry_dtype=torch.int8)):
        work = steady_work(device, fo.chain(tx, last), 3, dtype=torch.bfloat16, size=16)
        assert work == ["launch"] * 3


@pytest.mark.full
def test_a_thousand_leaves_at_new_addresses_add_one_upload(device):
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(RATE))
    assert steady_work(device, tx, 1000, fresh=True) == ["copy_", *["launch"] * 3]


# The launches of rules that reduce over a leaf or along its axes, behind a guard and a clip.
REDUCING = {
    "zero_nans": 5,
    "scale_by_novograd": 5,
    "scale_by_trust_ratio": 5,
    "clip_by_block_rms": 5,
    "scale_by_sm3": 5,
    "scale_by_distance_over_gradients": 5,
    "centralize": 6,
    "scale_by_factored_rms": 9,
}


def per_element(entry):
    tx = entry.make()
    is_rule = isinstance(tx, fo.Rule) and tx.elementwise is not False
    return is_rule and not entry.extras and entry.name.split(":")[0] not in REDUCING


def guarded_work(device, rule, leaves=3):
    tx = fo.chain(fo.clip_by_global_norm(1.0), rule, fo.scale_by_learning_rate(RATE))
    return steady_work(device, fo.apply_if_finite(tx), leaves)


@pytest.mark.full
def test_every_per_element_rule_takes_at_most_four(device):
    from tests.registry import entries

    rules = [entry.make() for entry in entries("fuse") if per_element(entry)]
    assert len(rules) > 15
    for rule in [*rules, fo.add_noise(0.1, 0.5)]:
        work = guarded_work(device, rule)
        assert set(work) == {"launch"} and len(work) <= 4, (rule, work)


@pytest.mark.parametrize("name", REDUCING)
def test_a_rule_that_reduces_takes_a_few_more(device, name):
    from tests.registry import entries

    rule = next(entry for entry in entries("fuse") if entry.name == name).make()
    assert guarded_work(device, rule).count("launch") <= REDUCING[name]


def test_a_captured_step_replays_counts_schedules_and_noise(device, stream):
    tx = fo.apply_if_finite(fo.chain(fo.add_noise(0.1, 0.5), clipped_adamw(RATE)))
    params, grads = make(), make()
    fused, state = fo.fuse(tx, donate=True, backend="triton"), tx.init(params)
    fused(params, make(), state)
    expected, device.capturing = copied((params, state)), True
    fused(params, grads, state)
    device.capturing = False
    assert_unchanged((params, state), expected)
    for _ in range(3):
        other = make()  # an ordinary step in between, with other addresses
        expected = eager_step(tx, expected[0], other, expected[1])
        fused(params, other, state)
        for grad in grads.values():
            grad.normal_()
        expected = eager_step(tx, expected[0], grads, expected[1])
        with np.errstate(all="ignore"):
            for kernel, args in device.graph:
                kernel(*args)
        assert_same((params, state), expected)


def test_rates_come_from_pinned_memory_that_a_graph_keeps(monkeypatch, device, stream):
    pinned, sent = [], []
    monkeypatch.setattr(
        streams, "pinned_like", lambda x: pinned.append(torch.empty(x.shape)) or pinned[-1]
    )
    monkeypatch.setattr(torch.Tensor, "copy_", lambda _, x, non_blocking: sent.append(x))
    table = Table([1], torch.float32, torch.device("meta"))
    for rate, device.capturing in [(1, False), (1, False), (2, True), (2, False), (3, False)]:
        before = len(pinned)
        table.write(np.array([rate]))
        assert not device.capturing or len(pinned) == before
    # A replay may have written since, so even an equal rate is sent after a capture.
    assert [x.item() for x in sent] == [1, 2, 2, 3] and {*map(id, sent)} <= {*map(id, pinned)}
    assert [x.item() for x in table._uploads.captured] == [2]


COUNTING = fo.GradientTransformation(lambda _: torch.tensor(0), lambda u, s, p: (u, s + 1))


@pytest.mark.parametrize(
    ("tx", "warm", "reason"),
    [
        (clipped_adamw(), False, "has not been traced"),
        (fo.accumulate(clipped_adamw(), 3), True, "branches on the host"),
        (COUNTING, True, "replaces a part of the state"),
    ],
)
def test_a_step_that_would_replay_wrongly_refuses_capture(device, stream, tx, warm, reason):
    params = make()
    fused, state = fo.fuse(tx, donate=True, backend="triton"), tx.init(params)
    if warm:
        params, state = fused(params, make(), state)
    before, device.capturing = copied((params, state)), True
    with pytest.raises(RuntimeError, match=f"cannot be captured.*{reason}"):
        fused(params, make(), state)
    assert_unchanged((params, state), before)
    assert not device.graph


def test_a_capture_is_refused_if_it_would_copy_a_count_at_each_replay(device, stream):
    tx, params = clipped_adamw(), make()
    fused, state = fo.fuse(tx, donate=True, backend="triton"), tx.init(params)
    fused(params, make(), tx.init(params))
    count = next(x for x in optree.tree_leaves(state) if x.dtype == torch.int32)
    grads = make() | {"c": count.view(torch.float32)}  # so the count cannot be overwritten
    device.capturing = True
    with pytest.raises(RuntimeError, match="cannot be captured.*ordinary step first"):
        fused(params, grads, state)


def test_a_step_on_another_stream_waits_for_the_last(stream):
    tx, params, (first, second) = clipped_adamw(), make(), (mock.Mock(), mock.Mock())
    fused = fo.fuse(tx, backend="triton")
    for stream.return_value in (first, first, second, second):
        fused(params, params, tx.init(params))
    first.wait_stream.assert_not_called()
    second.wait_stream.assert_called_once_with(first)


@pytest.fixture
def as_on_a_gpu(monkeypatch, unwarned):
    monkeypatch.setitem(choice._BEST, "cpu", "triton")
    monkeypatch.setattr(launch, "_verified", set())


FAULTS = {
    "arithmetic": ("tl.sqrt_rn(", "tl.abs(", "wrong values"),
    "the tail": ("lane, stop - 1)", "lane, stop - 2)", "wrong values"),
    "whole groups": ("first, stop - 4)", "first, stop - 8)", "wrong values"),
    "a join": ("tl.load(partials + i", "2 * tl.load(partials + i", "wrong values"),
    "compiling": ("tl.sqrt_rn(", "tl.no_such_function(", "failed to build"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_never_touches_a_users_tensor(monkeypatch, as_on_a_gpu, fault):
    right, wrong, reason = FAULTS[fault]
    module = source.module
    monkeypatch.setattr(source, "module", lambda *args: module(*args).replace(right, wrong))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        reports = [follow(clipped_adamw(), make(), make).explain() for _ in range(2)]
    assert len(caught) == 1 and all("fallback" in x and reason in x for x in reports)

    tx, params = clipped_adamw(), make()
    before, state = copied(params), tx.init(params)
    with pytest.raises(RuntimeError, match=reason):
        fo.fuse(tx, donate=True, backend="triton")(params, make(), state)
    assert_unchanged((params, state), (before, tx.init(params)))


def test_with_no_triton_it_warns_once_and_uses_torch(monkeypatch, as_on_a_gpu):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match="Triton cannot be imported") as caught:
        reports = [follow(clipped_adamw(), make(), make).explain() for _ in range(2)]
    assert len(caught) == 1 and all("(Triton cannot be imported) to torch" in x for x in reports)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RuntimeError, match="set TRITON_INTERPRET=1"):
        follow(clipped_adamw(), make(), make, backend="triton")


def test_the_end_of_a_leaf_of_over_two_billion_elements(monkeypatch):
    """Only the last pieces are run, so the rest of the memory is never touched."""
    size, builder = 2**31 + 5000, Builder()
    inputs = (
        Input("elements", torch.uint8),
        Input("positions", torch.int64),
        Input("broadcast", torch.int64),
    )
    x, index, entry = (builder.input(k, dtype) for k, (_, dtype) in enumerate(inputs))
    result = (x.to(torch.int64) + (index >> 28) + entry).to(torch.uint8)
    program = Program(inputs, tuple(builder.nodes), (Output("store", result.index),), False)
    row = Row(size, [(0, 0, 0), (-1, 0, 0), (1, 2**31, 2)], [(0, 0, 0)])
    made = tables.Tables([[Kernel(program, [row])]])
    (pieces,) = made.stages[0].pieces.values()
    del pieces[:-2]
    slots = [torch.from_numpy(np.zeros(size, np.uint8)), torch.tensor([20, 40])]
    slots[0][-1] = 1
    launch._launch(made, [False], made.huge, torch.device("cpu")).start()(
        slots, array("q", [x.data_ptr() for x in slots])
    )
    assert slots[0][[0, 2**31 - 1, 2**31, -2, -1]].tolist() == [0, 27, 48, 48, 49]


@pytest.mark.full(name="8 bits")
@pytest.mark.full(name="maxima")
@pytest.mark.parametrize("name", LAID_OUT)
def test_alignment_changes_no_bit(name):
    assert_layout_changes_no_bit(name, "cpu")


COMPILE = """
import json, os, pathlib, subprocess, sys, triton
from triton.backends.compiler import GPUTarget
from funcopt._engine.backends.triton.launch import compiled

path, kind, architecture = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3]
target = GPUTarget(kind, *((int(architecture), 32) if kind == "cuda" else (architecture, 64)))
listings = []
for text in json.loads(path.read_text()):
    code = compiled(text, target).asm
    if kind == "cuda":
        (cubin := path.with_suffix(".cubin")).write_bytes(code["cubin"])
        dump = triton.knobs.nvidia.cuobjdump.path
        command = [dump, "-res-usage", *["-sass"] * (architecture == "90"), cubin]
        found = subprocess.check_output(command, text=True, env={"PATH": os.path.dirname(dump)})
        listings.append(code["ptx"] + found)
    else:
        listings.append(code["amdgcn"])
print(json.dumps(listings))
"""
TARGETS = [("cuda", 80), ("cuda", 90), ("cuda", 100), ("hip", "gfx942")]


def modules_of(sources):
    found = [x for text in sources for x in re.split(r"^(?=import triton\n)", text, flags=re.M)]
    return list(dict.fromkeys(x.strip() + "\n" for x in found if x))


def listings(sources, target, folder):
    """Triton cannot compile in a process in which it has interpreted."""
    (folder / "kernels.json").write_text(json.dumps(modules_of(sources)))
    done = run_python(COMPILE, folder / "kernels.json", *target, TRITON_INTERPRET=None)
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def sample():
    return every_kind_of_kernel("triton")


def test_the_sample_covers_every_primitive_and_case(sample):
    text = "\n".join(sample)
    for table in (body._TEXT, *body._BY_DTYPE.values()):
        for op, form in table.items():
            pattern = re.escape(form).replace(r"\{\}", r"v\d+").replace(r"\{type\}", r"[\w.]+")
            assert op == "muladd" or re.search(f"= {pattern}$", text, re.M), op
    for part in (
        "tl.fma(",
        "number += 1",
        "i += 16 * count",
        "_max_along",
        "_sum_along",
        "% count",
    ):
        assert part in text, part


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_kind_of_kernel_compiles_for_real_gpus(sample, target, tmp_path):
    found = listings(sample, target, tmp_path)
    assert len(found) > 15 and all(found)


@pytest.mark.parametrize(
    "target",
    [pytest.param(x, marks=() if x[1] in (90, "gfx942") else pytest.mark.full) for x in TARGETS],
    ids=str,
)
def test_adamws_kernels_compile_for_real_gpus(target, tmp_path):
    tx, params = clipped_adamw(), [torch.ones(5000)]
    fused = fo.fuse(tx, donate=True, backend="triton")
    fused(params, [torch.ones(5000)], tx.init(params))
    squares, scalars, step = listings([fused.source()], target, tmp_path)
    if target[0] == "cuda":
        wide_load, wide_store, unspilled = (
            r"ld\.global\.v4\.b32",
            r"st\.global\.v4\.b32",
            "STACK:0 ",
        )
    else:
        wide_load, wide_store, unspilled = "load_dwordx4", "store_dwordx4", "ScratchSize: 0\n"
    assert re.search(wide_load, squares)
    assert len(re.findall(wide_load, step)) >= 4 and len(re.findall(wide_store, step)) >= 3
    assert all(unspilled in listing for listing in (squares, scalars, step))
    assert not any(re.search(r"\batom\.|_atomic|\.approx|\.ftz", x) for x in (squares, step))


def loops(listing):
    """For each loop of sm_90 code that loads, the operations on its shortest way with no call."""
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\S+)(.*?);", listing)
    jumps = {k: int(x[2].split("0x")[-1], 16) // 16 for k, x in enumerate(code) if x[1] == "BRA"}
    for last, first in jumps.items():
        ways = {first: []}
        for k in range(first, last):
            guard, op, operands = code[k]
            if k in ways and not op.startswith("CALL"):
                always = k in jumps and not guard and "P" not in operands
                for to in {jumps.get(k, k + 1), jumps[k] if always else k + 1}:
                    ways[to] = min(ways.get(to, [*ways[k], op]), [*ways[k], op], key=len)
        if any(op.startswith("LDG") for op in ways.get(last, [])):
            yield ways[last]


def donated(tx):
    def step(params):
        fo.fuse(tx, donate=True, backend="triton")(params, copied(params), tx.init(params))

    return step


def drop_in(bits):
    def step(params):
        for param in params:
            param.grad = torch.empty_like(param)
        fo.optim.AdamW(params, max_grad_norm=1.0, state_bits=bits, backend="triton").step()

    return step


def kernels_for_gpt2(step, dtype, monkeypatch):
    """The modules of a step on GPT-2's shapes, which is planned with no memory and never run."""
    texts = []

    def build(passes, *_):
        made = tables.Tables(passes)
        for grid in tables.grids(made.stages, [stage.small for stage in made.stages]):
            texts.append(source.module(grid.cases, grid.serial, made.huge))
        return base.Launch(lambda: lambda *_: None, [])

    monkeypatch.setattr(launch, "build", build)
    monkeypatch.setattr(launch, "require", lambda _: None)
    step([torch.empty(shape, dtype=dtype, device="meta") for shape in TREES["gpt2"]])
    return list(dict.fromkeys(texts))


ROUNDED = fo.chain(clipped_adamw(), fo.round_stochastically(0))
CARRIED = fo.chain(clipped_adamw(), fo.compensate_rounding(carry_dtype=torch.int8))
# A step and its dtype; the most instructions for an element, and the most registers.
COSTS = {
    "8 bits": (donated(fo.compact(clipped_adamw(), 8)), torch.float32, 110, 128),
    "4 bits": (donated(fo.compact(clipped_adamw(), 4)), torch.float32, 120, 128),
    "8 bits, as a class": (drop_in(8), torch.float32, 110, 128),
    "4 bits, as a class": (drop_in(4), torch.float32, 120, 128),
    "stochastic": (donated(ROUNDED), torch.bfloat16, 75, 96),
    "carried": (donated(CARRIED), torch.bfloat16, 85, 96),
    "adafactor": (donated(fo.adafactor(0.1)), torch.float32, 40, 96),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "8 bits" else pytest.mark.full) for x in COSTS]
)
def test_kernels_for_an_h100_move_vectors_in_few_instructions(name, tmp_path, monkeypatch):
    step, dtype, instructions, registers = COSTS[name]
    walks = [x for x in kernels_for_gpt2(step, dtype, monkeypatch) if "if whole:" in x]
    assert len(walks) >= 2 and not any("tl.load(piece + 2).to(tl.int64)" in x for x in walks)
    for listing in listings(walks, ("cuda", 90), tmp_path):
        used, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
        assert used <= registers and stack == 0
        found = list(loops(listing))
        assert found
        for way in found:
            most = 60 if "DFMA" in way else instructions  # Adafactor's vectors, in float64
            assert len(way) <= most * source.BLOCK // (32 * body.WARPS)
            assert {"LDG.E.128", "LDG.E.64"} & {*way} and not {"LDG.E.U8", "STS"} & {*way}


def test_a_kernels_name_says_what_it_does():
    tx, params = fo.compact(clipped_adamw(), 8, min_size=8), [torch.ones(2, 8)]
    fused = fo.fuse(tx, donate=True, backend="triton")
    fused(params, copied(params), tx.init(params))
    names = re.findall(r"^def funcopt_(\w+)", fused.source(), re.M)
    assert names == ["sum", "join_scalars", "store5_packed_scalars"]


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_whole_registry_compiles_for_real_gpus(target, tmp_path):
    from tests.registry import entries

    sources = []
    for entry in entries("fuse"):
        tx, params = entry.make(), entry.params()
        fused = fo.fuse(tx, donate=True, backend="triton")
        next(entry.run(fused, params, tx.init(params)))
        sources.append(fused.source())
    assert len(listings(sources, target, tmp_path)) > 100


@pytest.mark.parametrize(
    "fn",
    [
        lambda g, count: (1 - (g * 1e-3).exp()) * 1e3,
        lambda g, count: g * (count * 0.1).exp().log().mul(10).floor(),
        lambda g, count: ((g.abs() ** 0.7).view(torch.int32) & 65535).float(),
    ],
    ids=["cancellation", "step", "last bits"],
)
def test_a_formula_that_magnifies_rounding_passes_the_check(fn):
    tx, x = Formula(lambda g, p, count, a: (fn(g, count), a)), [torch.ones(3)]
    fused = fo.fuse(tx, backend="triton")
    fused(x, x, tx.init(x))
    assert "Triton kernel" in fused.explain()
