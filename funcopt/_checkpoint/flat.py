"""To and from a flat dict of tensors."""

import functools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcopt._base import checks, pytrees, secrecy
from funcopt._base.descriptions import Added, Owed
from funcopt._base.pytrees import Tree
from funcopt._checkpoint import agreement, keys, packed, vectors, windows
from funcopt._core.protocol import GradientTransformation
from funcopt._distributed import layout as _layout
from funcopt._distributed import owned

VERSION_KEY = "funcopt_format_version"
VERSION = 1
SORTED_VECTORS = NEWEST = 2  # written only for a state that version 1 lacks, or leaves in doubt


class Entry(NamedTuple):
    """A leaf that is saved: its position among the state's leaves, and its value as a tensor."""

    position: int
    key: str
    tensor: Tensor
    sum: windows.Sum | None
    place: keys.Place

    @property
    def own_key(self) -> str:
        return self.key if self.sum is None else self.sum.own_key()

    @property
    def is_record(self) -> bool:
        return self.place.is_in("record")

    @property
    def is_optional(self) -> bool:
        kinds = (Added, Owed) if self.place.is_nameless else Added
        return self.is_record or any(isinstance(x.description, kinds) for x in self.place.holders)

    def sources(self, flat: Mapping[str, Tensor]) -> list[str]:
        """The keys of the checkpoint whose sum is this rank's value."""
        if self.is_optional and self.key not in flat:
            return []
        if self.is_record and _unlike(flat[self.key], self):
            return []
        return [self.key] if self.sum is None else self.sum.sources(flat)


def entries(state: Tree, name: str) -> list[Entry]:
    places = keys.places(windows.portable(state))
    return [
        Entry(position, place.key, _as_tensor(place, name), windows.sum_at(place, places), place)
        for position, place in enumerate(places)
        if place.value is not None and windows.is_saved(place)
    ]


def _as_tensor(place: keys.Place, name: str) -> Tensor:
    value = place.value
    if isinstance(value, Tensor):
        return value
    if isinstance(value, bool | numbers.Integral):
        return torch.tensor(value, device="cpu")
    if isinstance(value, numbers.Real):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    remedy = "Keep only tensors and numbers in a state."
    if isinstance(value, GradientTransformation | torch.nn.Module | torch.optim.Optimizer):
        remedy = "Pass the state, which is what the chain's `init` and each step return."
    raise TypeError(f"`{name}` holds a {type(value).__name__} at {place.key!r}. {remedy}")


def state_dict(state: Tree, *, check_across: Any = None) -> dict[str, Tensor]:
    """Copies of a state's leaves, keyed by stage, field and parameter, with a format version.

    The result suits `torch.save`, safetensors and `torch.distributed.checkpoint`. DTensors stay
    sharded. Slots that one rank keeps for the others, as SOAP's and Shampoo's, are sharded anew, so
    all their ranks must make this call. Nothing else is communicated unless `check_across` is
    given. Of a private chain, whatever would undo its secret noise is left blank, and saving inside
    a window around it is refused.

    Args:
        state: What a chain's `init` or a step returned.
        check_across: A process group whose ranks will save under the same keys, as pipeline stages
            may. All of them must make this call. It raises if two of them hold different things
            under one key, of which a distributed checkpoint would keep only one.

    >>> list(fo.state_dict(fo.scale_by_adam().init({"w": torch.zeros(2)})))[1:]
    ['scale_by_adam.0/count', 'scale_by_adam.0/mu/w', 'scale_by_adam.0/nu/w']
    """
    checks.process_group("check_across", check_across)
    found = entries(vectors.to_sorted(secrecy.withheld(state)), "state")
    has_vectors = vectors.known_order(state) or any(entry.place.is_nameless for entry in found)
    has_codes = any(packed.slot_of(entry.key) for entry in found)
    version = SORTED_VECTORS if has_vectors or has_codes else VERSION
    flat = {VERSION_KEY: torch.tensor(version, dtype=torch.int32, device="cpu")}
    for entry in found:
        x = owned.saved(entry.tensor.detach())
        flat[entry.own_key] = x.clone(memory_format=torch.contiguous_format)
    flat |= vectors.digests([entry.place for entry in found])
    if check_across is not None:
        agreement.check(flat, check_across)
    return flat


