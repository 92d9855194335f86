"""An accelerator for tests that have none: `meta` tensors with real values, and CUDA's rules.

Each `meta` storage gets memory on the CPU, where its operations run. So results can be compared
with the CPU's, and `fuse` runs its plans with torch's operations. Whatever CUDA would refuse, or
would make the host wait for, is noted with its place, and leaving the `with` block raises them all.

    with Accelerator() as gpu:
        x = gpu.put(torch.ones(2))
        with gpu.allowing(SYNC):
            x.sum().item()

It knows nothing of streams, pinned memory, a device's own kernels or what `torch.compile` makes.
"""

import contextlib
import functools
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from funcopt._base import numerics, pytrees

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")

MIXED = "mixed devices"
SYNC = "a host sync"
UPLOAD = "a blocking copy to the device"
RACE = "a copy to the host that nothing waits for"
COLLECTIVE = "a CPU tensor in a collective"
DOUBLE = "float64 on a device that has none"


def _packets(names):
    """These operations, and their in-place forms."""
    in_place = [getattr(aten, f"{name}_", None) for name in names.split()]
    return {*[getattr(aten, name) for name in names.split()], *filter(None, in_place)}


# The positions at which CUDA's kernels take one 0-d CPU tensor. Other operations take none.
_CPU_SCALAR_AT = {
    **dict.fromkeys(
        _packets(
            "add sub rsub mul div floor_divide remainder fmod pow atan2 copysign maximum minimum "
            "eq ne lt le gt ge logical_and logical_or logical_xor bitwise_and bitwise_or "
            "bitwise_xor bitwise_left_shift bitwise_right_shift __lshift__ __rshift__"
        ),
        (0, 1),
    ),
    **dict.fromkeys(_packets("clamp_min clamp_max fill"), (1,)),
    **dict.fromkeys(_packets("addcmul lerp masked_fill"), (2,)),
}
_INDEXING = _packets("index index_put _index_put_impl")
# These read a solver's status on the host.
_SOLVERS = _packets("_linalg_eigh _linalg_svd linalg_eig _linalg_check_errors")
_SOLVERS |= {torch.ops.funcopt.eigh_or_nan}
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_WAITS_LATER = "_c10d_functional::_wrap_tensor_autograd"  # for a collective; here, at once
_PLAIN = (Tensor, torch.nn.Parameter)


class Fault(NamedTuple):
    kind: str
    operation: str
    place: str


class DeviceError(AssertionError):
    def __init__(self, faults):
        self.kinds = {fault.kind for fault in faults}
        super().__init__("".join(f"\n{k}: {op} at {at}" for k, op, at in dict.fromkeys(faults)))


class Made(NamedTuple):
    """A tensor that an operation made, or filled from another device if `source` is not None."""

    device: torch.device
    dtype: torch.dtype
    size: int
    source: torch.device | None


class Accelerator:
    """A context in which `devices` behave as accelerators.

    Args:
        count: The number of devices.
        float64: False makes them lack it, as Apple's do.

    Attributes:
        faults: What has gone wrong and was not allowed.
        made: A `Made` for each result on a device, and for each copy from one.
        collectives: How many have been called.
    """

    def __init__(self, count=1, float64=True):
        self.devices = [META] if count == 1 else [torch.device("meta", i) for i in range(count)]
        self.device, self.float64 = self.devices[0], float64
        self.faults, self.made, self.collectives = [], [], 0
        self._allowed = ()

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        if not self.float64:
            self._stack.enter_context(mock.patch.object(numerics, "widest_dtype", _like_mps))
        # Every process group is like NCCL's, and says so.
        self._stack.enter_context(
            mock.patch.object(torch.distributed, "get_backend_config", lambda _: "meta:nccl")
        )
        self._stack.enter_context(_Operations(self))
        self._stack.enter_context(_Functions(self))
        return self

    def __exit__(self, kind, error, trace):
        self._stack.close()
        if self.faults:
            raise DeviceError(self.faults) from error

    @contextlib.contextmanager
    def allowing(self, *kinds):
        before, self._allowed = self._allowed, (*self._allowed, *kinds)
        try:
            yield
        finally:
            self._allowed = before

    def put(self, tree, device=None):
        """Copies of a tree's tensors on a device."""
        with self.allowing(UPLOAD):
            return _each(lambda x: x.to(device or self.device), tree)

    def get(self, tree):
        """A tree with its tensors on the CPU."""
        with self.allowing(SYNC):
            return _each(Tensor.cpu, tree)

    def note(self, kind, operation):
        if kind not in self._allowed:
            self.faults.append(Fault(kind, str(operation), _place()))


