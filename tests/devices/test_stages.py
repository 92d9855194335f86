"""Every stage on the simulated accelerator: no fault, and the CPU's values."""

import pytest
import torch

import funcopt as fo
from funcopt._base import numerics
from funcopt.tree import _leafwise
from tests.registry import Entry, entries, tiered
from tests.support.devices import WAYS, WithTensors, assert_close, check, misplaced
from tests.support.simulator import CPU, SYNC, Accelerator, DeviceError
from tests.support.trees import CASES

BY_NAME = {entry.name: entry for entry in entries()}
SPECTRAL = BY_NAME["contrib.scale_by_muon:spectral"]
ALL = [entry for entry in entries() if entry is not SPECTRAL]
# These entries' own functions, the loss and the measure, add leaves up where they lie.
ADD_ACROSS_LEAVES = ("snapshot", "monitor", "measure_with_ema")
ADD_ACROSS_LEAVES += ("contrib.sophia", "contrib.hutchinson_estimator_diag_hessian")
# For the rarer circumstances: those that make scalars, constants and flags on the device.
FEW = ("adamw:masked", "chain", "adafactor:factored", "contrib.prodigy", "accumulate:counted")
SPREADABLE = [
    entry for entry in entries("device") if entry in ALL and entry.name not in ADD_ACROSS_LEAVES
]


@pytest.mark.parametrize("entry", tiered(ALL))
def test_eagerly_with_missing_gradients_and_cpu_extras(entry):
    check(Accelerator(), entry, missing=(1, 2), cpu_extras=True)


@pytest.mark.parametrize("entry", tiered(ALL, *FEW))
def test_fused(entry):
    check(Accelerator(), entry, "fused")


@pytest.mark.parametrize("entry", tiered(ALL))
def test_donated_with_missing_gradients_and_cpu_extras(entry):
    check(Accelerator(), entry, "donated", missing=range(99), cpu_extras=True)


@pytest.mark.parametrize("entry", tiered(ALL))
def test_cpu_tensors_as_hyperparameters_on_a_device_with_no_float64(entry):
    check(Accelerator(float64=False), entry, lib=WithTensors(torch.float32), steps=2)


@pytest.mark.parametrize("way", ["eager", "donated"])
@pytest.mark.parametrize("entry", tiered(ALL, *FEW))
def test_cpu_tensors_as_hyperparameters(entry, way):
    check(Accelerator(), entry, way, lib=WithTensors(torch.float64))


@pytest.mark.parametrize("way", ["eager", "donated"])
@pytest.mark.parametrize("entry", tiered(ALL, *FEW))
def test_with_no_float64(entry, way):
    check(Accelerator(float64=False), entry, way, missing=(1,), lib=WithTensors(torch.float32))


@pytest.mark.parametrize("entry", tiered([e for e in entries("complex") if e in ALL], *FEW))
def test_complex_leaves(entry):
    check(Accelerator(), entry, dtype=torch.complex64)


@pytest.mark.parametrize("way", ["eager", "donated"])
@pytest.mark.parametrize("entry", tiered(SPREADABLE, *FEW))
def test_leaves_on_two_devices(entry, way):
    check(Accelerator(2), entry, way, missing=(1,))


def test_flatten_joins_leaves_of_two_devices():
    check(Accelerator(2), BY_NAME["flatten"], missing=(1,))


def test_hyperparameters_do_become_tensors():
    assert repr(WithTensors(torch.float32).adam(0.5)).count("tensor(") == 5


@pytest.mark.parametrize("way", WAYS)
def test_muons_spectral_norm_waits_for_its_solver_and_for_nothing_else(way):
    with pytest.raises(DeviceError):
        check(gpu := Accelerator(), SPECTRAL, way)
    assert {fault[:2] for fault in gpu.faults} == {(SYNC, "aten._linalg_eigh.default")}
    check(Accelerator(), SPECTRAL, way, allowed=[SYNC])


def counted(call):
    return {"count": torch.tensor(1 + call.step % 3), "found_inf": torch.tensor([call.step == 2])}


WINDOWS = {
    "guard inside": lambda lib: lib.accumulate(lib.apply_if_finite(lib.adam(0.1)), 2),
    "guard outside": lambda lib: lib.apply_if_finite(lib.accumulate(lib.adam(0.1), 2)),
    "loss scale": lambda lib: lib.dynamic_loss_scale(lib.accumulate(lib.adam(0.1), 2)),
}


@pytest.mark.parametrize("way", ["eager", "donated"])
@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_closes_on_none_with_count_and_found_inf_on_the_cpu(name, way):
    entry = Entry(name, WINDOWS[name], extras=counted)
    check(Accelerator(), entry, way, missing=(1, 3, 4, 5, 7), cpu_extras=True)


