"""The 16-bit dtypes in which a device has instructions to multiply matrices."""

import functools
import platform

import torch

from funcopt._base.compat import constant_result


@constant_result
def narrow_products(device: torch.device) -> tuple[torch.dtype, ...]:
    """The one with more digits comes first. The meta device stands for a GPU."""
    return _narrow_products(device.type, device.index)


@functools.cache
def _narrow_products(kind: str, index: int | None) -> tuple[torch.dtype, ...]:
    if kind == "cpu":
        half, brain = _of_cpu()
    elif kind == "cuda":
        major = torch.cuda.get_device_capability(index)[0]
        half, brain = major >= 7, major >= 8
    else:
        half, brain = kind in ("meta", "xpu", "mps"), kind in ("meta", "xpu", "xla")
    return (torch.float16,) * half + (torch.bfloat16,) * brain


def _of_cpu() -> tuple[bool, bool]:
    """Of float16, only AMX's products count, since the others do not add up in float32."""
    if not torch.backends.mkldnn.is_available():
        return False, False
    if platform.machine().lower() not in ("x86_64", "amd64"):  # on x86, this test passes emulation
        return False, bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if not hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu._is_amx_fp16_supported(), torch.cpu._is_avx512_bf16_supported()
    has = torch.cpu.get_capabilities()
    return bool(has.get("amx_fp16")), bool(has.get("avx512_bf16") or has.get("amx_bf16"))
