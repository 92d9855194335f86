"""Train the small GPT under FSDP2, with checkpoints that survive a kill at any moment.

    torchrun --nproc-per-node 2 examples/train_fsdp.py

Run it again, on any number of ranks, and it goes on from the last whole checkpoint. All ranks
must see the same --out.
"""

import json
import os
import shutil
import zlib
from pathlib import Path

import gpt
import options
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from textfile import read_text
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import funcopt as fo

KEPT = 2  # whole checkpoints


def is_whole(checkpoint: Path) -> bool:
    """`dcp.save` renames this file into place last, once every rank's data is on disk."""
    return (checkpoint / ".metadata").exists()


def checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 9))


def tidy(folder: Path) -> None:
    """Remove unfinished and old checkpoints. One stops being whole before any of its data goes."""
    kept = list(filter(is_whole, checkpoints(folder)))[-KEPT:]
    for checkpoint in checkpoints(folder):
        if checkpoint not in kept:
            (checkpoint / ".metadata").unlink(missing_ok=True)
            shutil.rmtree(checkpoint)


def save(folder: Path, done: int, model: gpt.GPT, state, settings: dict) -> None:
    contents = {
        "model": model.state_dict(),
        "optimizer": fo.state_dict(state),
        "settings": json.dumps(settings),
    }
    dcp.save(contents, checkpoint_id=folder / f"step-{done:09d}")
    if dist.get_rank() == 0:
        tidy(folder)
    dist.barrier()


def resume(folder: Path, model: gpt.GPT, state, settings: dict):
    """Load the last whole checkpoint, if any. Returns the steps done and the state."""
    if dist.get_rank() == 0:
        tidy(folder)
    found = [checkpoints(folder)]
    dist.broadcast_object_list(found)
    if not found[0]:
        return 0, state
    last, saved = found[0][-1], {"settings": ""}
    dcp.load(saved, checkpoint_id=last)
    if changed := [k for k, v in json.loads(saved["settings"]).items() if settings[k] != v]:
        raise SystemExit(f"{folder} has a run with another {', '.join(changed)}: change --out.")
    dcp.load({"model": model.state_dict()}, checkpoint_id=last)
    return int(last.name[5:]), fo.load_distributed_checkpoint(state, last, "optimizer")


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(args) -> gpt.GPT:
    rank, size = dist.get_rank(), dist.get_world_size()
    if args.batch_size < size:
        raise SystemExit(f"--batch-size must be at least {size}, the number of ranks.")
    text = read_text(args.text, gpt.Corpus.min_chars(args.context))
    corpus = gpt.Corpus(text)
    torch.manual_seed(0)
    model = gpt.GPT(len(corpus.characters), args.width, args.layers, context=args.context)
    mesh = init_device_mesh(args.device, (size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)

    # Nothing in the chain or the step says that the model is sharded.
    rate = fo.warmup_cosine_decay_schedule(0.0, 4e-3, args.steps // 20, args.steps, 4e-4)
    adamw = fo.adamw(rate, b2=0.95, weight_decay=0.1, mask=~fo.match("*.bias", "*norm*"))
    tx = fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(1.0), adamw))
    params, step = dict(model.named_parameters()), fo.fuse(tx, donate=True)

    settings = {f"--{name}": getattr(args, name) for name in ("width", "layers", "context")}
    settings["--text"] = zlib.crc32(text.encode())
    start, state = resume(args.out, model, tx.init(params), settings)
    say(f"Resuming after step {start}." if start else "Starting afresh. The first step compiles.")
    for done in range(start + 1, args.steps + 1):
        # The batch depends on the step alone, so it is the same after a restart on other ranks.
        batch = next(gpt.batches(corpus.train, args.batch_size, args.context, seed=done))
        x, y = (part.tensor_split(size)[rank].to(args.device) for part in batch)
        loss = gpt.loss_of(model(x), y, "sum") / batch[1].numel()
        (loss * size).backward()  # FSDP2 averages the ranks' gradients
        params, state = step(params, {name: p.grad for name, p in params.items()}, state)
        model.zero_grad()
        if done % args.save_every == 0 or done == args.steps:
            save(args.out, done, model, state, settings)
            dist.all_reduce(loss := loss.detach())
            say(f"Step {done}: loss {loss:.3f}, norm {fo.tree.get(state, 'grad_norm'):.2f}. Saved.")
    say(f"Done. The checkpoints are in {args.out}.")
    return model


def parse(argv=None):
    sizes = {"steps": 400, "save_every": 25, "batch_size": 16, "width": 128, "layers": 4}
    parser = options.parser(__doc__, "out/train_fsdp", **sizes, context=64)
    parser.add_argument("--text", metavar="FILE", help="a text file of your own")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    if args.width % 4:
        parser.error("--width must be a multiple of 4, the number of heads")
    return args


def main() -> None:
    args = parse()
    if "RANK" not in os.environ:
        raise SystemExit(f"Start this with: torchrun --nproc-per-node 2 {__file__}")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if args.device == "cpu" else "nccl")
    try:
        train(args)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
