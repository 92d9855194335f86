"""The compiler and the cache of C++ kernels, when they work and when they do not."""

import errno
import grp
import os
import pwd
import shutil
import stat
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import funcopt as fo
from funcopt._engine.backends.cpp import cache, compiler
from funcopt._engine.runtime import cache as executables
from tests.support.engine import assert_unchanged, clipped_adamw, copied, follow, run_python

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch, funcopt as fo
for rate, decay in ((0.1, 0.1), (0.2, 0.3)):
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(rate, weight_decay=decay))
    params, grads = [torch.ones(40), torch.ones(3, 3)], [torch.randn(40), torch.randn(3, 3)]
    fused = fo.fuse(tx)
    result = fused(params, grads, tx.init(params))
    heavy = {"torch._inductor.codecache", "torch._dynamo", "triton"} & set(sys.modules)
    print(heavy or "light", fused.explain())
    with fo.eager():
        torch.testing.assert_close(result, fo.step(tx, params, grads, tx.init(params)))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, unwarned):
    """An empty cache, in a process that has loaded nothing."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "a cache"))
    monkeypatch.setattr(cache, "_loaded", {})
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "a cache" / "funcopt"


def steps(backend="auto"):
    """Step as a new process would, and return the report."""
    cache._loaded.clear()
    tx = fo.scale(0.5)
    return follow(tx, [torch.ones(40)], lambda _: [torch.randn(40)], backend=backend).explain()


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_another_process_needs_no_compiler_even_for_other_hyperparameters(folder):
    follow(clipped_adamw(), [torch.ones(9)], lambda _: [torch.ones(9)], steps=1, donate=False)
    done = run_python(SCRIPT, CXX="no-such-compiler")
    assert done.stdout.count("C++ kernel") == 4 and done.stdout.count("light") == 2
    assert "Warning" not in done.stderr


def test_with_no_compiler_it_warns_once_and_gives_the_same_values(folder):
    done = run_python(SCRIPT, CXX="no-such-compiler")
    assert done.stderr.count("Install g++") == 1
    assert done.stdout.count("fell back (there is no C++ compiler)") == 4


FAILING = {
    "exits": "echo 'omp.h: No such file' >&2; exit 1",
    "says nonsense": r"printf '\377\376'; exit 1",
    "writes nothing": "exit 0",
    "writes rubbish": "echo rubbish > kernel.so",
    "exports nothing": "echo 'int x;' > kernel.cpp; exec g++ \"$@\"",
}


@pytest.mark.parametrize("fault", FAILING)
def test_a_failing_compiler(folder, tmp_path, monkeypatch, fault):
    monkeypatch.setenv("CXX", script(tmp_path / "compiler", FAILING[fault]))
    with pytest.warns(RuntimeWarning, match="torch back end") as caught:
        assert "fallback" in steps() and "fallback" in steps()
    assert len(caught) == 1

    tx, params = clipped_adamw(), [torch.ones(9)]
    state = tx.init(params)
    before = copied((params, state))
    with pytest.raises(RuntimeError, match="backend='cpp' cannot .*backend='auto'"):
        fo.fuse(tx, donate=True, backend="cpp")(params, [torch.ones(9)], state)
    assert_unchanged((params, state), before)

    monkeypatch.setenv("CXX", "no-such-compiler")  # what it left is not taken for a kernel
    with pytest.raises(RuntimeError, match="no C\\+\\+ compiler"):
        steps("cpp")


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:4096], lambda x: b"", lambda x: x[:-900] + bytes(900), lambda x: x[::-1]],
)
def test_a_damaged_kernel_is_built_again(folder, damage):
    tx, x = fo.scale(2.0), [torch.ones(40)]
    running = fo.fuse(tx, backend="cpp")
    running(x, [torch.ones(40)], tx.init(x))
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    for path, data in whole.items():
        path.write_bytes(damage(data))
    assert running(x, [torch.ones(40)], tx.init(x))[0][0].tolist() == [3] * 40
    assert "C++ kernel" in steps("cpp")
    assert {path: path.read_bytes() for path in folder.iterdir()} == whole


def test_a_cache_that_cannot_be_made_is_done_without(folder):
    folder.parent.write_text("a file, where a folder should be")
    Path(tempfile.gettempdir()).chmod(0o777)
    assert cache.folder() is None
    with warnings.catch_warnings(action="error"):
        assert "C++ kernel" in steps()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(folder, monkeypatch, code):
    write, bad = Path.write_bytes, [folder]

    def fail(path, data):
        if bad[0] not in path.parents:
            return write(path, data)
        write(path, data[:100])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert "C++ kernel" in steps() and not list(folder.iterdir())
    bad[0] = Path(folder.anchor)  # the temporary folder too
    executables.clear()
    with pytest.warns(RuntimeWarning, match="TMPDIR has room"):
        assert "fallback" in steps()


def test_a_temporary_folder_that_forbids_code(folder, monkeypatch):
    load = cache.ctypes.CDLL

    def refuse(path):
        if folder not in Path(path).parents and "torch_cpu" not in path:
            raise OSError("failed to map segment from shared object")
        return load(path)

    monkeypatch.setattr(cache.ctypes, "CDLL", refuse)
    assert "C++ kernel" in steps("cpp")


@pytest.mark.full
def test_processes_fill_one_cache_at_once(folder):
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda _: run_python(SCRIPT), range(2)):
            assert done.stdout.count("C++ kernel") == 4
    assert {path.suffix for path in folder.iterdir()} == {".so"}


def test_the_cache_is_private(folder):
    folder.mkdir(parents=True)
    folder.chmod(0o755)
    steps()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def give_away(monkeypatch, path):
    """From now on `path` seems to be another user's."""
    inode = path.lstat().st_ino

    def seen(look):
        def altered(*args):
            fields = list(status := look(*args))
            fields[stat.ST_UID] += 12345
            return os.stat_result(fields) if status.st_ino == inode else status

        return altered

    monkeypatch.setattr(Path, "lstat", seen(Path.lstat))
    monkeypatch.setattr(os, "fstat", seen(os.fstat))