def _each(fn, tree):
    leaves, spec = pytrees.flatten(tree)
    return pytrees.unflatten(spec, [fn(x) if isinstance(x, Tensor) else x for x in leaves])


def _like_mps(device, real=numerics.widest_dtype):
    return real(torch.device("mps") if device.type == "meta" else device)


def _place():
    """The innermost lines of funcopt that are running."""
    paths = [(Path(f.f_code.co_filename), line) for f, line in traceback.walk_stack(None)]
    ours = [f"{path.name}:{line}" for path, line in paths if "funcopt" in path.parts[-3:-1]]
    return " < ".join(ours[:3]) or "the test"


class _Memory(NamedTuple):
    storage: torch.UntypedStorage
    device: torch.device


def _memory(x):
    """What stands behind a plain `meta` tensor; None if it was made outside an `Accelerator`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return getattr(x.untyped_storage(), "memory", None) if type(x) in _PLAIN else None


def _device(x):
    return _memory(x).device if x.is_meta else CPU


def _on(storage, like):
    x = torch.empty(0, dtype=like.dtype, device=storage.device)
    x.set_(storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(x, like.is_conj())
    torch._C._set_neg(x, like.is_neg())
    return x


def _for_device(x, device):
    """A `meta` tensor whose memory is that of the CPU tensor `x`."""
    storage = torch.UntypedStorage(x.untyped_storage().nbytes(), device=META)
    storage.memory = _Memory(x.untyped_storage(), device)
    return _on(storage, x)


def _map(fn, node):
    if isinstance(node, Tensor):
        return fn(node)
    if isinstance(node, dict):
        return {key: _map(fn, x) for key, x in node.items()}
    return type(node)([_map(fn, x) for x in node]) if type(node) in (list, tuple) else node


def _tensors(node):
    found = []
    _map(found.append, node)
    return found


@functools.cache
def _is_composite(op):
    return op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _COMPOSITE
    )


class _Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **kwargs or {})  # DTensor is working out a shape
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented
        if _is_composite(op):  # these arrive whole under inference mode, or from another mode
            with self:
                return op.decompose(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs or {})

    def _run(self, op, args, kwargs):
        if op.name() == _WAITS_LATER:
            op = torch.ops._c10d_functional.wait_tensor.default
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        given, asked = _tensors((args, kwargs)), kwargs.get("device")
        if op.namespace in ("c10d", "_c10d_functional"):
            self.gpu.collectives += 1
            if any(x.is_cpu for x in given):
                self.gpu.note(COLLECTIVE, op)
        there = [x for x in given if x.is_meta]
        if not there and (asked is None or asked.type != "meta"):
            return op(*args, **kwargs)
        if any(_memory(x) is None for x in there):
            raise RuntimeError(f"{op} got a meta tensor that the accelerator did not make.")
        # torch's own temporaries are made on "meta" with no index, and go with any device.
        devices = list(dict.fromkeys(d for d in map(_device, there) if d.index is not None))
        device = devices[0] if devices else META
        device = device if asked in (None, META) else asked
        if op is aten._to_copy.default:
            self._copy(op, given[0], device, kwargs.get("non_blocking"))
        elif op.overloadpacket in (aten.copy_, aten._foreach_copy_):
            for target, source in zip(_tensors(args[0]), _tensors(args[1])):
                self._copy(op, source, _device(target), any(args[2:]) or kwargs.get("non_blocking"))
        elif len(devices) > 1:
            self.gpu.note(MIXED, op)
        elif there:
            self._check(op, args, [x for x in given if x.is_cpu])

        originals = {}

        def for_host(x):
            host = _on(_memory(x).storage, x) if x.is_meta else x
            originals[id(host)] = x
            return host

        def result(x):
            if id(x) in originals or device == CPU:
                return originals.get(id(x), x)
            if not self.gpu.float64 and numerics.is_double(x.dtype):
                self.gpu.note(DOUBLE, op)
            self.gpu.made.append(Made(device, x.dtype, x.numel(), None))
            return _for_device(x, device)

        args, kwargs = _map(for_host, (args, kwargs if asked is None else kwargs | {"device": CPU}))
        return _map(result, op(*args, **kwargs))

    def _copy(self, op, x, target, non_blocking):
        source = _device(x)
        if source == target or (
            {source.type, target.type} == {"meta"} and META in (source, target)
        ):
            return
        self.gpu.made.append(Made(target, x.dtype, x.numel(), source))
        if target == CPU:
            self.gpu.note(RACE if non_blocking else SYNC, op)
        elif source == CPU and not non_blocking:
            self.gpu.note(UPLOAD, op)

    def _check(self, op, args, on_cpu):
        packet, note = op.overloadpacket, self.gpu.note
        if packet in _INDEXING:
            indices = _tensors(args[1])
            if args[0].is_cpu:
                note(MIXED, op)
            elif any(x.is_cpu for x in indices):
                note(UPLOAD, op)
            elif any(x.dtype == torch.bool for x in indices):
                note(SYNC, op)
            return
        reads_value = op in (aten.masked_fill.Tensor, aten.masked_fill_.Tensor) and args[2].is_meta
        if reads_value or packet in _SOLVERS or not _READS.isdisjoint(op.tags):
            note(SYNC, op)
        if not on_cpu or op.namespace != "aten":
            return
        if any(x.ndim for x in on_cpu):
            note(MIXED, op)
        elif packet is aten.where:  # it copies its CPU scalars over
            note(UPLOAD, op)
        else:
            fits = any(args[i] is on_cpu[0] for i in _CPU_SCALAR_AT.get(packet, ()))
            if len(on_cpu) > 1 or not fits or (op._schema.is_mutable and args[0].is_cpu):
                note(MIXED, op)


class _Functions(TorchFunctionMode):
    """What never reaches the dispatcher, or reaches it without its values."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        self.handlers = {
            Tensor.is_meta.__get__: lambda _, x: x.is_meta and _memory(x) is None,
            Tensor.device.__get__: lambda _, x: ((x.is_meta and _memory(x)) or x).device,
            Tensor.data_ptr: self._address,
            **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), self._read),
            **dict.fromkeys((Tensor.__repr__, Tensor.__format__), self._read),
            **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), self._from_data),
            **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), self._index),
            Tensor.new_tensor: self._new_tensor,
        }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        handler = self.handlers.get(func)
        return handler(func, *args, **kwargs or {}) if handler else func(*args, **kwargs or {})

    def _address(self, func, x):
        memory = x.is_meta and x.untyped_storage().nbytes() and _memory(x)
        return memory.storage.data_ptr() + x.storage_offset() * x.itemsize if memory else func(x)

    def _read(self, func, x, *args, **kwargs):
        return func(x.cpu() if x.is_meta and _memory(x) else x, *args, **kwargs)

    def _new_tensor(self, _, x, data, **kwargs):
        device = ((x.is_meta and _memory(x)) or x).device
        return self._from_data(torch.tensor, data, **{"dtype": x.dtype, "device": device} | kwargs)

    def _from_data(self, func, data, *args, device=None, **kwargs):
        if isinstance(data, Tensor) or device is None or torch.device(device).type != "meta":
            return func(data, *args, device=device, **kwargs)
        self.gpu.note(UPLOAD, f"torch.{func.__name__}")
        with _disable_current_modes():
            x = _for_device(func(data, *args, device=CPU, **kwargs), torch.device(device))
        if not self.gpu.float64 and numerics.is_double(x.dtype):
            self.gpu.note(DOUBLE, f"torch.{func.__name__}")
        return aten.lift_fresh(x)

    def _index(self, func, x, index, *value):
        if x.is_meta:
            index = tuple(
                self._from_data(torch.tensor, i, device=META) if isinstance(i, list) else i
                for i in (index if isinstance(index, tuple) else (index,))
            )
        return func(x, index, *value)
