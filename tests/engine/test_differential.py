"""Random formulas, wrappers and trees: each fused step against the eager step on the same inputs.

A seed decides the whole case. To see one, call `check(seed, backend)`, or for `fo.step` plainly,
under `vmap` and under `grad`, `check_pure(seed, backend)`.
"""

import contextlib
import functools
import random
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import optree
import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import funcopt as fo
from funcopt._core import codes, sharing
from funcopt._engine.guards.reader import Reader
from funcopt._engine.schedule import batches
from tests.support import ranks, sharding, transformed
from tests.support.engine import assert_unchanged, copied
from tests.support.pure import eager_step, spying

STEPS = 5  # enough for three patterns of None gradients, and for a window to end twice


def _along(reduce, axis):
    return lambda a, b, c: b - reduce(a, axis, keepdim=True) if a.numel() and a.ndim else b


def _of_matrices(fn):
    return lambda a, b, c: fn(a) if a.ndim == 2 and a.numel() else a


def _solved(a):
    column = a[:, :1].tanh()
    return torch.linalg.solve(column * column.T + torch.eye(len(a)), a)


def _assigned(a, b, c):
    y = a + b
    y[(..., slice(1)) if y.ndim else ...] = 0.5
    return y


def _accumulated(a, b, c):
    y = torch.zeros(a.shape, dtype=a.dtype)
    y += a
    return y.mul_(0.5)


def _through_views(a, b, c):
    y = a * 1
    before, view = y + 0, y.transpose(0, -1)
    view.mul_(0.5)
    for row in y.unbind()[:2] if y.ndim and len(y) < 10 else ():
        row.neg_()
    return before + view.transpose(0, -1)