def link(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))
    return path


def assert_nothing_is_loaded(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    executables.clear()
    with pytest.raises(RuntimeError, match="no C\\+\\+ compiler"):
        steps("cpp")


@pytest.mark.parametrize(
    ("place", "fault"),
    [
        *[("folder", x) for x in ("a link", "another's", "open", "open and sticky")],
        *[(x, y) for x in ("parent", "grandparent") for y in ("another's", "open", "their link")],
        ("parent", "a link into an open folder"),
        ("parent", "a link to itself"),
    ],
)
def test_a_folder_that_another_user_could_change_is_left(
    folder, tmp_path, monkeypatch, place, fault
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder.parent / "inner"))
    usual = cache.folder()
    assert usual == folder.parent / "inner" / "funcopt"
    path = {"folder": usual, "parent": usual.parent, "grandparent": folder.parent}[place]
    if fault.startswith("open"):
        path.chmod(0o1777 if "sticky" in fault else 0o777)
    elif fault == "a link into an open folder":
        (tmp_path / "open").mkdir()
        (tmp_path / "open").chmod(0o777)
        path.symlink_to(path.rename(tmp_path / "open" / "ours"))
    elif fault == "a link to itself":
        shutil.rmtree(path)
        path.symlink_to(path)
    elif fault == "a link":
        link(path)
    else:
        give_away(monkeypatch, link(path) if fault == "their link" else path)
    holder = usual.parent if place == "folder" else Path(tempfile.gettempdir())
    assert cache.folder() == holder / f"funcopt-{os.geteuid()}"


def test_a_sticky_parent_and_our_own_link_to_a_parent_are_safe(folder):
    folder.parent.mkdir()
    link(folder.parent).chmod(0o1777)
    assert cache.folder() == folder


@pytest.mark.parametrize(
    ("name", "members", "is_safe"), [("me", [], True), ("me", ["you"], False), ("staff", [], False)]
)
def test_only_a_users_own_group_may_write(folder, monkeypatch, name, members, is_safe):
    group = SimpleNamespace(gr_gid=7, gr_name=name, gr_mem=members)
    monkeypatch.setattr(grp, "getgrgid", lambda _: group)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_gid=7, pw_name="me"))
    folder.parent.mkdir()
    folder.parent.chmod(0o775)
    assert (cache.folder() == folder) == is_safe


def test_a_refused_folder_is_neither_read_nor_written(folder, monkeypatch):
    steps()
    before = sorted(link(folder).iterdir())
    with monkeypatch.context() as patch:
        assert_nothing_is_loaded(patch)
    assert "C++ kernel" in steps("cpp") and sorted(folder.iterdir()) == before
    assert {x.name for x in cache.folder().iterdir()} == {x.name for x in before}


def test_another_users_kernels_are_never_loaded(folder, monkeypatch):
    steps()
    for path in folder.iterdir():
        give_away(monkeypatch, path)
    assert_nothing_is_loaded(monkeypatch)


def test_a_kernel_under_anothers_key_is_never_loaded(folder):
    def answers():
        cache._loaded.clear()
        wanted = [("f", f'extern "C" int f() {{ return {k}; }}') for k in (1, 2)]
        return [f() for f in cache.functions(wanted)]

    assert answers() == [1, 2]
    paths = list(folder.iterdir())
    for path, other in zip(paths, paths[::-1]):
        path.rename(folder / f"{other.name.rpartition('-')[0]}-{path.name.rpartition('-')[2]}")
    assert answers() == [1, 2]


@pytest.mark.parametrize("change", ["compiler", "arguments", "flags", "processor"])
def test_the_key_holds_all_that_shapes_a_kernel(folder, tmp_path, monkeypatch, change):
    steps()
    count = len(list(folder.iterdir()))
    steps()
    assert len(list(folder.iterdir())) == count
    if change == "compiler":
        monkeypatch.setenv("CXX", script(tmp_path / "my compiler", 'exec g++ "$@"'))
    elif change == "arguments":
        monkeypatch.setenv("CXX", "g++ -pipe")
    elif change == "flags":
        monkeypatch.setattr(compiler, "_GNU_FLAGS", (*compiler._GNU_FLAGS, "-pipe"))
    else:
        monkeypatch.setattr(compiler, "processor", lambda: "another")
    steps("cpp")
    assert len(list(folder.iterdir())) == 2 * count
