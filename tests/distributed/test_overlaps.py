"""Groups that lie askew of a leaf's mesh are refused on every rank, and the others still work."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Replicate, Shard
from torch.testing import assert_close

import funcopt as fo
from tests.support import ranks
from tests.support.sharding import collectives, spread, stepper, whole

pytestmark = pytest.mark.slow

W = torch.tensor([[1.0, 2.0], [2.0, 4.0]])  # its norm is 5
DIAGONALS, HALVES = ((0, 3), (1, 2)), ((0, 1), (2, 3))


@functools.cache
def own_group(parts):
    return dist.new_subgroups_by_enumeration([list(part) for part in parts])[0]


def grid():
    return ranks.mesh(2, 2, names=("dp", "tp"))


STAGES = {
    "clip": lambda g: fo.clip_by_global_norm(1.0, sharded_over=g),
    "clip by maximum": lambda g: fo.clip_by_global_norm(1.0, norm_type="inf", sharded_over=g),
    "clip by leaf": lambda g: fo.clip_by_global_norm(1.0, sharded_over={"w": g}),
    "guard": lambda g: fo.apply_if_finite(fo.sgd(0.1), sharded_over=g),
    "loss scale": lambda g: fo.dynamic_loss_scale(fo.sgd(0.1), sharded_over=g),
    "normalize": lambda g: fo.normalize_by_update_norm(sharded_over=g),
    "lbfgs": lambda g: fo.scale_by_lbfgs(2, sharded_over=g),
    "prodigy": lambda g: fo.contrib.prodigy(sharded_over=g),
}


@pytest.mark.parametrize("path", ["step", "fuse", pytest.param("compile", marks=pytest.mark.full)])
@ranks.on(4)
def test_a_diagonal_of_the_mesh_is_refused_before_any_collective(path):
    error = Exception if path == "compile" else ValueError  # Dynamo wraps it in one of its own
    for make in list(STAGES.values())[: 1 if path == "compile" else None]:
        for placements in [(Shard(0), Shard(1)), (Replicate(), Shard(0))]:
            tx, params = make(own_group(DIAGONALS)), {"w": spread(W, grid(), *placements)}
            with pytest.raises(error, match=r"\[.?'w.?'\] names a group .* counted twice"):
                stepper(path, tx)(params, {"w": params["w"] + 1}, tx.init(params))
            assert_close(whole(params), {"w": W})


@ranks.on(4)
def test_other_sums_that_repeat_a_rank_are_refused():
    diagonal, dp, tp = own_group(DIAGONALS), grid().get_group("dp"), grid().get_group("tp")
    for leaf, over in [
        (spread(W, grid(), Shard(0), Shard(1)), diagonal),
        (spread(W, ranks.mesh(), Shard(0)), own_group(HALVES)),
        (spread(W, grid()["tp"], Shard(0)), (dp, diagonal)),
        (W, (tp, dp, diagonal)),
    ]:
        with collectives() as calls, pytest.raises(ValueError, match="counted twice"):
            fo.global_norm([leaf], sharded_over=over)
        assert calls == []


@pytest.mark.parametrize("path", ["step", "fuse", pytest.param("compile", marks=pytest.mark.full)])
@ranks.on(4)
def test_a_diagonal_that_joins_two_stages_meshes_is_right(path):
    leaf = spread(W * (3 + grid().get_coordinate()[0]), grid()["tp"], Shard(0))
    tx = fo.clip_by_global_norm(1.0, sharded_over=own_group(DIAGONALS))
    assert stepper(path, tx)([leaf * 0], [leaf], tx.init([leaf]))[1].grad_norm == 25
    with collectives() as calls:
        tx.update([leaf], tx.init([leaf]))
    assert calls == [("allreduce_", 8), ("allreduce_", 24)]


def window(group, synced):
    return fo.accumulate(fo.sgd(1.0), 1, loss="sum", target="mean", group=group, synced=synced)


@ranks.on(4)
def test_a_window_refuses_a_group_that_is_askew():
    diagonal, on_grid = own_group(DIAGONALS), spread(W, grid(), Shard(0), Shard(1))
    for leaf, group, synced, message in [
        (on_grid, diagonal, "mean", r"params\['w'\], but not along whole dimensions"),
        (on_grid, diagonal, "sum", "not along whole dimensions"),
        (on_grid, diagonal, None, "already been joined"),
        (spread(W, ranks.mesh(), Shard(0)), own_group(HALVES), "mean", "whole dimensions"),
        (spread(W, grid()["tp"], Shard(0)), diagonal, None, r"different shards of params\['w'\]"),
    ]:
        with collectives() as calls, pytest.raises(ValueError, match=message):
            window(group, synced).init({"plain": W, "w": leaf})
        assert calls == []


@ranks.on(4)
def test_a_window_takes_groups_that_are_right():
    dp, on_grid = grid().get_group("dp"), spread(W, grid(), Shard(0), Shard(1))
    experts = spread(W, ranks.mesh(), Shard(0))
    for grads, group, synced in [
        ([on_grid], dp, "mean"),
        ([on_grid], dist.group.WORLD, "mean"),
        (
            [spread(W, ranks.mesh(2, 2, names=("a", "b"))._flatten(), Shard(0))],
            dist.group.WORLD,
            "mean",
        ),
        ([experts, on_grid], dp, "mean"),
        ([spread(W, grid()["tp"], Shard(0))], dp, None),
        ([spread(W, grid()["tp"], Shard(0))], own_group(DIAGONALS), "mean"),
        ([spread(W, grid()["tp"])], own_group(DIAGONALS), None),
    ]:
        tx = window(group, synced)
        updates, _ = tx.update(grads, tx.init(grads), count=2)
        assert_close(whole(updates), [-W / 2] * len(grads))


@ranks.on(4)
def test_a_window_can_start_in_a_compiled_function():
    tx, params = window(grid().get_group("dp"), None), [spread(W, grid()["tp"], Shard(0))]
    state = torch.compile(tx.init, fullgraph=True, backend="eager")(params)
    assert_close(whole(state.acc_grads), [W * 0])


@ranks.on(4)
def test_noise_is_refused_on_all_of_a_group_if_one_ranks_mesh_leaves_it():
    def init(parts, mesh):
        noise = fo.privacy.add_noise(1.0, 1.0, 1, group=own_group(parts))
        return noise.init({"w": spread(W, mesh)})

    with pytest.raises(ValueError, match="holds its whole mesh"):
        init(DIAGONALS, grid())
    inside = dist.get_rank() < 2
    with pytest.raises(ValueError, match=r"Ranks \[2\] .* refused" if inside else "whole mesh"):
        init(((0, 1, 2), (3,)), grid()["tp"])
    assert init(HALVES, grid()["tp"]).draws == 0


@ranks.on(4)
def test_a_mesh_in_another_order():
    mesh = DeviceMesh("cpu", [[0, 1], [3, 2]])  # the diagonals above are its columns
    params = [spread(W, mesh, Shard(0), Shard(1))]
    assert window(own_group(DIAGONALS), "mean").init(params).mini_step == 0
    with pytest.raises(ValueError, match="whole dimensions"):
        window(grid().get_group("dp"), "mean").init(params)
    with pytest.raises(ValueError, match="counted twice"):
        fo.global_norm(params, sharded_over=grid().get_group("dp"))