@pytest.mark.parametrize("way", ["eager", "donated"])
@pytest.mark.parametrize("name", ["conditionally_mask", "lookahead"])
def test_a_guard_that_rewinds_a_position_on_the_cpu_waits_for_its_flag_alone(name, way):
    entry = Entry(name, lambda lib: lib.apply_if_finite(BY_NAME[name].build(lib)))
    check(gpu := Accelerator(), entry, way, allowed=[SYNC])
    flags = [x for x in gpu.made if x.device == CPU and x.dtype == torch.bool]
    assert 4 <= len(flags) <= 5  # one a step, and `last_finite` at the end
    with pytest.raises(DeviceError, match=SYNC):
        check(Accelerator(), entry, way)


@pytest.mark.parametrize("name", ["adafactor:factored", "contrib.muon"])
def test_a_replay_copies_no_constants(name):
    entry = BY_NAME[name]
    tx, step = entry.make(), fo.fuse(entry.make())
    with Accelerator() as gpu:
        params, grads = gpu.put(entry.params()), gpu.put(entry.params())
        state = tx.init(params)
        step(params, grads, state)
        gpu.faults.clear()
        gpu.made.clear()
        step(params, grads, state)
    assert gpu.made
    assert [made for made in gpu.made if made.source is not None] == []


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", [name for name in CASES if name != "allclose"])
def test_tree_functions(name, count):
    trees = [[torch.randn(3), torch.randn(2, 2)] for _ in range(2)]
    with Accelerator(count) as gpu:
        there = [[gpu.put(x, gpu.devices[-i]) for i, x in enumerate(tree)] for tree in trees]
        got = gpu.get(CASES[name](fo.tree, *there))
    torch.testing.assert_close(got, CASES[name](fo.tree, *trees), rtol=0, atol=0)


@pytest.mark.parametrize("norm_type", [1, 2, 3, "inf"])
@fo.eager()
def test_clipping_over_two_devices_moves_only_totals(norm_type, monkeypatch):
    monkeypatch.setattr(_leafwise, "DEVICE_BLOCK", block := 256)
    shapes = [(2048,), (64, 32), (1, 64, 32), (2, 2048), (3,), (5,)]
    grads, tx = [torch.randn(s) for s in shapes], fo.clip_by_global_norm(1.0, norm_type=norm_type)
    with Accelerator(2) as gpu:
        there = [gpu.put(x, gpu.devices[i % 2]) for i, x in enumerate(grads)]
        state = tx.init(there)
        gpu.made.clear()
        updates, state = tx.update(there, state)
        made = list(gpu.made)
        assert [x.device for x in updates] == [x.device for x in there]
        got = gpu.get((updates, state))
    assert_close(got, tx.update(grads, tx.init(grads)), 1e-6)
    assert max(x.size for x in made if x.dtype == torch.float64) <= 2 * block
    first, second = gpu.devices
    assert [x.size for x in made if x.source == second] == [3] * (2 if norm_type == 3 else 1)
    assert {x.size for x in made if x.source == first} == {1}


def test_a_move_to_the_cpu_waits():
    with pytest.raises(DeviceError) as caught, Accelerator() as gpu:
        numerics.moved(gpu.put(torch.ones(1)), CPU)
    assert caught.value.kinds == {SYNC}


def test_a_move_to_the_device_can_be_differentiated_and_batched():
    def loss(rate, x):
        return fo.step(fo.sgd(rate), [x], [x], fo.sgd(1.0).init([x]))[0][0].sum()

    rates, x = torch.tensor([0.1, 0.2]), torch.arange(3.0)
    with Accelerator() as gpu:
        there = gpu.put(x)
        losses = gpu.get(torch.func.vmap(loss, (0, None))(rates, there))
        with gpu.allowing(SYNC):  # the derivative goes back to the CPU
            slope = torch.func.grad(loss)(rates[0], there)
    torch.testing.assert_close(losses, 3 * (1 - rates))
    torch.testing.assert_close(slope, torch.tensor(-3.0))


@pytest.mark.slow
def test_dynamo_traces_the_moves_to_a_device():
    """On bare `meta` tensors, since Dynamo has stand-ins of its own."""
    inner = fo.chain(fo.clip_by_global_norm(1.0), fo.adam(0.1, torch.tensor(0.9)))
    tx, params = fo.accumulate(inner, 2), [torch.ones(2, device="meta") for _ in range(2)]
    step = torch.compile(fo.step, fullgraph=True, backend="eager")
    new, state = step(tx, params, [params[0], None], tx.init(params), count=torch.tensor(2))
    assert misplaced((new, state), [torch.device("meta")]) == []
    assert state.mini_step == 1
