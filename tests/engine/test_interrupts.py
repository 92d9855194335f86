"""An interrupt leaves all of a donated step or none, and the next step works."""

import contextlib
import copy
import ctypes
import gc
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import optree
import pytest
import torch
from torch.distributed.tensor import Shard

import funcopt as fo
from funcopt._engine.runtime.interrupts import uninterrupted
from tests.support import ranks
from tests.support.donation import as_written, copied, gapped, ignoring, make
from tests.support.engine import assert_unchanged, clipped_adamw
from tests.support.pure import eager_step
from tests.support.sharding import spread, whole

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def signalled(step, at):
    """Run `step`, with SIGTERM at its n-th function entry or native return. Returns their number.

    Those are the places at which Python runs a handler.
    """
    events = 0

    def profile(frame, event, argument):
        nonlocal events
        if event in ("call", "c_return"):
            events += 1
            if events == at:
                signal.raise_signal(signal.SIGTERM)

    def leave(*_):
        raise SystemExit

    # Python drops an exception that is raised in a finalizer.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    with handling(signal.SIGTERM, leave):
        try:
            gc.disable()  # a collection calls finalizers and hooks, which shift the count
            sys.setprofile(profile)
            step()
        finally:
            sys.setprofile(None)
            gc.enable()
            sys.unraisablehook = hook
            assert signal.getsignal(signal.SIGTERM) is leave
    return events


def equal(a, b):
    (a, spec), (b, other) = optree.tree_flatten(a), optree.tree_flatten(b)
    return spec == other and all(torch.equal(*map(torch.as_tensor, pair)) for pair in zip(a, b))


def check_everywhere(start, tries):
    """`start()` gives a run's `step` and `look`. Interrupt it early, and above all late."""
    step, look = start()
    seen = [look()]
    for _ in range(2):
        step()
        seen.append(look())
    total, taken = signalled(start()[0], -1), set()
    rng = random.Random(0)
    places = {1, total, *(total - int(total ** rng.random()) + 1 for _ in range(tries))}
    for at in sorted(places | {rng.randrange(1, total) for _ in range(tries)}):
        step, look = start()
        try:
            events = signalled(step, at)
        except SystemExit:
            events = 0
        assert torch.is_grad_enabled()
        found = look()
        steps = int(not equal(found[0], seen[0][0]))
        assert equal(found, seen[steps]), (at, total)
        taken.add((steps, not events))
        step()
        assert equal(look(), seen[steps + 1]), (at, total)
    assert {(0, True), (1, True)} <= taken


def scheduled():
    return clipped_adamw(fo.linear_schedule(0.1, 0.2, 5))


def fused_run(tx, backend, change=lambda params: params, warm=True):
    first, grads, shared = make(), make(), fo.fuse(tx, donate=True, backend=backend)

    def start():
        params, given = change(copied(first)), change(copied(grads))
        state = tx.init(params)
        step = shared if warm else fo.fuse(tx, donate=True, backend=backend)
        return lambda: step(params, given, state), lambda: copied(whole((params, state)))

    return start


@pytest.mark.slow
@pytest.mark.parametrize("warm", [False, True])
def test_a_fused_step(backend, warm):
    tx = fo.sgd(0.1, momentum=0.5) if backend == "triton" else scheduled()
    check_everywhere(fused_run(tx, backend, warm=warm), 4 if backend == "triton" else 12)


CASES = {
    "complex": (scheduled, lambda params: fo.tree.map(lambda p: p * 1j, params)),
    "gaps": (scheduled, lambda params: fo.tree.map(torch.Tensor.copy_, gapped(params), params)),
    "as written": (lambda: fo.chain(scheduled(), as_written()), lambda params: params),
    "a window": (lambda: fo.chain(fo.sgd(0.1), fo.apply_every(1)), lambda params: params),
}


@pytest.mark.parametrize("name", CASES)
def test_a_step_of_several_writes(name):
    check_everywhere(fused_run(CASES[name][0](), "cpp", CASES[name][1]), 20)


@pytest.mark.slow
@ranks.on(1)
def test_dtensors():
    def shard(params):
        return fo.tree.map(lambda p: spread(p, ranks.mesh(), Shard(0)), params)

    tx = fo.chain(fo.scale_by_adam(), as_written())
    check_everywhere(fused_run(tx, "torch", shard), 6)
    params = shard(make())
    ignoring(tx, params, tx.init(params), fo.fuse(tx, donate=True, backend="torch"))


