"""Checkpoints that ranks write, and that other numbers of ranks read."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import funcopt as fo
from tests.support import ranks
from tests.support.checkpoints import assert_same, stepped, uneven_window

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SHAPES = {"even": (8, 3), "uneven": (5, 2), "short": (1, 3), "plain": (2,)}
MICRO_STEPS, EVERY = 6, 3


def on(world, function, *args):
    """Rank 0's result. A world of one is this process, which has no process group."""
    return function(*args) if world == 1 else ranks.run(world, function, *args)[0]


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def whole(tree):
    return fo.tree.map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, tree)


class Job:
    """Four streams of data, dealt out to the ranks that there are.

    "fsdp" has sharded leaves and averaged gradients, and "local" has replicas with their own
    gradients. "local x tp" has the second, with leaves that are sharded over pairs of ranks.
    """

    def __init__(self, kind):
        self.kind = kind if dist.is_initialized() else "alone"
        self.mesh, self.group = None, dist.group.WORLD
        if self.kind == "fsdp":
            self.mesh = ranks.mesh()
        elif self.kind == "local x tp":
            grid = ranks.mesh(dist.get_world_size() // 2, 2, names=("dp", "tp"))
            self.mesh, self.group = grid["tp"], grid.get_group("dp")
        rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        self.streams = range(rank, 4, self.size)
        synced = "mean" if self.kind == "fsdp" else None
        inner = fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(0.1), fo.adamw(0.1, eps=0.1)))
        self.tx = fo.accumulate(
            inner, EVERY, loss="sum", target="mean", group=self.group, synced=synced
        )

    def placed(self, tree):
        return {
            k: x
            if self.mesh is None or k == "plain"
            else distribute_tensor(x, self.mesh, [Shard(0)])
            for k, x in tree.items()
        }

    def run(self, params, state, steps):
        for step in steps:
            streams, share = self.streams, 1
            if self.kind == "fsdp":
                streams, share = range(4), 1 / self.size
            grads = {k: share * sum(drawn(10 * step + s)[k] for s in streams) for k in SHAPES}
            count = sum(1 + s + step for s in self.streams)
            params, state = fo.step(self.tx, params, self.placed(grads), state, count=count)
        return params, state


def train_and_save(kind, path, stop):
    job = Job(kind)
    params = job.placed(drawn(100))
    params, state = job.run(params, job.tx.init(params), range(stop))
    dcp.save({"model": params, "optimizer": fo.state_dict(state)}, checkpoint_id=path)
    return whole(job.run(params, state, range(stop, MICRO_STEPS))[0])


def resume(kind, path, start, by_template=False):
    job = Job(kind)
    params = job.placed(drawn(101))
    like = job.tx.init(params)
    request = {"model": params, "optimizer": fo.state_dict(like) if by_template else {}}
    dcp.load(request, checkpoint_id=path)
    if by_template:
        state = fo.load_state_dict(like, request["optimizer"])
    else:
        state = fo.load_distributed_checkpoint(like, path, "optimizer")
    return whole(job.run(params, state, range(start, MICRO_STEPS))[0])


@pytest.mark.full(stop=3)
@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 4], ids=["between windows", "mid-window"])
@pytest.mark.parametrize(
    ("world", "kind"), [(4, "fsdp"), (4, "local"), (4, "local x tp"), (2, "local"), (1, "alone")]
)
def test_a_run_resumes_on_any_layout(world, kind, stop, tmp_path):
    expected = on(world, train_and_save, kind, tmp_path, stop)
    assert_same(on(world, resume, kind, tmp_path, stop), expected)
    assert_same(on(world, resume, kind, tmp_path, stop, True), expected)
    for other in [(4, "local"), (4, "fsdp"), (2, "local"), (2, "fsdp"), (1, "alone")]:
        torch.testing.assert_close(on(other[0], resume, other[1], tmp_path, stop), expected)


@pytest.mark.parametrize("kind", ["fsdp", "local"])
def test_a_template_never_silently_loses_a_ranks_part(kind, tmp_path):
    expected = on(2, train_and_save, kind, tmp_path / "closed", 3)
    torch.testing.assert_close(resume(kind, tmp_path / "closed", 3, by_template=True), expected)
    on(2, train_and_save, kind, tmp_path / "open", 4)
    with pytest.raises(ValueError, match="window_count@1.*load_distributed_checkpoint"):
        resume(kind, tmp_path / "open", 4, by_template=True)


