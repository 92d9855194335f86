"""Norms, clips and the finite check, on mixtures of layouts."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import funcopt as fo
from funcopt._distributed import layout
from funcopt._engine.schedule import batches
from tests.support import ranks
from tests.support.sharding import alone, collectives, layouts, spread, stepper, whole

pytestmark = pytest.mark.slow

every_path = pytest.mark.parametrize(
    "path", ["step", "fuse", pytest.param("compile", marks=pytest.mark.full)]
)


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


def zeros(grads):
    def zero(g):
        if isinstance(g, DTensor):
            summed = [Replicate() if p.is_partial() else p for p in g.placements]
            return spread(torch.zeros(g.shape), g.device_mesh, *summed)
        return torch.zeros_like(g)

    return fo.tree.map(zero, grads)


def clipped(path, grads, bound=1.0, params=None, **options):
    """The norm and the clipped gradients, as one step from zero finds them."""
    tx, params = fo.clip_by_global_norm(bound, **options), params or zeros(grads)
    placed = layouts(params)
    params, state = stepper(path, tx)(params, grads, tx.init(params))
    assert layouts(params) == placed
    assert type(state.grad_norm) is torch.Tensor
    return state.grad_norm.item(), whole(params)


@every_path
@ranks.on(2)
def test_two_meshes(path):
    other = ranks.mesh(2, names=("other",))
    grads = [spread(t(3, 0), ranks.mesh(), Shard(0)), spread(t(0, 4), other, Shard(0))]
    assert_close(clipped(path, grads), (5.0, [t(0.6, 0), t(0, 0.8)]))


@every_path
@ranks.on(2)
def test_plain_beside_dtensor(path):
    grads = [spread(t(3, 0), ranks.mesh(), Shard(0)), t(4)]
    assert_close(clipped(path, grads), (5.0, [t(0.6, 0), t(0.8)]))


@every_path
@ranks.on(2)
def test_pipeline(path):
    grad = t(3 + dist.get_rank())
    assert_close(clipped(path, [grad], sharded_over=dist.group.WORLD), (5.0, [grad / 5]))


@every_path
@ranks.on(2)
def test_infinity_norm(path):
    grads = [spread(t(3, -8), ranks.mesh(), Shard(0))]
    assert_close(clipped(path, grads, 2.0, norm_type=math.inf), (8.0, [t(0.75, -2)]))


@every_path
@ranks.on(2)
def test_not_yet_summed(path):
    grad = DTensor.from_local([t(3, 0), t(0, 4)][dist.get_rank()], ranks.mesh(), [Partial()])
    assert fo.global_norm([grad]) == 5
    for placement in (Replicate(), Shard(0)):
        params = [spread(t(0, 0), ranks.mesh(), placement)]
        assert_close(clipped(path, [grad], params=params), (5.0, [t(0.6, 0.8)]))


@every_path
@ranks.on(2)
def test_nothing_on_one_rank(path):
    grads, world = [[t(3, 4)], [None]][dist.get_rank()], dist.group.WORLD
    assert fo.global_norm(grads, sharded_over=world) == 5
    assert fo.global_norm([g for g in grads if g is not None], sharded_over=world) == 5
    expected = [t(0.6, 0.8), t(0, 0)][dist.get_rank()]
    assert_close(clipped(path, grads, params=[t(0, 0)], sharded_over=world), (5.0, [expected]))


@every_path
@ranks.on(2)
def test_no_gradient_for_one_ranks_shard(path):
    grads = [spread(t(3, 4), ranks.mesh(), Shard(0)) if dist.get_rank() == 0 else None, t(4)]
    params = [spread(t(0, 0), ranks.mesh(), Shard(0)), t(0)]
    assert clipped(path, grads, params=params)[0] == 5


@every_path
@pytest.mark.parametrize("split", ["shard", "replicas", "pipeline"])
@ranks.on(2)
def test_nan_on_one_rank_makes_every_rank_skip(path, split):
    def leaf(x):
        placement = Shard(0) if split == "shard" else Replicate()
        return x if split == "pipeline" else DTensor.from_local(x, ranks.mesh(), [placement])

    over = dist.group.WORLD if split == "pipeline" else None
    tx, params = fo.apply_if_finite(fo.sgd(1.0), sharded_over=over), [leaf(t(0, 0))]
    step, state = stepper(path, tx), tx.init(params)
    for rank, bad in enumerate((math.nan, -math.inf)):
        params, state = step(params, [leaf(t(1, bad if dist.get_rank() == rank else 1))], state)
        assert state.total_notfinite == rank + 1 and not layout.local(params[0]).any()
    params, state = step(params, [leaf(t(1, 1))], state)
    assert_close(layout.local(params[0]), t(-1, -1))


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@ranks.on(2)
def test_nan_and_infinity_reach_every_rank(p):
    for bad in (math.nan, math.inf):
        for values in (t(1, bad), t(bad, 1)):
            norm = fo.global_norm([spread(values, ranks.mesh(), Shard(0))], norm_type=p)
            assert_close(norm, torch.tensor(bad), equal_nan=True)


def mixture(dtype=torch.float32):
    """A tree with every kind of leaf on four ranks, its logical leaves, and the options."""
    line, grid = ranks.mesh(), ranks.mesh(2, 2, names=("dp", "tp"))
    dp, tp = grid.get_coordinate()
    placed = {
        "even": ((8, 2), line, Shard(0)),
        "uneven": ((3, 5), line, Shard(1)),
        "empty shards": ((1, 3), line, Shard(0)),
        "empty": ((0, 3), line, Shard(0)),
        "scalar": ((), line, Replicate()),
        "hsdp": ((3, 2), grid, Replicate(), Shard(0)),
        "both ways": ((3, 3), grid, Shard(0), Shard(1)),
        "strided": ((10, 2), grid, _StridedShard(0, split_factor=2), Shard(0)),
        "submesh": ((3,), grid["tp"], Shard(0)),
    }
    logical = {name: torch.randn(shape).to(dtype) for name, (shape, *_) in placed.items()}
    tree = {name: spread(logical[name], *where) for name, (_, *where) in placed.items()}
    logical |= {k: torch.randn(2, 2, 3).to(dtype) for k in ("plain", "by hand", "twice", "partial")}
    logical["tied"] = torch.randn(2).to(dtype)
    tree |= {
        "plain": logical["plain"],
        "by hand": logical["by hand"][tp],
        "twice": logical["twice"][dp, tp],
        "tied": logical["tied"],
        "partial": DTensor.from_local(logical["partial"][tp] / 2, grid, [Partial(), Shard(0)]),
    }
    groups = grid.get_group("dp"), grid.get_group("tp")
    over = dict.fromkeys(tree) | {"by hand": groups[1], "twice": groups, "tied": groups[0]}
    exclude = {name: name == "tied" and dp == 1 for name in tree}
    return tree, logical, {"sharded_over": over, "exclude": exclude}


def true_norm(logical, p):
    return torch.cat([x.flatten().abs().double() for x in logical.values()]).norm(p).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@ranks.on(4)
def test_any_norm_of_a_mixture_is_exact_and_equal_on_all_ranks(dtype):
    tree, logical, options = mixture(dtype)
    for p in (0.5, 1, 2, 3, 40, math.inf):
        norm = fo.global_norm(tree, norm_type=p, **options)
        assert_close(norm, true_norm(logical, p), rtol=1e-6, atol=0)
        everyone = [torch.zeros(()) for _ in range(4)]
        dist.all_gather(everyone, norm)
        assert len(set(map(float, everyone))) == 1


@every_path
@ranks.on(4)
def test_clipping_a_mixture(path):
    tree, logical, options = mixture()
    norm, found = clipped(path, tree, **options)
    assert_close(norm, true_norm(logical, 2).item(), rtol=1e-6, atol=0)
    assert_close(found, {name: x / norm for name, x in whole(tree).items()})


@ranks.on(4)
def test_elements_know_their_places():
    for name, x in mixture()[0].items():
        if isinstance(x, DTensor) and name != "partial":
            positions = torch.arange(x.numel()).reshape(x.shape)
            expected = spread(positions, x.device_mesh, *x.placements).to_local()
            assert_close(layout.element_index(x).to_local(), expected)
            assert_close(layout.part_of(positions, layout.layout_of(x)), expected)
            assert_close(layout.scatter(positions, layout.layout_of(x)).to_local(), expected)


@pytest.mark.parametrize("path", ["step", "fuse"])
@ranks.on(4)
def test_pipeline_stages_that_hold_different_kinds_of_leaf(path):
    grid = ranks.mesh(2, 2, names=("pp", "tp"))
    (stage, column), pp, tp = grid.get_coordinate(), grid.get_group("pp"), grid.get_group("tp")
    sharded, by_hand = spread(t(1, 2), grid["tp"], Shard(0)), t(1 + column)
    for grads, over in [
        ([[sharded, t(2)], [t(4)]], [pp, pp]),
        ([[by_hand, t(2)], [t(4)]], [[(pp, tp), pp], pp]),
        ([[by_hand], [t(2), t(4)]], [(tp, pp), pp]),
        ([[by_hand], [t(4), t(2 * column)]], [(tp, pp), [pp, (pp, tp)]]),
    ]:
        assert clipped(path, grads[stage], sharded_over=over[stage])[0] == 5
    for p in (2, math.inf):
        with pytest.raises(ValueError, match="put the pipeline's last"):
            clipped(path, [by_hand], sharded_over=[(pp, tp), pp][stage], norm_type=p)


@pytest.mark.parametrize("path", ["step", "fuse"])
@ranks.on(4)
def test_collectives_do_not_grow_with_the_leaves(path):
    grid = ranks.mesh(2, 2, names=("dp", "tp"))
    kinds = {
        "fsdp": ([(ranks.mesh(), Shard(0))], [16, 8]),
        "hsdp": ([(grid, Replicate(), Shard(0))], [16, 16, 8]),
        "fsdp x tp": ([(grid, Shard(0), Shard(1)), (grid["dp"], Shard(0))], [16, 16, 16, 8]),
    }
    tx = fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1)))
    for name, (places, sizes) in kinds.items():
        for copies in (1, 12):
            grads = [spread(torch.ones(4, 4), *place) for place in places * copies]
            params, step = zeros(grads), stepper(path, tx)
            params, state = step(params, grads, tx.init(params))
            with collectives() as calls:
                step(params, grads, state)
            assert calls == [("allreduce_", size) for size in sizes], (name, calls)


@ranks.on(4)
def test_init_shards_the_state_like_the_parameters():
    params = {k: x for k, x in mixture(torch.bfloat16)[0].items() if k != "partial"}
    with collectives() as calls:
        state = fo.accumulate(fo.adam(0.1), 2).init(params)
    assert calls == []
    for slot in (state.acc_grads, fo.tree.get(state, "mu"), fo.tree.get(state, "nu")):
        assert layouts(slot) == layouts(params)
        for name, x in slot.items():
            size = layout.local(x).untyped_storage().nbytes()
            assert size == 4 * layout.local(params[name]).numel(), name


@every_path
@ranks.on(2)
def test_bad_layouts_are_refused_by_name(path):
    mesh, other = ranks.mesh(), ranks.mesh(2, names=("other",))
    params = {"w": spread(t(0, 0), mesh, Shard(0))}
    error = Exception if path == "compile" else ValueError  # Dynamo wraps it in one of its own
    for grad, over, message in [
        (spread(t(1, 1), other, Shard(0)), None, r"grads\[.?'w.?'\] is on .* another mesh"),
        (t(1, 1), None, r"grads\[.?'w.?'\] is a plain tensor"),
        (params["w"] + 1, dist.group.WORLD, r"tree\[.?'w.?'\] names a group .* counted twice"),
    ]:
        with pytest.raises(error, match=message):
            clipped(path, {"w": grad}, params=params, sharded_over=over)


@ranks.on(2)
def test_more_bad_layouts():
    mesh, world = ranks.mesh(), dist.group.WORLD
    with pytest.raises(ValueError, match=r"params\['w'\] is placed .*Partial"):
        fo.adam(0.1).init({"w": DTensor.from_local(t(1), mesh, [Partial()])})
    with pytest.raises(ValueError, match="counted twice"):
        fo.global_norm([spread(t(1), mesh)], sharded_over=world)
    with pytest.raises(ValueError, match="counted twice"):
        fo.global_norm([t(1)], sharded_over=(world, world))
    with pytest.raises(TypeError, match=r"mesh.get_group\(dim\)"):
        fo.global_norm([t(1)], sharded_over=mesh)
    first = spread(t(3, 4), DeviceMesh("cpu", [0]), Shard(0))
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match=r"tree\['w'\] is on .* lacks this rank"):
            fo.global_norm({"w": first})


@ranks.on(2)
def test_derivatives_are_right_or_refused():
    w = spread(t(3, 4), ranks.mesh(), Shard(0)).requires_grad_()
    tx = fo.sgd(0.25, momentum=0.9)
    fo.step(tx, [w], [2 * w], tx.init([w]))[0][0].full_tensor().sum().backward()
    assert_close(w.grad.full_tensor(), t(0.5, 0.5))
    w.grad = None
    fo.global_norm([w]).backward()
    assert_close(w.grad.full_tensor(), t(0.6, 0.8))
    norm = fo.global_norm([w], norm_type=math.inf)
    assert norm == 4
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        norm.backward()


def passes_of(step):
    """Those over leaves. The vectors of their totals are in float64."""
    return len([x for x in step.explain().split("Pass ")[1:] if "(float32" in x])


def tracked(path, params, grads, tx=None):
    """The three vectors of `track_norms` at a second step, its collectives, and its passes."""
    tx = fo.track_norms(tx or fo.sgd(0.5))
    step = stepper(path, tx)
    state = step(fo.tree.map(torch.clone, params), grads, tx.init(params))[1]
    with collectives() if path != "compile" else contextlib.nullcontext([None]) as calls:
        state = step(params, grads, state)[1]
    return state[:3], len(calls), hasattr(step, "explain") and passes_of(step)


def check_tracked(path, places, count):
    """For each place, a leaf with uneven shards and one with empty shards."""
    draws = torch.Generator().manual_seed(0)
    plain = [torch.randn(shape, generator=draws) for _ in places for shape in ((5, 3), (1, 2))]
    places = [x for place in places for x in (place, place)]
    params = [spread(x, *place) if place else x.clone() for x, place in zip(plain, places)]
    norms = torch.stack([x.norm() for x in plain])
    found, calls, passes = tracked(path, params, [3 * x for x in params])
    assert_close(found, (3 * norms, norms, 1.5 * norms))
    assert calls == count and passes <= 1


@every_path
@ranks.on(4)
def test_tracked_norms_take_one_collective_and_no_pass(path):
    mesh, rows, columns = ranks.mesh(2, 2, names=("dp", "tp")), Shard(0), Shard(1)
    both = [(mesh, *x) for x in itertools.product([rows, Replicate()], [columns, Replicate()])]
    submeshes = [(mesh["dp"], rows), (mesh["tp"], columns), ()]
    check_tracked(path, [*both, (mesh, rows, rows), *submeshes], 1)
    if path != "compile":
        check_tracked(path, submeshes, 1)
        check_tracked(path, [(mesh, Replicate(), rows)], 1)
        check_tracked(path, [(mesh, Replicate(), Replicate())], 0)


@ranks.on(4)
def test_tracked_leaves_on_sibling_submeshes_stay_apart():
    mesh = ranks.mesh(2, 2, names=("dp", "tp"))
    gain = math.inf if mesh.get_local_rank("tp") else 1.0
    params = [spread(gain * t(3, 4), mesh["dp"], Shard(0)), spread(t(5, 12), mesh["tp"], Shard(0))]
    found, calls, _ = tracked("step", params, params)
    assert calls == 1
    assert_close(found[0], t(5 * gain, 13))


@every_path
@ranks.on(4)
def test_tracked_partial_gradients(path):
    mesh = ranks.mesh(2, 2, names=("dp", "tp"))
    params = [spread(t(3, 4), mesh, Shard(0), Shard(0)), spread(t(5, 12), mesh)]
    grads = [DTensor.from_local(t(3, 4), mesh, [Partial(), Partial()]) for _ in params]
    assert_close(tracked(path, params, grads)[0], (t(20, 20), t(5, 13), t(10, 10)))


@pytest.mark.parametrize("path", ["step", "fuse"])
@ranks.on(4)
def test_tracked_norms_of_a_pipelines_stage_wait_for_no_other(path):
    mesh = ranks.mesh(2, 2, names=("pp", "dp"))
    other = ranks.mesh(2, 2, names=("pp", "ep"))["ep"]  # the same ranks, in another group
    if mesh.get_local_rank("pp"):
        check_tracked(path, [(mesh["dp"], Shard(0)), (other, Shard(1))], 1)


@pytest.mark.full
@pytest.mark.parametrize("flattened", [False, True])
@ranks.on(8)
def test_tracked_norms_of_a_stage_on_two_dimensions(flattened):
    names = ("rows", "columns") if flattened else ("dp", "tp")  # torch's caches mix equal meshes up
    root = ranks.mesh(2, 2, 2, names=("pp", *names))
    if flattened:
        root[names]._flatten()
    places = [(root[names], Shard(0), Shard(1)), (root[names[0]], Shard(0))]
    if root.get_local_rank(0):
        for path in ("step", "fuse"):
            check_tracked(path, places, 1 if flattened else 2)
    check_tracked("fuse", [(root, Replicate(), Shard(0), Shard(1))], 1)


@pytest.mark.parametrize("name", ["clip", "lamb", "muon"])
@ranks.on(2)
def test_tracked_norms_come_last_on_a_rank_whose_sums_cannot_trail(name):
    tx = {
        "clip": fo.chain(fo.clip_by_global_norm(1.0), fo.adam(0.1)),
        "lamb": fo.lamb(0.1),
        "muon": fo.contrib.muon(0.1),
    }[name]
    plain = [torch.randn(1, 4), torch.randn(5, 3)]
    params = [spread(x, ranks.mesh(), Shard(0)) for x in plain]
    grads, bare = [x.sin() for x in params], stepper("torch", tx)
    state = bare([x.clone() for x in params], grads, tx.init(params))[1]
    with collectives() as usual:
        bare([x.clone() for x in params], grads, state)
    with mock.patch.object(batches, "BUDGET", 0 if dist.get_rank() else batches.BUDGET):
        found, calls, passes = tracked("torch", params, grads, tx)
    with alone():
        assert_close(found, tracked("step", plain, whole(grads), tx)[0], rtol=1e-4, atol=1e-5)
    assert calls == len(usual) + 1
    assert dist.get_rank() or passes == passes_of(bare)
