"""Every optimizer: the time of a fused step, beside optax and torch.optim's fastest mode.

python examples/benchmarks/optimizers.py [--only lion rmsprop] [--trees small]
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import common
import jax
import optax
import torch
from torch import optim
from tqdm import tqdm

import funcopt as fo

RATE = 1e-3
Tensors = dict[str, torch.Tensor]
Step = Callable[[], object]

FUSED = {"fused": {"fused": True}}
UNFUSED = {"foreach": {"foreach": True}, "loop": {"foreach": False}}


class Case(NamedTuple):
    """An optimizer's arguments in funcopt and optax, and torch.optim's rule with its modes."""

    arguments: dict[str, Any] = {"learning_rate": RATE}  # noqa: RUF012
    in_torch: Callable[..., Any] | None = None
    modes: dict[str, dict[str, bool]] = UNFUSED
    extras: dict[str, float] = {}  # noqa: RUF012


class TorchMuon:
    """torch.optim's Muon takes only matrices, so AdamW takes the rest, as in funcopt and optax."""

    def __init__(self, params: list[torch.Tensor], lr: float) -> None:
        self.muon = optim.Muon([p for p in params if p.ndim == 2], lr, weight_decay=0.0)
        self.adamw = optim.AdamW([p for p in params if p.ndim != 2], lr, fused=True)

    def step(self) -> None:
        self.muon.step()
        self.adamw.step()


# A name after a colon tells variants apart.
CASES = {
    "sgd": Case(in_torch=optim.SGD, modes=FUSED | UNFUSED),
    "sgd:momentum": Case(
        {"learning_rate": RATE, "momentum": 0.9}, partial(optim.SGD, momentum=0.9), FUSED
    ),
    "adam": Case(in_torch=optim.Adam, modes=FUSED),
    "adamw": Case(in_torch=optim.AdamW, modes=FUSED),
    "amsgrad": Case(in_torch=partial(optim.Adam, amsgrad=True), modes=FUSED),
    "adagrad": Case(in_torch=optim.Adagrad, modes=FUSED),
    "adadelta": Case(in_torch=optim.Adadelta),
    "adamax": Case(in_torch=optim.Adamax),
    "nadam": Case(in_torch=optim.NAdam),
    "nadamw": Case(in_torch=partial(optim.NAdam, weight_decay=1e-4, decoupled_weight_decay=True)),
    "radam": Case(in_torch=optim.RAdam),
    "rmsprop": Case(in_torch=optim.RMSprop),
    "rprop": Case(in_torch=optim.Rprop),
    "adabelief": Case(),
    "adamaxw": Case(),
    "adan": Case(),
    "lion": Case(),
    "noisy_sgd": Case({"learning_rate": RATE, "key": 0}),
    "optimistic_adam_v2": Case(),
    "optimistic_gradient_descent": Case(),
    "sign_sgd": Case(),
    "signum": Case(),
    "yogi": Case(),
    "contrib.ademamix": Case(),
    "contrib.adopt": Case(),
    "contrib.schedule_free_adamw": Case(),
    "contrib.schedule_free_sgd": Case(),
    # From here on, a step needs sums over a leaf or a tree, or a leaf's shape.
    "adafactor": Case(in_torch=optim.Adafactor),
    "fromage": Case(),
    "lamb": Case(),
    "lars": Case(),
    "novograd": Case(),
    "sm3": Case(),
    "polyak_sgd": Case({}, extras={"value": 1.0}),
    "lbfgs": Case({"learning_rate": RATE, "memory_size": 3, "linesearch": None}),
    "contrib.prodigy": Case({}),
    "contrib.muon": Case(in_torch=TorchMuon, modes={"loop": {}}),
}


def build(lib: Any, name: str) -> Any:
    return operator.attrgetter(name.partition(":")[0])(lib)(**CASES[name].arguments)


def funcopt_step(name: str, values: Tensors, grads: Tensors) -> Step:
    tx, params = build(fo, name), common.parameters(values)
    extras = {key: torch.tensor(value) for key, value in CASES[name].extras.items()}
    with torch.no_grad():
        fused, state = fo.fuse(tx, donate=True), tx.init(params)

    def step() -> None:
        nonlocal state
        _, state = fused(params, grads, state, **extras)

    return step


def optax_step(name: str, values: Tensors, grads: Tensors) -> Step:
    tx = build(optax, name)
    params, given = ({k: jax.numpy.array(v.numpy()) for k, v in t.items()} for t in (values, grads))
    # Donation needs each buffer once, and some states begin with the same one twice.
    run = [params, jax.tree.map(lambda x: x.copy(), tx.init(params))]

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params, **CASES[name].extras)
        return optax.apply_updates(params, updates), state

    def step() -> None:
        run[:] = jax.block_until_ready(update(*run, given))

    return step


def torch_steps(case: Case, values: Tensors, grads: Tensors) -> Iterator[tuple[str, Step]]:
    if case.in_torch is None:
        return
    for mode, options in case.modes.items():
        params = common.parameters(values)
        for key, param in params.items():
            param.grad = grads[key]
        yield mode, case.in_torch(list(params.values()), lr=RATE, **options).step


def measure(name: str, values: Tensors, grads: Tensors) -> list[object]:
    steps = {"funcopt": funcopt_step(name, values, grads), "optax": optax_step(name, values, grads)}
    small, muon = sum(x.numel() for x in values.values()) < 5e6, name == "contrib.muon"
    # torch's Muon multiplies in bfloat16, which takes minutes a large step on most CPUs.
    if small or not muon:
        steps.update(torch_steps(CASES[name], values, grads))
    if muon:
        times = common.time_in_turn(steps, rounds=3 if small else 1, warm_up=1)
    else:
        times = common.time_in_turn(steps, *((5, 12) if small else (5, 2)))
    ours, in_jax = times.pop("funcopt"), times.pop("optax")
    row: list[object] = [f"`{name}`", ours, in_jax, f"{in_jax / ours:.2f}x"]
    if not times:
        return [*row, "", "", ""]
    mode = min(times, key=times.__getitem__)
    return [*row, times[mode], mode, f"{times[mode] / ours:.2f}x"]


def main() -> None:
    parser = common.parser(__doc__, ["small", "medium"])
    parser.add_argument(
        "--only", nargs="+", choices=list(CASES), default=list(CASES), metavar="NAME"
    )
    args = parser.parse_args()
    header = ["funcopt (ms)", "optax (ms)", "Speed-up", "torch (ms)", "torch's mode", "Speed-up"]
    for tree in args.trees:
        values, grads = (common.make_tree(tree, seed) for seed in (0, 1))
        rows = [measure(name, values, grads) for name in tqdm(args.only, tree, disable=None)]
        common.write_table(f"optimizers-{tree}", [f"Optimizer, on `{tree}`", *header], rows)


if __name__ == "__main__":
    main()
