"""Running a registry entry on the simulated accelerator, beside the CPU."""

import contextlib
import functools
import inspect
import re
import types

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import funcopt as fo
from funcopt._base import pytrees
from tests.support.pure import eager_step
from tests.support.simulator import CPU, SYNC, UPLOAD

WAYS = ("eager", "fused", "donated")

# The fields that steer Python's control flow, and so stay on the CPU.
ON_CPU = {
    "AccumulateState": ("mini_step", "gradient_step", "seen", "ranks"),
    "ConditionallyMaskState": ("step",),
    "ConditionallyTransformState": ("step",),
    "LookaheadState": ("steps_since_sync",),
    "GaLoreState": ("count", "refreshed"),
    "SAMState": ("steps_since_sync",),
    "SophiaState": ("count", "refreshed"),
    "ShampooState": ("count", "refreshed"),
    "SoapState": ("count", "refreshed"),
}


@contextlib.contextmanager
def fake_ranks(size=1):
    """The first rank of a group that sends nothing, and takes tensors on any device."""
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def misplaced(state, devices, path="state"):
    """The paths of the tensors that are not where they belong."""
    below = pytrees.children(state)
    if below is None:
        return [path] if isinstance(state, torch.Tensor) and state.device not in devices else []
    on_cpu = ON_CPU.get(type(state).__name__, ())
    return [
        found
        for key, child in zip(*below[:2])
        for found in misplaced(child, [CPU] if key in on_cpu else devices, f"{path}.{key}")
    ]


def assert_close(got, expected, tolerance):
    """Trees on the CPU agree, relative to each leaf's largest element."""
    got, expected = pytrees.leaves(got), pytrees.leaves(expected)
    assert len(got) == len(expected)
    for x, y in zip(got, expected):
        if not torch.equal(x, y):
            scale = y.nan_to_num(0, 0, 0).abs().max().item() if y.dtype != torch.bool else 0
            torch.testing.assert_close(x, y, rtol=0, atol=tolerance * scale, equal_nan=True)
        assert x.dtype == y.dtype


def traces(fused):
    """How often a `fuse` step or an `Optimizer` has traced."""
    found = re.search(r"Traced (\d+) time", fused.explain())
    return int(found[1]) if found else 0


def excusing_traces(gpu, fused, call):
    """`call()`, which may copy constants to the device if it makes `fused` trace.

    An optimizer whose chain changes, as when a parameter joins, counts its traces anew.
    """

    def traced():
        return fused.explain().partition("\n")[0], traces(fused)

    before, noted = traced(), len(gpu.faults)
    result = call()
    if traced() != before:
        gpu.faults[noted:] = [fault for fault in gpu.faults[noted:] if fault.kind != UPLOAD]
    return result


def stepper(gpu, tx, way):
    if way == "eager":
        return functools.partial(eager_step, tx)
    fused = fo.fuse(tx, donate=way == "donated")

    def step(*args, **extra):
        result = excusing_traces(gpu, fused, lambda: fused(*args, **extra))
        assert traces(fused), fused.explain()
        return result

    return step


def on_cpu(entry, tx, steps, missing, dtype):
    """The `(grads, extra)` of each step, and the last `(params, state)`."""
    params, calls = entry.params(dtype), []
    state = tx.init(params)
    for i in range(steps):
        grads = entry.grads(params, i)
        grads |= {name: None for k, name in enumerate(grads) if i in missing and k % 2}
        calls.append((grads, entry.extra(params, grads, i)))
        params, state = eager_step(tx, params, grads, state, **calls[-1][1])
    return calls, (params, state)


def check(
    gpu,
    entry,
    way="eager",
    *,
    lib=fo,
    steps=None,
    missing=(),
    dtype=torch.float32,
    cpu_extras=False,
    allowed=(),
    starting=(),
):
    """Step `entry` on `gpu`, which notes any fault, and compare the outcome with the CPU's.

    At the steps in `missing`, every other gradient is None. With several devices, the leaves are
    dealt out among them. `allowed` names faults that steps may make, and `starting` `init`.
    """
    tx = entry.build(lib)
    steps = steps or (8 if tx._windows() else 4)  # so that a closing step is replayed
    calls, expected = on_cpu(entry, tx, steps, missing, dtype)
    allowed = (*allowed, *[SYNC] * ("device" in entry.exempt))

    def put(tree):
        count = len(gpu.devices)
        return {k: gpu.put(x, gpu.devices[i % count]) for i, (k, x) in enumerate(tree.items())}

    with gpu:
        params, step = put(entry.params(dtype)), stepper(gpu, tx, way)
        with gpu.allowing(UPLOAD, *starting):
            state = tx.init(params)
        homes = [x.device for x in pytrees.leaves((params, state))]
        for grads, extra in calls:
            extra = extra if cpu_extras else gpu.put(extra)
            extra = extra | ({"grad": put(grads)} if "grad" in extra else {})
            grads = put(grads)
            with gpu.allowing(*allowed):
                params, state = step(params, grads, state, **extra)
        assert [x.device for x in pytrees.leaves((params, state))] == homes
        assert misplaced(state, gpu.devices) == []
        got = gpu.get((params, state))
    assert_close(got, expected, entry.tolerance(dtype))


class WithTensors:
    """funcopt, but every hyperparameter that may be a 0-d tensor is one, defaults too.

    Each is multiplied by `factor`, if there is one, which may be batched or need a derivative.
    """

    def __init__(self, dtype, module=fo, factor=None):
        self._dtype, self._module, self._factor = dtype, module, factor

    def __getattr__(self, name):
        found = getattr(self._module, name)
        if isinstance(found, types.ModuleType):
            return WithTensors(self._dtype, found, self._factor)
        if not inspect.isfunction(found) or name.startswith(("skip_", "apply_updates")):
            return found
        signature = inspect.signature(found)

        def boxed(value):
            if type(value) is tuple:
                return tuple(map(boxed, value))
            if type(value) not in (int, float):
                return value
            value = torch.tensor(value, dtype=self._dtype)
            return value if self._factor is None else value * self._factor

        @functools.wraps(found)
        def make(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            for key, value in bound.arguments.items():
                if re.search(r"float(,| \|) torch.Tensor", str(signature.parameters[key])):
                    bound.arguments[key] = boxed(value)
            return found(*bound.args, **bound.kwargs)

        return make
