"""What a bug report must say of a machine."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

from funcopt._engine.backends.cpp import cache, compiler


def _version(module: str) -> str:
    """That of the distribution which has `module`. Triton's go by several names."""
    names = importlib.metadata.packages_distributions().get(module, [module])
    try:
        return importlib.metadata.version(names[0])
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _compiler() -> str:
    if (found := compiler.find()) is None:
        return "none found"
    command = [*found.command, *["--version"] * (not found.is_msvc)]
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    except OSError as error:
        return str(error)
    return (done.stdout + done.stderr).strip().partition("\n")[0] or found.command[0]


def _name(device: torch.device) -> str:
    if device.type != "cpu":
        name = getattr(torch.get_device_module(device), "get_device_name", None)
        return name(device) if name else platform.machine()
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", info.read_text(), re.M) if info.exists() else None
    cpu = model[1] if model else platform.processor() or platform.machine()
    return f"{cpu} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def facts(device: torch.device, backend: str) -> dict[str, str]:
    toolkits = {"CUDA": torch.version.cuda, "HIP": torch.version.hip}
    found = {
        "funcopt": _version("funcopt"),
        "Python": platform.python_version(),
        "torch": ", ".join([torch.__version__, *[f"{k} {v}" for k, v in toolkits.items() if v]]),
    }
    if device.type != "cpu" or backend == "triton":
        setting = os.environ.get("TRITON_INTERPRET")
        found["Triton"] = _version("triton") + f", TRITON_INTERPRET={setting}" * bool(setting)
    else:
        found["C++ compiler"] = _compiler()
        found["Kernel cache"] = str(cache.folder() or "none: no folder is safe and writable")
    return found | {
        "OS": platform.platform(),
        "Device": f"{device}: {_name(device)}",
        "Back end asked for": backend,
    }
