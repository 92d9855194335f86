"""Finding a C++ compiler, and calling it."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from funcopt._engine.backends.base import Unavailable

REMEDY = (
    "Install g++ or clang++ (apt install g++, or xcode-select --install), or set CXX to the path "
    "of one"
)
# No flag here changes a value: errno and floating-point traps are all that is given up.
_GNU_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-w", "-fwrapv"),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    "-fno-tree-slp-vectorize",  # g++ 12 gets an unrolled maximum of equal terms wrong, or crashes
)
_MSVC_FLAGS = ("/nologo", "/std:c++17", "/O2", "/LD", "/w", "/fp:precise", "/utf-8", "/EHs")


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def processor() -> str:
    """The kind of machine on which a library that is built here can run."""
    info = Path("/proc/cpuinfo")
    features = re.search(r"^(flags|Features).*", info.read_text(), re.M) if info.exists() else None
    model = features[0] if features else platform.processor()
    return f"{sys.platform} {platform.machine()} {torch.backends.cpu.get_cpu_capability()} {model}"


_LONG = 50_000  # characters; g++ takes four times as long over such a kernel at the widest vectors


class Compiler(NamedTuple):
    command: tuple[str, ...]

    @property
    def is_msvc(self) -> bool:
        return Path(self.command[0]).stem.lower() in ("cl", "clang-cl")

    def flags(self, length: int = 0) -> tuple[str, ...]:
        """For a source of so many characters."""
        vectors = torch.backends.cpu.get_cpu_capability()
        if self.is_msvc:
            return (*_MSVC_FLAGS, *["/arch:AVX2"] * vectors.startswith("AVX"))
        widest = ["-mprefer-vector-width=512"] * (vectors == "AVX512" and length < _LONG)
        widest += ["-mno-avx512f"] * (vectors == "AVX2")  # as `ATEN_CPU_CAPABILITY` may ask
        return (*_GNU_FLAGS, *["-march=native"] * _is_x86(), *widest)  # others' baselines will do

    def identity(self) -> str:
        """Text that changes with the compiler or its flags, and takes no process to find."""
        binary = os.stat(self.command[0])
        return repr((self.command, binary.st_size, binary.st_mtime_ns, self.flags()))

    def build(self, source: str, folder: Path) -> bytes:
        """The shared library, built in an empty folder."""
        (folder / "kernel.cpp").write_text(source, encoding="utf-8")
        name = "kernel.dll" if self.is_msvc else "kernel.so"
        output = [f"/Fe{name}"] if self.is_msvc else ["-o", name]
        command = [*self.command, *self.flags(len(source)), "kernel.cpp", *output]
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            said = f"{shlex.join(command)} exited with {done.returncode}.\n{done.stdout[:1000]}"
            raise Unavailable("the C++ compiler failed", REMEDY, said.strip())
        return (folder / name).read_bytes()


def find() -> Compiler | None:
    """The compiler that `CXX` names, with any arguments, or else the first usual one."""
    if given := os.environ.get("CXX"):
        commands = [[given], given.split()]  # a path may have spaces in it
    else:
        commands = [[name] for name in ("g++", "clang++", "c++", *["cl"] * (os.name == "nt"))]
    for name, *arguments in filter(None, commands):
        if (path := shutil.which(name)) is not None:
            return Compiler((os.path.abspath(path), *arguments))
    return None