def load_state_dict(like: Tree, flat: Mapping[str, Tensor]) -> Tree:
    """A new state with the values of `flat`, and the structure, devices and layouts of `like`.

    Neither argument is changed. One error lists whatever keys, shapes and dtypes differ.
    Records need not fit, and hyperparameters that are not in the state are not compared. A secret
    key, as of `privacy.add_noise`, is drawn anew.

    Args:
        like: A fresh `init` of the same chain.
        flat: What `state_dict` returned. Whole tensors are sharded as needed. If DTensors have to
            be gathered or placed differently, all of their ranks must make this call.

    >>> tx, params = fo.adam(0.1), {"w": torch.zeros(2)}
    >>> params, state = fo.step(tx, params, {"w": torch.ones(2)}, tx.init(params))
    >>> fo.tree.get(fo.load_state_dict(tx.init(params), fo.state_dict(state)), "count")
    tensor(1, dtype=torch.int32)
    """
    return secrecy.redrawn(restored(like, flat))


def restored(like: Tree, flat: Mapping[str, Tensor]) -> Tree:
    """`load_state_dict` for a run that goes on in memory, and so keeps its secret keys."""
    check_version(flat)
    wanted = entries(like, "like")
    flat = packed.converted({entry.key: entry.tensor for entry in wanted}, flat)
    sources = [entry.sources(flat) for entry in wanted]
    if problems := differences(wanted, sources, flat, unused(wanted, flat)):
        raise mismatch(problems)
    return rebuilt(like, wanted, sources, flat)


@torch.inference_mode(False)  # or no step outside that mode could update the state in place
def rebuilt(
    like: Tree, wanted: list[Entry], sources: list[list[str]], flat: Mapping[str, Tensor]
) -> Tree:
    """The loaded state, once the checkpoint is known to fit."""
    leaves, spec = pytrees.flatten(windows.portable(like))
    for entry, parts in zip(wanted, sources):
        saved = [flat[key] for key in parts]
        is_withheld = entry.place.is_in("key") and any(map(secrecy.is_blank, saved))
        if is_withheld or (entry.is_record and not saved):
            saved = [entry.tensor]
        value = loaded(entry.tensor, saved)
        leaves[entry.position] = (
            value if isinstance(leaves[entry.position], Tensor) else value.item()
        )
    state = windows.native(pytrees.unflatten(spec, leaves), like)
    return vectors.from_sorted(state) if flat[VERSION_KEY].item() >= SORTED_VECTORS else state


def loaded(like: Tensor, parts: list[Tensor]) -> Tensor:
    """A new tensor like `like` that holds the sum of the parts (for flags, whether any is set)."""
    layout, shard = _layout.layout_of(like), _layout.local(like.detach())
    shards = [_layout.part_of(part.detach(), layout).to(shard.device) for part in parts]
    if not shards:
        return _layout.assemble(torch.zeros_like(shard), layout)
    total = functools.reduce(torch.add, shards)
    return _layout.assemble(torch.empty_like(shard).copy_(total), layout)


def check_version(flat: Any) -> None:
    if not isinstance(flat, Mapping):
        raise TypeError(
            f"`flat` is a {type(flat).__name__}. Call load_state_dict(tx.init(params), flat) with "
            "the dict that funcopt.state_dict returned."
        )
    version = flat.get(VERSION_KEY)
    if not isinstance(version, Tensor) or version.numel() != 1:
        remedy = "Pass the dict that funcopt.state_dict returned."
        if inside := [k for k, v in flat.items() if isinstance(v, Mapping) and VERSION_KEY in v]:
            remedy = f"Pass flat[{inside[0]!r}]."
        elif "param_groups" in flat:
            remedy = (
                "Load a torch.optim checkpoint into its own optimizer, and continue from that "
                "with funcopt.interop.from_torch_optim."
            )
        raise ValueError(f"The checkpoint has no tensor {VERSION_KEY!r}. {remedy}")
    check_known(version.item())


