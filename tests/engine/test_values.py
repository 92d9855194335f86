"""`fuse` gives `step`'s values on every layout, dtype and kind of stage."""

import random
from collections import OrderedDict, defaultdict, namedtuple

import pytest
import torch

import funcopt as fo
from tests.support.engine import (
    SHAPES,
    assert_same,
    assert_unchanged,
    clipped_adamw,
    copied,
    follow,
    tree,
)
from tests.support.kernels import Formula
from tests.support.pure import eager_step

pytestmark = pytest.mark.usefixtures("backend")
both_modes = pytest.mark.parametrize("donate", [False, True])

LAYOUTS = {
    "contiguous": lambda: torch.randn(4, 6, 3, 5),
    "channels_last": lambda: torch.randn(4, 6, 3, 5).contiguous(memory_format=torch.channels_last),
    "permuted": lambda: torch.randn(5, 3, 6, 4).permute(3, 2, 1, 0),
    "gaps": lambda: torch.randn(4, 6, 3, 10)[..., ::2],
    "offset": lambda: torch.randn(5, 6, 3, 5)[1:],
}
GRADIENT_LAYOUTS = LAYOUTS | {
    "expanded": lambda: torch.randn(6, 1, 5).expand(4, 6, 3, 5),
    "negated": lambda: torch.randn(4, 6, 3, 5, dtype=torch.complex64).conj().imag,
}


@both_modes
def test_every_pair_of_layouts(donate):
    params = {f"{p}/{g}": LAYOUTS[p]() for p in LAYOUTS for g in GRADIENT_LAYOUTS}

    def grads(_):
        return {name: GRADIENT_LAYOUTS[name.split("/")[1]]() for name in params}

    follow(clipped_adamw(), params, grads, donate=donate)


def test_a_layout_that_changes_between_steps():
    makers = list(GRADIENT_LAYOUTS.values())
    follow(clipped_adamw(), [LAYOUTS["contiguous"]()], lambda i: [makers[i % 7]()], steps=14)


@pytest.mark.full(backend="triton")
@both_modes
def test_sizes_round_the_edges_of_blocks_and_pieces(donate):
    sizes = [*range(1, 35), 2**15 - 1, 2**15, 2**15 + 1, 3 * 2**15 + 17]
    room = torch.full((sum(sizes) + len(sizes),), 7.0)
    parts = room.split([n for size in sizes for n in (size, 1)])
    params, fences = [part.normal_() for part in parts[::2]], parts[1::2]
    follow(clipped_adamw(), params, lambda _: [torch.randn(n) for n in sizes], donate=donate)
    assert all(fence.item() == 7 for fence in fences)


def test_mixed_dtypes_in_one_tree():
    dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64]

    def make(_=None):
        return [tree(dtype, shapes={"a": (37, 3), "b": ()}) for dtype in dtypes]

    fused = follow(clipped_adamw(), make(), make, steps=3)
    assert "fell back" in fused.explain() and "complex64" in fused.explain()


def test_results_do_not_depend_on_the_number_of_threads():
    tx, params, grads = clipped_adamw(), tree(), tree()
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(fo.fuse(tx)(params, grads, tx.init(params)))
    finally:
        torch.set_num_threads(before)
    assert_unchanged(results[1], results[0])
    assert_unchanged(results[2], results[0])


@pytest.mark.full(backend="triton")
def test_a_replay_is_bit_equal_to_a_fresh_trace():
    tx = clipped_adamw(fo.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9))
    params, warm = tree(), fo.fuse(tx)
    state = tx.init(params)
    for _ in range(5):
        grads = tree()
        fresh = fo.fuse(tx)(params, grads, state)
        params, state = warm(params, grads, state)
        assert_unchanged((params, state), fresh)
    assert "Traced 1 time " in warm.explain()


