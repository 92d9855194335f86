"""Clip + AdamW across the bridge, beside native optax. Writes out/benchmarks/jax_interop.md.

    python examples/benchmarks/jax_interop.py --trees gpt2 small

Both steps in JAX are jitted with donation. `from_optax` runs in `fo.step` on torch tensors, where
nothing is donated, so it is set beside optax's step without donation too.
"""

import time

import common
import jax
import optax
import torch

import funcopt as fo
from funcopt.interop import from_optax, to_jax, to_optax


def recipe(lib):
    return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(1e-3, weight_decay=0.1))


def looped(step, params, grads, state):
    """A function that takes one more step at each call, and waits for it."""
    run = [params, state]

    def call():
        run[:] = jax.block_until_ready(step(run[0], grads, run[1]))

    return call


def in_jax(tx, params, grads, donate=True):
    def step(params, grads, state):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jax.numpy.copy, to_jax(params))
    jitted = jax.jit(step, donate_argnums=(0, 2) if donate else ())
    state = jax.device_put(tx.init(params), jax.devices()[0])
    return looped(jitted, params, to_jax(grads), state)


def in_torch(tx, params, grads):
    return looped(lambda *args: fo.step(tx, *args), params, grads, tx.init(params))


def compare(makers, rounds):
    """Seconds for `init` and the first step, and then milliseconds a step, for each contender."""
    steps, first = {}, {}
    for name, make in makers.items():
        start = time.perf_counter()
        steps[name] = make()
        steps[name]()
        first[name] = time.perf_counter() - start
    return first, common.time_in_turn(steps, *rounds, warm_up=1)


def measure(tree):
    params, grads = common.make_tree(tree, 0), common.make_tree(tree, 1)
    rounds = (9, 1) if sum(p.numel() for p in params.values()) > 1e7 else (10, 20)
    pairs = [
        {
            "optax": lambda: in_jax(recipe(optax), params, grads),
            "to_optax": lambda: in_jax(to_optax(recipe(fo)), params, grads),
        },
        {
            "optax, no donation": lambda: in_jax(recipe(optax), params, grads, donate=False),
            "from_optax": lambda: in_torch(from_optax(recipe(optax)), params, grads),
        },
    ]
    for makers in pairs:
        first, times = compare(makers, rounds)
        native = next(iter(times.values()))
        yield from ([tree, name, ms, ms / native, first[name]] for name, ms in times.items())


def main():
    parser = common.parser(__doc__.splitlines()[0], ["small", "gpt2"])
    with torch.no_grad():
        rows = [row for tree in parser.parse_args().trees for row in measure(tree)]
    header = ["Tree", "Step", "ms", "Time over optax's", "init and first step, s"]
    common.write_table("jax_interop", header, rows)


if __name__ == "__main__":
    main()
