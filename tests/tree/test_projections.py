"""The projections, beside optax's: values and derivatives, fused and sharded."""

import functools
import inspect

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.simulator import Accelerator

P = fo.projections
SHAPES = {"empty": (1, 2), "plain": (), "replica": (3,), "rows": (5, 3)}

# Each takes the library's module, the point, another tree and a positive scalar.
CASES = {
    "non_negative": lambda p, x, a, s: p.projection_non_negative(x),
    "box": lambda p, x, a, s: p.projection_box(x, {k: v - 1 for k, v in a.items()}, a),
    "hypercube": lambda p, x, a, s: p.projection_hypercube(x["rows"], s / 4),
    "simplex": lambda p, x, a, s: p.projection_simplex(x, s),
    "l1_sphere": lambda p, x, a, s: p.projection_l1_sphere(x, 20 * s),
    "l1_ball": lambda p, x, a, s: [p.projection_l1_ball(x, r) for r in (s, 20 * s)],
    "l2_sphere": lambda p, x, a, s: p.projection_l2_sphere(x, s),
    "l2_ball": lambda p, x, a, s: [p.projection_l2_ball(x, r) for r in (s, 20 * s)],
    "linf_ball": lambda p, x, a, s: p.projection_linf_ball(x, s / 4),
    "vector": lambda p, x, a, s: p.projection_vector(x, a),
    "hyperplane": lambda p, x, a, s: p.projection_hyperplane(x, a, s),
    "halfspace": lambda p, x, a, s: [p.projection_halfspace(x, a, b * s) for b in (-20, 20)],
}

ALWAYS = ("box", "l1_ball", "halfspace")
SAMPLE = [pytest.param(name, marks=() if name in ALWAYS else pytest.mark.full) for name in CASES]


def arguments(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, dtype=torch.float64)
    x, a = [{k: draw(shape).to(dtype) for k, shape in SHAPES.items()} for _ in range(2)]
    return x, a, torch.tensor(3.0, dtype=dtype)


def leaves(tree):
    found = []
    fo.tree.map(found.append, tree)
    return found


def with_gradients(case, x, a, s):
    """The result, and the gradients of the sum of its elements' sines."""
    given = fo.tree.map(lambda v: v.detach().requires_grad_(), (x, a, s))
    result = case(P, *given)
    loss = fo.tree.sum(fo.tree.map(torch.sin, gathered(result)))
    grads = torch.autograd.grad(loss, leaves(given), allow_unused=True)
    return leaves(result) + [0 * v if g is None else g for g, v in zip(grads, leaves(given))]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_values_and_gradients_are_optaxs(name):
    import jax
    import optax

    def loss(*given):
        result = CASES[name](optax.projections, *given)
        return sum(jax.numpy.sin(v).sum() for v in jax.tree.leaves(result)), result

    with jax.enable_x64(True):
        given = fo.tree.map(lambda v: v.numpy(), arguments())
        grads, result = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*given)
    wanted = [torch.tensor(np.asarray(v)) for v in jax.tree.leaves((result, grads))]
    assert_close(with_gradients(CASES[name], *arguments()), wanted, rtol=0, atol=1e-12)
    ours, theirs = [
        inspect.signature(getattr(p, f"projection_{name}")).parameters.values()
        for p in (P, optax.projections)
    ]
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]
    assert set(P.__all__) == {n for n in dir(optax.projections) if n.startswith("projection_")}


@pytest.mark.parametrize("name", SAMPLE)
def test_half_precision_none_vmap_and_no_read_of_a_value(name):
    case, (x, a, s) = functools.partial(CASES[name], P), arguments(torch.bfloat16)
    wanted = case(*fo.tree.cast((x, a, s), torch.float64))
    assert_close(case(x, a, s), fo.tree.cast(wanted, torch.bfloat16), rtol=0.01, atol=0.02)
    found = case(x | {"z": None}, a | {"z": torch.ones(2)}, s)
    assert_close(leaves(found), leaves(case(x, a, s)), rtol=0, atol=0)
    with Accelerator(2) as gpu:
        there = [{k: gpu.put(v, gpu.devices[k == "rows"]) for k, v in t.items()} for t in (x, a)]
        found = gpu.get(case(*there, s))
    assert_close(found, case(x, a, s))
    batch = fo.tree.map(lambda v: torch.stack([v, -v]), x)
    mapped = torch.func.vmap(lambda x: case(x, a, s))(batch)
    assert_close(fo.tree.map(lambda v: v[0], mapped), case(x, a, s))


