"""Train a small GPT on a text, with a fused step: clip, AdamW, warm-up and cosine decay.

By default it learns Python's own documentation, in about two minutes on two cores.
"""

import argparse
import copy
import math
import re
import statistics
import timeit
from dataclasses import dataclass, field

import gpt
import plots
import torch
from options import device, folder, positive
from textfile import read_text
from torch.utils.benchmark import timer
from tqdm import trange

import funcopt as fo

RATES = {"adamw": 4e-3, "lion": 6e-4, "muon": 6e-3, "schedule-free": 6e-3}
RATES |= {"normuon": 6e-3, "soap": 6e-3, "shampoo": 6e-3}
BACKENDS = ["auto", "cpp", "triton", "torch"]
ROUNDINGS = ["compensated", "stochastic", "nearest"]
AUTOCAST = {"bfloat16-mixed": torch.bfloat16, "float16-mixed": torch.float16}
DECAYED = ~fo.match("*.bias", "*norm*")
MAX_NORM, BETAS, DECAY = 1.0, (0.9, 0.95), 0.1


def optimizer(name: str, peak: float, steps: int, model: gpt.GPT) -> fo.GradientTransformation:
    warm_up = steps // 20
    rate = fo.warmup_cosine_decay_schedule(0.0, peak, warm_up, steps, peak / 10)
    if name == "adamw":
        return fo.adamw(rate, *BETAS, weight_decay=DECAY, mask=DECAYED)
    if name == "lion":
        return fo.lion(rate, weight_decay=5 * DECAY, mask=DECAYED)
    if name == "schedule-free":
        return fo.contrib.schedule_free_adamw(peak, warm_up, *BETAS)
    layout = fo.contrib.matrix_layout(model)
    if name == "muon":
        return fo.contrib.muon(
            rate, weight_decay=DECAY, muon_weight_dimension_numbers=layout, consistent_rms=0.2
        )
    return getattr(fo.contrib, name)(rate, layout, weight_decay=DECAY, mask=DECAYED)


def make_chain(args, model: gpt.GPT) -> fo.GradientTransformation:
    peak = RATES[args.optimizer] if args.learning_rate is None else args.learning_rate
    inner = optimizer(args.optimizer, peak, args.steps, model)
    tx = fo.chain(fo.clip_by_global_norm(MAX_NORM), inner)
    if args.state_bits < 32:
        tx = fo.compact(tx, args.state_bits)
    if args.precision == "bfloat16" and args.rounding == "compensated":
        carry = torch.float32 if args.state_bits == 32 else torch.int8
        tx = fo.chain(tx, fo.compensate_rounding(carry_dtype=carry))
    if args.rounding == "stochastic":
        tx = fo.chain(tx, fo.round_stochastically(args.seed))
    if args.precision == "float16-mixed":
        tx = fo.dynamic_loss_scale(tx)
    return tx if args.accumulate == 1 else fo.accumulate(tx, args.accumulate)


def make_model(corpus: gpt.Corpus, args) -> gpt.GPT:
    torch.manual_seed(args.seed)
    model = gpt.GPT(len(corpus.characters), args.width, args.layers, context=args.context)
    return model.to(args.device, torch.bfloat16 if args.precision == "bfloat16" else None)


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    held_out: dict[int, float] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)  # of each step, without the evaluation
    backend: str = ""


def check_backend(args) -> None:
    """Stop before any work if a named back end cannot serve."""
    if args.backend != "auto":
        tx, params = fo.sgd(0.1), [torch.ones(8, device=args.device)]
        try:
            fo.fuse(tx, backend=args.backend)(params, [params[0].clone()], tx.init(params))
        except RuntimeError as error:
            raise SystemExit(str(error)) from None


def backend_of(step: fo.FusedStep) -> str:
    """What ran the passes of the last step, in the words of `explain`."""
    ways = re.findall(r"^  (.+ on \S+): ", step.explain(), re.MULTILINE)
    return ", ".join(dict.fromkeys(ways))


def train(model: gpt.GPT, corpus: gpt.Corpus, args, evaluations: int = 8) -> History:
    """Train `model` in place."""
    params = dict(model.named_parameters())
    tx = make_chain(args, model)
    state = tx.init(params)
    step = fo.fuse(tx, donate=True, backend=args.backend)

    history, low = History(), AUTOCAST.get(args.precision)
    batches = gpt.batches(corpus.train, args.batch_size, args.context, args.seed)
    bar = trange(1, args.steps + 1, desc=args.optimizer, mininterval=0.5)
    for done in bar:
        losses, began = [], timer()
        for x, y in zip(*[part.to(args.device).chunk(args.accumulate) for part in next(batches)]):
            with torch.autocast(x.device.type, low, enabled=low is not None):
                loss = gpt.loss_of(model(x), y)
            scaled = loss * fo.tree.get(state, "loss_scale") if low == torch.float16 else loss
            grads = dict(zip(params, torch.autograd.grad(scaled, list(params.values()))))
            params, state = step(params, grads, state)  # unequal parts would pass count=
            losses.append(loss.item())
        history.losses.append(statistics.fmean(losses))
        history.seconds.append(timer() - began)
        if done % math.ceil(args.steps / evaluations) == 0 or done == args.steps:
            history.held_out[done] = evaluate(model, corpus, state, args, done == args.steps)
        if done % 10 == 1 or done == args.steps:
            rate = fo.tree.get_all_with_path(state, "learning_rate")[0][1]
            bar.set_postfix_str(
                f"loss {statistics.fmean(history.losses[-10:]):.3f}, "
                f"norm {fo.tree.get(state, 'grad_norm'):.2f}, rate {rate:.1e}",
                refresh=False,
            )
    history.backend = backend_of(step)
    return history


