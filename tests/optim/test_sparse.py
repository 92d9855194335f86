"""Sparse gradients, against torch.optim and against dense steps on the same rows."""

import copy
import itertools
import math
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.common_optimizers import optim_db

import funcopt as fo
from tests.support import ranks
from tests.support.pure import eager_step
from tests.support.sparse import ROWS, WIDTH, lazily, lazy, sparse, stepper, tree

INFOS = [info for info in optim_db if info.supports_sparse]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True, dtype=torch.float64)
        self.words = nn.Embedding(ROWS, WIDTH, padding_idx=0, sparse=True, dtype=torch.float64)
        self.head = nn.Linear(WIDTH, ROWS, dtype=torch.float64)  # as many rows as the tables

    def forward(self, ids):
        return self.head(self.bag(ids) + self.words(ids).mean(1)).square().mean()


WAYS = ["step", "fuse", "donated", "Optimizer", "eager Optimizer"]
CHAINS = {
    "adamw": lambda: fo.sparse_rows(fo.adamw(0.1, weight_decay=0.1)),
    "rowwise": lambda: fo.contrib.rowwise_adagrad(0.1),
    "clipped": lambda: fo.apply_if_finite(
        fo.chain(fo.clip_by_global_norm(0.5), fo.sparse_rows(fo.sgd(0.1, momentum=0.9)))
    ),
    "all inside": lambda: fo.sparse_rows(
        fo.skip_spikes(fo.chain(fo.clip_by_global_norm(0.5), fo.rmsprop(0.1, centered=True)))
    ),
    "injected": lambda: fo.inject_hyperparams(lambda rate: fo.sparse_rows(fo.lion(rate)))(0.1),
    "partition": lambda: fo.partition(
        {True: fo.sparse_rows(fo.adam(0.1)), False: fo.lamb(0.1)}, fo.match("table")
    ),
}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[pytest.mark.full] * (name != "clipped" and way != "donated"))
        for name in CHAINS
        for way in WAYS
    ],
)
def test_a_step_is_the_dense_one_on_the_rows_that_are_held(name, way):
    tx, params = CHAINS[name](), tree()
    step, state = stepper(way, tx, params), tx.init(params)
    for ids in ([3, 7, 3, 49, 3], [], [0, 7], range(ROWS), [9]):
        grads = {"dense": torch.randn(ROWS, WIDTH).double(), "table": sparse(list(ids))}
        params, state = lazily(tx, params, grads, state)
        assert_close(step(grads), (params, state))


def train(model, optimizer, clip=None, scaler=None, bad=()):
    generator = torch.Generator().manual_seed(0)
    for step in range(4):
        optimizer.zero_grad()
        for _ in range(2):
            loss = model(torch.randint(ROWS, (3 + step, 3), generator=generator))
            (scaler.scale(loss) if scaler else loss).backward()
        if step in bad:
            model.bag.weight.grad *= math.inf
        if clip and step not in bad:
            norm = sum(p.grad.to_dense().square().sum() for p in model.parameters()).sqrt()
            for p in model.parameters():
                p.grad *= min(1, clip / (norm.item() + 1e-6))
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        elif not (step in bad and type(optimizer).__module__.startswith("torch")):
            optimizer.step()


