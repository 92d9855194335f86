import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import funcopt as fo
from tests.support.bits import bits
from tests.support.pure import eager_step

ZERO = torch.zeros(2)


def moved(run):
    return -run.w[0].item()


@pytest.mark.parametrize(
    ("loss", "target", "expected"),
    [("sum", None, 6), ("sum", "mean", 1.5), ("mean", None, 2.5), ("mean", "sum", 10)],
)
@pytest.mark.parametrize("kind", [int, float, np.int64, torch.tensor])
def test_the_table(eagerly, loss, target, expected, kind):
    run = eagerly(fo.accumulate(fo.sgd(1.0), 2, loss=loss, target=target), ZERO)
    assert moved(run(4.0, count=kind(1))) == 0
    assert moved(run(2.0, count=kind(3))) == expected


def test_windows_of_mean_losses(on_each_path):
    run, n = on_each_path(fo.accumulate(fo.sgd(1.0), 4), ZERO), torch.tensor
    go_on, flush = n(False), n(True)
    run(4.0, count=n(1), flush=go_on)(0.0, count=n(3), flush=flush)
    assert moved(run) == 1  # the mean of the means is 2
    run(2.0, count=n(1), flush=go_on)(4.0, count=n(1), flush=flush)
    assert moved(run) == 1 + 3  # a short window is not divided by 4
    run(math.nan, count=n(0), flush=go_on)(3.0, count=n(2), flush=flush)
    assert moved(run) == 4 + 3
    before = bits((run.params, run.state.inner_opt_state))
    for _ in range(4):
        run(math.nan, count=n(0), flush=go_on)
    assert bits((run.params, run.state.inner_opt_state)) == before
    assert (run.state.mini_step, run.state.gradient_step) == (0, 4)


@pytest.mark.parametrize(("loss", "expected"), [("mean", 3), ("sum", 6)])
@pytest.mark.parametrize("kind", [bool, torch.tensor])
def test_a_bare_flush_only_closes_the_window(eagerly, loss, expected, kind):
    run = eagerly(fo.accumulate(fo.sgd(1.0), 4, loss=loss), ZERO)
    assert moved(run(2.0)(4.0)(None, flush=kind(True))) == expected
    before = bits((run.params, run.state.inner_opt_state))
    assert bits((run(None, flush=kind(True)).params, run.state.inner_opt_state)) == before
    run(None, flush=kind(False))(2.0, flush=kind(True))  # as under no_sync, both count
    assert moved(run) - expected == (1 if loss == "mean" else 2)


@pytest.mark.full
def test_a_bare_flush_on_each_path(on_each_path):
    run = on_each_path(fo.accumulate(fo.sgd(1.0), 4), ZERO)
    assert moved(run(2.0)(4.0)(None, flush=torch.tensor(True))) == 3


def test_a_window_in_a_window_gets_its_count_and_the_flush(on_each_path):
    run, n = on_each_path(fo.accumulate(fo.accumulate(fo.sgd(1.0), 3), 2), ZERO), torch.tensor
    for grad, count, flush in [(8.0, 1, False), (4.0, 2, False), (0.0, 5, True)]:
        run(grad, count=n(count), flush=n(flush))
    assert moved(run) == pytest.approx(2)


def test_a_schedule_moves_once_a_window(on_each_path):
    rate = fo.linear_schedule(0.1, 0.01, 1)
    run = on_each_path(fo.accumulate(fo.sgd(rate), 2), ZERO)
    assert [moved(run(1.0)) for _ in range(4)] == pytest.approx([0, 0.1, 0.1, 0.11])


def test_the_clip_sees_the_whole_window(eagerly):
    inner = fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(1.0))
    run = eagerly(fo.accumulate(inner, 2, loss="sum"), ZERO)([3.0, 0.0])([0.0, 4.0])
    assert_close(run.w, torch.tensor([-0.6, -0.8]))
    assert fo.tree.get(run.state, "grad_norm") == 5


class Flags(NamedTuple):
    odd: torch.Tensor
    steps: torch.Tensor


def test_state_that_is_not_float_keeps_its_dtype(on_each_path):
    own = fo.GradientTransformation(
        lambda params: Flags(torch.tensor(False), torch.tensor(0, dtype=torch.int16)),
        lambda updates, state, params: (updates, Flags(~state.odd, state.steps + 1)),
    )
    run = on_each_path(fo.accumulate(own, 2), ZERO)(1.0)(1.0)(1.0)
    expected = Flags(torch.tensor(True), torch.tensor(1, dtype=torch.int16))
    assert bits(run.state.inner_opt_state) == bits(expected)


@pytest.mark.parametrize("window", [fo.accumulate, fo.MultiSteps])
def test_a_leaf_steps_if_any_micro_step_gave_it_a_gradient(eagerly, window):
    params = {"early": torch.ones(1), "late": torch.ones(1), "never": torch.ones(1)}
    run = eagerly(window(fo.adamw(0.1, weight_decay=0.1), 2), params | {"id": torch.tensor([7])})
    run({"early": 1.0, "late": None, "never": None, "id": None})
    run({"early": None, "late": 1.0, "never": None, "id": None})
    assert [run.params[k].item() for k in params] == pytest.approx([0.89, 0.89, 1])
    assert_close(fo.tree.get(run.state, "mu")["early"], torch.tensor([0.05]))