def test_the_ranks_exports_merge_into_one():
    first, second = ranks.run(2, uneven_window)
    assert ranks.run(2, uneven_window, first | second) == [2, 2]
    assert ranks.run(4, uneven_window, second | first) == [2, 2, 2, 2]
    assert uneven_window(first | second) == 2
    for alone in (first, second):
        with pytest.raises(ValueError, match="lacks other ranks' parts"):
            uneven_window(alone)


def overflowing_window(path, overflows_on=None):
    """Save a window in which one rank overflowed, or load and close it."""
    window = fo.accumulate(fo.sgd(1.0), 2, group=dist.group.WORLD)
    tx, params = fo.dynamic_loss_scale(window, init_scale=4.0), [torch.zeros(())]
    if overflows_on is not None:
        grad = torch.tensor(torch.inf if dist.get_rank() == overflows_on else 1.0)
        state = tx.update([grad], tx.init(params), params)[1]
        dcp.save(fo.state_dict(state), checkpoint_id=path)
        return None
    state = fo.load_distributed_checkpoint(tx.init(params), path)
    params, state = fo.step(tx, params, [torch.ones(())], state)
    return params[0].item(), state.loss_scale.item()


@pytest.mark.parametrize("rank", [0, 1])
def test_an_overflow_on_one_rank_is_remembered(rank, tmp_path):
    ranks.run(2, overflowing_window, tmp_path, rank)
    assert ranks.run(2, overflowing_window, tmp_path) == [(0, 2), (0, 2)]
    assert overflowing_window(tmp_path) == (0, 2)


