"""Fine-tune distilgpt2 on a text file with Hugging Face's Trainer, and a funcopt chain inside it.

The chain clips, skips a step that is not finite and runs AdamW. The Trainer's own scheduler drives
its learning rate. The last few passages are held out, to measure the loss before and after.

    pip install ".[examples]" transformers accelerate
    python examples/finetune_with_trainer.py [notes.txt] [--steps 30] [--output DIR] [--resume]
"""

from pathlib import Path

import torch

import funcopt as fo

try:
    import accelerate  # noqa: F401
    import tuning
    from transformers import Trainer, TrainingArguments, default_data_collator
    from transformers.trainer_utils import get_last_checkpoint
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}: pip install ".[examples]" transformers accelerate') from None

MOST_HELD_OUT = 16


def parse(argv):
    parser = tuning.parser(__doc__, steps=30, length=64, learning_rate=1e-4)
    parser.add_argument("--batch-size", type=int, default=4, help="passages a step")
    parser.add_argument("--output", type=Path, default=Path("out/finetune_with_trainer"))
    parser.add_argument("--resume", action="store_true", help="go on from --output's checkpoint")
    args = parser.parse_args(argv)
    if args.length < 2 or min(args.steps, args.batch_size) < 1 or not args.learning_rate > 0:
        parser.error("--length must be 2 or more, and the other numbers above 0")
    if args.resume and not (args.output.is_dir() and get_last_checkpoint(args.output)):
        parser.error(f"{args.output} has no checkpoint to resume from")
    return args


def load(args):
    """The tokenizer, the model, and the passages to train on and to hold out."""
    tokenizer, model, ids = tuning.load(args)
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(str(error)) from None
    rows = [{"input_ids": x, "labels": x} for x in ids.split(args.length) if len(x) == args.length]
    if len(rows) < 2:
        raise SystemExit(
            f"The text is too short: it has {len(ids):,} tokens and {2 * args.length:,} are needed."
        )
    held = min(len(rows) // 10 + 1, MOST_HELD_OUT)
    return tokenizer, model, rows[:-held], rows[-held:]


def make_optimizer(model, rate):
    matrices = {name: p.ndim > 1 for name, p in model.named_parameters()}
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(rate, weight_decay=0.01, mask=matrices))
    return fo.Optimizer(model, fo.apply_if_finite(tx))


def main(argv=None):
    args = parse(argv)
    tokenizer, model, passages, held_out = load(args)
    optimizer = make_optimizer(model, args.learning_rate)
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        warmup_steps=args.steps // 10,
        max_grad_norm=0,  # the chain clips, in the pass that also looks for NaN
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_steps=10,
        save_total_limit=1,
        report_to="none",
    )
    trainer = Trainer(
        model,
        settings,
        data_collator=default_data_collator,  # the passages need no padding
        train_dataset=passages,
        eval_dataset=held_out,
        processing_class=tokenizer,
        optimizers=(optimizer, None),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=args.resume)
    after = trainer.evaluate()["eval_loss"]
    skipped = fo.tree.get(optimizer.chain_state, "total_notfinite")
    print(f"Held-out loss {before:.3f} -> {after:.3f}; {skipped} steps skipped.")
    print(f"The model and the optimizer are in {get_last_checkpoint(args.output)}.")
    return before, after


if __name__ == "__main__":
    main()