CLASSES = [
    ("SGD", {"maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), CLASSES)
@pytest.mark.parametrize("watch", ["nothing", "skip", "scaler", "scaler and clip"])
def test_torchs_classes_have_torchs_values(name, options, watch):
    ours = Model()
    theirs, clip = copy.deepcopy(ours), 0.1 if watch in ("skip", "scaler and clip") else None
    own = {"max_grad_norm": clip, "skip_nonfinite": watch == "skip", "backend": "torch"}
    optimizer = getattr(fo.optim, name)(ours.parameters(), 0.05, **options, **own)
    twin = getattr(torch.optim, name)(theirs.parameters(), 0.05, **options)
    scaler, bad = (
        torch.amp.GradScaler("cpu") if "scaler" in watch else None,
        [2] * (watch != "nothing"),
    )
    train(ours, optimizer, scaler=scaler, bad=bad)
    train(theirs, twin, clip=clip, bad=bad)
    assert_close(ours.state_dict(), theirs.state_dict())
    saved = copy.deepcopy((optimizer.state_dict(), twin.state_dict()))
    optimizer.load_state_dict(saved[1])
    twin.load_state_dict(saved[0])
    train(ours, optimizer)
    train(theirs, twin, clip=clip)
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.torch_version
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.optim_cls.__name__)
@pytest.mark.parametrize("shape", [(2,), (3, 2)])
def test_torchs_sparse_inputs(info, shape):
    """One element at a time, with a repeated index, or with every axis sparse."""
    fixed, schedules = info.metadata_for_sparse
    inputs = [x.kwargs for x in info.optim_inputs_func(device="cpu", dtype=torch.float64)]
    free = [x | {"weight_decay": 0} for x in inputs if not torch.is_tensor(x.get("lr"))]
    for options in [fixed, *free]:
        start, ends = torch.randn(shape, dtype=torch.float64), []
        for cls in (info.optim_cls, getattr(fo.optim, info.optim_cls.__name__)):
            own = {} if cls is info.optim_cls else {"backend": "torch"}
            optimizer = cls([p := nn.Parameter(start.clone())], **options, **own)
            schedulers = [make(optimizer) for make in schedules]
            for step in range(4):
                indices = [[step % n] * 2 for n in shape]
                values = p.detach().sum() * torch.tensor([0.25, 0.75]).double()
                p.grad = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
                optimizer.step()
                for x in schedulers:
                    x.step(*[1.0] * isinstance(x, torch.optim.lr_scheduler.ReduceLROnPlateau))
            ends.append(p)
        assert_close(*ends)


def test_adam_is_sparse_adam_in_groups_with_missing_gradients():
    ours = [nn.Parameter(torch.randn(ROWS, WIDTH).double()) for _ in range(3)]
    theirs = copy.deepcopy(ours)

    def groups(params):
        return [{"params": params[:2]}, {"params": params[2:], "lr": 0.3}]

    def make(learning_rate):
        return fo.sparse_rows(fo.adam(learning_rate, eps=1e-30))

    optimizer = fo.Optimizer(groups(ours), make, lr=0.1, backend="torch")
    twin = torch.optim.SparseAdam(groups(theirs), lr=0.1, eps=1e-30)
    for step in range(8):
        for i, (p, q) in enumerate(zip(ours, theirs)):
            p.grad = q.grad = None if step >> i & 1 else sparse(torch.randint(ROWS, (20,)))
        optimizer.step()
        twin.step()
        assert_close(ours, theirs)


def test_rowwise_adagrad_has_one_sum_for_each_row():
    tx, params = (
        fo.contrib.rowwise_adagrad(0.5, 0.25, 0.125),
        [torch.zeros(5, 2, 3), torch.zeros(4)],
    )
    grads = [torch.randn_like(p) for p in params]
    moved, state = fo.step(tx, params, grads, tx.init(params))
    sums = [0.25 + grads[0].square().mean((1, 2), keepdim=True), 0.25 + grads[1].square()]
    assert_close(fo.tree.get(state, "sum_of_squares"), sums)
    assert_close(moved, [-0.5 * g / (s.sqrt() + 0.125) for g, s in zip(grads, sums)])


def test_norms_are_those_of_the_whole_table():
    params = [nn.Parameter(torch.randn(size, 64)) for size in (3, 5000)]
    optimizer = fo.optim.Adagrad(params, track_norms=True, backend="torch")
    for ids in ([], [4, 4, 9], [1]):
        before = [p.detach().clone() for p in params]
        params[0].grad, params[1].grad = torch.randn(3, 64), sparse(ids, 5000, 64, torch.float32)
        optimizer.step()
        for i, (p, old) in enumerate(zip(params, before)):
            norms = [x.double().norm().item() for x in (p.grad.to_dense(), old, p - old)]
            assert [x.item() for x in optimizer.norms[i]] == pytest.approx(norms, rel=1e-4)


def test_no_number_of_rows_is_traced_and_nothing_is_as_large_as_the_table():
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.sparse_rows(fo.adam(0.1)))
    params = [torch.zeros(100_000, 32), torch.zeros(8)]
    step, state = fo.fuse(tx, donate=True), tx.init(params)
    reference = copy.deepcopy((params, state))
    with torch.profiler.profile(profile_memory=True) as profile:
        for count in (40, 0, 1, 4000, 77, 900, 5500, 3000):
            ids = torch.randint(100_000, (count,))
            grads = [sparse(ids, 100_000, 32, torch.float32), torch.randn(8)]
            step(params, grads, state)
            reference += (grads,)
    assert "Traced 1 time so far" in step.explain() and "fallback" not in step.explain()
    assert 0 < max(x.self_cpu_memory_usage for x in profile.events()) < params[0].nbytes / 10
    expected = reference[:2]
    for grads in reference[2:]:  # a new chain has no lengths to reuse
        expected = eager_step(copy.deepcopy(tx), expected[0], grads, expected[1])
    assert_close((params, state), expected)


def test_tables_that_come_and_go_share_their_traces():
    tables = [nn.Parameter(torch.randn(2000, WIDTH).double()) for _ in range(5)]
    twins = copy.deepcopy(tables)
    optimizer, twin = fo.optim.Adagrad(tables), torch.optim.Adagrad(twins)
    for pattern in range(31, -1, -1):
        for i, (p, q) in enumerate(zip(tables, twins)):
            p.grad = q.grad = sparse([i, pattern], 2000) if pattern >> i & 1 else None
        optimizer.step()
        twin.step()
    assert_close(tables, twins)
    assert int(re.search(r"Traced (\d+)", optimizer.explain())[1]) <= 3


@pytest.mark.parametrize("donate", [True, False])
def test_a_table_with_no_gradient_is_neither_copied_nor_written(donate):
    tx, params = lazy(), list(tree().values())
    step = fo.fuse(tx, donate=donate, backend="torch")
    params, state = step(params, [sparse([1]), sparse([2])], tx.init(params))
    version = params[1]._version
    assert step(params, [sparse([1]), None], state)[0][1] is params[1]
    assert params[1]._version == version


def test_a_large_batch_does_not_make_later_steps_large():
    tx, params = lazy(), [torch.zeros(20_000, 8).double()]
    step, state = fo.fuse(tx, donate=True), tx.init(params)
    for count in (20_000, 5):
        step(params, [sparse(range(count), 20_000, 8)], state)
    assert "1 leaf, 2,048 elements" in step.explain() and "Traced 1 time" in step.explain()


GROWN = CHAINS | {
    "window": lambda: fo.accumulate(fo.track_norms(lazy()), 1),
    "loss scale": lambda: fo.dynamic_loss_scale(lazy()),
    "dithered": lambda: fo.chain(lazy(), fo.round_stochastically(0)),
    "beside muon": lambda: fo.partition(
        {True: lazy(), False: fo.contrib.muon(0.1)}, fo.match("*table")
    ),
}
QUICK = [("rowwise", "torch", False), ("rowwise", "auto", True), ("clipped", "auto", False)]


@pytest.mark.parametrize(
    ("name", "backend", "donate"),
    [
        pytest.param(*x, marks=[pytest.mark.full] * (x not in QUICK))
        for x in itertools.product(GROWN, ["auto", "torch"], [True, False])
    ],
)
def test_tables_grow_apart_with_no_trace_beside_a_leaf_of_their_first_length(name, backend, donate):
    tx, dtype = GROWN[name](), torch.float64
    sizes = {"dense": 128, "table": 3000, "other_table": 3000}
    if name == "partition":
        del sizes["other_table"]
    params = {k: torch.randn(n, 128, dtype=dtype) for k, n in sizes.items()}
    step, state = fo.fuse(tx, donate=donate, backend=backend), tx.init(params)
    for counts in ((9, 9), (300, 9), (2, 700), (20_000, 0)):
        grads = {"dense": torch.randn_like(params["dense"])}
        for key, count in zip(list(sizes)[1:], counts):
            grads[key] = sparse(torch.randint(3000, (count,)), 3000, 128)
        expected = eager_step(tx, params, grads, copy.deepcopy(state))
        params, state = step(params, grads, state)
        assert_close((params, state), expected, rtol=1e-5, atol=1e-7)
    assert "Traced 1 time so far" in step.explain()


def test_rows_that_torch_works_on_are_traced_again_and_explain_says_so():
    class Sorted(fo.Stage):
        def init(self, params):
            return fo.EmptyState()

        def update(self, updates, state, params):
            return fo.tree.map(lambda u: u.sort(1).values, updates), state

    tx, params = fo.sparse_rows(Sorted()), [torch.zeros(3000, 128).double()]
    step = fo.fuse(tx, donate=True)
    expected = params[0].clone()
    for count in (5, 500):
        step(params, [grad := sparse(range(count), 3000, 128)], tx.init(params))
        assert_close(params[0], expected.add_(grad.to_dense().sort(1).values))
    assert "Traced 2 times" in step.explain() and "number of sparse rows" in step.explain()


def test_a_dense_leaf_of_another_length_is_traced():
    tx = fo.partition({True: lazy(), False: fo.clip_by_block_rms(0.1)}, fo.match("table"))
    step = fo.fuse(tx)
    for length in (7, 9):
        params = tree() | {"dense": torch.randn(length, WIDTH).double()}
        trees = params, params | {"table": sparse([1])}, tx.init(params)
        assert_close(step(*trees), eager_step(tx, *trees))
    assert "Traced 2 times" in step.explain()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("tail", [(), (3,), (5, 40), (0,)])
def test_rows_move_natively_as_torch_moves_them(dtype, tail):
    """With repeats, values that are a view, enough bytes for threads, and memory that is reused."""
    tx, start = fo.sparse_rows(fo.sgd(0.5, momentum=0.5)), torch.randint(9, (900, *tail)).to(dtype)
    runs = [(fo.fuse(tx, donate=True, backend=x), [start.clone()]) for x in ("cpp", "torch")]
    states = [tx.init(params) for _, params in runs]
    for count in (700, 1, 0, 650):
        values = torch.randint(3, (2 * count, *tail)).to(dtype)[::2]
        grad = torch.sparse_coo_tensor(
            torch.randint(900, (1, count)), values, start.shape, check_invariants=True
        )
        for (step, params), state in zip(runs, states):
            version = params[0]._version
            step(params, [grad], state)
            assert params[0]._version > version
        assert_close((runs[0][1], states[0]), (runs[1][1], states[1]), rtol=0, atol=0)
    assert not (start.numel() and torch.equal(runs[0][1][0], start))


@pytest.mark.parametrize("index", [-1, ROWS, 2**62 + 5])
def test_an_index_out_of_range_is_refused(index):
    tx, params = lazy(), {"table": torch.zeros(ROWS, 1)}
    grad = torch.sparse_coo_tensor(
        [[2, index]], torch.ones(2, 1), (ROWS, 1), check_invariants=False
    )
    with pytest.raises(IndexError, match=rf"grads\['table'\] has the index {index}, "):
        fo.fuse(tx, donate=True)(params, {"table": grad}, tx.init(params))
    assert not params["table"].any()


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_table_may_be_any_view(backend):
    tx, grads = lazy(), [sparse([4, 0, 4])]
    start = torch.randn(ROWS, WIDTH).double()
    expected = eager_step(tx, [start], grads, tx.init([start]))[0]
    for table in (torch.zeros(ROWS, WIDTH + 1).double()[:, 1:], start.T.contiguous().T):
        fo.fuse(tx, donate=True, backend=backend)([table.copy_(start)], grads, tx.init([table]))
        assert_close([table], expected)


@pytest.mark.parametrize("rounding", ["nearest", "compensated", "stochastic"])
def test_half_precision_tables_add_repeats_in_float32(rounding):
    p = nn.Parameter(torch.zeros(ROWS, 1, dtype=torch.bfloat16))
    values = torch.ones(512, 1, dtype=torch.bfloat16)
    p.grad = torch.sparse_coo_tensor([[2] * 512], values, p.shape, check_invariants=True)
    fo.optim.SGD([p], lr=1.0, rounding=rounding, backend="torch").step()
    assert p.flatten().tolist() == [0, 0, -512] + [0] * (ROWS - 3)


def test_a_pure_step_has_derivatives():
    def moved(table, values):
        tx = fo.sparse_rows(fo.adamw(0.1, eps=1.0, weight_decay=0.5))
        grad = torch.sparse_coo_tensor([[2, 0, 2]], values, (4, 2), check_invariants=True)
        return fo.step(tx, [table], [grad], tx.init([table.detach()]))[0][0]

    inputs = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (4, 3)]
    assert torch.autograd.gradcheck(moved, inputs, fast_mode=True)


