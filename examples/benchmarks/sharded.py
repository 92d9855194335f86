"""Clip to 1 + AdamW on an FSDP2 model, beside torch.optim, and the state that each rank holds.

It also counts the bytes that the optimizers on matrices send in a step.

python examples/benchmarks/sharded.py [--trees small medium] [--ranks 2] [--state-ranks 1 2 4]
"""

import math
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import common
import optree
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

import funcopt as fo

sys.path.append(str(Path(__file__).parents[1]))
from research_rules import Apollo, Dion

RATE, DECAY = 1e-3, 0.1
CHAIN = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(RATE, weight_decay=DECAY))
ON_MATRICES = {
    "Muon, float32": (fo.contrib.muon, {}),
    "Muon, 16 bits": (fo.contrib.muon, {"ns_dtype": torch.bfloat16}),
    "SOAP": (fo.contrib.soap, {}),
    "Shampoo": (fo.contrib.shampoo, {}),
}
USERS_RULES = {"Dion": Dion(1 / 16), "APOLLO": Apollo(rank=8)}  # the shorter sides are 128


def sharded_model(tree: str, mesh) -> nn.Module:
    """The tree's leaves under `fully_shard`, each with a gradient."""
    model = nn.ParameterDict({k.replace(".", "_"): v for k, v in common.make_tree(tree, 0).items()})
    root = nn.Sequential(model)
    fully_shard(root, mesh=mesh)
    grads = {k.replace(".", "_"): v for k, v in common.make_tree(tree, 1).items()}
    for name, param in model.items():
        param.grad = distribute_tensor(grads[name], mesh, [Shard(0)], src_data_rank=None)
    return root


def step_times(tree: str, mesh) -> list[object]:
    ours, theirs = (dict(sharded_model(tree, mesh).named_parameters()) for _ in range(2))
    fused, state = fo.fuse(CHAIN, donate=True), CHAIN.init(ours)
    leaves = list(theirs.values())
    optimizer = torch.optim.AdamW(leaves, RATE, weight_decay=DECAY, fused=True)

    def funcopt_step() -> None:
        nonlocal state
        _, state = fused(ours, {name: p.grad for name, p in ours.items()}, state)

    def torch_step() -> None:
        nn.utils.clip_grad_norm_(leaves, 1.0, foreach=True)
        optimizer.step()

    size = sum(p.numel() for p in leaves)
    steps = {"funcopt": funcopt_step, "torch": torch_step}
    times = common.time_in_turn(steps, rounds=10, repeats=3 if size > 5e6 else 10)
    for name, param in ours.items():
        torch.testing.assert_close(param.to_local(), theirs[name].to_local(), rtol=1e-3, atol=RATE)
    speed_up = f"{times['torch'] / times['funcopt']:.2f}x"
    return [tree, f"{size / 1e6:.3g}M", speed_up, times["funcopt"], times["torch"]]


def state_bytes(tree: str, mesh) -> int:
    """The most that any rank holds."""
    state = CHAIN.init(dict(sharded_model(tree, mesh).named_parameters()))
    shards = [x.to_local() if isinstance(x, DTensor) else x for x in optree.tree_leaves(state)]
    held = torch.tensor(sum(x.untyped_storage().nbytes() for x in shards))
    dist.all_reduce(held, dist.ReduceOp.MAX)
    return int(held)


def bytes_sent(tx, params) -> int:
    """From rank to rank, by all of them, in a step after the first. A ring does the sums."""
    sent, ranks = torch.tensor(0), dist.get_world_size()
    sizes = {
        "all_to_all_single": lambda _, x, __, n: (sum(n) - n[dist.get_rank()]) * x.itemsize,
        "all_reduce": lambda x: 2 * (ranks - 1) * x.nbytes // ranks,
        "all_gather": lambda _, x, group: (ranks - 1) * x.nbytes,
    }

    def counted(name):
        send = getattr(dist, name)

        def count_and_send(*args, **options):
            sent.add_(sizes[name](*args))
            return send(*args, **options)

        return count_and_send

    step, grads = fo.fuse(tx, donate=True, backend="torch"), fo.tree.map(torch.clone, params)
    params, state = step(params, grads, tx.init(params))
    with mock.patch.multiple(dist, **{name: counted(name) for name in sizes}):
        step(params, grads, state)
    dist.all_reduce(sent)
    return int(sent)


def traffic(name: str, mesh) -> list[object]:
    """On the matrices of the small tree's blocks."""
    matrices = [x for k, x in common.make_tree("small", 0).items() if "blocks" in k and x.ndim == 2]
    shards = [distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None) for x in matrices]
    group = {"group": mesh.get_group()}
    cases = [(shards, {}), (matrices, group), (matrices, group | {"shard_state": True})]
    if name in USERS_RULES:
        sent = [bytes_sent(fo.chain(USERS_RULES[name], fo.sgd(RATE)), shards)]
    else:
        make, options = ON_MATRICES[name]
        sent = [
            bytes_sent(make(RATE, **options, **more), fo.tree.map(torch.clone, params))
            for params, more in cases[: 2 if make is fo.contrib.muon else 3]
        ]
    cells = [f"{n:,} ({n / fo.tree.nbytes(matrices):.2f}x)" for n in sent]
    return [name, *cells, *[""] * (len(cases) - len(cells))]


def on_rank(rank: int, size: int, folder: str, jobs, results) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))
    found = [measure(tree, mesh) for measure, tree in jobs]
    if rank == 0:
        results.put(found)
    dist.destroy_process_group()


def on_ranks(size: int, measure, trees: list[str]) -> list:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(measure, tree) for tree in trees]
        torch.multiprocessing.spawn(on_rank, (size, folder, jobs, results), size)
    return results.get()


def main() -> None:
    trees = ["small", "medium", "many", "gpt2"]
    parser = common.parser(__doc__, trees[:3], choices=trees)
    parser.add_argument("--ranks", type=int, default=2, help="for the times, with a thread each")
    parser.add_argument("--state-ranks", nargs="*", type=int, default=[1, 2, 4])
    names = [*ON_MATRICES, *USERS_RULES]
    parser.add_argument("--traffic", nargs="*", choices=names, default=names)
    args = parser.parse_args()
    if min([args.ranks, *args.state_ranks]) < 1:
        parser.error("a number of ranks must be at least 1")
    torch.set_num_threads(1)
    header = ["Tree", "Parameters", f"Speed-up on {args.ranks} ranks", "funcopt fuse, ms"]
    times = on_ranks(args.ranks, step_times, args.trees)
    common.write_table("sharded", [*header, "torch clip + fused AdamW, ms"], times)
    if args.traffic:
        header = ["Optimizer", "Bytes sent a step, FSDP2", "DDP, group", "DDP, group, shard_state"]
        common.write_table("sharded_traffic", header, on_ranks(args.ranks, traffic, args.traffic))
    if args.state_ranks:
        columns = [on_ranks(size, state_bytes, args.trees) for size in args.state_ranks]
        sizes = [sum(map(math.prod, common.TREES[tree].values())) for tree in args.trees]
        rows = [[t, *(f"{n:,}" for n in row)] for t, *row in zip(args.trees, sizes, *columns)]
        header = ["Tree", "Parameters", *[f"State bytes a rank, of {n}" for n in args.state_ranks]]
        common.write_table("sharded_state", header, rows)


if __name__ == "__main__":
    main()
