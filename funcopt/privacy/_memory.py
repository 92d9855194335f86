"""Follow what the operators of one pass read, make and write, and keep what they overwrite.

Memory that the pass made is its own. Any other is shared, and is copied just before its first
write, so a loss that writes to nothing shared costs no copy. What a pass made from an example,
and something still holds when the pass ends, is left over. No later pass may read that.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from funcopt._base.compat import has_memory
from funcopt._base.compat import privacy as compat
from funcopt._base.compat.privacy import memory_id

# The bytes that may be copied on the mere chance of a write that no operator shows.
SPARE_BYTES = 2**22

_ATEN = torch.ops.aten

# By `memory_id`. It is not kept with a `clipped_grad`, since each step may make a new one.
_LEFT_OVER: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_left_over(tensor: Tensor) -> bool:
    return memory_id(tensor) in _LEFT_OVER


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, slice):
            found += tensors_in((value.start, value.stop, value.step))
    return found


def same_values(a: Any, b: Any) -> bool:
    """Whether two tensors are alike to the bit, so that a NaN equals itself."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or any(map(compat.is_wrapped, (a, b))):
        return False
    if (a.shape, a.dtype, a.device, a.layout) != (b.shape, b.dtype, b.device, b.layout):
        return False
    return a.is_meta or torch.equal(_bits(a), _bits(b))


def _bits(x: Tensor) -> Tensor:
    x = (x.dequantize() if x.is_quantized else x).detach().to_dense().resolve_conj().resolve_neg()
    return x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _same_view(a: Tensor, b: Tensor) -> bool:
    if not (_has_bytes(a) and memory_id(a) == memory_id(b) and a.dtype == b.dtype):
        return False
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())


