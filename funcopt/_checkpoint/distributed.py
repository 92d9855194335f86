"""Reading a state from a `torch.distributed.checkpoint`, whatever ranks wrote it."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from funcopt._base import checks, pytrees, secrecy
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import flat as _flat
from funcopt._checkpoint import packed, vectors
from funcopt._core import codes
from funcopt._distributed import groups as _groups
from funcopt._distributed import owned


def load_distributed_checkpoint(
    like: Tree, checkpoint: Any, key: str | None = None, *, group: Any = None
) -> Tree:
    """`load_state_dict` from a `torch.distributed.checkpoint`, on any number of ranks.

    It asks the checkpoint what it holds, so it finds each saved rank's part of an open
    accumulation window, and notices extra keys and other dtypes, which `dcp.load` passes over.
    Each rank reads only its own shards. All ranks must call it, and all raise if any cannot load.

    Args:
        like: A fresh `init` of the same chain. It is not changed.
        checkpoint: The checkpoint's directory, or a `StorageReader`.
        key: Where the result of `state_dict` was in the dict that was saved, with dots between
            levels. None if it was that dict.
        group: The ranks that load together. By default all, or this process if there are none.
    """
    opened = Checkpoint(checkpoint, key, group)
    opened.require(_flat.VERSION_KEY in opened.tensors, _flat.VERSION_KEY, "funcopt.state_dict")
    return opened.load(like, {name: name for name in opened.tensors})


class Checkpoint:
    """The part of a distributed checkpoint under one key. All ranks call its methods together.

    Attributes:
        names: All that it holds, in the order in which that was saved.
        tensors: Each of its tensors, on the meta device.
    """

    def __init__(self, checkpoint: Any, key: str | None, group: Any) -> None:
        self._group, self._key = checks.process_group("group", group), key
        self._reader, self._prefix = _reader(checkpoint), "" if key is None else f"{key}."
        metadata = self._reader.read_metadata()
        stored = self._stored = metadata.state_dict_metadata
        in_order = dict.fromkeys([*(metadata.planner_data or ()), *stored])
        own = [name for name in in_order if name in stored and name.startswith(self._prefix)]
        items = {name.removeprefix(self._prefix): stored[name] for name in own}
        self.names = list(items)
        self.tensors = {
            name: torch.empty(item.size, dtype=item.properties.dtype, device="meta")
            for name, item in items.items()
            if hasattr(item, "size")
        }

    def require(self, found: bool, pattern: str, saver: str) -> None:
        """Raise unless it was `found`, and list the keys under which a name fits `pattern`."""
        with self.together():
            if not found:
                matches = [re.fullmatch(rf"(?:(.*?)\.)??{pattern}", name) for name in self._stored]
                options = list(dict.fromkeys(match[1] for match in matches if match))
                remedy = f"Pass as `key` one of {pytrees.some(options)}"
                raise ValueError(
                    f"The checkpoint has no funcopt state at key={self._key!r}. "
                    f"{remedy if options else f'Save the result of {saver} in it'}."
                )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if any has an error, so that none is left waiting for the others."""
        try:
            yield
        except ValueError as error:
            _groups.gather_objects(error, self._group)
            raise
        for rank, theirs in enumerate(_groups.gather_objects(None, self._group)):
            if theirs is not None:
                raise ValueError(f"On rank {rank}: {theirs}")

    def values(self, names: Iterable[str]) -> dict[str, Any]:
        """Whole tensors on the CPU, and whatever else is under these names."""
        known = self.tensors
        return self.read(
            {k: torch.empty_like(known[k], device="cpu") if k in known else None for k in names}
        )

    def read(self, into: dict[str, Any]) -> dict[str, Any]:
        """Fill these tensors, and get whatever is under the names that have None."""
        import torch.distributed.checkpoint as dcp

        alone = not torch.distributed.is_initialized()
        request = {self._prefix + name: x for name, x in into.items()}
        with warnings.catch_warnings():  # it warns of one process even when told so
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(request, storage_reader=self._reader, process_group=self._group, no_dist=alone)
        return {name: request[self._prefix + name] for name in into}

    def _converted(self, like: dict[str, Tensor], flat: Mapping[str, Any]) -> Mapping[str, Any]:
        """Read the slots that were saved in another form. Codes are read whole, floats by shard."""
        if not any(map(packed.slot_of, self.tensors)) and not any(
            _groups.gather_objects(any(map(packed.slot_of, like)), self._group)
        ):
            return flat
        own, into = packed.by_slot(like), dict[str, Any]()
        saved = packed.by_slot({k: self.tensors[x] for k, x in flat.items() if isinstance(x, str)})
        for key, x in saved.items():
            if packed.differs(own.get(key), x) and isinstance(x, Tensor):
                into[key] = codes.as_floats(own[key]).to(x.dtype)
            elif packed.differs(own.get(key), x):
                into[key] = {part: torch.empty_like(y, device="cpu") for part, y in x.items()}
        parts = packed.by_part(into)
        self.read({flat[key]: x for key, x in parts.items()})
        return {k: x for k, x in flat.items() if k not in parts} | dict(
            packed.converted(like, parts)
        )

    def load(self, like: Tree, flat: Mapping[str, Tensor | str]) -> Tree:
        """`load_state_dict`, where a value may be the name of one of this checkpoint's tensors."""
        wanted = _flat.entries(like, "like")
        flat = self._converted({entry.key: entry.tensor for entry in wanted}, flat)
        names = {key: x for key, x in flat.items() if isinstance(x, str)}
        headers = {_flat.VERSION_KEY, *(k for e in wanted if e.sum for k in e.sum.header_keys())}
        headers |= set(filter(vectors.is_digest, names))
        header = self.values(names[key] for key in sorted(headers & set(names)))
        # One element stands for each saved tensor, so that nothing is read unless all of it fits.
        known: dict[str, Any] = dict(flat)
        for key, name in names.items():
            x = self.tensors[name]
            known[key] = header.get(name, torch.empty((), dtype=x.dtype).expand(x.shape))
        sources = [entry.sources(known) for entry in wanted]
        extra = _unused_by_all(self._prefix, _flat.unused(wanted, flat), self._group)
        with self.together():
            _flat.check_version(known)
            if problems := _flat.differences(wanted, sources, known, extra):
                raise _flat.mismatch(problems)
        buffers = {
            key: owned.blank(entry.tensor, known[key].dtype)
            for entry, keys in zip(wanted, sources)
            for key in keys
            if key in names
        }
        self.read({names[key]: x for key, x in buffers.items()})
        return secrecy.redrawn(_flat.rebuilt(like, wanted, sources, known | buffers))


def _reader(checkpoint: Any) -> Any:
    import torch.distributed.checkpoint as dcp

    if isinstance(checkpoint, dcp.StorageReader):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(
            f"`checkpoint` is a {type(checkpoint).__name__}. Pass a directory or a StorageReader; "
            "a dict of tensors goes to funcopt.load_state_dict."
        )
    if not (Path(checkpoint) / ".metadata").is_file():
        raise FileNotFoundError(
            f"{os.fspath(checkpoint)!r} is no whole distributed checkpoint: it has no .metadata, "
            "which is written last. Pass the directory of a `dcp.save` that finished."
        )
    return dcp.FileSystemReader(checkpoint)


def _unused_by_all(prefix: str, unused: list[str], group: Any) -> list[str]:
    """Of this rank's unused keys, those that no other pipeline stage reads either."""
    everyone = _groups.gather_objects((prefix, unused), group)
    return sorted(set(unused).intersection(*[keys for at, keys in everyone if at == prefix]))