def test_a_number_that_an_interrupt_kept_from_the_caller_is_not_lost():
    tx, params, grads = as_written(zero=int), make(), make()
    state, step = tx.init(params), fo.fuse(tx, donate=True, backend="torch")
    expected = copied((params, state))
    for _ in range(3):
        expected = eager_step(tx, expected[0], grads, expected[1])

    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "alias":
            signal.raise_signal(signal.SIGINT)

    for _ in range(2):
        with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            try:
                sys.setprofile(profile)
                step(params, grads, state)
            finally:
                sys.setprofile(None)
    torch.testing.assert_close(step(params, grads, state), expected)
    with pytest.raises(ValueError, match="donated to an earlier step"):
        step(params, grads, state)


def optimizer_of(params, grads, tx, **options):
    params = {name: torch.nn.Parameter(p.clone()) for name, p in params.items()}
    for name, p in params.items():
        p.grad = grads[name]
    optimizer = fo.Optimizer(params, tx, **options)

    def look():
        shown = [optimizer.state[p] for p in params.values()], optimizer.param_groups[0]["lr"]
        values = [p.detach() for p in params.values()]
        return copy.deepcopy(
            (values, shown, optimizer.chain_state, optimizer.state_dict()["state"])
        )

    return optimizer, look


@pytest.mark.parametrize("options", [{"backend": "cpp"}, {"backend": "torch"}, {"fused": False}])
def test_an_optimizer(options):
    params, grads, tx = make(), make(), scheduled()
    tx = tx if options == {"backend": "cpp"} else fo.chain(as_written(), tx)

    def start():
        optimizer, look = optimizer_of(params, grads, tx, **options)
        optimizer.step()
        return optimizer.step, look

    check_everywhere(start, 15)


@posix
@pytest.mark.parametrize("options", [{"backend": "cpp"}, {"backend": "torch"}, {"fused": False}])
def test_timed_signals_in_an_optimizer_on_large_leaves(options):
    params = {name: torch.zeros(2**20) for name in "abcd"}
    grads = fo.tree.ones_like(params)
    tx = fo.chain(fo.scale_by_adam(0.5, 0.5), fo.scale_by_learning_rate(1.0))
    optimizer = optimizer_of(params, grads, tx, **options)[0]
    optimizer.step()
    began = time.perf_counter()
    optimizer.step()
    took = time.perf_counter() - began
    with handling(signal.SIGALRM, signal.default_int_handler):
        for i in range(12):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, took * (i + 1) / 12)
                while True:
                    optimizer.step()
            count = fo.tree.get(optimizer.chain_state, "count").item()
            for p in optimizer.param_groups[0]["params"]:  # each step moves each element by 1
                assert p.min().round() == p.max().round() == -count


@pytest.mark.parametrize("fused", [False, True])
def test_an_error_in_a_stage_changes_nothing_in_an_optimizer(fused):
    late = fo.GradientTransformation(
        lambda _: torch.tensor(2), lambda u, s, p: (u, s - 1 + 0 // int(s))
    )
    optimizer, look = optimizer_of(make(), make(), fo.chain(scheduled(), late), fused=fused)
    optimizer.step()
    optimizer.step()
    before = look()
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert_unchanged(look(), before)


@posix
def test_every_handler_runs_after_the_work_and_is_put_back():
    order = []

    def handler(number, frame):
        order.append(number)
        raise TimeoutError

    def work():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        order.append("work")

    with handling(signal.SIGUSR1, handler), handling(signal.SIGUSR2, handler):
        with pytest.raises(TimeoutError):
            uninterrupted(work)
        assert signal.getsignal(signal.SIGUSR1) is signal.getsignal(signal.SIGUSR2) is handler
    assert order == ["work", signal.SIGUSR1, signal.SIGUSR2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's struct sigaction")
def test_the_systems_flags_for_a_signal_are_put_back():
    def flags():
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, action := (ctypes.c_int * 64)())
        return action[34]

    with handling(signal.SIGUSR1, print):
        default = flags()
        signal.siginterrupt(signal.SIGUSR1, False)
        restarting = flags()
        uninterrupted(int)
        assert default != restarting == flags()


def test_a_step_off_the_main_thread():
    tx, params = as_written(), make()
    with ThreadPoolExecutor(1) as pool:
        step = fo.fuse(tx, donate=True, backend="torch")
        pool.submit(ignoring, tx, params, tx.init(params), step).result()
