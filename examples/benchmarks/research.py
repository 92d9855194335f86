"""Clip to 1 + AdamW under vmap and under grad, beside the same programs in jitted optax.

python examples/benchmarks/research.py [--parts vmap gradient] [--trees large small]

Each function builds its chain from a rate that is a tensor. The vmap part takes one step for 16
members. The gradient part differentiates five steps on a quadratic, by their start and their rate.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import common
import jax
import numpy as np
import optax
import torch

import funcopt as fo

WIDTHS = {"large": (784, 512, 512, 10), "small": (11, 64, 64, 3)}
MEMBERS, STEPS, RATE, DECAY = 16, 5, 1e-2, 0.1
OURS, AUTOGRAD, OPTAX = "torch.func", "torch.autograd", "optax jit"
Tensors = dict[str, torch.Tensor]
Contenders = dict[str, Callable[[], Any]]  # each returns what is compared


def mlp(tree: str, *batch: int) -> Tensors:
    leaves = {}
    for i, (columns, rows) in enumerate(itertools.pairwise(WIDTHS[tree])):
        leaves[f"{i}.weight"] = 0.1 * torch.randn(*batch, rows, columns)
        leaves[f"{i}.bias"] = 0.1 * torch.randn(*batch, rows)
    return leaves


def to_jax(tree: Any) -> Any:
    return fo.tree.map(lambda x: jax.numpy.array(x.numpy()), tree)


def chain(library: Any, rate: Any) -> Any:
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(rate, weight_decay=DECAY))


def step(library: Any, tx: Any, params: Any, grads: Any, state: Any) -> Any:
    if library is fo:
        return fo.step(tx, params, grads, state)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def member_step(library: Any, params: Any, state: Any, grads: Any, rate: Any) -> Any:
    return step(library, chain(library, rate), params, grads, state)


def final_loss(library: Any, params: Any, rate: Any, target: Any) -> Any:
    """Half the squared distance from `target`, after some steps towards it."""
    tx = chain(library, rate)
    state = tx.init(params)
    for _ in range(STEPS):
        grads = {name: x - target[name] for name, x in params.items()}
        params, state = step(library, tx, params, grads, state)
    return sum(((x - target[name]) ** 2).sum() for name, x in params.items()) / 2


def vmap_part(tree: str) -> Contenders:
    inputs = mlp(tree, MEMBERS), mlp(tree, MEMBERS), torch.logspace(-4, -2, MEMBERS)

    def loop(library: Any, vmap: Any, finish: Any, params: Any, *rest: Any) -> Any:
        state = vmap(chain(library, RATE).init)(params)
        batched = vmap(functools.partial(member_step, library))

        def one() -> Any:
            nonlocal params, state
            params, state = finish(batched(params, state, *rest))
            return params

        return one

    return {
        OURS: loop(fo, torch.func.vmap, tuple, *inputs),
        OPTAX: loop(optax, lambda f: jax.jit(jax.vmap(f)), jax.block_until_ready, *to_jax(inputs)),
    }


def gradient_part(tree: str) -> Contenders:
    start = mlp(tree)
    # Adam's first step is a sign, whose derivative near a zero gradient is mostly rounding.
    target = {name: x + x.sign() + mlp(tree)[name] for name, x in start.items()}
    rate = torch.tensor(RATE)
    ours = torch.func.grad(functools.partial(final_loss, fo), argnums=(0, 1))
    theirs = jax.jit(jax.grad(functools.partial(final_loss, optax), argnums=(0, 1)))
    given = to_jax((start, rate, target))
    tracked, tracked_rate = common.parameters(start), torch.nn.Parameter(rate.clone())

    def by_autograd() -> Any:
        loss = final_loss(fo, tracked, tracked_rate, target)
        *by_start, by_rate = torch.autograd.grad(loss, [*tracked.values(), tracked_rate])
        return dict(zip(tracked, by_start)), by_rate

    return {
        OURS: lambda: ours(start, rate, target),
        AUTOGRAD: by_autograd,
        OPTAX: lambda: jax.block_until_ready(theirs(*given)),
    }


PARTS = {"vmap": vmap_part, "gradient": gradient_part}


def measure(part: str, tree: str) -> list[Any]:
    torch.manual_seed(0)
    contenders = PARTS[part](tree)
    times = common.time_in_turn(contenders, rounds=11, repeats=2 if tree == "large" else 20)
    *ours, theirs = [run() for run in contenders.values()]
    theirs = jax.tree.map(lambda x: torch.from_numpy(np.array(x)), theirs)
    for result in ours:
        torch.testing.assert_close(result, theirs, rtol=1e-3, atol=1e-4)
    return [
        f"{part}, {'-'.join(map(str, WIDTHS[tree]))}",
        *[f"{times[OPTAX] / times[x]:.2f}x" if x in times else "" for x in (OURS, AUTOGRAD)],
        *[times.get(name, "") for name in (OURS, AUTOGRAD, OPTAX)],
    ]


def main() -> None:
    parser = common.parser(__doc__, list(WIDTHS), choices=WIDTHS)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    args = parser.parse_args()
    rows = [measure(part, tree) for part in args.parts for tree in args.trees]
    header = ["MLP", f"{OURS} over optax", f"{AUTOGRAD} over optax", OURS, AUTOGRAD, OPTAX]
    common.write_table("research", header, rows)


if __name__ == "__main__":
    main()
