"""Writes, views, draws and errors in users' formulas: fused equals eager, or a true refusal."""

import functools

import pytest
import torch
import torch.nn.functional as F

import funcopt as fo
from funcopt._engine.schedule import batches
from tests.support.engine import assert_same, assert_unchanged, copied, follow
from tests.support.memory import peak_bytes
from tests.support.pure import eager_step
from tests.support.tracing import CLOSE
from tests.support.writes import OTHERS, PER_ELEMENT, OfGradient, OfGradients, gram, writing

pytestmark = pytest.mark.torch_version
KINDS = pytest.mark.parametrize("kind", [OfGradient, OfGradients], ids=["rule", "stage"])


def leaves(_=None):
    return [torch.randn(4, 3), torch.randn(3, 5).t()]


@pytest.mark.full(backend="cpp")
@pytest.mark.parametrize("backend", ["torch", "cpp"])
@KINDS
@pytest.mark.parametrize("name", [*PER_ELEMENT, *OTHERS])
def test_a_pure_formula_fuses(name, kind, backend):
    tx = fo.chain(fo.scale(2.0), kind((PER_ELEMENT | OTHERS)[name]))
    said = follow(tx, leaves(), leaves, steps=2, backend=backend, **CLOSE).explain()
    assert "fallback" not in said or name == "conjugate"
    assert name in OTHERS or ("Pass 2" not in said and "aten." not in said)


def test_large_leaves_are_not_run_to_learn_their_shapes():
    def grads(_=None):
        return [torch.randn(150, 120) / 12]

    tx = OfGradient(lambda g: OTHERS["solvers"](OTHERS["diagonal"](g)))
    follow(tx, grads(), grads, steps=2, backend="torch", **CLOSE)


def test_a_stage_may_write_to_what_the_tree_functions_return():
    class Halved(fo.Stage):
        def update(self, updates, state, params):
            scaled = fo.tree.scale(3.0, updates)
            flat = [x.reshape(-1) for x in scaled]
            scaled[0][0].zero_()
            return fo.tree.scale(1 / fo.tree.norm(flat), scaled), state

    follow(Halved(), leaves(), leaves, steps=2, backend="torch")


HELD = torch.ones(3)


@KINDS
@pytest.mark.parametrize(
    "fn",
    [
        lambda g: g.mul_(2),
        lambda g: g + g[0].zero_(),
        lambda g: g + g[g[:, 0].argmax()].zero_(),
        lambda g: g.contiguous().view(torch.int32).add_(1).float(),
        lambda g: g.unsqueeze_(0)[0],
        lambda g: torch.add(g, 1, out=g),
        lambda g: g * HELD.add_(1),
        lambda g: g * HELD[1:].zero_().sum(),
        lambda g: F.batch_norm(g, HELD, torch.ones(3), training=True),
        lambda g: torch._foreach_zero_([g * 1, g])[0],
    ],
)
def test_a_write_to_an_input_is_refused_with_its_stage_and_line(fn, kind):
    tx, given = fo.chain(kind(fn), fo.sgd(1.0)), (leaves(), leaves(), HELD)
    before = copied(given)
    message = rf"^{kind.__name__} changes an input.* at test_functionalization.py:\d+ \(`lambda g"
    with pytest.raises(ValueError, match=message):
        fo.fuse(tx, donate=True, backend="torch")(*given[:2], tx.init(given[0]))
    assert_unchanged(given, before)


@pytest.mark.parametrize(
    "fn",
    [
        lambda g: g * g.sum().item(),
        lambda g: g * g.tolist()[0][0],
        lambda g: g * torch.tensor([g.sum(), g.amax()]).sum(),
        lambda g: (
            g * writing(lambda g: torch.zeros(2), lambda t, g: t[0].add_(g.sum()))(g).tolist()[0]
        ),
    ],
)
def test_a_read_on_the_host_is_refused(fn):
    with pytest.raises(ValueError, match=r"^OfGradient reads a tensor's values.*\.py:\d+"):
        follow(OfGradient(fn), leaves(), leaves, backend="torch")


@KINDS
@pytest.mark.parametrize(
    "fn",
    [
        lambda g: g - g[g.abs() > 0.3].mean(),
        lambda g: g * len((g > 0).nonzero()),
        writing(torch.clone, lambda t, g: t[g[:, 0].argmax()].zero_()),
        writing(torch.zeros_like, lambda t, g: t.__setitem__(g > 0, g[g > 0])),
        lambda g: g + torch.randn_like(g)[g > 0].sum(),
    ],
)
def test_a_shape_that_depends_on_values_runs_as_written(fn, kind):
    said = same_draws(lambda: fo.chain(kind(fn), fo.sgd(0.1))).explain()
    assert "fallback: Runs as written" in said and "shape depends on values" in said


def same_draws(make, grads=leaves):
    """From one seed, `fuse` gives the values of `step`, and leaves the generator where it does."""
    start, gradients, runs = leaves(), [grads(i) for i in range(4)], []
    for fuses in (False, True):
        torch.manual_seed(0)
        tx, params = make(), copied(start)
        state = tx.init(params)
        step = fo.fuse(tx, donate=True, backend="torch") if fuses else None
        for given in gradients:
            params, state = (
                step(params, given, state) if fuses else eager_step(tx, params, given, state)
            )
        runs.append((params, torch.rand(2)))
    assert_same(*runs, **CLOSE)
    return step