def check_known(version: Any) -> None:
    if version not in range(VERSION, NEWEST + 1):
        raise ValueError(
            f"The checkpoint has format version {version}, and this funcopt reads versions up to "
            f"{NEWEST}. Upgrade funcopt to load a newer format."
        )


def unused(wanted: list[Entry], saved: Iterable[Any]) -> list[Any]:
    """The saved keys that belong to no entry. Records and other ranks' parts of a sum pass."""
    known = {VERSION_KEY, *(entry.key for entry in wanted)}
    sums = {entry.key for entry in wanted if entry.sum is not None}
    others = [k for k in saved if k not in known and windows.split_key(str(k))[0] not in sums]
    return [key for key in others if not (keys.names_a_record(str(key)) or vectors.is_digest(key))]


def differences(
    wanted: list[Entry], sources: list[list[str]], flat: Mapping[str, Any], extra: list[Any]
) -> list[str]:
    """A line for each way in which the checkpoint does not fit."""
    missing, unlike, foreign = [], [], []
    present = {windows.split_key(str(key))[0] for key in flat}
    for entry, parts in zip(wanted, sources):
        for key in parts if entry.key in present or entry.is_optional else [entry.key]:
            if key not in flat:
                missing.append(key)
            elif (problem := _unlike(flat[key], entry)) is not None:
                unlike.append(f"{key!r} {problem}")
            elif _layout.is_foreign(flat[key]):
                foreign.append(key)
    parts = [key for key in missing if windows.split_key(key)[0] in present]
    missing = [key for key in missing if windows.split_key(key)[0] not in present]
    lines = [f"It lacks {pytrees.some(missing, 12)}."] if missing else []
    lines += [f"It also has {pytrees.some(extra, 12)}."] if extra else []
    lines += unlike[:12] + vectors.differences([entry.place for entry in wanted], flat)
    lines += [f"{len(unlike) - 12} more leaves differ likewise."] if len(unlike) > 12 else []
    if foreign:
        lines.append(
            f"It holds only another rank's shard of {pytrees.some(foreign)}, since torch.save "
            "writes a DTensor's local part. Load each rank's own file on the same layout, or "
            "save with torch.distributed.checkpoint."
        )
    if parts:
        lines.append(
            "It was saved inside an accumulation window, and lacks other ranks' parts of it: "
            f"{pytrees.some(parts)}. Read a distributed checkpoint with "
            "funcopt.load_distributed_checkpoint, or merge the dicts that the ranks saved."
        )
    return lines


def _unlike(saved: Any, entry: Entry) -> str | None:
    like = entry.tensor
    if not isinstance(saved, Tensor):
        return f"is a {type(saved).__name__}, not a tensor."
    if saved.shape != like.shape:
        return f"has shape {tuple(saved.shape)}, but {tuple(like.shape)} in `like`."
    # A Python number put into `hyperparams` is saved in float64, and any step would round it.
    if saved.dtype != like.dtype and not (entry.place.is_in("setting") and like.ndim == 0):
        remedy = "Cast it if that is meant."
        if torch.int8 in (saved.dtype, like.dtype):  # such as a carry, which counts other units
            remedy = "A cast may not keep its meaning: put the entry of a fresh state in its place."
        return f"is {saved.dtype}, but {like.dtype} in `like`. {remedy}"
    if saved.is_meta or like.is_meta:
        return "is on the meta device, which holds no values."
    return None


def mismatch(problems: list[str]) -> ValueError:
    lines = "".join(f"\n- {problem}" for problem in problems)
    return ValueError(
        f"The checkpoint does not fit `like`, so nothing was loaded:{lines}\n"
        "`like` must be the `init` of the chain that was saved, on parameters of the same names."
    )