def projecting(case):
    """A stage that projects the parameters, with the gradients as the other tree."""

    def update(updates, state, params):
        result = case(P, params, updates, 3.0)
        result = result[0] if isinstance(result, list) else result
        return result if isinstance(result, dict) else updates | {"rows": result}, state

    return fo.pure(fo.GradientTransformation(fo.init_empty_state, update))


@pytest.mark.parametrize("name", SAMPLE)
def test_in_a_fused_stage(name):
    tx, (x, a, _) = projecting(CASES[name]), arguments(torch.float32)
    step = fo.fuse(tx, backend="torch")
    for point in (x, fo.tree.scale(-2.0, x)):
        assert_close(step(point, a, fo.EmptyState()), fo.step(tx, point, a, fo.EmptyState()))
    assert "fallback" not in step.explain()


def spread(whole):
    placed = {"rows": Shard(0), "empty": Shard(0), "replica": Replicate()}
    return whole | {k: distribute_tensor(whole[k], ranks.mesh(), [p]) for k, p in placed.items()}


def gathered(tree):
    return fo.tree.map(lambda v: v.full_tensor() if isinstance(v, DTensor) else v, tree)


@pytest.mark.full
@ranks.on(2)
def test_sharded_is_unsharded():
    x, a, s = arguments()
    for name, case in CASES.items():
        found = case(P, spread(x), spread(a), s)
        assert leaves(found)[-1].placements == (Shard(0),)
        assert_close({name: gathered(found)}, {name: case(P, x, a, s)})
        found = with_gradients(case, spread(x), spread(a), s)
        assert_close({name: gathered(found)}, {name: with_gradients(case, x, a, s)})
        tx = projecting(case)
        found = fo.fuse(tx, backend="torch")(spread(x), spread(a), fo.EmptyState())[0]
        assert_close({name: gathered(found)}, {name: fo.step(tx, x, a, fo.EmptyState())[0]})
    row = {"rows": a["rows"][0]}  # a plain bound that broadcasts
    found = P.projection_box({"rows": spread(x)["rows"]}, row, None)
    assert_close(gathered(found), {"rows": torch.maximum(x["rows"], row["rows"])})


def test_departures():
    """optax gives a point off the sphere, NaN, an error, or a conjugate's multiple."""
    vector, zeros = torch.tensor, torch.zeros(4)
    assert_close(P.projection_l1_sphere(vector([0.5, 0.0])), vector([0.75, 0.25]))
    assert_close(P.projection_l2_sphere(zeros), torch.full((4,), 0.5))
    for project in (P.projection_simplex, P.projection_l1_ball, P.projection_l2_ball):
        assert_close([project(zeros + 1, 0), project(zeros, 0)], [zeros, zeros])
    assert_close(P.projection_vector(zeros + 1, zeros), zeros)
    assert_close(P.projection_hypercube({"w": zeros + 2, "b": -1}), {"w": zeros + 1, "b": zeros[0]})
    assert_close(P.projection_vector(vector([2j]), vector([1 + 0j])), vector([2j]))


def test_extreme_values():
    assert_close(P.projection_simplex(torch.tensor([1e30, 1e30, 0])), torch.tensor([0.5, 0.5, 0]))
    for size in (1e30, 1e-42):
        found = P.projection_l2_sphere(torch.full((4,), size))
        assert_close(found, torch.full((4,), 0.5))
    for project in (P.projection_simplex, P.projection_l1_ball, P.projection_l2_ball):
        assert project(torch.tensor([torch.nan, 1.0])).isnan().any()
    zeros = torch.zeros(3, requires_grad=True)
    for project in (P.projection_l1_ball, P.projection_l2_ball):
        assert_close(torch.autograd.grad(project(zeros).sum(), zeros)[0], torch.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: P.projection_simplex(x, -1), "`scale` is -1"),
        (lambda x: P.projection_box(x, 1, 0), r"tree\['w'\] would be at least 1"),
        (lambda x: P.projection_box(x, {"w": torch.ones(2)}, 1), r"its `lower` has shape \(2,\)"),
        (lambda x: P.projection_box(x, 0, {"v": 1}), "Give `upper` the structure"),
        (lambda x: P.projection_vector(x, {"w": torch.ones(2)}), r"x\['w'\].*a\['w'\]"),
        (lambda x: P.projection_simplex({"w": x["w"] * 1j}), r"tree\['w'\] is complex"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call({"w": torch.ones(3)})