def rule(formula):
    class Own(fo.Rule):
        def update_leaf(self, grad, param, shared):
            return formula(grad)

    return fo.sparse_rows(Own())


REFUSED = {
    "estimate": (lambda: fo.sparse_rows(fo.contrib.prodigy(0.1)), "reduces over them"),
    "idle clip": (lambda: fo.sparse_rows(fo.clip_by_block_rms(1e9)), "reduces over them"),
    "no rate yet": (lambda: rule(lambda g: 0 * g / (1 + g.norm())), "reduces over them"),
    "place": (lambda: rule(lambda g: g * torch.arange(len(g))[:, None]), "on its place"),
    "length": (lambda: rule(lambda g: g * (0.1 if len(g) > 5000 else 1.0)), "by their number"),
    "first rows": (lambda: rule(lambda g: g * (torch.arange(len(g)) < 400)[:, None]), "its place"),
    "int": (lambda: rule(lambda g: g / max(1, len(g) // 1000)), "by their number"),
    "constant": (lambda: rule(lambda g: g * torch.tensor(1 + (len(g) > 999))), "by their number"),
    "no eps": (lambda: rule(lambda g: g / g.norm(dim=1, keepdim=True)), "needs an eps"),
    "row rates": (
        lambda: fo.masked(fo.sparse_rows(fo.sgd(torch.rand(6000, 1))), fo.match("table")),
        "a value for each row",
    ),
    "plain": (lambda: fo.adam(0.1), "sparse_rows"),
    "decay": (lambda: fo.chain(fo.add_decayed_weights(0.1), lazy()), "outside sparse_rows"),
    "other leaf": (lambda: fo.masked(lazy(), fo.match("dense")), "no sparse_rows gets it"),
    "lamb": (lambda: fo.sparse_rows(fo.lamb(0.1)), "without the others.*partition"),
    "adafactor": (lambda: fo.sparse_rows(fo.adafactor(0.1)), "without the others"),
    "muon": (lambda: fo.sparse_rows(fo.contrib.muon(0.1)), "without the others"),
    "noise": (lambda: fo.sparse_rows(fo.add_noise(0.1, 0.5, 0)), "without the others"),
    "average": (lambda: fo.sparse_rows(fo.average_weights(0.9)), "without the others"),
    "compact": (lambda: fo.compact(lazy()), "32-bit state"),
    "flatten": (lambda: fo.flatten(lazy()), "without the others"),
    "guard": (lambda: fo.apply_if_finite(fo.accumulate(lazy(), 2)), "Put guards inside"),
    "norms": (lambda: fo.masked(fo.track_norms(lazy()), fo.match("table")), "whole chain"),
    "size": (
        lambda: fo.sparse_rows(
            fo.adamw(0.1, mask=lambda tree: {k: len(x) > 5000 for k, x in tree.items()})
        ),
        "depends on the size",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_lazy_is_refused_and_nothing_changes(name):
    tx = REFUSED[name][0]()
    params = {"dense": torch.randn(3, 2), "table": torch.randn(6000, 32)}
    grads = {"dense": torch.randn(3, 2), "table": sparse([1], 6000, 32, torch.float32)}
    before = copy.deepcopy((params, state := tx.init(params)))
    with pytest.raises((TypeError, ValueError), match=REFUSED[name][1]):
        fo.fuse(tx, donate=True)(params, grads, state)
    assert_close((params, state), before, rtol=0, atol=0)


@pytest.mark.parametrize("formula", [lambda g: g / g[0].numel(), torch.vmap(lambda g: g * g.sum())])
def test_a_rule_on_rows_is_taken(formula):
    tx, params, grad = rule(formula), [tree()["table"]], sparse([3, 40])
    moved = fo.step(tx, params, [grad], tx.init(params))[0]
    assert_close(moved, [params[0] + formula(grad.to_dense())])


def test_slots_that_share_memory_are_refused():
    tx, params = lazy(), [torch.zeros(ROWS, WIDTH).double()]
    state = tx.init(params)
    state = (state[0]._replace(nu=state[0].mu), *state[1:])
    with pytest.raises(ValueError, match="share memory"):
        fo.fuse(tx, donate=True)(params, [sparse([1])], state)
    assert not (params[0].any() or state[0].mu[0].any())


def test_a_gradient_or_a_state_of_another_table_is_refused():
    tx, params = lazy(), [torch.zeros(ROWS, WIDTH).double()]
    with pytest.raises(ValueError, match=r"grads\['0'\] has shape \(9, 4\)"):
        fo.step(tx, params, [sparse([1], 9)], tx.init(params))
    with pytest.raises(ValueError, match="has 50 rows.*`init` made"):
        fo.step(tx, params, [sparse([1])], tx.init([params[0][:9]]))


@pytest.mark.parametrize("options", [{"state_bits": 8}, {"in_backward": True}])
def test_options_that_are_not_lazy_are_refused(options):
    table = nn.Embedding(ROWS, WIDTH, sparse=True)
    optimizer, before = fo.optim.Adagrad(table.parameters(), **options), table.weight.clone()
    with pytest.raises((TypeError, RuntimeError), match="sparse=False"):
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
    assert torch.equal(table.weight, before)


@pytest.mark.full
@ranks.on(2)
def test_a_sharded_table_is_refused_and_a_plain_one_steps_beside_shards():
    from torch.distributed.tensor import Shard, distribute_tensor

    def sharded(x):
        return distribute_tensor(x, ranks.mesh(2), [Shard(0)])

    torch.manual_seed(0)
    tx, params = CHAINS["clipped"](), tree()
    grads = {"dense": tree()["dense"], "table": sparse([1, 1, 8])}
    expected = lazily(tx, params, grads, tx.init(params))[0]
    params["dense"], grads["dense"] = sharded(params["dense"]), sharded(grads["dense"])
    fo.fuse(tx, donate=True, backend="torch")(params, grads, tx.init(params))
    assert_close(params | {"dense": params["dense"].full_tensor()}, expected)
    params["table"] = sharded(params["table"])
    with pytest.raises(ValueError, match="its table is sharded"):
        fo.step(tx, params, grads, tx.init(params))
