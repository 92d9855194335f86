"""Rounding never biases a step, stalls it or blows it up: every per-element rule, against float32.

Each row of a leaf is one block, and has gradients of its own kind: some span the whole range of
float32. The gradients do not depend on the weights, so two runs differ by their rounding alone.
"""

import functools
import inspect
import traceback
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from funcopt._stages.rounding import carry_as
from tests import registry
from tests.support.codes import BITS, small
from tests.support.pure import eager_step

STEPS, WIDTH = 12, 128
BF16, F16 = torch.bfloat16, torch.float16
# The lowest and highest power of ten in a row. Each comes with one sign, and with both.
SPANS = [(-45, 37), (-45, 18), (-45, 0), (-30, -2), (-24, -16), (-12, -4), (-6, 6), (-1, 0)]
ORDINARY = slice(-4, None)  # the rows of the last span


def gradients(seed, steps=STEPS):
    """Steady in the first half of the rows of a span, and noisy in the rest. Some then stop."""
    rng, rows = torch.Generator().manual_seed(seed), []
    for low, high in SPANS:
        sizes = 10.0 ** (low + (high - low) * torch.rand(4, WIDTH, generator=rng).double())
        sizes[:, 0], sizes[:, 1] = 10.0**high, 0
        signs = torch.randint(2, (4, WIDTH), generator=rng) * 2 - 1.0
        signs[::2] = 1
        noise = torch.rand(steps, 4, WIDTH, generator=rng) + 0.5
        noise[:, :2], noise[steps // 2 :, :, 2::8] = 1 + noise[:, :2] / 50, 0
        rows.append((sizes * signs * noise).float())
    return torch.cat(rows, 1)


def steps_of(tx, grads, fused=False):
    """The updates at each step, in float64. The weights stay at zero, so no step is rounded."""
    params, found = {"weight": torch.zeros_like(grads[0])}, []
    state, step = tx.init(params), fo.fuse(tx) if fused else functools.partial(eager_step, tx)
    for grad in grads:
        moved, state = step(params, {"weight": grad}, state)
        found.append(moved["weight"])
    return torch.stack(found).double()


def assert_no_blow_up(ours, wide, least=1e-30):
    """No step is far larger than the largest that float32 takes in its block."""
    sound = wide.isfinite().all(0).all(-1)
    assert sound[8:].all()
    ours, wide = ours[:, sound], wide[:, sound]
    assert ours.isfinite().all()
    assert (ours.abs().amax((0, 2)) <= 4 * wide.abs().amax((0, 2)) + least).all()


def assert_follows(ours, wide, error):
    """On gradients within a factor of ten, it goes as far as float32 does."""
    ours, wide = ours[:, ORDINARY].sum(0), wide[:, ORDINARY].sum(0)
    assert (ours * wide).sum() / wide.square().sum() == pytest.approx(1, abs=error)


def assert_no_drift(ours, wide, grads):
    """A gradient that is nothing beside its block's moves its weight no more than in float32."""
    size = grads.abs().amax(0).double()
    tiny = (size < 1e-12 * size.amax(-1, keepdim=True)) & wide.isfinite().all(0)
    unit = wide.abs().nan_to_num(0, 0).amax((0, 2))
    excess = ours.abs().amax(0) - 4 * wide.abs().amax(0)
    typical = excess.where(tiny, torch.nan).nanmedian(-1).values.nan_to_num(0)
    assert (typical <= 1e-8 * unit + 1e-30).all()


class Moments(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True)
class UsersAdam(fo.Rule):
    """It says nothing of its slots."""

    dtype: torch.dtype | None = None
    State = Moments

    def slot_dtype(self, name):
        return self.dtype

    def update_leaf(self, grad, param, shared, first, second):
        first, second = 0.9 * first + 0.1 * grad, 0.99 * second + 0.01 * grad * grad
        return first / (second.sqrt() + 1e-8), first, second


class UsersAdamax(UsersAdam):
    """Its divisor is no square."""

    def update_leaf(self, grad, param, shared, first, second):
        first, second = 0.9 * first + 0.1 * grad, torch.maximum(0.99 * second, grad.abs())
        return first / (second + 1e-8), first, second


def is_per_element(entry):
    """Whether it has something to pack, and its first element does not feel the others."""
    if entry.extras or entry.shapes is not registry.SHAPES:
        return False
    try:
        tx, grads = entry.make(), torch.ones(2, 2, 4 * len(SPANS), WIDTH)
        sizes = [fo.tree.nbytes(x.init({"weight": grads[0, 0]})) for x in (tx, small(tx, 4))]
        if sizes[0] <= sizes[1]:
            return False
        grads[1, :, 1:], grads[1, :, 0, 1:] = 7, -5e30
        plain, mixed = [steps_of(tx, x)[:, 0, 0] for x in grads]
    except (TypeError, ValueError):  # it needs a tree of its own
        return False
    return plain.any() and torch.equal(plain, mixed)


@functools.cache
def per_element():
    return [entry for entry in registry.entries() if is_per_element(entry)]


def check_codes(run, bits, seed, says_its_slots=True):
    """`run(bits, grads)` gives the steps."""
    grads = gradients(seed)
    ours, wide = run(bits, grads), run(32, grads)
    assert_no_blow_up(ours, wide)
    assert_follows(ours, wide, {8: 0.02, 4: 0.15}[bits])
    if says_its_slots:  # any other may be a divisor, and is kept at its first code
        assert_no_drift(ours, wide, grads)


def in_codes(tx, fused=False):
    return lambda bits, grads: steps_of(tx if bits == 32 else small(tx, bits), grads, fused)


def each_of(cases, check):
    """One error that names all the cases that fail."""
    failed = []
    for name, case in cases.items():
        try:
            check(case)
        except AssertionError as error:
            failed.append(f"{name}: {traceback.extract_tb(error.__traceback__)[-1].line}")
    assert not failed, "\n".join(failed)


SEEDS = pytest.mark.parametrize(
    "seed", [0, *[pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2, 3)]]
)
HALVES = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)