@ranks.on(2)
def test_rank_zeros_export_is_enough_between_windows():
    tx, params = fo.accumulate(fo.adam(0.1), 2, group=dist.group.WORLD), drawn(0)
    state = stepped(tx, params, 2)
    flat = [fo.state_dict(state) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(flat)
    assert_same(fo.load_state_dict(tx.init(params), flat[0]), state)


@ranks.on(4)
def test_exports_are_placed_as_like_is(tmp_path):
    line, grid, tx = ranks.mesh(), ranks.mesh(2, 2, names=("dp", "tp")), fo.adam(0.1)
    w = torch.randn(5, 3)
    layouts = [(line, [Shard(0)]), (line, [Shard(1)]), (line, [Replicate()])]
    layouts += [(grid, [Shard(0), Shard(0)]), (grid["tp"], [Shard(1)])]
    trees = [{"w": w}, *({"w": distribute_tensor(w, *layout)} for layout in layouts)]
    file = tmp_path / f"rank{dist.get_rank()}.pt"
    for saved in trees:
        torch.save(fo.state_dict(stepped(tx, saved)), file)
        for tree in trees:
            loaded = fo.load_state_dict(tx.init(tree), torch.load(file, weights_only=True))
            assert_same(loaded, stepped(tx, tree))


def load_one_ranks_file(path, save=False):
    """Every rank reads what rank 0 gave `torch.save`."""
    tx, w = fo.trace(0.5), torch.arange(4.0)
    params = {"w": distribute_tensor(w, ranks.mesh(), [Shard(0)]) if dist.is_initialized() else w}
    if save:
        for placement in (Shard(0), Replicate()):
            state = stepped(tx, {"w": distribute_tensor(w, ranks.mesh(), [placement])})
            if dist.get_rank() == 0:
                torch.save(fo.state_dict(state), path / type(placement).__name__)
        return
    like, expected = tx.init(params), stepped(tx, params)
    assert_same(fo.load_state_dict(like, torch.load(path / "Replicate")), expected)
    if dist.is_initialized() and dist.get_rank() == 0:
        assert_same(fo.load_state_dict(like, torch.load(path / "Shard")), expected)
    else:
        with pytest.raises(ValueError, match="another rank's shard of 'trace.0/trace/w'"):
            fo.load_state_dict(like, torch.load(path / "Shard"))


def test_one_ranks_shards_are_never_taken_for_anothers(tmp_path):
    ranks.run(2, load_one_ranks_file, tmp_path, True)
    ranks.run(2, load_one_ranks_file, tmp_path)
    load_one_ranks_file(tmp_path)


@ranks.on(4)
def test_a_replicas_file_will_do(tmp_path):
    grid, tx, w = ranks.mesh(2, 2, names=("dp", "tp")), fo.trace(0.5), torch.randn(4, 2)
    (replica, shard), hybrid = grid.get_coordinate(), [Replicate(), Shard(0)]
    if replica == 0:
        saved = {"w": distribute_tensor(w, grid, hybrid, src_data_rank=None)}
        torch.save(fo.state_dict(stepped(tx, saved)), tmp_path / str(shard))
    dist.barrier()
    for placements in (hybrid, [Shard(1), Shard(0)], None):
        params = {"w": distribute_tensor(w, grid, placements) if placements else w}
        loaded = fo.load_state_dict(tx.init(params), torch.load(tmp_path / str(shard)))
        assert_same(loaded, stepped(tx, params))


def pipeline_stages(path):
    rank, world, tx = dist.get_rank(), dist.group.WORLD, fo.adam(0.1)
    params = {f"layer{rank}": torch.full((2,), 1.0 + rank)}

    state = stepped(tx, params, steps=2)
    dcp.save({"optimizer": fo.state_dict(state, check_across=world)}, checkpoint_id=path / "one")
    assert_same(fo.load_distributed_checkpoint(tx.init(params), path / "one", "optimizer"), state)

    out_of_step, same_names = stepped(tx, params, 1 + rank), stepped(tx, [params[f"layer{rank}"]])
    own_mesh = ranks.mesh(2, 1, names=("pp", "dp"))["dp"]
    sharded = stepped(tx, [distribute_tensor(torch.ones(2), own_mesh, [Shard(0)])])
    for state, key in ((out_of_step, "count"), (same_names, "mu/"), (sharded, "mu/")):
        with pytest.raises(ValueError, match=f"different things under 'scale_by_adam.0/{key}"):
            fo.state_dict(state, check_across=world)
    dcp.save({f"stage{rank}": fo.state_dict(out_of_step)}, checkpoint_id=path / "own")
    loaded = fo.load_distributed_checkpoint(tx.init(params), path / "own", f"stage{rank}")
    assert_same(loaded, out_of_step)

    wrong = {"layer0": torch.ones(2)} if rank == 0 else {"layer1": torch.ones(3)}
    with pytest.raises(ValueError, match=r"mu/layer1' has shape \(2,\), but \(3,\)"):
        fo.load_distributed_checkpoint(tx.init(wrong), path / "one", "optimizer")


def test_pipeline_stages(tmp_path):
    ranks.run(2, pipeline_stages, tmp_path)
    tx, params = fo.adam(0.1), {"layer0": torch.ones(2), "layer1": torch.full((2,), 2.0)}
    loaded = fo.load_distributed_checkpoint(tx.init(params), tmp_path / "one", "optimizer")
    assert_same(loaded, stepped(tx, params, steps=2))


def test_bad_distributed_checkpoints(tmp_path):
    tx, params = fo.chain(fo.trace(0.5), fo.trace(0.5)), {"w": torch.ones(2)}
    like, flat = tx.init(params), fo.state_dict(stepped(tx, params))
    newer = flat | {"funcopt_format_version": torch.tensor(3)}
    dcp.save({"run": {"optimizer": flat}, "newer": newer, "note": "text"}, checkpoint_id=tmp_path)
    loaded = fo.load_distributed_checkpoint(like, dcp.FileSystemReader(tmp_path), "run.optimizer")
    assert_same(loaded, stepped(tx, params))
    for state, key, message in [
        (like, None, "one of 'run.optimizer', 'newer'"),
        (like, "newer", "format version 3"),
        (like[0], "run.optimizer", "also has 'trace.1/trace/w'"),
        (tx.init({"w": torch.ones(2).double()}), "run.optimizer", "is torch.float32, but"),
    ]:
        with pytest.raises(ValueError, match=message):
            fo.load_distributed_checkpoint(state, tmp_path, key)
    with pytest.raises(FileNotFoundError, match="no whole distributed checkpoint"):
        fo.load_distributed_checkpoint(like, tmp_path / "unfinished")
    with pytest.raises(TypeError, match="load_state_dict"):
        fo.load_distributed_checkpoint(like, flat)
