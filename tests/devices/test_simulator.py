"""The simulator catches each kind of fault, and lets through what CUDA does without waiting."""

import pytest
import torch
import torch.distributed as dist

from tests.support.devices import fake_ranks
from tests.support.simulator import (
    COLLECTIVE,
    DOUBLE,
    MIXED,
    RACE,
    SYNC,
    UPLOAD,
    Accelerator,
    DeviceError,
)

TWO, YES, VECTOR = torch.tensor(2.0), torch.tensor(True), torch.ones(3)

FAULTS = {
    "a CPU vector": (MIXED, lambda x: x + VECTOR),
    "one CPU element": (MIXED, lambda x: x * VECTOR[:1]),
    "stack": (MIXED, lambda x: torch.stack([x[0], TWO])),
    "a CPU mask": (MIXED, lambda x: x.masked_fill(YES, 0)),
    "addcmul's first factor": (MIXED, lambda x: torch.addcmul(x, TWO, x)),
    "two CPU bounds": (MIXED, lambda x: x.clamp(-TWO, TWO)),
    "into a CPU scalar": (MIXED, lambda x: TWO.clone().add_(x[0])),
    "a device's index": (MIXED, lambda x: VECTOR[x.long()]),
    "item": (SYNC, lambda x: x[0].item()),
    "bool": (SYNC, lambda x: bool(x[0] > 0)),
    "float": (SYNC, lambda x: float(x[0])),
    "tolist": (SYNC, lambda x: x.tolist()),
    "numpy": (SYNC, lambda x: x.numpy()),
    "format": (SYNC, lambda x: f"{x[0]:g}"),
    "cpu": (SYNC, lambda x: x.cpu()),
    "copy_ to the host": (SYNC, lambda x: torch.empty(3).copy_(x)),
    "nonzero": (SYNC, lambda x: x.nonzero()),
    "a mask as index": (SYNC, lambda x: x[x > 0]),
    "equal": (SYNC, lambda x: torch.equal(x, x)),
    "a tensor to fill with": (SYNC, lambda x: x.masked_fill(x > 0, x[0])),
    "a solver": (SYNC, lambda x: torch.linalg.eigvalsh(x.diag())),
    "tensor": (UPLOAD, lambda x: torch.tensor([1.0], device=x.device)),
    "as_tensor": (UPLOAD, lambda x: torch.as_tensor(1.0, device=x.device)),
    "new_tensor": (UPLOAD, lambda x: x.new_tensor([1.0])),
    "to": (UPLOAD, lambda x: TWO.to(x.device)),
    "copy_ to the device": (UPLOAD, lambda x: x.copy_(VECTOR)),
    "a list as index": (UPLOAD, lambda x: x[[0, 2]]),
    "a CPU index": (UPLOAD, lambda x: x[VECTOR.long()]),
    "where": (UPLOAD, lambda x: torch.where(YES, x, -x)),
    "an unawaited download": (RACE, lambda x: x.to("cpu", non_blocking=True)),
}

FINE = {
    "a CPU scalar": lambda x: (TWO * x + TWO) ** TWO > TWO,
    "addcmul's second factor": lambda x: torch.addcmul(x, x, TWO),
    "to": lambda x: x + VECTOR.to(x.device, non_blocking=True),
    "copy_": lambda x: x.copy_(VECTOR, non_blocking=True),
    "full": lambda x: torch.full((2,), 3.0, device=x.device),
    "a device's index": lambda x: x[torch.arange(2, device=x.device)],
    "writing through a view": lambda x: (x[1:].mul_(2), x)[1],
    "a lazy conjugate": lambda x: torch.complex(x, x)[None].conj() @ torch.complex(x, -x),
}


def kinds_of(fn, **options):
    with pytest.raises(DeviceError) as caught, Accelerator(**options) as gpu:
        fn(gpu.put(torch.arange(3.0)))
    assert caught.value.__cause__ is None
    return caught.value.kinds


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fault_is_caught(name, mode):
    kind, fn = FAULTS[name]
    with mode():
        assert kinds_of(fn) == {kind}


@pytest.mark.parametrize("name", FINE)
def test_the_rest_gives_the_cpus_values(name):
    with Accelerator() as gpu:
        result = FINE[name](gpu.put(torch.arange(3.0)))
        assert result.device == gpu.device
        result = gpu.get(result)
    assert torch.equal(result, FINE[name](torch.arange(3.0)))


def test_two_accelerators_do_not_mix_even_in_a_scalar():
    assert kinds_of(lambda x: x * x[0].to("meta:1"), count=2) == {MIXED}


def test_a_device_may_lack_float64():
    assert kinds_of(lambda x: x.double(), float64=False) == {DOUBLE}
    assert kinds_of(lambda x: x[0] * TWO.double(), float64=False) == {DOUBLE}


def test_a_collective_refuses_a_cpu_tensor():
    with fake_ranks() as group:
        assert kinds_of(lambda x: dist.all_reduce(torch.ones(1), group=group)) == {COLLECTIVE}
        with Accelerator() as gpu:
            dist.all_reduce(gpu.put(VECTOR), group=group)
    assert gpu.faults == []


def test_allowing_one_kind_allows_no_other():
    with pytest.raises(DeviceError) as caught, Accelerator() as gpu, gpu.allowing(SYNC):
        VECTOR.to(gpu.device).tolist()
    assert caught.value.kinds == {UPLOAD}