# Codes


@SEEDS
@BITS
@pytest.mark.slow
def test_every_rule_in_codes(bits, seed):
    found = {entry.name: entry for entry in per_element()}
    assert {"adam", "adamax", "adagrad", "adan", "lion", "rmsprop"} <= set(found)
    each_of(found, lambda x: check_codes(in_codes(x.make()), bits, seed, x.name != "pure"))


@SEEDS
@BITS
@pytest.mark.parametrize("rule", [UsersAdam(), UsersAdamax()], ids=["adam", "adamax"])
def test_a_users_rule_in_codes(rule, bits, seed):
    check_codes(in_codes(rule), bits, seed, says_its_slots=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "bits"),
    [
        (fo.adam(1.0), 4),
        (UsersAdamax(), 8),
        pytest.param(fo.adam(1.0), 8, marks=pytest.mark.full),
        pytest.param(fo.sgd(1.0, 0.9), 4, marks=pytest.mark.full),
        pytest.param(fo.adan(1.0), 4, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_fused_codes(tx, bits):
    check_codes(in_codes(tx, fused=True), bits, 0, not isinstance(tx, UsersAdamax))


CLASSES = {
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.9},
    "Adagrad": {},
}


def steps_of_class(name, bits, grads):
    p, found = torch.nn.Parameter(torch.zeros_like(grads[0])), []
    optimizer = getattr(fo.optim, name)([p], 0.1, state_bits=bits, backend="torch", **CLASSES[name])
    for p.grad in grads:
        optimizer.step()
        found.append(p.detach().double())
        p.detach().zero_()
    return torch.stack(found)


@SEEDS
@BITS
@pytest.mark.parametrize("name", CLASSES)
def test_every_class_in_codes(name, bits, seed):
    check_codes(functools.partial(steps_of_class, name), bits, seed)


def one_tiny_gradient(steps):
    grads = torch.full((steps, 32, WIDTH), 1e-2)
    grads[:, 0, 5] = 1e-25
    return grads


@BITS
def test_a_first_moment_never_rounds_up_over_a_second_that_is_zero(bits):
    for run in (functools.partial(steps_of_class, "AdamW"), in_codes(UsersAdam())):
        moved = run(bits, one_tiny_gradient(10)).sum(0).abs()
        assert moved[0, 5] < 1e-12 * moved[0, 6]


@BITS
def test_nor_does_it_when_floats_are_loaded(bits):
    (grad,), params = one_tiny_gradient(1), [torch.zeros(32, WIDTH)]
    state = UsersAdam().update([grad], UsersAdam().init(params))[1]
    tx = small(UsersAdam(), bits)
    state = fo.load_state_dict(tx.init(params), fo.state_dict(state))
    assert tx.update([grad], state)[0][0][0, 5].abs() < 1e-12

    p = torch.nn.Parameter(params[0])
    theirs, ours = torch.optim.Adam([p]), fo.optim.Adam([p], state_bits=bits, backend="torch")
    p.grad = grad
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert p[0, 5].abs() < 1e-12


# Slots in 16 bits


def narrowed(dtype):
    """Each per-element factory that takes a dtype for its slots, with `dtype` and without."""
    found = {"UsersAdam": (UsersAdam(dtype), UsersAdam())}
    for entry in per_element():
        name = entry.name.partition(":")[0]
        make = getattr(fo, name, None) or getattr(fo.contrib, name.removeprefix("contrib."), None)
        takes = inspect.signature(make).parameters if inspect.isfunction(make) else {}
        needed = {k: 0.9 for k, x in takes.items() if x.default is x.empty or k == "momentum"}
        for option in {"mu_dtype", "accumulator_dtype", "state_dtype"} & set(takes):
            if needed.keys() <= {"learning_rate", "decay", "momentum"} and "sophia" not in name:
                found[name] = make(**needed, **{option: dtype}), make(**needed)
    return found


@SEEDS
@HALVES
@pytest.mark.slow
def test_every_rule_in_16_bits(dtype, seed):
    def check(pair):
        ours, wide = [steps_of(tx, gradients(seed)) for tx in pair]
        # Where nothing is divided, the steps of float16's least value are no step at all.
        assert_no_blow_up(ours, wide, least=1e-6)
        assert_follows(ours, wide, 0.01)

    found = narrowed(dtype)
    assert {"adam", "lion", "sgd", "ema"} <= set(found)
    if dtype == F16:  # it has not said that its first moment may stop at float16's largest value
        ours, wide = [
            steps_of(tx, gradients(seed).clamp(-1e4, 1e4)) for tx in found.pop("UsersAdam")
        ]
        assert_no_blow_up(ours, wide, least=1e-3)
    each_of(found, check)


def test_a_first_moment_in_float16_decays_to_zero():
    grads = torch.zeros(200, 1, 1)
    grads[0] = 1e-5
    assert steps_of(fo.adam(1.0, mu_dtype=F16), grads)[-1] == 0


@HALVES
def test_a_slow_average_in_16_bits_goes_on_moving(dtype):
    tx, grad = fo.ema(0.9999, debias=False, accumulator_dtype=dtype), torch.zeros(8)
    state = tx.init(grad)._replace(ema=torch.ones(8, dtype=dtype))
    for _ in range(500):
        state = tx.update(grad, state)[1]
    assert_close(state.ema.float(), torch.full((8,), 0.9999**500), rtol=0, atol=0.008)


# Weights in 16 bits

LAST = {
    "float32": fo.compensate_rounding(),
    "bfloat16": fo.compensate_rounding(carry_dtype=BF16),
    "int8": fo.compensate_rounding(carry_dtype=torch.int8),
    "stochastic": fo.round_stochastically(0),
}


def master(param, state):
    """A parameter and what it is owed."""
    if not hasattr(state, "carry"):
        return param.double()
    return param.double() + carry_as(torch.float32, state.carry, param)


@SEEDS
@HALVES
@pytest.mark.parametrize("kind", LAST)
def test_steps_of_any_size_are_right_on_average(kind, dtype, seed):
    """Each row has its own step, from a last place down to a thousandth of a narrow carry's."""
    rng, tx, steps = torch.Generator().manual_seed(seed), LAST[kind], 300
    low, high = (-25, 25) if dtype == BF16 else (-4, 4)
    start = 10.0 ** (low + (high - low) * torch.rand(8, 1024, generator=rng))
    start = (start * (torch.randint(2, (8, 1024), generator=rng) * 2 - 1)).to(dtype)
    place = 2.0 ** start.double().abs().log2().floor() * torch.finfo(dtype).eps
    shares = torch.tensor([0.3, -0.1, 1e-2, -3e-3, 1e-3, -1e-3, 5e-4, -2e-4]).double()[:, None]
    param, state = start, tx.init(start)
    for _ in range(steps):
        param, state = fo.step(tx, param, (shares * place).float(), state)
    moved = ((master(param, state) - start) / place).mean(1, keepdim=True)
    noise = 4 * (shares.abs() * steps / 1024).sqrt() if kind == "stochastic" else 0.01
    assert ((moved - shares * steps).abs() <= noise + 0.02 * shares.abs() * steps).all()


@pytest.mark.parametrize("kind", LAST)
@BITS
def test_codes_and_each_rounding_together(kind, bits):
    grads, start = gradients(0, 40)[:, ORDINARY], torch.ones(4, WIDTH, dtype=BF16)
    tx = fo.chain(small(fo.adam(2e-4), bits), LAST[kind])
    param, state = start, tx.init(start)
    for grad in grads:
        param, state = fo.step(tx, param, grad, state)
    moved = master(param, state[1]) - 1
    assert_follows(moved[None], steps_of(fo.adam(2e-4), grads), 0.15)


@pytest.mark.parametrize("rounding", ["compensated", "stochastic"])
@pytest.mark.parametrize("bits", [8, pytest.param(32, marks=pytest.mark.full)])
@pytest.mark.slow
def test_a_carry_is_not_too_coarse(bits, rounding):
    p = torch.nn.Parameter(torch.ones(256, dtype=BF16))
    optimizer = fo.optim.Adam([p], 1e-5, state_bits=bits, rounding=rounding, backend="torch")
    p.grad = torch.ones_like(p)
    for _ in range(2000):
        optimizer.step()
    assert p.double().mean().item() == pytest.approx(0.98, abs=0.002)
