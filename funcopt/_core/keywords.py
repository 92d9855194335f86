"""What a rule's methods take by keyword: extras of the step, and a random key."""

import hashlib
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcopt._base import checks, compat, numerics, pytrees
from funcopt._base.pytrees import Tree
from funcopt._core.protocol import ANY_EXTRA
from funcopt._distributed import layout as _layout
from funcopt.tree import _leafwise

KEY = "key"


def of_method(owners: Sequence[type], method: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The keywords that it takes, and those that it needs. `owners` is a method resolution order.

    `**kwargs` stands for those of the method that it overrides, or else for any extra.
    """
    taken: dict[str, bool] = {}
    for owner in [x for x in owners if callable(getattr(x, method, None)) and method in vars(x)]:
        parameters = inspect.signature(getattr(owner, method)).parameters.values()
        taken.pop(ANY_EXTRA, None)
        for p in parameters:
            if p.kind == p.KEYWORD_ONLY:
                taken.setdefault(p.name, p.default is p.empty)
            elif p.kind == p.VAR_KEYWORD:
                taken[ANY_EXTRA] = False
        if ANY_EXTRA not in taken:
            break
    return tuple(taken), tuple([name for name in taken if taken[name] and name != KEY])


def extras(rule: Any, extra: dict[str, Any], grads: list[Any]) -> dict[str, Any]:
    """Those that the rule takes, as plain tensors where they may differ at the next step."""
    if missing := [name for name in rule._needs if name not in extra]:
        raise TypeError(
            f"{rule!r} needs the extra {missing[0]!r}. Pass it to the step, as {missing[0]}=..."
        )
    extra = rule._taken(extra)
    if (trace := _leafwise.tracer()) is not None:
        extra = trace.as_tensors(extra, numerics.device_of(grads))
    leaves, spec = pytrees.flatten(extra)
    if not any([isinstance(x, Tensor) and _layout.is_sharded(x) for x in leaves]):
        return extra
    plain = [numerics.zero_count("cpu")] * len(leaves)
    return pytrees.unflatten(spec, _leafwise.placed_like(leaves, plain))  # type: ignore[no-any-return]


def among(extra: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: x for name, x in extra.items() if name in names or ANY_EXTRA in names}


def seed_of(rule: Any) -> int | Tensor:
    if not hasattr(rule, "seed"):
        raise TypeError(
            f"{type(rule).__name__} takes `key`, which is made from its seed. Give it a field "
            "`seed: int = 0`."
        )
    return checks.random_key("seed", rule.seed)


def leaf_keys(rules: Sequence[Any], tree: Tree) -> list[Tensor | None]:
    """For each leaf that is not None, its rule's seed with a hash of its path XORed in."""
    paths = tuple([tuple([str(key) for key in path]) for path in pytrees.key_paths(tree)])
    found: list[Tensor | None] = []
    for rule, digest, x in zip(rules, _digests(paths), pytrees.leaves(tree)):
        if x is None:
            found.append(None)
        elif isinstance(seed := seed_of(rule), Tensor):
            found.append(numerics.as_key(seed, x.device) ^ numerics.as_key(digest, x.device))
        else:
            found.append(numerics.as_key(seed ^ digest, x.device))
    return found


@compat.constant_result
def _digests(paths: tuple[tuple[str, ...], ...]) -> tuple[int, ...]:
    """A path counts as its bare dotted name, unless another has the same."""
    names = [pytrees.bare(pytrees.dotted(path)) for path in paths]
    if len(set(names)) < len(names):
        names = [x if names.count(x) == 1 else repr(path) for x, path in zip(names, paths)]
    return tuple([int.from_bytes(hashlib.sha256(x.encode()).digest()[:16]) for x in names])


class WithKeywords(NamedTuple):
    """What `shared` gave, and the keyword arguments of `update_leaf`."""

    shared: Any
    keywords: dict[str, Any]


def with_key(given: Any, key: Tensor | None) -> Any:
    return given if key is None else WithKeywords(given.shared, {**given.keywords, KEY: key})
