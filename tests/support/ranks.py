"""Real gloo ranks on loopback, started once for each world size and shared by all tests.

Run a whole test on every rank, with its parameters and picklable fixtures such as `tmp_path`:

    @ranks.on(2)
    def test_something(tmp_path): ...

Or call a module-level function on every rank and look at what each returned:

    first, second = ranks.run(2, function, *args)

A failure on any rank ends all of them, so that none is left waiting. The next call starts afresh.
"""

import atexit
import datetime
import faulthandler
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from funcopt._engine.runtime import cache

TIMEOUT = 200  # seconds
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_context = multiprocessing.get_context("forkserver")
_PRELOADED = (
    "_dynamo",
    "distributed.checkpoint",
    "distributed.fsdp",
    "distributed.tensor.parallel",
)
_context.set_forkserver_preload(["pytest", *(f"torch.{name}" for name in _PRELOADED)])
_pools = {}


class RankError(AssertionError):
    """A rank raised, died or took too long."""


def run(world, function, *args, **kwargs):
    """Call a module-level function on each of `world` ranks; return the results in rank order."""
    job = pickle.dumps((function.__module__, function.__name__, args, kwargs))
    __tracebackhide__ = True
    if world not in _pools:
        _pools[world] = _Pool(world)
    try:
        return _pools[world].run(job)
    except BaseException:
        _pools.pop(world).close()
        raise


def on(world):
    """Decorate a test so that its body runs on each of `world` ranks, and mark it as slow."""

    def decorate(body):
        @functools.wraps(body)
        def test(*args, **kwargs):
            run(world, body, *args, **kwargs)

        test.on_a_rank = body
        return pytest.mark.slow(test)

    return decorate


@functools.cache
def mesh(*shape, names=None):
    """On a rank: a CPU mesh over all ranks. It is made once, since making groups is slow."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


class _Pool:
    def __init__(self, world):
        self.directory = tempfile.TemporaryDirectory(prefix="ranks")
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = _context.Pipe()
            arguments = (rank, world, Path(self.directory.name), theirs)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, job):
        __tracebackhide__ = True
        for pipe in self.pipes:
            pipe.send_bytes(job)
        results, deadline = {}, time.monotonic() + TIMEOUT
        while waiting := [rank for rank in range(len(self.pipes)) if rank not in results]:
            pipes = [self.pipes[rank] for rank in waiting]
            ready = multiprocessing.connection.wait(pipes, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankError(f"Ranks {waiting} did not finish in {TIMEOUT} s.{self.stacks()}")
            for rank in map(self.pipes.index, ready):
                try:
                    succeeded, results[rank] = pickle.loads(self.pipes[rank].recv_bytes())
                except (EOFError, ConnectionError):
                    raise RankError(f"Rank {rank} died.") from None
                if not succeeded:
                    raise RankError(f"Rank {rank} failed:\n{results[rank]}")
        return [results[rank] for rank in range(len(self.pipes))]

    def stacks(self):
        for process in self.processes:
            os.kill(process.pid, signal.SIGUSR1)
        time.sleep(0.5)
        files = sorted(Path(self.directory.name).glob("rank*"))
        return "".join(f"\n{file.name}: {file.read_text()[:1500]}" for file in files)

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes):
            process.join()
            pipe.close()
        self.directory.cleanup()


@atexit.register
def _close_all():
    while _pools:
        _pools.popitem()[1].close()


def _serve(rank, world, directory, pipe):
    stack = (directory / f"rank {rank}").open("w")
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, world, rank)
    while True:
        try:
            job = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            module, name, args, kwargs = pickle.loads(job)
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            cache.clear()
            result = getattr(function, "on_a_rank", function)(*args, **kwargs)
            reply = pickle.dumps((True, result))
        except BaseException:  # pytest's own failures are no Exceptions
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)
