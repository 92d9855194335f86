"""Reading a state from a `torch.distributed.checkpoint`, whatever ranks wrote it."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from funcopt import _trees
from funcopt._checkpoint import flat as _flat
from funcopt._sharding import groups as _groups
from funcopt._trees import Tree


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
    import torch.distributed.checkpoint as dcp

    _groups.check_group("group", group)
    reader, prefix = _reader(checkpoint), "" if key is None else f"{key}."
    stored = reader.read_metadata().state_dict_metadata
    saved = {
        name.removeprefix(prefix): torch.empty(
            item.size, dtype=item.properties.dtype, device="meta"
        )
        for name, item in stored.items()
        if name.startswith(prefix) and hasattr(item, "size")
    }

    def read(into: dict[str, Tensor]) -> dict[str, Tensor]:
        alone = not torch.distributed.is_initialized()
        request = {prefix + name: x for name, x in into.items()}
        with warnings.catch_warnings():  # it warns of one process even when told so
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(request, storage_reader=reader, process_group=group, no_dist=alone)
        return into

    found = _flat.VERSION_KEY in saved
    _raise_together(None if found else _not_found(key, stored), group)
    wanted = _flat.entries(like, "like")
    headers = [_flat.VERSION_KEY, *{k: 0 for e in wanted if e.sum for k in e.sum.header_keys()}]
    header = read({k: torch.empty_like(saved[k], device="cpu") for k in headers if k in saved})
    _flat.check_version(header)

    # One element stands for each saved tensor, so that nothing is read unless all of it fits.
    outline = {k: torch.empty((), dtype=x.dtype).expand(x.shape) for k, x in saved.items()} | header
    sources = [entry.sources(outline) for entry in wanted]
    extra = _unused_by_all(prefix, _flat.unused(wanted, saved), group)
    problems = _flat.differences(wanted, sources, outline, extra)
    _raise_together(_flat.mismatch(problems) if problems else None, group)
    buffers = {
        name: torch.empty_like(entry.tensor, dtype=saved[name].dtype)
        for entry, names in zip(wanted, sources)
        for name in names
    }
    return _flat.rebuilt(like, wanted, sources, read(buffers))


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


def _not_found(key: str | None, stored: Any) -> ValueError:
    ends = [name for name in stored if name.endswith(_flat.VERSION_KEY)]
    options = [name.removesuffix(_flat.VERSION_KEY).removesuffix(".") or None for name in ends]
    remedy = f"Pass as `key` one of {_trees.some(options)}"
    return ValueError(
        f"The checkpoint has no funcopt state at key={key!r}. "
        f"{remedy if options else 'Save the result of funcopt.state_dict in it'}."
    )


def _unused_by_all(prefix: str, unused: list[str], group: Any) -> list[str]:
    """Of this rank's unused keys, those that no other pipeline stage reads either."""
    everyone = _groups.gather_objects((prefix, unused), group)
    return sorted(set(unused).intersection(*[keys for at, keys in everyone if at == prefix]))


def _raise_together(error: Exception | None, group: Any) -> None:
    """Raise on every rank if any has an error, so that none is left waiting for the others."""
    errors = _groups.gather_objects(error, group)
    if error is not None:
        raise error
    for rank, theirs in enumerate(errors):
        if theirs is not None:
            raise ValueError(f"On rank {rank}: {theirs}")
