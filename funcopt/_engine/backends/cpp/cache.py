"""Shared libraries: from this process, from the disk, or built now.

A file's name holds three hashes: of the source and the processor, of the compiler and its flags,
and of those two with its own bytes. So a damaged or renamed file is never loaded, and a machine
with no compiler can still find its kernels. The cache is only ever a saving: one that cannot be
written, or that another user could change, is done without.
"""

import contextlib
import ctypes
import getpass
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from funcopt._engine.backends.base import Unavailable
from funcopt._engine.backends.cpp import compiler as _compiler

_SUFFIX = ".dll" if os.name == "nt" else ".so"
_OTHERS = 0o077  # the permissions of all but the owner

_loaded: dict[tuple[tuple[str, str], str | None, str | None], Any] = {}


def _hash(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:24]


def _named(stem: str, data: bytes) -> str:
    return f"{stem}-{_hash(stem.encode() + data)}{_SUFFIX}"


def _is_ours(status: os.stat_result) -> bool:
    return os.name == "nt" or status.st_uid == os.geteuid()


def _is_shared(status: os.stat_result) -> bool:
    """Whether others may write. Many systems give each user a group, and let that group write."""
    if os.name == "nt" or not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        group, user = grp.getgrgid(status.st_gid), pwd.getpwuid(os.geteuid())
        if group.gr_gid == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}:
            return bool(status.st_mode & stat.S_IWOTH)
    return True


def _holds_safely(path: Path) -> bool:
    """Whether no other user can move what we put in `path`. What is missing of it is made."""
    system = 0, os.stat(path.anchor).st_uid  # in a user namespace, root has another number
    for part in (*reversed(path.parents), path):
        if not part.exists():  # or it is a link to nothing, and this raises
            part.mkdir(0o755, exist_ok=True)
        status = part.lstat()
        if not _is_ours(status) and status.st_uid not in system:
            return False
        if stat.S_ISLNK(status.st_mode):
            if not _holds_safely(part.parent / part.readlink()):
                return False
        elif _is_shared(status) and not status.st_mode & stat.S_ISVTX:
            return False
    return True


def _is_private(path: Path) -> bool:
    """Whether `path` is a folder that only we can fill or replace. It is made if it is missing."""
    if not _holds_safely(path.parent):
        return False
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and _is_ours(status) and not _is_shared(status)


def folder() -> Path | None:
    """A private folder: in Inductor's cache if that is safe, or else in the temporary folder.

    Asking Inductor where its cache is would take seconds.
    """
    root = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not root:
        try:
            user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
        except (KeyError, OSError, ImportError):
            user = f"uid_{os.getuid()}"
        root = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    own = "funcopt" if os.name == "nt" else f"funcopt-{os.geteuid()}"
    for path in (Path(root, "funcopt"), Path(root, own), Path(tempfile.gettempdir(), own)):
        with contextlib.suppress(OSError):
            if _is_private(path.absolute()):
                return path.absolute()
    return None


def _cached(home: Path | None, pattern: str) -> tuple[bytes, str] | None:
    """The bytes and the name of a sound file."""
    with contextlib.suppress(OSError):
        for path in home.glob(pattern) if home else ():
            with path.open("rb") as file:
                data, ours = file.read(), _is_ours(os.fstat(file.fileno()))
            if ours and path.name == _named(path.name.rpartition("-")[0], data):
                return data, path.name
    return None


def _keep(data: bytes, path: Path) -> None:
    with contextlib.suppress(OSError):
        path.parent.chmod(path.parent.stat().st_mode & ~_OTHERS)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(0o600)
            draft.write_bytes(data)
            draft.replace(path)  # in one move, since other ranks may be doing the same


def _load(name: str, source: str, compiler: _compiler.Compiler | None) -> Any:
    key = _hash(source + _compiler.processor())
    stem = f"{key}-{'*' if compiler is None else _hash(compiler.identity())}"
    home = folder()
    with tempfile.TemporaryDirectory(prefix="funcopt", ignore_cleanup_errors=True) as scratch:
        if (found := _cached(home, f"{stem}-*{_SUFFIX}")) is not None:
            data, file = found
        elif compiler is None:
            raise Unavailable("there is no C++ compiler", _compiler.REMEDY)
        else:
            data = compiler.build(source, Path(scratch))
            file = _named(stem, data)
        # A mapped file that someone cuts short kills the process, so this one maps its own copy.
        own = Path(scratch, f"{key}{_SUFFIX}")
        own.write_bytes(data)
        try:
            function = ctypes.CDLL(str(own))[name]
        except OSError as error:  # the temporary folder may forbid code
            if home is None:
                raise
            return _load_in_place(name, data, home / file, error)
    if home and found is None:
        _keep(data, home / file)
    return function


def _load_in_place(name: str, data: bytes, path: Path, error: OSError) -> Any:
    if _cached(path.parent, path.name) is None:
        _keep(data, path)
    if _cached(path.parent, path.name) is None:
        raise error
    try:
        return ctypes.CDLL(str(path))[name]
    except (OSError, AttributeError):
        path.unlink(missing_ok=True)
        raise


def functions(wanted: Sequence[tuple[str, str]]) -> list[Any]:
    """The function for each pair of a name and a source. Missing ones are built side by side."""
    settings = os.environ.get("CXX"), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    missing = [pair for pair in dict.fromkeys(wanted) if (pair, *settings) not in _loaded]
    if missing:
        compiler, pool = _compiler.find(), ThreadPoolExecutor(min(torch.get_num_threads(), 8))
        try:
            for pair, function in zip(
                missing, pool.map(lambda x: _load(x[0], x[1], compiler), missing)
            ):
                _loaded[pair, *settings] = function
        except (OSError, AttributeError) as error:
            reason = "a C++ kernel could not be built or loaded"
            remedy = "Check CXX, and that TMPDIR has room and allows code to run"
            raise Unavailable(reason, remedy, str(error)) from error
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return [_loaded[pair, *settings] for pair in wanted]