@pytest.mark.full(backend="triton")
@both_modes
@pytest.mark.parametrize("guarded", [False, True])
def test_none_gradients_that_come_and_go_stop_causing_traces(donate, guarded):
    shapes, chance = {f"expert{i}": (3 + i, 20) for i in range(12)}, random.Random(0)
    params = tree(shapes=shapes) | {"strided": torch.randn(4, 3).t()}
    tx = fo.apply_if_finite(clipped_adamw()) if guarded else clipped_adamw()

    def grads(_):
        full = tree(shapes=shapes) | {"strided": torch.randn(4, 3).t()}
        return {name: g if chance.random() < 0.5 else None for name, g in full.items()}

    assert "Traced 3 times" in follow(tx, params, grads, donate=donate, steps=25).explain()


def test_a_leaf_without_a_gradient_keeps_its_version():
    tx, params = clipped_adamw(), [torch.randn(5) for _ in range(5)]
    fused, state = fo.fuse(tx, donate=True), tx.init(params)
    for missing in range(5):
        versions = [p._version for p in params]
        grads = [None if i == missing else torch.randn(5) for i in range(5)]
        _, state = fused(params, grads, state)
        assert [p._version == v for p, v in zip(params, versions)] == [g is None for g in grads]


@pytest.mark.full(backend="triton")
@pytest.mark.parametrize(
    "tx",
    [
        fo.accumulate(clipped_adamw(), 3),
        fo.chain(fo.GradientTransformation(lambda p: (), lambda u, s, p: (u, s)), clipped_adamw()),
        fo.lamb(0.01),
    ],
    ids=["window", "opaque", "lamb"],
)
def test_none_gradients_in_stages_that_look_at_them(tx):
    chance = random.Random(1)

    def grads(_):
        return {name: g if chance.random() < 0.6 else None for name, g in tree().items()}

    follow(tx, tree(), grads, steps=9)


def test_results_keep_the_type_and_key_order_of_params():
    pair = namedtuple("Pair", "first second")

    def make(kind, order):
        inner = {"z": [torch.randn(2), None], "a": pair(torch.randn(3), (torch.randn(1),))}
        return kind((key, inner[key]) for key in order)

    tx = clipped_adamw()
    fused = fo.fuse(tx)
    for kind in (dict, OrderedDict, lambda items: defaultdict(list, items)):
        for order in ("za", "az"):
            params, grads = make(kind, order), make(dict, "az")
            for _ in range(2):
                new, _ = fused(params, grads, tx.init(params))
                assert type(new) is type(params) and "".join(new) == order
                assert_same(new, eager_step(tx, params, grads, tx.init(params))[0])


def test_a_mask_may_pick_by_class_flag_or_attribute():
    def mask(params):
        return [
            isinstance(p, torch.nn.Parameter) and p.requires_grad and not hasattr(p, "spared")
            for p in params
        ]

    params = [torch.nn.Parameter(torch.ones(3), requires_grad=i != 1) for i in range(3)]
    params[2].spared = True
    tx, zeros = fo.adamw(0.1, weight_decay=0.1, mask=mask), [torch.zeros(3) for _ in params]
    fo.fuse(tx, donate=True)(params, zeros, tx.init(params))
    assert [p[0].item() for p in params] == pytest.approx([0.99, 1, 1])


def test_a_bare_tensor_and_an_empty_tree():
    follow(clipped_adamw(), torch.randn(5), lambda _: torch.randn(5))
    follow(clipped_adamw(), {}, lambda _: {})


def test_a_tensor_hyperparameter_is_read_at_every_step():
    rate = torch.tensor(0.1)

    def grads(i):
        rate.fill_(0.1 / (i + 1))
        return tree()

    assert "Traced 1 time " in follow(clipped_adamw(rate), tree(), grads).explain()


