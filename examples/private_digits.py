"""Train a classifier on scikit-learn's digits with DP-SGD, and again with Opacus to compare.

Both runs use the same model, clip bound, noise multiplier, sample rate, steps and optimizer.
Each reports the privacy spent by its own accountant.

    pip install ".[examples,privacy]" scikit-learn opacus
    python examples/private_digits.py [--epsilon 3] [--steps 240] [--runs 5]
"""

import argparse
import statistics
import time
import warnings
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.data import DataLoader, TensorDataset

import funcopt as fo

try:
    import dp_accounting  # noqa: F401
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}: pip install ".[examples,privacy]" scikit-learn') from None

BATCHES_PER_EPOCH = 8
SAMPLE_RATE = 1 / BATCHES_PER_EPOCH
MAX_NORM = 1.0
LEARNING_RATE = 1.0


def load():
    x, y = load_digits(return_X_y=True)
    # Scale by the known pixel range: a mean or a deviation taken from the data is not private.
    parts = train_test_split(x / 8 - 1, y, test_size=0.2, random_state=0, stratify=y)
    x, x_test, y, y_test = map(torch.as_tensor, parts)
    return TensorDataset(x.float(), y), (x_test.float(), y_test)


def new_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


def train_funcopt(model, data, noise, args):
    def loss(params, example):
        x, y = example
        return F.cross_entropy(functional_call(model, params, x), y)

    grad_fn = fo.privacy.clipped_grad(loss, MAX_NORM)
    tx = fo.chain(
        fo.privacy.add_noise(MAX_NORM, noise, SAMPLE_RATE * len(data)), fo.sgd(LEARNING_RATE)
    )
    params = {name: p.detach() for name, p in model.named_parameters()}
    state = tx.init(params)
    sampler = fo.privacy.PoissonSampler(len(data), SAMPLE_RATE, args.steps)
    loader = DataLoader(data, batch_sampler=sampler, collate_fn=sampler.collate_fn(data))
    for batch in tqdm(loader, "funcopt", leave=False, disable=None):
        grads, _ = grad_fn(params, batch)
        params, state = fo.step(tx, params, grads, state)
    model.load_state_dict(params)
    return lambda: fo.privacy.epsilon(noise, SAMPLE_RATE, args.steps, args.delta)


def train_opacus(model, data, noise, args):
    from opacus import PrivacyEngine

    engine = PrivacyEngine()
    wrapped, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), LEARNING_RATE),
        data_loader=DataLoader(data, batch_size=-(-len(data) // BATCHES_PER_EPOCH)),
        noise_multiplier=noise,
        max_grad_norm=MAX_NORM,
    )
    batches = (batch for _ in range(args.steps) for batch in loader)
    for _, (x, y) in zip(tqdm(range(args.steps), "Opacus", leave=False, disable=None), batches):
        optimizer.zero_grad()
        F.cross_entropy(wrapped(x), y).backward()
        optimizer.step()
    return lambda: engine.get_epsilon(args.delta)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--runs", type=int, default=5, help="each spends the budget again")
    parser.add_argument("--no-opacus", action="store_true", help="skip the comparison")
    args = parser.parse_args(argv)
    if args.runs < 1:
        parser.error("--runs must be 1 or more")
    if not args.no_opacus and find_spec("opacus") is None:
        raise SystemExit("The comparison needs Opacus: pip install opacus, or pass --no-opacus.")
    try:
        noise = fo.privacy.calibrate_noise(args.epsilon, SAMPLE_RATE, args.steps, args.delta)
    except ValueError as error:
        parser.error(str(error))
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook|Optimal order")

    data, (x_test, y_test) = load()
    print(f"{len(data)} examples, sample rate {SAMPLE_RATE}, noise multiplier {noise:.3f}")
    trainers = {"funcopt": train_funcopt} | ({} if args.no_opacus else {"Opacus": train_opacus})
    results = {}
    for name, train in trainers.items():
        scores, seconds = [], []
        for seed in range(args.runs):
            model, start = new_model(seed), time.perf_counter()
            spent = train(model, data, noise, args)
            seconds.append(time.perf_counter() - start)
            with torch.no_grad():
                scores.append((model(x_test).argmax(1) == y_test).float().mean().item())
        results[name] = statistics.mean(scores)
        print(
            f"{name:8} accuracy {results[name]:.1%} (from {min(scores):.1%} to {max(scores):.1%}), "
            f"epsilon {spent():.2f} at delta {args.delta:g}, "
            f"{statistics.median(seconds):.1f} s a run"
        )
    return results


if __name__ == "__main__":
    main()