def _iterated(a, b, c):
    iterates = [a + b]
    for k in range(8 * bool(iterates[0].numel())):
        x = iterates[-1]
        iterates.append(x - 0.3 * b.tanh() * (x.mean(-1, keepdim=True) if k % 3 else x.mean()))
    return (iterates[-1] + iterates[len(iterates) // 2]) / 2


# Each is smooth, and keeps its result about as large as its arguments.
OPERATIONS = {
    "add": lambda a, b, c: a + b,
    "sub": lambda a, b, c: a - b,
    "mul": lambda a, b, c: a * b.clamp(-1, 1),
    "div": lambda a, b, c: a / (b * b + 1),
    "rsub": lambda a, b, c: 0.7 - a,
    "alpha": lambda a, b, c: a.add(b, alpha=0.3),
    "addcmul": lambda a, b, c: a.addcmul(b, c.tanh(), value=0.5),
    "lerp": lambda a, b, c: a + 0.8 * (b - a) if a.dtype != b.dtype else a.lerp(b, 0.8),
    "maximum": lambda a, b, c: a.maximum(b),
    "root": lambda a, b, c: (a.abs() + 1).sqrt(),
    "exp": lambda a, b, c: (-a.abs()).exp(),
    "sin": lambda a, b, c: a.sin(),
    "neg": lambda a, b, c: -a,
    "clone": lambda a, b, c: a.clone(),
    "double": lambda a, b, c: (a.double() * 0.3).to(a.dtype),
    "zeros": lambda a, b, c: torch.zeros_like(a) - 0.825,
    "mean": lambda a, b, c: a.mean() if a.numel() else b,
    "rms": lambda a, b, c: b / (1 + a.norm() / (1 + a.numel()) ** 0.5),
    "amax": lambda a, b, c: a.abs().amax() if a.numel() else b,
    "rows": _along(torch.mean, -1),
    "columns": _along(torch.mean, 0),
    "row maxima": _along(torch.amax, -1),
    "flat": lambda a, b, c: a.flatten().reshape(a.shape),
    "unsqueeze": lambda a, b, c: (a[None] * 0.5)[0],
    "flip": lambda a, b, c: a.flip(0) if a.ndim else a,
    "first": lambda a, b, c: a[:1] if a.ndim and len(a) else a,
    "cumsum": lambda a, b, c: a.cumsum(-1) / (1 + a.shape[-1]) if a.ndim else a,
    "transpose": _of_matrices(lambda a: a.T if len(a) == len(a.T) else a.T.contiguous().T),
    "product": _of_matrices(lambda a: a.tanh() @ a.tanh().T @ a / a.numel()),
    "iterated": _iterated,
    "dot": lambda a, b, c: b * torch.dot(a.flatten(), a.flatten()).div(1 + a.numel()).tanh(),
    "solve": _of_matrices(_solved),
    "assigned": _assigned,
    "accumulated": _accumulated,
    "through views": _through_views,
    "out": lambda a, b, c: torch.sin(a, out=torch.empty_like(a)).pow_(2),
    "in place": lambda a, b, c: a.clone().mul_(0.5).abs_(),
}
# These jump, so they get only what both steps hold bit for bit: a parameter.
JUMPS = {
    "sign": torch.sign,
    "floor": torch.floor,
    "flag": lambda p: (p > 0.2).to(p.dtype),
    "half": lambda p: p.bfloat16().to(p.dtype),
    "integer": lambda p: torch.ones_like(p).copysign(p.int().to(p.dtype)),
    "hidden zero": lambda p: (p.int() * 0).to(p.dtype),
}
# The next value of a slot of integers or flags, from its last and a flag for each element.
EXACT = {
    "kept": lambda n, flag: n,
    "flag": lambda n, flag: flag,
    "counted": lambda n, flag: n + flag,
    "reset": lambda n, flag: torch.where(flag, torch.zeros_like(n), ~n),
    "bits": lambda n, flag: (n ^ flag) | (flag & n),
    "wrapped": lambda n, flag: (n * 3 + flag + 1) % 5,
    "shifted": lambda n, flag: ((n.int() + flag + 1) << 2) >> 1 & 63,
    "largest": lambda n, flag: n.maximum(flag.to(n.dtype)),
    "any": lambda n, flag: n ^ flag.any(),
    "filled": lambda n, flag: torch.ones_like(n),
}
EXACT_DTYPES = [None] * 5 + [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]


@fo.describe(count=fo.Field("counter", on_cpu=True))
class Slots(NamedTuple):
    count: torch.Tensor
    first: Any
    second: Any
    third: Any


@dataclass(frozen=True)
class Random(fo.Rule):
    """Each line is a name in `OPERATIONS`, and its arguments' places among the earlier values."""

    jump: str
    lines: tuple
    results: tuple
    second: str  # the shape of that slot
    third: tuple  # a name in `EXACT`, and a dtype or None for a slot that never changes
    branches: bool
    State = Slots
    needs_params = True

    def init_slot(self, name, param):
        zeros = super().init_slot(name, param)
        if name == "third":
            return zeros.to(self.third[1] or zeros.dtype)
        if name == "first" or self.second == "leaf":
            return zeros
        return zeros.new_zeros((*param.shape[:-1], 1) if self.second == "rows" else ())

    def update_leaf(self, grad, param, count, first, second, third):
        values = [1 / count.to(grad.dtype), JUMPS[self.jump](param), second, first, param, grad]
        for name, *places in self.lines:
            values.append(OPERATIONS[name](*[values[k] for k in places]))
        update, *new = [_fitted(values[k], x) for k, x in zip(self.results, (grad, first, second))]
        if self.branches:
            new[0] = fo.cond(count % 2 == 0, functools.partial(torch.neg, new[0]), lambda: first)
        name, dtype = self.third
        return update, *new, EXACT[name](third, param > 0).to(dtype) if dtype else third


def _fitted(x, like):
    if x.shape == like.shape:
        return x
    if not (x.numel() and like.numel()):
        return like
    if torch.broadcast_shapes(x.shape, like.shape) == like.shape:
        return x.expand_as(like) if x.ndim else torch.zeros_like(like) + x
    return x.mean(-1, keepdim=True).expand_as(like) if like.ndim and x.ndim else like + x.mean()


def random_rule(chance):
    names = list(OPERATIONS)[: chance.choice([16, 22, len(OPERATIONS)])]
    size = 6 + chance.randrange(7)
    lines = [(chance.choice(names), *chance.choices(range(n), k=3)) for n in range(6, size)]
    results = chance.choices(range(size), range(1, size + 1), k=3)
    second = chance.choice(["leaf", "leaf", "leaf", "rows", "scalar"])
    jump, third = (
        chance.choice(list(JUMPS)),
        (chance.choice(list(EXACT)), chance.choice(EXACT_DTYPES)),
    )
    return Random(jump, (*lines,), (*results,), second, third, chance.random() < 0.1)


FIRST = [
    lambda: fo.clip_by_global_norm(1.0),
    lambda: fo.clip_by_global_norm(0.5, norm_type="inf"),
    fo.scale_by_adam,
    lambda: fo.trace(0.9, nesterov=True),
    lambda: fo.scale_by_factored_rms(min_dim_size_to_factor=2),
    fo.scale_by_sm3,
    fo.scale_by_trust_ratio,
    lambda: fo.add_noise(0.1, 0.5, key=1),
    lambda: fo.scale_by_lbfgs(4),
    lambda: fo.contrib.soap(1.0, precondition_every=2),
    lambda: fo.contrib.shampoo(1.0),
]
INNER = [
    lambda tx: fo.masked(tx, fo.match("[ac]")),
    lambda tx: fo.compact(tx, 8, min_size=8),
    lambda tx: fo.compact(tx, 4, min_size=8),
]
LAST = [
    lambda: fo.add_decayed_weights(0.1),
    lambda: fo.clip_by_global_norm(1.0),
    lambda: fo.average_weights(0.9),
    fo.compensate_rounding,
    lambda: fo.round_stochastically(0),
]
OUTER = [
    fo.apply_if_finite,
    fo.apply_if_finite,
    lambda tx: fo.accumulate(tx, 2),
    lambda tx: fo.MultiSteps(tx, 2),
    lambda tx: fo.apply_if_finite(fo.accumulate(tx, 2)),
    lambda tx: fo.partition({True: tx, False: fo.sgd(0.1, 0.9)}, fo.match("[ab]")),
]


def random_chain(chance):
    def some(choices, share):
        return [chance.choice(choices)] * (chance.random() < share)

    rule = random_rule(chance)
    for wrap in some(INNER, 0.35):
        rule = wrap(rule)
    rate = chance.choice([0.1, torch.tensor(0.1), fo.linear_schedule(0.2, 0.1, 3)])
    first, last = ([make() for make in some(*x)] for x in ((FIRST, 0.5), (LAST, 0.3)))
    tx = fo.chain(*first, rule, fo.scale_by_learning_rate(rate), *last)
    for wrap in some(OUTER, 0.5):
        tx = wrap(tx)
    return tx


SHAPES = [
    (),
    (),
    (1,),
    (0,),
    (0, 3),
    (3, 0),
    (1, 1),
    (1, 8),
    (8, 1),
    (7,),
    (5, 5),
    (9, 9),
    (3, 201),
]
SHAPES += [(2, 3, 4), (2, 1, 5, 3), (300,), (9001,), (130, 300)]
DTYPES = [torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = [
    *[lambda x: x] * 5,
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: torch.stack([x, x], -1)[..., 1],
    lambda x: torch.stack([x, x])[1],
]


def _expanded(x):
    return x[:1].expand_as(x) if x.ndim else x


class Leaf:
    def __init__(self, chance, dtypes, mesh):
        self.shape, self.dtype = chance.choice(SHAPES), chance.choice(dtypes)
        self.as_param, self.as_grad = chance.choice(LAYOUTS), chance.choice([*LAYOUTS, _expanded])
        if mesh is not None:
            place = chance.choice([Replicate(), *map(Shard, [*range(len(self.shape))] * 2)])
            self.as_param = self.as_grad = lambda x: sharding.spread(x, mesh, place)

    def draw(self):
        return torch.randn(self.shape).to(self.dtype)


def _values(results):
    """Whole tensors by path, with packed slots decoded; and the paths of those."""
    slots = codes.slots_of(results)
    packed = {path for path, x in slots.items() if codes.is_packed(x)}
    slots |= {path: codes.as_floats(slots[path]) for path in packed}
    return {path: sharding.whole(x) for path, x in slots.items() if torch.is_tensor(x)}, packed


def _mismatches(found, wanted, floor, nearby=()):
    """`nearby` are eager results from slightly other inputs, which show what rounding can do."""
    (found, packed), wanted = _values(found), _values(wanted)[0]
    nearby = [_values(x)[0] for x in nearby]
    assert found.keys() == wanted.keys()
    for path, y in wanted.items():
        x = found[path]
        assert (x.shape, x.dtype) == (y.shape, y.dtype), path
        if not y.numel():
            continue
        share = max(floor, 2 * torch.finfo(y.dtype).eps) if y.is_floating_point() else 0
        x, y = x.double(), y.double()
        size = y.nan_to_num(0, 0, 0).abs().max().clamp_min(1)
        moved = sum((z[path].double() - y).nan_to_num(0, 0, 0).abs().max() for z in nearby)
        wrong = ~torch.isclose(x, y, 0, float(share * size + 4 * moved), equal_nan=True)
        if path in packed:  # a value on the border between two codes may get either
            near = torch.isclose(x, y, 0, float(size) / 2, equal_nan=True).all()
            wrong &= ~near | (wrong.sum() > 1 + y.numel() // 100)
        if wrong.any():
            yield f"{path}: {x[wrong][:3].tolist()}, not {y[wrong][:3].tolist()}"


def _jittered(tree):
    def jitter(x):
        if x.dtype not in (torch.float32, torch.float64):
            return x
        noise = 1 + 4 * torch.finfo(x.dtype).eps * torch.randn(x.shape, dtype=x.dtype)
        is_sharded = isinstance(x, DTensor)
        return x * (sharding.spread(noise, x.device_mesh, *x.placements) if is_sharded else noise)

    return optree.tree_map(jitter, tree)


def check(seed, backend, mesh=None):
    """One case in four has no room for temporaries, so its leaves go through in batches."""
    with contextlib.ExitStack() as stack:
        for module, name in [(batches, "BUDGET"), (sharing, "ROUND_BYTES")] * (seed % 4 == 3):
            stack.enter_context(mock.patch.object(module, name, 1))
        _check(seed, backend, mesh)


def _check(seed, backend, mesh):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    tx, donate = random_chain(chance), chance.random() < 0.7
    dtypes = chance.choice([DTYPES, DTYPES, [torch.float32], [torch.float64]])
    leaves = {name: Leaf(chance, dtypes, mesh) for name in "abcd"[: chance.randint(1, 4)]}
    missing, broken = chance.choice([0, 0, 0.3]), 0.25 * ("apply_if_finite" in repr(tx)[:20])
    floor = 1e-9 if dtypes == [torch.float64] else 1e-4
    case = f"seed {seed}, {tx!r}, donate={donate}, {[(x.shape, x.dtype) for x in leaves.values()]}"

    def gradient(leaf):
        x = leaf.draw() * (torch.nan if chance.random() < broken / len(leaves) else 1)
        return None if chance.random() < missing else leaf.as_grad(x)

    params = {name: leaf.as_param(leaf.draw()) for name, leaf in leaves.items()}
    fused, state = fo.fuse(tx, donate=donate, backend=backend), tx.init(params)
    for step in range(STEPS):
        given = params, {name: gradient(leaf) for name, leaf in leaves.items()}, state
        before = copied(given)
        wanted = eager_step(tx, *before)
        try:
            params, state = fused(*given)
        except Exception as error:
            raise AssertionError(f"Step {step} of {case}") from error
        if problems := list(_mismatches((params, state), wanted, floor)):
            nearby = [eager_step(tx, *_jittered(before)) for _ in range(3)]
            problems = list(_mismatches((params, state), wanted, floor, nearby))
        assert not problems, f"Step {step} of {case}: {problems}"
        kept = slice(1, 2) if donate else slice(None)
        assert_unchanged(sharding.whole(given[kept]), sharding.whole(before[kept]))


def check_pure(seed, backend):
    """Returns what the engine took. A call that fails as written, as with `out=`, is left out."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    tx, dtypes = (
        random_chain(chance),
        chance.choice([DTYPES, [torch.float32], *[[torch.float64]] * 2]),
    )
    leaves = {name: Leaf(chance, dtypes, None) for name in "abcd"[: chance.randint(1, 4)]}
    broken, floor = 0.2 * ("apply_if_finite" in repr(tx)[:20]), 1e-4
    floor = 1e-9 if dtypes == [torch.float64] else floor
    case = f"seed {seed}, {tx!r}, {[(x.shape, x.dtype) for x in leaves.values()]}"
    missing = [name for name in leaves if chance.random() < 0.1]

    def gradients():
        bad = torch.nan if chance.random() < broken else 1
        return {k: None if k in missing else x.as_grad(x.draw() * bad) for k, x in leaves.items()}

    params = {name: leaf.as_param(leaf.draw()) for name, leaf in leaves.items()}
    calls = [(params, gradients(), tx.init(params))]
    for _ in range(3):
        params, state = eager_step(tx, *calls[-1])
        calls.append((params, gradients(), state))

    def some():
        return sorted(chance.sample(range(3), chance.randint(1, 3)))

    step, last = functools.partial(fo.step, tx), chance.choice(calls)
    batched, by, with_autograd = some(), some(), chance.random() < 0.5
    members = transformed.stacked(calls[1:])
    batch = [members[k] if k in batched else last[k] for k in range(3)]
    vmapped = transformed.vmapped(step, batched)

    def each_member(*trees):
        results = vmapped(*trees)
        return [optree.tree_map(lambda x, k=k: x[k], results) for k in range(3)]

    def slopes(fn):
        return lambda *trees: transformed.gradient(fn, by, with_autograd)(*trees)[0]

    ways = {f"step {k}": (step, call) for k, call in enumerate(calls)}
    ways[f"vmap over {batched}"] = each_member, batch
    ways[f"gradient by {by}"] = slopes(step), last
    if seed % 3 == 0:
        ways[f"gradient by {by} of vmap over {batched}"] = slopes(vmapped), batch
    # `Random` reads this module's dicts, which would keep it off the engine. Nothing changes them.
    with spying(backend, fewest=0) as seen, mock.patch.object(Reader, "_can_go_stale"):
        for way, (fn, given) in ways.items():
            before = copied(given)
            try:
                wanted = fo.eager()(fn)(*given)
            except RuntimeError:
                continue
            found = fn(*given)
            if problems := list(_mismatches(found, wanted, floor)):
                nearby = [fo.eager()(fn)(*_jittered(before)) for _ in range(3)]
                problems = list(_mismatches(found, wanted, floor, nearby))
            assert not problems, f"The {way} of {case}: {problems}"
            assert_unchanged(given, before)
    return seen


def _seeds(default, full, size):
    """Parameters that are ranges of seeds."""
    marks = lambda start: () if start < default else pytest.mark.full  # noqa: E731
    starts = range(0, full, size)
    return [pytest.param(range(k, k + size), id=str(k), marks=marks(k)) for k in starts]


@pytest.mark.parametrize("seeds", _seeds(40, 3000, 20))
def test_torch(seeds):
    for seed in seeds:
        check(seed, "torch")


@pytest.mark.slow
@pytest.mark.parametrize("seeds", _seeds(4, 300, 4))
def test_cpp(seeds):
    for seed in seeds:
        check(seed, "cpp")


@pytest.mark.slow
@pytest.mark.parametrize("seeds", _seeds(1, 60, 1))
def test_triton(interpreter, seeds):
    for seed in seeds:
        check(seed, "triton")


@pytest.mark.parametrize("seeds", _seeds(5, 300, 5))
@ranks.on(2)
def test_shards(seeds):
    for seed in seeds:
        check(seed, "torch" if seed % 10 else "cpp", ranks.mesh())


@pytest.mark.parametrize("seeds", _seeds(10, 600, 10))
def test_pure_calls(seeds):
    finished = {name for seed in seeds for name in check_pure(seed, "torch").finished}
    assert {"step", "vmap of the step", "the backward of the step"} <= finished


@pytest.mark.full
@pytest.mark.parametrize("seed", range(40))
def test_pure_calls_in_cpp(seed):
    check_pure(seed, "cpp")