def made_inside(g):
    generator = torch.Generator()
    first = torch.rand(g.shape, generator=generator)
    second = torch.poisson(g.abs() * 9, generator.manual_seed(3))
    third = torch.randn(g.shape, generator=generator)
    return first + second * third + torch.rand(g.shape, generator=generator.manual_seed(3))


def held():
    generator = torch.Generator().manual_seed(0)
    return lambda g: g + torch.empty_like(g).uniform_(generator=generator)


DRAWS = {
    "seeded inside": lambda: (
        lambda g: torch.randn(g.shape, generator=torch.Generator().manual_seed(0))
    ),
    "made inside": lambda: made_inside,
    "held": held,
    "normal_": lambda: lambda g: g * torch.empty_like(g).normal_() + torch.randn_like(g * 2),
    "dropout": lambda: lambda g: F.dropout(g, 0.5) + F.rrelu(g, training=True),
    "unused": lambda: lambda g: (torch.rand(5), g + torch.rand(()), torch.rand(7))[1],
    "one waits for a pass": lambda: lambda g: torch.bernoulli(g.abs() / g.norm()) + torch.rand(()),
    "into a view": lambda: writing(torch.clone, lambda t, g: torch.randn(3, out=t[1])),
}


@KINDS
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_an_eager_step(name, kind):
    said = same_draws(lambda: fo.chain(kind(DRAWS[name]()), kind(DRAWS["normal_"]()))).explain()
    assert "fallback" not in said


def test_draws_keep_their_order_in_batches_and_beside_code_that_runs_as_written(monkeypatch):
    monkeypatch.setattr(batches, "BUDGET", 1)
    plain = fo.stateless(lambda updates, _: [x + torch.rand(()) for x in updates])
    noise = OfGradient(DRAWS["one waits for a pass"]())
    same_draws(lambda: fo.chain(noise, plain, OfGradient(made_inside), noise, fo.adam(0.1)))


def test_a_missing_gradient_takes_no_draw():
    def grads(i):
        return [x if (i + 1) >> k & 1 else None for k, x in enumerate(leaves())]

    same_draws(lambda: OfGradient(lambda g: g + torch.rand(g.shape)), grads)


GENERATOR = torch.Generator()


def forked(g):
    with torch.random.fork_rng(devices=[]):
        return torch.rand_like(g)


@pytest.mark.parametrize(
    "fn",
    [
        lambda g: torch.rand(g.shape, generator=GENERATOR.manual_seed(0)),
        lambda g: (torch.manual_seed(0), torch.rand_like(g))[1],
        forked,
    ],
)
def test_seeding_a_generator_that_outlives_the_step_is_refused(fn):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match=r"^OfGradient draws at test_func.*seed or state"):
        fo.fuse(OfGradient(fn), backend="torch")([HELD], [HELD], fo.EmptyState())


@pytest.mark.parametrize("backend", ["torch", "cpp"])
@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda g: g @ torch.linalg.cholesky(gram(g) * g[0, 0]), torch.linalg.LinAlgError),
        (lambda g: g * g[(g[:1, 0] < 0) * 9], IndexError),
        (lambda g: g * g.index_select(0, (g[:1, 0] < 0) * 9), IndexError),
        (lambda g: (torch._assert_async(g[0, 0] > 0), g)[1], RuntimeError),
    ],
)
def test_an_error_at_a_later_step_names_the_stage_and_changes_nothing(fn, error, backend):
    tx, params = fo.chain(OfGradient(fn), fo.sgd(0.1, 0.9)), leaves()
    step, state = fo.fuse(tx, donate=True, backend=backend), tx.init(params)
    step(params, [x.abs() for x in leaves()], state)
    before = copied((params, state))
    with pytest.raises(error, match=r"^OfGradient failed at test_functionalization.py:\d+ \(`\(la"):
        step(params, [-x.abs() for x in leaves()], state)
    assert_unchanged((params, state), before)


def test_what_torch_refuses_in_place_is_refused():
    for fn in (lambda g: g.int().mul_(0.5), lambda g: g[0].clone().add_(g)):
        with pytest.raises(RuntimeError, match="OfGradient"):
            fo.fuse(OfGradient(fn), backend="torch")(leaves(), leaves(), fo.EmptyState())


@pytest.mark.parametrize(
    "fn",
    [
        lambda g: g + torch.randn_like(g) * torch.rand(g.shape),
        writing(torch.neg, lambda t, g: t[0].zero_(), lambda t, g: t.diagonal().add_(1)),
    ],
    ids=["draws", "writes"],
)
def test_temporaries_do_not_grow_with_the_leaves(fn, monkeypatch):
    monkeypatch.setattr(batches, "BUDGET", 2**18)
    peaks = []
    for count in (8, 32):
        params, grads = ([torch.randn(128 + k, 128) for k in range(count)] for _ in range(2))
        step = fo.fuse(OfGradient(fn), donate=True, backend="cpp")
        step(params, grads, fo.EmptyState())
        peaks.append(peak_bytes(functools.partial(step, params, grads, fo.EmptyState())))
    assert peaks[1] < 1.5 * peaks[0]