def _bytes(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Contents:
    """A copy of the memory behind a tensor. If nothing else holds that, it was a temporary."""

    def __init__(self, tensor: Tensor, overwritten: bool = False) -> None:
        self.id, self.shape, self.overwritten = memory_id(tensor), tensor.shape, overwritten
        self._storage = weakref.ref(tensor.untyped_storage())
        self.copy = _bytes(tensor.untyped_storage()).clone()

    def changed(self) -> bool:
        storage = self._storage()
        return storage is not None and not torch.equal(_bytes(storage), self.copy)

    def put_back(self) -> None:
        if self.changed():
            storage: Any = self._storage()
            if storage.nbytes() != len(self.copy) and storage.resizable():
                storage.resize_(len(self.copy))
            _bytes(storage)[: len(self.copy)].copy_(self.copy)

    def lives(self) -> bool:
        return self._storage() is not None


class Layout:
    """Which memory a tensor looks at, and how. That is what `.data =`, `set_` and `t_` change."""

    overwritten = False

    def __init__(self, tensor: Tensor) -> None:
        self.id, self.shape = memory_id(tensor), tensor.shape
        # It is let go with the tensor, so as not to keep a temporary's memory alive.
        before = [tensor.data if tensor.layout == torch.strided else tensor.detach().clone()]
        self.tensor, self._before = weakref.ref(tensor, lambda _: before.clear()), before

    def changed(self) -> bool:
        tensor = self.tensor()
        if tensor is None or _same_view(tensor, self._before[0]):
            return False
        return not same_values(tensor, self._before[0])

    def put_back(self) -> None:
        if (tensor := self.tensor()) is not None and not _same_view(tensor, self._before[0]):
            if tensor.layout in (torch.strided, torch.sparse_coo):
                tensor.data = self._before[0]
            else:
                tensor.detach().copy_(self._before[0])


class Memory(compat.OperatorMode):
    """What one pass has done. `known` lists the tensors of the model."""

    def __init__(self, known: list[Tensor], uncompiled: bool) -> None:
        super().__init__()
        self._known = known
        self.uncompiled = uncompiled  # Compiled code is run as written.
        self._foreign_code_ran = False
        self.exported: dict[int, Contents] = {}  # may be written with no operator, in any pass
        self._written: set[int] = set()  # in any pass
        self._read_earlier: set[int] = set()
        self._made_earlier: dict[int, weakref.ref] = {}
        self._start_pass()

    def _start_pass(self) -> None:
        # An id outlives its memory, and may then be given to a tensor of another thread's.
        self._own: dict[int, weakref.ref] = {}
        self.private: set[int] = set()  # computed from an example
        self.read: set[int] = set()
        self.left_over: Tensor | None = None  # one that this pass has read
        self.contents: dict[int, Contents] = {}
        self.layouts: dict[int, Layout] = {}
        self.escaped = False  # An example's values have become Python's or NumPy's, or a shape.
        self.branched = False  # An `if` has looked at them.
        self.batch_norm = False  # One has run in training mode, on shared statistics.

    def next_pass(self) -> None:
        for key, ref in self._own.items():
            if (memory := ref()) is not None:
                self._made_earlier[key] = ref
                if key in self.private:
                    _LEFT_OVER[key] = memory
        self._read_earlier |= self.read
        self._start_pass()

    def stored_any(self) -> bool:
        """Whether anything that this pass made is still held."""
        return any(ref() is not None for ref in self._own.values())

    def made(self, tensor: Tensor) -> bool:
        """Whether this pass made it."""
        return _lives(self._own.get(memory_id(tensor)))

    def ever_made(self, tensor: Tensor) -> bool:
        return self.made(tensor) or _lives(self._made_earlier.get(memory_id(tensor)))

    def ever_read(self, key: int) -> bool:
        return key in self.read or key in self._read_earlier

    def note_examples(self, tensors: list[Tensor]) -> None:
        self.note_results(tensors, (), private=True)

    def note_reads(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether any of them came from an example."""
        ids = list(map(memory_id, tensors))
        self.read.update(ids)
        if _LEFT_OVER:
            self.left_over = next(filter(is_left_over, tensors), self.left_over)
        return not self.private.isdisjoint(ids)

    def note_results(self, result: Any, inputs: Sequence[Tensor], private: bool) -> None:
        for tensor in tensors_in((result,)):
            if (key := memory_id(tensor)) not in map(memory_id, inputs):
                self._own[key] = weakref.ref(compat.memory_of(tensor))
                (self.private.add if private else self.private.discard)(key)

    def export(self, tensor: Tensor) -> None:
        if self._is_shared(tensor) and _has_bytes(tensor):
            earlier = self.exported.get(memory_id(tensor))
            if earlier is None or not earlier.lives():
                self.exported[memory_id(tensor)] = Contents(tensor)

    def export_smallest(self, tensors: Iterable[Tensor], budget: int) -> None:
        sizes = {memory_id(x): (x.untyped_storage().nbytes(), x) for x in tensors if _has_bytes(x)}
        for size, tensor in sorted(sizes.values(), key=lambda pair: pair[0]):
            budget -= size
            if budget < 0:
                break
            self.export(tensor)

    def export_aliased(self, tensors: Iterable[Tensor], budget: int) -> None:
        """Memory that NumPy has been shown, or that is not torch's own, cannot be resized."""
        on_host = (x for x in tensors if x.is_cpu and _has_bytes(x))
        self.export_smallest([x for x in on_host if not x.untyped_storage().resizable()], budget)

    def before_rebinding(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                "loss_fn initializes a lazy module, which changes the model. Run the model once "
                "on made-up data first."
            )
        earlier = self.layouts.get(id(tensor))
        is_new = earlier is None or earlier.tensor() is None
        if is_new and self._is_shared(tensor):
            self.layouts[id(tensor)] = Layout(tensor)
            self._written.add(memory_id(tensor))

    def saved(self) -> list[Layout | Contents]:
        return [*self.layouts.values(), *self.contents.values()]

    def accounts_for(self, tensor: Tensor) -> bool:
        """Whether a write to `tensor` would have been judged."""
        return memory_id(tensor) in self._written or memory_id(tensor) in self.exported

    def _is_shared(self, tensor: Tensor) -> bool:
        return not (self.made(tensor) or compat.is_wrapped(tensor))

    def _before_write(self, tensor: Tensor, overwrites: bool = False) -> None:
        if not (self._is_shared(tensor) and _has_bytes(tensor)):
            return
        key = memory_id(tensor)
        if key not in self.contents or not self.contents[key].lives():
            self.contents[key] = Contents(tensor, overwrites and key not in self.read)

    @compat.not_traced
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if any(map(compat.dispatches_itself, types)):
            return NotImplemented  # The operators that it turns this one into come here.
        kwargs = kwargs or {}
        inputs, signature = tensors_in((*args, *kwargs.values())), compat.signature(func)
        with compat.no_function_modes():
            if signature is None:
                return self._run_foreign(func, args, kwargs, inputs)
            written = self._before_operator(func, args, kwargs) if _may_write(func) else []
            private = not _reads_no_values(func) and self.note_reads(inputs)
            result = compat.run_operator(func, args, kwargs)
            if func is _ATEN.lift_fresh.default:  # `torch.tensor` has just made its argument.
                self.note_results(result, (), private=self.escaped)
            elif not func.is_view:
                self.note_results(result, inputs, private)
            if private:
                self.private.update(map(memory_id, written))
                self.escaped |= _shows_values(func, inputs)
                self.branched |= isinstance(result, bool)
        return result

    def _before_operator(self, func: Any, args: tuple, kwargs: dict) -> list[Tensor]:
        given = {name: x for (name, _), x in zip(compat.signature(func) or (), args)} | kwargs
        statistics = tensors_in([given.get("running_mean")])
        # TorchScript would lose the text of an error that was raised here.
        self.batch_norm |= bool(given.get("training")) and any(map(self._is_shared, statistics))
        names = _may_write(func)
        if given.get("training") is False:
            names = [name for name in names if not name.startswith("running_")]
        written = tensors_in(given.get(name) for name in names)
        for tensor in written:
            self.before_rebinding(tensor)  # Any operator may resize what it writes.
            if torch.Tag.inplace_view not in func.tags:
                self._before_write(tensor, overwrites=func is _ATEN.copy_.default)
        return written

    def _run_foreign(self, func: Any, args: tuple, kwargs: dict, inputs: list[Tensor]) -> Any:
        """Run an operator that is not torch's own, and may write more than it declares."""
        if not self._foreign_code_ran:
            self._foreign_code_ran = True
            self.export_smallest(self._known, SPARE_BYTES)
        unsaved = set(map(memory_id, inputs)) - self.contents.keys()
        for tensor in inputs:
            self.before_rebinding(tensor)
            self._before_write(tensor)
        private = self.note_reads(inputs)
        result = func(*args, **kwargs)
        for key in unsaved & self.contents.keys():  # so as not to hold a copy of every weight
            if not self.contents[key].changed():
                del self.contents[key]
        self.escaped |= private  # It may have put them anywhere.
        self.note_results(result, inputs, private)
        return result


def _lives(ref: weakref.ref | None) -> bool:
    return ref is not None and ref() is not None


def _shows_values(operator: Any, inputs: list[Tensor]) -> bool:
    """Whether Python can learn of the values of `inputs`, from a number or a shape."""
    if operator is _ATEN.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in inputs[1:])
    is_item = operator is _ATEN._local_scalar_dense.default
    return is_item or torch.Tag.dynamic_output_shape in operator.tags


def _has_bytes(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and has_memory(tensor)


@functools.cache
def _may_write(operator: Any) -> list[str]:
    """The batch-norm kernels update their running statistics without declaring it."""
    arguments = compat.signature(operator) or ()
    is_backward = "backward" in operator.__name__
    return [n for n, write in arguments if write or (n.startswith("running_") and not is_backward)]


@functools.cache
def _reads_no_values(operator: Any) -> bool:
    name = operator.__name__.partition(".")[0]
    return name.startswith("new_") or name.endswith("_like")