@pytest.mark.full(backend="triton")
def test_python_extras_and_schedules_cause_no_new_trace():
    def update(updates, state, params, *, gain):
        return fo.tree.map(lambda u: gain * u, updates), state + 1

    tx = fo.chain(
        fo.GradientTransformation(lambda _: 0, update),
        clipped_adamw(lambda count: 0.1 if count < 2 else 0.01),
    )
    fused, params = fo.fuse(tx), tree()
    state = tx.init(params)
    for i in range(5):
        grads = tree()
        expected = eager_step(tx, params, grads, state, gain=1.0 + i)
        params, state = fused(params, grads, state, gain=1.0 + i)
        assert_same((params, state), expected)
    assert state[0] == 5 and "Traced 1 time " in fused.explain()


@pytest.mark.full(backend="triton")
@both_modes
def test_a_users_stage_may_keep_the_parameters_or_gradients_it_is_given(donate):
    def update(updates, state, params):
        moved = fo.tree.map(lambda u, old, p: u + old - p, updates, state["params"], params)
        return moved, {"params": params, "grads": updates}

    keeper = fo.GradientTransformation(lambda p: {"params": copied(p), "grads": copied(p)}, update)
    follow(fo.chain(keeper, clipped_adamw()), tree(), lambda _: tree(), donate=donate)


def test_a_users_stage_whose_results_change_in_kind():
    def update(updates, count, params):
        return updates | ({"bias": None} if count % 2 else {}), count + 1

    stage = fo.GradientTransformation(lambda _: torch.tensor(0), update)
    follow(fo.chain(stage, clipped_adamw()), tree(), lambda _: tree())


def everything(grad, param, count, average):
    average = average.lerp(grad, 0.75).mul_(0.5)
    update = torch.where(average > 0.1, average.tanh(), grad.abs().pow(1.5)) / count
    return update + (0.1 * param if param.ndim > 1 else 0), average


@pytest.mark.full(backend="triton")
def test_a_users_rule_is_one_kernel_with_its_neighbours():
    shapes = {name: SHAPES[name] for name in ("big", "matrix")}
    tx = fo.chain(Formula(everything), fo.scale(-0.1))
    text = follow(tx, tree(), lambda _: tree()).explain()
    assert "fell back" not in text and "as written" not in text
    text = follow(tx, tree(shapes=shapes), lambda _: tree(shapes=shapes)).explain()
    assert text.count(" on cpu: ") == 1


def test_a_rule_that_draws_from_torchs_generator_draws_anew_for_each_leaf_and_step():
    tx = Formula(lambda grad, param, count, average: (torch.randn(grad.shape), average))
    fused, zeros = fo.fuse(tx), [torch.zeros(4), torch.zeros(4)]
    draws = [x for _ in range(2) for x in fused(zeros, copied(zeros), tx.init(zeros))[0]]
    assert len({x[0].item() for x in draws}) == 4
    assert "generator" in fused.explain()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_rule_that_rounds_to_half_precision_and_back_does_round(dtype):
    def error(grad, param, count, average):
        return grad - grad.to(dtype).float(), (grad.to(dtype) * param.to(dtype)).float()

    follow(Formula(error), [torch.randn(50)], lambda _: [torch.randn(50)], steps=1)


def test_a_rule_may_branch_on_the_count():
    def switch(grad, param, count, average):
        return grad * 2.0 if count > 2 else grad, average

    assert "Traced 2 times" in follow(Formula(switch), tree(), lambda _: tree(), steps=6).explain()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda g, p, count, a: (g * count.item(), a), "torch.where"),
        (lambda g, p, count, a: (g, a.add_(g)), "must be pure"),
        (lambda g, p, count, a: (g * count.add_(1).sum() * p.mul_(2), a), "must be pure"),
    ],
)
def test_a_rule_that_cannot_be_traced_is_refused(fn, message):
    tx, params = Formula(fn), [torch.ones(3)]
    with pytest.raises(ValueError, match=message):
        fo.fuse(tx, donate=True)(params, [torch.ones(3)], tx.init(params))
    assert params[0].tolist() == [1, 1, 1]
