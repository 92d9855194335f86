"""Run by test_to_optax.py, with four host devices. Prints each mode that passed."""

import jax
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import funcopt as fo
from funcopt.interop import from_jax, state_to_optax, to_jax, to_optax
from tests.support.interop import assert_close, jax_step, recipe

SPECS = {"bias": P(), "kernel": P("x", "y")}


def main():
    torch.manual_seed(0)
    params = {"bias": torch.randn(3), "kernel": torch.randn(4, 6)}
    tx = fo.apply_if_finite(fo.chain(fo.add_noise(0.1, 0.5, key=1), recipe(fo)))
    expected, theirs = fo.step(tx, params, params, tx.init(params)), to_optax(tx)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
        placed = jax.device_put(to_jax(params), {k: NamedSharding(mesh, SPECS[k]) for k in SPECS})
        start = theirs.init(placed)
        moved, state = jax_step(theirs)(placed, placed, start)
        assert_close((moved, state), expected, 1e-5)
        carried = state_to_optax(expected[1], start)
        for tree in (moved, *[fo.tree.get(x, "mu") for x in (start, state, carried)]):
            assert tree["kernel"].sharding.is_equivalent_to(placed["kernel"].sharding, 2)
        from_jax(placed)["kernel"].zero_()  # a gathered tensor is a copy
        assert_close(placed, params, 0)
        print(kind.name)

    adam = to_optax(fo.adam(0.1))
    local = jax.shard_map(
        jax.grad(lambda p: (jax_step(adam)(p, p, adam.init(p))[0] ** 2).sum()),
        mesh=mesh,
        in_specs=SPECS["kernel"],
        out_specs=SPECS["kernel"],
    )
    kernel = params["kernel"]
    assert_close(jax.jit(local)(placed["kernel"]), 2 * (kernel - 0.1 * kernel.sign()), 1e-5)
    print("shard_map")


if __name__ == "__main__":
    main()