def test_a_chain_as_long_as_the_list_of_leaves_is_not_taken_for_it():
    tx = fo.accumulate(fo.chain(fo.adam(0.1), fo.sgd(1.0, momentum=0.5)), 1)
    params, state = [torch.ones(1), torch.ones(1)], tx.init([torch.ones(1), torch.ones(1)])
    params, state = fo.step(tx, params, [torch.ones(1), torch.ones(1)], state)
    _, after = fo.step(tx, params, [None, torch.ones(1)], state)
    assert fo.tree.get(after, "count") == 2
    for field in ("mu", "trace"):
        old, new = fo.tree.get(state, field), fo.tree.get(after, field)
        assert new[0] == old[0] and new[1] != old[1]


def test_half_precision_gradients_are_added_in_float32(eagerly):
    run = eagerly(fo.accumulate(fo.sgd(1.0), 9, loss="sum"), ZERO.bfloat16())(256.0)(1.0)
    assert_close(run.state.acc_grads["w"], torch.full((2,), 257.0))


def test_the_accumulator_is_the_only_extra_buffer():
    state = fo.accumulate(fo.sgd(1.0), 2).init([torch.zeros(100)])
    assert [x.numel() for x in fo.state_dict(state).values() if x.numel() > 3] == [100]


def everything():
    inner = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1), fo.compensate_rounding())
    window = fo.accumulate(fo.apply_if_finite(inner), 3)
    return fo.dynamic_loss_scale(window, init_scale=2.0, growth_interval=1)


def micro_steps():
    for i in range(9):
        grads = {"w": torch.tensor([1.0, math.inf if i == 3 else -i]).bfloat16()}
        yield grads, {"count": torch.tensor(i % 4), "flush": torch.tensor(i == 4)}


@pytest.mark.slow
def test_one_compilation_serves_every_position_and_count():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    tx, params = everything(), {"w": torch.ones(2, dtype=torch.bfloat16)}
    step = torch.compile(fo.step, backend=backend, fullgraph=True)
    compiled = eager = params, tx.init(params)
    for grads, extra in micro_steps():
        compiled = step(tx, compiled[0], grads, compiled[1], **extra)
        eager = eager_step(tx, eager[0], grads, eager[1], **extra)
        assert_close(compiled, eager)
    assert len(graphs) == 1
    assert fo.tree.get(eager[1], "count") == 2


def test_no_step_reads_a_value_from_the_device():
    tx, params = everything(), {"w": torch.ones(2, dtype=torch.bfloat16, device="meta")}
    state = tx.init(params)
    for i, (grads, extra) in enumerate(micro_steps()):
        grads = {"w": None if i % 2 else grads["w"].to("meta")}
        extra |= {"count": extra["count"].to("meta"), "found_inf": torch.zeros(1, device="meta")}
        params, state = fo.step(tx, params, grads, state, **extra)
    assert params["w"].is_meta
    assert fo.tree.get(state, "gradient_step") == 3


def test_members_of_an_ensemble_keep_their_own_windows():
    tx, members = everything(), {"w": torch.ones(2, 2, dtype=torch.bfloat16)}
    together = members, torch.func.vmap(tx.init)(members)
    alone = [({"w": w}, tx.init({"w": w})) for w in members["w"]]
    calls = list(micro_steps())

    def step(params, state, call):
        return fo.step(tx, params, call[0], state, **call[1])

    for pair in zip(calls, reversed(calls)):
        together = torch.func.vmap(step)(*together, stacked(pair))
        alone = [step(*member, call) for member, call in zip(alone, pair)]
        assert_close(together, stacked(alone))


def stacked(trees):
    return fo.tree.map(lambda *leaves: torch.stack(leaves), *trees)


def test_a_window_can_be_differentiated():
    tx = fo.accumulate(fo.adam(0.1), 2)

    def final(w):
        params, state = [w], tx.init([w])
        for count in (1, 3, 2, 2):
            params, state = fo.step(tx, params, [params[0] ** count], state, count=count)
        return params[0]

    assert torch.autograd.gradcheck(final, torch.tensor([0.5, 2.0]).double().requires_grad_())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"every": 0}, "`every` is 0.*at least 1"),
        ({"every": 1.5}, "whole number"),
        ({"every": "4"}, "text"),
        ({"loss": "avg"}, "'mean', 'sum'"),
        ({"target": "max"}, "`target`"),
        ({"synced": "mean"}, "needs `group`"),
        ({"synced": True}, "`synced`"),
        ({"group": 2}, "process group"),
    ],
)
def test_bad_settings(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fo.accumulate(fo.sgd(1.0), **{"every": 2} | arguments)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"count": -1}, "at least 0"),
        ({"count": 2.5}, "whole number"),
        ({"count": math.nan}, "whole number"),
        ({"count": torch.ones(3)}, r"mask.sum\(\)"),
        ({"flush": 1}, "True or False"),
        ({"flush": torch.tensor(True, device="meta")}, "on the CPU"),
        ({"tokens": 3}, "'count', 'flush'"),
    ],
)
def test_bad_extras(eagerly, extra, words):
    with pytest.raises((TypeError, ValueError), match=words):
        eagerly(fo.accumulate(fo.sgd(1.0), 2), ZERO)(1.0, **extra)


def test_private_gradients_must_not_be_averaged():
    private = fo.chain(fo.privacy.add_noise(1.0, 1.0, 8), fo.sgd(1.0))
    for settings in ({}, {"loss": "sum", "target": "mean"}, {"target": "sum"}):
        with pytest.raises(ValueError, match="Pass loss='sum'"):
            fo.accumulate(private, 2, **settings)
    with pytest.raises(ValueError, match="Pass use_grad_mean=False"):
        fo.MultiSteps(private, 2)