def evaluate(model: gpt.GPT, corpus: gpt.Corpus, state, args, last: bool) -> float:
    """The held-out loss. A schedule-free run is judged by its average, and ends on it."""
    if args.optimizer != "schedule-free":
        return gpt.held_out_loss(model, corpus)
    trained = {name: p.detach().clone() for name, p in model.named_parameters()}
    model.load_state_dict(fo.contrib.schedule_free_eval_params(state, trained))
    loss = gpt.held_out_loss(model, corpus)
    if not last:
        model.load_state_dict(trained)
    return loss


def time_beside_torch(model: gpt.GPT, args) -> list[float]:
    """Our milliseconds a step and torch's, for the optimizer alone, taken in turn on copies."""
    ours, theirs = (dict(copy.deepcopy(model).named_parameters()) for _ in range(2))
    grads = {name: torch.randn_like(p) for name, p in ours.items()}
    tx = make_chain(args, model)
    step, state = fo.fuse(tx, donate=True, backend=args.backend), tx.init(ours)
    for name, p in theirs.items():
        p.grad = grads[name].clone()
    adamw = torch.optim.AdamW(theirs.values(), betas=BETAS, weight_decay=DECAY, fused=True)

    def funcopt_step():
        nonlocal state
        for _ in range(args.accumulate):
            _, state = step(ours, grads, state)

    def torch_step():
        torch.nn.utils.clip_grad_norm_(theirs.values(), MAX_NORM)
        adamw.step()

    timers = [timeit.Timer(fn, timer=timer) for fn in (funcopt_step, torch_step)]
    rounds = [[1e3 * each.timeit(3) / 3 for each in timers] for _ in range(11)]
    return [statistics.median(times) for times in zip(*rounds)]


def peak_rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("it must be finite and at least 0")
    return float(text)


def one_optimizer(add) -> None:
    add("--optimizer", choices=RATES, default="adamw")


def parse(argv=None, description=__doc__, own_options=one_optimizer, **defaults):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--text", metavar="FILE", help="a text file of your own")
    own_options(add)
    add(
        "--learning-rate", type=peak_rate, help="the peak; by default, one that suits the optimizer"
    )
    add("--steps", type=positive, default=1000)
    add("--batch-size", type=positive, default=16, help="sequences a step")
    add("--accumulate", type=positive, default=1, help="split each batch into this many parts")
    add("--precision", choices=["float32", *AUTOCAST, "bfloat16"], help="by default float32")
    add("--state-bits", type=int, choices=[32, 8, 4], default=32, help="of the optimizer's moments")
    add("--rounding", choices=ROUNDINGS, help="of bfloat16 weights, which it implies")
    add("--width", type=positive, default=128)
    add("--layers", type=positive, default=4)
    add("--context", type=positive, default=64)
    add("--seed", type=int, default=0)
    add("--device", type=device, default="cpu")
    add("--backend", choices=BACKENDS, default="auto", help="auto: C++ on a CPU, Triton on a GPU")
    add("--out", type=folder, default="out", help="the folder for the plot")
    parser.set_defaults(**defaults)
    args = parser.parse_args(argv)
    args.precision = args.precision or ("bfloat16" if args.rounding else "float32")
    if args.rounding and args.precision != "bfloat16":
        parser.error("--rounding is for bfloat16 weights: drop it, or drop --precision")
    args.rounding = args.rounding or ROUNDINGS[0]
    if args.batch_size % args.accumulate:
        parser.error(f"--accumulate must divide --batch-size, which is {args.batch_size}")
    if args.width % 4:
        parser.error("--width must be a multiple of 4, the number of heads")
    check_backend(args)
    return args


def load(args) -> gpt.Corpus:
    return gpt.Corpus(read_text(args.text, gpt.Corpus.min_chars(args.context)))


def main(argv=None) -> History:
    args = parse(argv)
    corpus = load(args)
    model = make_model(corpus, args)
    size = sum(p.numel() for p in model.parameters())
    print(f"{size:,} parameters, {len(corpus.train):,} characters. The first step compiles.")
    history = train(model, corpus, args)

    figure, axes = plots.panels()
    axes.plot(range(1, args.steps + 1), history.losses, linewidth=0.6, label="training batch")
    axes.plot(history.held_out.keys(), history.held_out.values(), "o-", label="held out")
    axes.set(title=f"GPT with {args.optimizer}", xlabel="step", ylabel="loss, nats a character")
    plots.save(figure, args.out / "train_gpt.png")
    if not math.isfinite(history.held_out[args.steps]):
        raise SystemExit("The run diverged: pass a lower --learning-rate.")
    print(f"\nBack end: {history.backend}")
    print(f"Held-out loss: {history.held_out[args.steps]:.3f} nats a character")
    print(f"\nSample:\n{gpt.sample(model, corpus)}\n")
    if args.backend == "triton" and args.device.type == "cpu":
        print("The optimizer is not timed, since Triton's interpreter ran it.")
        return history
    ours, theirs = time_beside_torch(model, args)
    print(f"Optimizer time a step: {ours:.2f} ms. torch's clip and fused AdamW: {theirs:.2f} ms.")
    return history


if __name__ == "__main__":
    main()
