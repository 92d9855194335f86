"""Fine-tune every weight of distilgpt2 on a text file, with differential privacy.

The text is cut into passages of `--length` tokens, and one passage is the unit that the guarantee
protects. A secret that recurs in many passages is protected that much less. The last few
passages are held out: the loss on them, as printed, is not private.

    pip install ".[examples,privacy]" transformers
    python examples/private_finetune.py [notes.txt] [--epsilon 8] [--steps 20] [--save out/model]
"""

from pathlib import Path

import torch
from torch.func import functional_call

import funcopt as fo

try:
    import dp_accounting  # noqa: F401
    import transformers  # noqa: F401
    import tuning
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}: pip install ".[examples,privacy]" transformers') from None

MAX_NORM = 1.0
MOST_HELD_OUT = 32


def parse(argv):
    parser = tuning.parser(__doc__, steps=20, length=32, learning_rate=3e-4)
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--batch-size", type=int, default=32, help="expected passages a step")
    parser.add_argument("--microbatch-size", type=int, default=16, help="lower it to save memory")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    args = parser.parse_args(argv)
    if args.length < 2 or args.batch_size < 1:
        parser.error("--length must be 2 or more, and --batch-size 1 or more")
    return args


def load(args):
    tokenizer, model, ids = tuning.load(args)
    passages = ids[: len(ids) // args.length * args.length].view(-1, args.length)
    held = min(max(len(passages) // 10, 1), MOST_HELD_OUT)
    if len(passages) - held < args.batch_size:
        raise SystemExit(
            f"The text gives {max(len(passages) - held, 0)} passages to train on, fewer than one "
            "batch: pass a longer text, or a smaller --batch-size or --length."
        )
    return tokenizer, model, passages[:-held], passages[-held:]


def main(argv=None):
    args = parse(argv)
    tokenizer, model, passages, held_out = load(args)
    rate = args.batch_size / len(passages)

    def loss(params, ids):
        return functional_call(model, params, ids, {"labels": ids, "use_cache": False}).loss

    try:
        noise = fo.privacy.calibrate_noise(args.epsilon, rate, args.steps, args.delta)
        grad_fn = fo.privacy.clipped_grad(loss, MAX_NORM, microbatch_size=args.microbatch_size)
        tx = fo.chain(
            fo.privacy.add_noise(MAX_NORM, noise, args.batch_size), fo.adam(args.learning_rate)
        )
        if args.save:
            args.save.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        raise SystemExit(str(error)) from None
    params = dict(model.named_parameters())
    state, step = tx.init(params), fo.fuse(tx, donate=True)

    with torch.no_grad():
        before = loss(params, held_out).item()
    print(f"{len(passages):,} passages, sample rate {rate:.4f}, noise multiplier {noise:.3f}")
    progress = tqdm(fo.privacy.PoissonSampler(len(passages), rate, args.steps), unit="step")
    for done, indices in enumerate(progress, 1):
        grads, _ = grad_fn(params, passages[indices])
        params, state = step(params, grads, state)
        if done % max(args.steps // 5, 1) == 0 or done == args.steps:
            spent = fo.privacy.epsilon(noise, rate, done, args.delta)
            progress.set_postfix_str(f"epsilon {spent:.2f} by step {done}")
    with torch.no_grad():
        after = loss(params, held_out).item()
    print(f"Held-out loss {before:.3f} -> {after:.3f}, epsilon {spent:.2f} at delta {args.delta:g}")
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    return before, after, spent


if __name__ == "__main__":
    main()
