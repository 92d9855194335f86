"""Small inputs with known answers, on each front end where they have a meaning."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.testing import assert_close

import funcopt as fo
from tests.checkpoints.released_2 import program as released
from tests.support import optimizers
from tests.support.front_ends import (
    FRONTS,
    build,
    draw,
    from_stage,
    give,
    key_of,
    run,
    weights,
)
from tests.support.models import assert_same_weights
from tests.support.released import FILES
from tests.support.users_stages import RowAdam

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is disabled"
)

EACH_FRONT = pytest.mark.parametrize("front", FRONTS)
WITH_A_STAGE = pytest.mark.parametrize("front", FRONTS[1:])
EAGER_AND_TRACED = pytest.mark.parametrize(
    "how", [{}, {"backend": "torch"}], ids=["eager", "traced"]
)
REFUSAL = (ValueError, TypeError, RuntimeError)
SMALL, LARGE = {"a": (4, 3), "b": (3,)}, {"a": (32, 128), "b": (3,)}
C = fo.contrib


def zeros(names="ab", dtype=torch.float64):
    return nn.ParameterDict({k: nn.Parameter(torch.zeros(1, dtype=dtype)) for k in names})


def step_on(model, optimizer, **grads):
    """How far each parameter goes."""
    before = {name: p.item() for name, p in model.items()}
    for name, p in model.items():
        p.grad = torch.full_like(p, grads[name]) if name in grads else None
    optimizer.step()
    return [p.item() - before[name] for name, p in model.items()]


def apart(model):
    return [{"params": [pair]} for pair in model.named_parameters()]


def distance(ours, theirs):
    return ((ours.double() - theirs).norm() / theirs.double().norm()).item()


# Each parameter counts its own steps.


@EACH_FRONT
@pytest.mark.parametrize("early", [0, 3], ids=["starts", "comes back"])
@pytest.mark.full(front="class")
@pytest.mark.full(front="factory", early=0)
@pytest.mark.full(front="chain", early=3)
def test_a_parameter_after_a_thousand_steps(front, early):
    ends = []
    for each in (front, "torch"):
        optimizer = build(each, model := weights(SMALL), lr=1.0, backend="torch")
        run(model, optimizer, range(early))
        give(model, 0, without="b")
        for _ in range(1000):
            optimizer.step()
        run(model, optimizer, range(5))
        ends.append(model)
    assert_same_weights(*ends, 1e-9)


def around(wrap, factory=fo.adam):
    return lambda learning_rate: wrap(factory(learning_rate))


def given(factory, **arguments):
    return lambda learning_rate: factory(learning_rate, **arguments)


CORRECTED = {
    **{
        name: getattr(fo, name) for name in ("adam", "adamw", "nadam", "amsgrad", "adamax", "radam")
    },
    **{name: getattr(fo, name) for name in ("adabelief", "yogi", "lamb", "adan", "novograd")},
    **{name: getattr(C, name) for name in ("muon", "normuon", "ademamix", "adopt", "acprop")},
    "simplified_ademamix": C.simplified_ademamix,
    "adafactor": given(fo.adafactor, min_dim_size_to_factor=2, momentum=0.9),
    "rmsprop": given(fo.rmsprop, bias_correction=True, centered=True),
    "soap": given(C.soap, precondition_every=1),
    "shampoo": given(C.shampoo, precondition_every=1, matrix_eps=1e-2),
    "galore": given(C.galore, rank=2, update_proj_gap=1),
    "ema": lambda lr: fo.chain(fo.ema(0.9), fo.sgd(lr)),
    "two counts": lambda lr: fo.chain(fo.scale_by_adam(), fo.ema(0.9), fo.sgd(lr)),
    "a user's rule": lambda lr: fo.chain(RowAdam(), fo.sgd(lr)),
    "apply_if_finite": around(fo.apply_if_finite),
    "dynamic_loss_scale": around(partial(fo.dynamic_loss_scale, init_scale=1.0)),
    "accumulate": around(partial(fo.accumulate, every=2)),
    "a guarded window": around(lambda tx: fo.apply_if_finite(fo.accumulate(tx, 2))),
    "MultiSteps": around(lambda tx: fo.MultiSteps(tx, 2)),
    "cautious": around(C.cautious),
    "masked": around(partial(fo.masked, mask=lambda tree: fo.tree.map(torch.is_tensor, tree))),
    "partition": lambda lr: fo.partition(
        {1: fo.adam(lr), 2: fo.adamax(lr)}, lambda tree: fo.tree.map(torch.Tensor.dim, tree)
    ),
}
TRACED = ("adam", "adafactor", "muon", "a user's rule", "apply_if_finite", "accumulate")
# The steps at which each has a gradient. No window of two is cut.
STEPS = {
    "always": range(14),
    "late": range(6, 14),
    "paused": [0, 1, 8, 9, 12, 13],
    "steady": range(14),
    "later": range(10, 14),
}
SHAPES = dict(zip(STEPS, [(3, 3)] * 3 + [(3,)] * 2))


def take_turns(model, optimizer, steps=range(14), freeze=False):
    for step in steps:
        absent = [name for name in model if step not in STEPS[name]]
        for name in model if freeze else ():
            model[name].requires_grad_(name not in absent)
        run(model, optimizer, [step], absent)


def alone(tx, name, steps, shapes=SHAPES):
    """Where the pure step takes a parameter that has a state to itself."""
    params = {name: weights(shapes)[name].detach()}
    state = tx.init(params)
    for step in steps:
        params, state = fo.step(tx, params, {name: draw(shapes[name], name, "grad", step)}, state)
    return params[name]


def check_own_counts(front, rule, freeze=False, **how):
    model, factory = weights(SHAPES), CORRECTED[rule]
    for name in ("late", "later") if freeze else ():
        model[name].requires_grad_(False)
    take_turns(model, from_stage(front, model, factory, 0.1, **how), freeze=freeze)
    expected = {name: alone(factory(0.1), name, steps) for name, steps in STEPS.items()}
    assert_close(dict(model.state_dict()), expected, rtol=1e-7, atol=1e-7)


def mostly_full(cases, usual):
    return [pytest.param(x, marks=[pytest.mark.full] * (x not in usual)) for x in cases]


@WITH_A_STAGE
@pytest.mark.parametrize(
    "rule", mostly_full(CORRECTED, (*TRACED, "adopt", "soap", "ademamix", "partition"))
)
@pytest.mark.parametrize("freeze", [False, True], ids=["no gradient", "frozen"])
@pytest.mark.full(front="factory", freeze=False)
@pytest.mark.full(front="chain", freeze=True)
def test_a_late_or_paused_parameter_steps_as_it_would_alone(front, rule, freeze):
    check_own_counts(front, rule, freeze)


@WITH_A_STAGE
@pytest.mark.parametrize("rule", mostly_full(CORRECTED, ("adam", "a user's rule", "accumulate")))
@pytest.mark.full(front="factory")
def test_own_counts_in_a_traced_step(front, rule):
    check_own_counts(front, rule, backend="torch")


@pytest.mark.full
@pytest.mark.parametrize("rule", TRACED)
def test_own_counts_in_kernels(rule):
    check_own_counts("chain", rule, backend="auto")


def test_own_counts_in_muon_adamw():
    ends = []
    for idle in (0, 10):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))).double()
        optimizer = fo.optim.MuonAdamW(model, 0.1, backend="torch")
        for step in range(-idle, 3):
            for name, p in (model if step >= 0 else model[:1]).named_parameters():
                p.grad = draw(p.shape, name, step)
            optimizer.step()
        ends.append(model[1:])
    assert_same_weights(*ends)


@WITH_A_STAGE
def test_own_counts_in_compact_state(front):
    shapes, compact = dict.fromkeys(STEPS, (4, 64)), partial(fo.compact, min_size=8)
    model, start = weights(shapes), weights(shapes)
    take_turns(model, from_stage(front, model, around(compact), 0.1))
    for name, steps in STEPS.items():
        expected = alone(fo.adam(0.1), name, steps, shapes)
        assert distance(model[name] - start[name], expected - start[name]) < 0.03


@WITH_A_STAGE
@EAGER_AND_TRACED
@pytest.mark.parametrize("guard", ["around", "before"])
@pytest.mark.full(front="factory", guard="around")
@pytest.mark.full(front="chain", guard="before")
def test_a_skipped_step_counts_for_no_parameter(front, how, guard):
    model, bad = weights(SHAPES), (3, 6, 9)
    if guard == "around":
        optimizer = from_stage(front, model, around(fo.apply_if_finite), 0.1, **how)
    else:
        before = fo.apply_if_finite(fo.identity())
        optimizer = from_stage(front, model, fo.adam, 0.1, before=before, **how)
    for step in range(14):
        give(model, step, [name for name in model if step not in STEPS[name]])
        model["always"].grad *= torch.nan if step in bad else 1
        optimizer.step()
    for name, steps in STEPS.items():
        assert_close(
            model[name].data, alone(fo.adam(0.1), name, [x for x in steps if x not in bad])
        )


@WITH_A_STAGE
@EAGER_AND_TRACED
def test_a_gradient_anywhere_in_a_window_counts_once(front, how):
    model, theirs = weights(SMALL), weights(SMALL)
    window = around(partial(fo.accumulate, every=2, loss="sum"))
    optimizer, oracle = from_stage(front, model, window, 0.1, **how), build("torch", theirs, lr=0.1)
    oracle.param_groups[0]["weight_decay"] = 0.0
    for number, has in enumerate([(0, 0), (0, 0), (1, 0), (0, 0), (0, 1), (1, 1), (1, 0)]):
        for has_b in has:
            run(model, optimizer, [number], without="" if has_b else "b")
        give(theirs, number, without="" if any(has) else "b")
        theirs["a"].grad *= 2
        theirs["b"].grad = theirs["b"].grad * sum(has) if any(has) else None
        oracle.step()
    assert_same_weights(model, theirs)


SCHEDULED = {
    "the rate": lambda schedule: fo.adam(schedule),
    "the decay": lambda schedule: fo.adamw(0.1, weight_decay=schedule),
    "adafactor's rate": lambda schedule: fo.adafactor(schedule),
    "muon's rate": lambda schedule: C.muon(schedule),
    "ademamix's alpha": lambda schedule: C.ademamix(0.1, b3=0.9, alpha=schedule),
}


@pytest.mark.parametrize("place", ["chain", "the same group", "another group", "an added group"])
@pytest.mark.parametrize("rule", mostly_full(SCHEDULED, ("the rate", "ademamix's alpha")))
def test_a_late_parameter_joins_a_schedule_where_it_stands(rule, place):
    def factory(lr=1.0, start=0):
        return SCHEDULED[rule](lambda count: 0.5 / (1.0 + count.double() + start))

    model = weights({name: SHAPES[name] for name in ("always", "late")})
    first, second = apart(model)
    params = {"another group": [first, second], "an added group": [first]}.get(place, model)
    optimizer = fo.Optimizer(params, factory() if place == "chain" else factory, fused=False)
    take_turns(model, optimizer, range(6))
    if place == "an added group":
        optimizer.add_param_group(second)
    take_turns(model, optimizer, range(6, 14))
    for name in model:
        expected = alone(factory(start=STEPS[name][0]), name, STEPS[name])
        assert_close(model[name].data, expected, rtol=1e-6, atol=1e-6)


@WITH_A_STAGE
@pytest.mark.parametrize("change", ["none", "a copy", "a flat dict", "a field"])
def test_chain_state_shows_the_runs_count_and_takes_it_back(front, change):
    model = weights(SHAPES)
    optimizer = from_stage(front, model, fo.adam, 0.1)
    take_turns(model, optimizer, range(9))
    state, pure = optimizer.chain_state, fo.adam(0.1).init(dict(model.named_parameters()))
    assert_close(fo.tree.get(state, "count"), torch.tensor(9, dtype=torch.int32))
    assert fo.state_dict(state).keys() == fo.state_dict(pure).keys()
    optimizer.chain_state = {
        "none": lambda: state,
        "a copy": lambda: copy.deepcopy(state),
        "a flat dict": lambda: fo.load_state_dict(state, fo.state_dict(state)),
        "a field": lambda: fo.tree.set(state, mu=copy.deepcopy(fo.tree.get(state, "mu"))),
    }[change]()
    take_turns(model, optimizer, range(9, 14))
    for name, steps in STEPS.items():
        assert_close(model[name].data, alone(fo.adam(0.1), name, steps))


@WITH_A_STAGE
@pytest.mark.parametrize("rule", ["adam", "muon", "two counts", "accumulate", "partition"])
@pytest.mark.full(rule="muon")
@pytest.mark.full(rule="partition")
def test_own_counts_are_saved(front, rule):
    model, make = weights(SHAPES), partial(from_stage, front, factory=CORRECTED[rule], lr=0.1)
    take_turns(model, optimizer := make(model), range(9))
    saved, optimizer = optimizers.reloaded(optimizer), make(model)
    optimizer.load_state_dict(saved)
    take_turns(model, optimizer, range(9, 14))
    for name, steps in STEPS.items():
        assert_close(model[name].data, alone(CORRECTED[rule](0.1), name, steps))


@WITH_A_STAGE
def test_a_released_checkpoint_gives_its_count_to_every_parameter(front):
    """It replaces the counts that the optimizer had, which differ."""
    name, ends = f"{front}-adamw", []
    for used in (False, True):
        model, optimizer = each = released.Run.of(name, seed=1)
        for _ in range(5 * used):
            model[1].weight.grad = torch.ones_like(model[1].weight)
            optimizer.step()
        saved = torch.load(io.BytesIO(FILES[f"released_2/runs/{name}/state_dicts.pt"]))
        for part, state in zip(each, saved, strict=True):
            part.load_state_dict(state)
        ends.append(each.finish()["end"])
    expected = torch.load(io.BytesIO(FILES[f"released_2/runs/{name}/expected.pt"]))["end"]
    for end in ends:
        paths = [path for path in expected if path.startswith("/params")]
        assert_close([end[x] for x in paths], [expected[x] for x in paths])


@EACH_FRONT
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.full(steps=0)
def test_a_checkpoint_with_a_frozen_layer_loads_with_none_frozen(front, flat, steps, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    optimizer = build(front, model := weights(SMALL))
    run(model, optimizer, range(max(steps, front == "class")))  # torch's have no state before
    model["a"].requires_grad_(False)
    run(model, optimizer, range(3))
    optimizers.save(model, optimizer, tmp_path, options)
    resumed = build(front, other := weights(SMALL, seed=1))
    optimizers.load(other, resumed, tmp_path, options)
    for each in ((model.requires_grad_(), optimizer), (other, resumed)):
        run(*each, range(3))
    assert_same_weights(other, model, 0)


def test_a_count_is_found_whichever_layer_was_frozen_from_the_start(tmp_path):
    tx, model = fo.sgd(fo.linear_schedule(1.0, 0.0, 4)), zeros()
    model["a"].requires_grad_(False)
    step_on(model, optimizer := fo.Optimizer(model, tx, fused=False), b=1)
    optimizers.save(model, optimizer, tmp_path)
    optimizers.load(model := zeros(), optimizer := fo.Optimizer(model, tx, fused=False), tmp_path)
    assert step_on(model, optimizer, a=1, b=1) == [-0.75, -0.75]


@pytest.mark.parametrize("at_first", [False, True])
def test_a_copy_has_the_same_groups_whatever_has_been_frozen_since(at_first):
    model = weights(SHAPES)
    model["late"].requires_grad_(at_first)
    optimizer = from_stage("chain", model, C.muon, 0.1, {"adam_learning_rate": 0.01})
    model["late"].requires_grad_(not at_first)
    other, copied = pickle.loads(pickle.dumps((model, optimizer)))
    for each in ((model, optimizer), (other, copied)):
        run(*each, range(2))
    assert_same_weights(other, model, 0)


# What looks at all the gradients decides for all the parameters.


def in_groups(front, model, factory, lr, **settings):
    return from_stage(front, apart(model) if front == "factory" else model, factory, lr, **settings)


@WITH_A_STAGE
@EAGER_AND_TRACED
@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.full(warm=0)
def test_a_guard_in_before_stops_every_group(front, how, warm):
    guard, ends = fo.apply_if_finite(fo.clip_by_global_norm(1.0)), []
    for skips in (1, 0):
        optimizer = in_groups(front, model := weights(SMALL), fo.adamw, 1e-2, before=guard, **how)
        run(model, optimizer, range(warm))
        if skips:
            held = copy.deepcopy(model)
            give(model, 0)
            model["b"].grad[0] = torch.nan
            optimizer.step()
            assert_same_weights(model, held, 0)
        run(model, optimizer, range(2))
        assert fo.tree.get(optimizer.chain_state, "total_notfinite") == skips
        ends.append(model)
    assert_same_weights(*ends, 0)


@WITH_A_STAGE
@EAGER_AND_TRACED
def test_a_loss_scale_in_before_unscales_and_skips_for_every_group(front, how):
    before, model = fo.dynamic_loss_scale(fo.identity(), init_scale=8.0), zeros()
    optimizer = in_groups(front, model, given(fo.sgd, momentum=0.5), 1.0, before=before, **how)
    assert step_on(model, optimizer, a=8, b=16) == [-1, -2]
    assert step_on(model, optimizer, a=8, b=torch.inf) == [0, 0]
    assert fo.tree.get(optimizer.chain_state, "loss_scale") == 4
    assert step_on(model, optimizer, a=4, b=4) == [-1.5, -2]


@EAGER_AND_TRACED
def test_a_factorys_norm_is_over_parameters_that_started_apart(how):
    def clipped(lr):
        return fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(lr, momentum=0.0))

    optimizer = from_stage("factory", model := zeros(), clipped, 1.0, **how)
    step_on(model, optimizer, a=30)
    assert step_on(model, optimizer, a=30, b=40) == pytest.approx([-0.6, -0.8])


# What goes round a stage, and the gradients from which it makes (3, 4). The noise is 0.
UNFINISHED = {
    "a window": (partial(fo.accumulate, every=2), [(6, 0), (0, 8)]),
    "MultiSteps": (lambda tx: fo.MultiSteps(tx, 2), [(6, 0), (0, 8)]),
    "a loss scale": (partial(fo.dynamic_loss_scale, init_scale=8.0), [(24, 32)]),
    "privacy noise": (partial(fo.chain, fo.privacy.add_noise(1e3, 0.0, 8, key=0)), [(24, 32)]),
}


@WITH_A_STAGE
@pytest.mark.parametrize("stage", UNFINISHED)
@pytest.mark.parametrize("clip", ["max_grad_norm", "assigned", "before", "with the stage before"])
def test_a_clip_acts_on_the_finished_gradient_or_is_refused(front, stage, clip):
    (wrap, grads), model = UNFINISHED[stage], zeros()
    settings = {
        "max_grad_norm": {"max_grad_norm": 1.0},
        "assigned": {},
        "before": {"before": fo.clip_by_global_norm(1.0)},
        "with the stage before": {"max_grad_norm": 1.0, "before": wrap(fo.identity())},
    }[clip]
    factory = fo.sgd if len(settings) == 2 else around(wrap, fo.sgd)
    try:
        optimizer = from_stage(front, model, factory, 1.0, **settings)
        if clip == "assigned":
            optimizer.max_grad_norm = 1.0
        for a, b in grads:
            step_on(model, optimizer, a=a, b=b)
        expected = [-0.6, -0.8]
    except REFUSAL as error:
        assert any(word in str(error) for word in ("clip", "max_grad_norm", "`before`"))
        expected = [0, 0]
    assert [p.item() for p in model.values()] == pytest.approx(expected, rel=1e-5)


@WITH_A_STAGE
def test_a_window_in_before_holds_every_group_or_is_refused(front):
    model, before = zeros(), fo.accumulate(fo.identity(), 2)
    try:
        optimizer = in_groups(front, model, given(fo.sgd, momentum=0.5), 1.0, before=before)
    except REFUSAL as error:
        assert "accumulate" in str(error)
        return
    assert [step_on(model, optimizer, a=1, b=1)[1] for _ in range(4)] == [0, -1, 0, -1.5]


# A GradScaler's skips.


def scaled_step(scaler, model, optimizer, grad):
    for p in model.values():
        p.grad = scaler.scale(torch.full_like(p, grad))
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad()


@pytest.mark.slow
@EACH_FRONT
def test_accelerate_learns_of_a_skipped_step(front):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)
    model, scaler = zeros(dtype=torch.float32), torch.amp.GradScaler("cpu")
    optimizer = AcceleratedOptimizer(build(front, model), scaler=scaler)
    for grad in (1.0, torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(grad * (model["a"] + model["b"])).backward()
        optimizer.step()
        assert optimizer.step_was_skipped == (grad == torch.inf)


@pytest.mark.parametrize("bound", [None, 100.0])
@pytest.mark.parametrize("then", ["nothing", "resume", "torch resumes", "copy", "add a group"])
def test_a_buffer_that_never_stepped_starts_as_the_gradient(bound, then):
    options = {"lr": 1.0, "momentum": 0.9, "dampening": 0.9}
    make = partial(fo.optim.SGD, **options, max_grad_norm=bound, backend="torch")
    optimizer = make((model := zeros("a")).parameters())
    scaled_step(torch.amp.GradScaler("cpu"), model, optimizer, torch.inf)
    if then == "copy":
        model, optimizer = copy.deepcopy((model, optimizer))
    elif then == "add a group":
        optimizer.add_param_group({"params": zeros("b").parameters()})
    elif then != "nothing":
        saved = optimizers.reloaded(optimizer)
        optimizer = (make if then == "resume" else torch.optim.SGD)(model.parameters())
        optimizer.load_state_dict(saved)
    assert step_on(model, optimizer, a=1) == [-1]
    assert step_on(model, optimizer, a=1) == pytest.approx([-1])


# A setting that is assigned acts, or is refused.


@WITH_A_STAGE
@pytest.mark.parametrize(
    ("factory", "key", "value", "meant"),
    [
        (C.muon, "momentum", 0.5, {"beta": 0.5}),
        (C.muon, "betas", (0.5, 0.6), {"adam_b1": 0.5, "adam_b2": 0.6}),
        (C.muon, "ns_steps", 1, {"ns_steps": 1}),
        (fo.lion, "betas", (0.1, 0.2), {"b1": 0.1, "b2": 0.2}),
        (fo.sgd, "momentum", 0.5, {"momentum": 0.5}),
        (fo.adam, "weight_decay", 0.5, None),
        (fo.adam, "maximize", True, None),
        (fo.adam, "amsgrad", True, None),
        (fo.adamw, "b1", 0.5, {"b1": 0.5}),
        (fo.adamw, "learning_rate", 0.5, None),
        (fo.adamw, "max_grad_norm", 1e-9, None),
        (fo.adamw, "state_bits", 8, None),
    ],
    ids=lambda x: getattr(x, "__name__", x if isinstance(x, str) else ""),
)
def test_a_groups_setting(front, factory, key, value, meant):
    optimizer = from_stage(front, model := weights(SMALL), factory, 0.1)
    try:
        optimizer.param_groups[0][key] = value
        run(model, optimizer, range(3))
    except REFUSAL as error:
        assert key in str(error)
        assert_same_weights(model, weights(SMALL), 0)
    else:
        assert meant is not None, "It was taken, though it has no meaning here."
        for name, p in model.items():
            assert_close(p.data, alone(factory(0.1, **meant), name, range(3), SMALL))


class Net(nn.Sequential):
    """A model whose first matrix is hidden and large enough to pack, with a dict's `items`."""

    def __init__(self, dtype=torch.float32):
        torch.manual_seed(0)
        super().__init__(nn.Linear(128, 32, dtype=dtype), nn.Linear(32, 2, dtype=dtype))

    def items(self):
        return self.named_parameters()


def any_of_ours(front, model, lr=0.05, **settings):
    if front == "MuonAdamW":
        return fo.optim.MuonAdamW(model, lr, backend="torch", **settings)
    return build(front, model, lr=lr, **settings)


ALL_FOUR = pytest.mark.parametrize("front", [*FRONTS, "MuonAdamW"])


@ALL_FOUR
@pytest.mark.parametrize("first", [None, 5.0])
@pytest.mark.full(first=5.0)
def test_max_grad_norm_is_the_clip_of_torch_and_may_be_assigned(front, first):
    model, other = Net(torch.float64), Net(torch.float64)
    optimizer, plain = any_of_ours(front, model, max_grad_norm=first), any_of_ours(front, other)
    for step, bound in enumerate([first, 1e-3, None, torch.tensor(20.0), 1e3]):
        if step:
            optimizer.max_grad_norm = bound
        run(model, optimizer, [step])
        give(other, step)
        if bound is not None:
            assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(other.parameters(), bound))
        plain.step()
    assert_same_weights(model, other, 1e-9)


@ALL_FOUR
@pytest.mark.parametrize("bad", [0, -1.0, torch.nan, "1"])
def test_a_bad_max_grad_norm_is_refused(front, bad):
    with pytest.raises(REFUSAL, match="max_grad_norm"):
        any_of_ours(front, Net(), max_grad_norm=bad)
    optimizer = any_of_ours(front, model := Net())
    with pytest.raises(REFUSAL, match="max_grad_norm"):
        optimizer.max_grad_norm = bad
        run(model, optimizer, [0])
    assert_same_weights(model, Net(), 0)


@ALL_FOUR
@pytest.mark.parametrize(
    ("name", "value"), [("state_bits", 8), ("rounding", "compensated"), ("in_backward", True)]
)
def test_an_assigned_attribute(front, name, value):
    model, other = Net(torch.bfloat16), Net(torch.bfloat16)
    optimizer, built = any_of_ours(front, model), any_of_ours(front, other, **{name: value})
    try:
        setattr(optimizer, name, value)
    except (*REFUSAL, AttributeError) as error:
        assert name in str(error)
        return
    for net, each in ((model, optimizer), (other, built)) * 3:
        each.zero_grad()
        net(torch.ones(128, dtype=torch.bfloat16)).sum().backward()
        each.step()
    assert (model[0].weight.grad is None) == (other[0].weight.grad is None)
    assert_same_weights(model, other, 0)


# State in few bits, and weights in 16.


@ALL_FOUR
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.full(bits=4)
def test_state_bits(front, bits):
    model, exact, start = Net(), Net(), Net()[0].weight
    optimizer, plain = any_of_ours(front, model, state_bits=bits), any_of_ours(front, exact)
    for each in ((model, optimizer), (exact, plain)):
        run(*each, range(4))
    sizes = [fo.tree.nbytes(x.state[m[0].weight]) for m, x in ((model, optimizer), (exact, plain))]
    assert sizes[0] / sizes[1] == pytest.approx(bits / 32, abs=0.015)
    assert distance(model[0].weight - start, exact[0].weight - start) < {8: 0.03, 4: 0.3}[bits]

    resumed = any_of_ours(front, other := copy.deepcopy(model), state_bits=bits)
    resumed.load_state_dict(optimizers.reloaded(optimizer))
    for each in ((model, optimizer), (other, resumed)):
        run(*each, range(4, 6))
    assert_same_weights(other, model, 0)


def creep(model, optimizer, steps=20):
    """The mean move of the first matrix from 1, in steps that bfloat16 alone would drop."""
    nn.init.ones_(model[0].weight)
    for _ in range(steps):
        for p in model.parameters():
            p.grad = torch.ones_like(p)
        optimizer.step()
    return model[0].weight.double().mean().item() - 1


@ALL_FOUR
@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "compensated"])
@pytest.mark.parametrize("cast", [False, True], ids=["from the start", "cast in mid-run"])
@pytest.mark.full(rounding="nearest")
@pytest.mark.full(rounding="stochastic", cast=True)
@pytest.mark.full(rounding="compensated", cast=False)
def test_rounding(front, rounding, cast):
    moves = []
    for dtype in (torch.bfloat16, torch.float32):
        model = Net(torch.float32 if cast else dtype)
        optimizer = any_of_ours(front, model, 1e-3, rounding=rounding)
        creep(model, optimizer, 2)
        moves.append(creep(model.to(dtype), optimizer))
    ours, exact = moves
    assert exact < -0.002
    assert ours == (0 if rounding == "nearest" else pytest.approx(exact, abs=2**-8))  # a last place


def packed(front, model, where="state_bits"):
    if where == "state_bits":
        return build(front, model, state_bits=8)
    return from_stage(front, model, around(fo.compact, fo.adamw), 0.05)


COMPACT = pytest.mark.parametrize(
    ("front", "where"),
    [*((x, "state_bits") for x in FRONTS), *((x, "the stage") for x in FRONTS[1:])],
)


def first_moment(optimizer, p):
    entries = fo.expand(optimizer.state[p])
    key = key_of(entries, "exp_avg", "mu")
    return key, entries[key]


@COMPACT
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_compact_moments_outlast_a_cast(front, where, dtype):
    optimizer = packed(front, model := weights(LARGE, torch.float32), where)
    run(model, optimizer, range(4))
    before = first_moment(optimizer, model["a"])[1].clone()
    run(model.to(dtype), optimizer, [4])
    expected = 0.9 * before + 0.1 * draw(LARGE["a"], "a", "grad", 4)
    assert distance(first_moment(optimizer, model["a"])[1], expected) < 0.05


@COMPACT
@pytest.mark.parametrize("resumes", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.full(resumes=())
@pytest.mark.full(resumes=(0, 1))
def test_floats_replace_the_codes_once(front, where, resumes):
    optimizer = packed(front, model := weights(LARGE, torch.float32), where)
    run(model, optimizer, range(2))
    key, _ = first_moment(optimizer, model["a"])
    optimizer.state[model["a"]][key] = torch.full(LARGE["a"], 100.0)
    for step, expected in enumerate([90, 81]):
        if step in resumes:
            saved, optimizer = optimizers.reloaded(optimizer), packed(front, model, where)
            optimizer.load_state_dict(saved)
        run(model, optimizer, [step])
        assert first_moment(optimizer, model["a"])[1].mean() == pytest.approx(expected, rel=0.01)
        assert fo.tree.nbytes(optimizer.state[model["a"]]) < 2.2 * model["a"].numel()


@pytest.mark.parametrize("loads", [True, False], ids=["resumes", "starts"])
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.full(amsgrad=True)
def test_a_framework_that_zeroes_the_moments_before_it_loads(loads, amsgrad, tmp_path):
    """As torchtitan makes the state that a distributed checkpoint is read into."""

    def make(model):
        params = model.named_parameters()
        return fo.optim.AdamW(params, 0.05, amsgrad=amsgrad, state_bits=8, backend="torch")

    optimizer = make(model := weights(LARGE, torch.float32))
    resumed = make(other := weights(LARGE, torch.float32))
    for p in other.values():
        p.grad = torch.zeros_like(p)
    resumed.param_groups[0]["lr"] = 0.0
    resumed.step()
    resumed.zero_grad()
    resumed.param_groups[0]["lr"] = 0.05
    for p in other.values():
        for key in ("step", "exp_avg", "exp_avg_sq"):
            resumed.state[p][key].zero_()
    if loads:
        run(model, optimizer, range(3))
        optimizers.save(model, optimizer, tmp_path)
        optimizers.load(other, resumed, tmp_path)
    for each in ((model, optimizer), (other, resumed)):
        run(*each, range(3, 6))
    assert_same_weights(other, model, 0 if loads else 0.02)


# Bad checkpoints.


class Quantized(torch.Tensor):
    """Like torchao's 8-bit moments: it looks like floats, and can do little but be copied."""

    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    def __repr__(self):
        return "Quantized"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("_to_copy", "detach", "clone"):
            return cls(args[0])
        raise NotImplementedError(op)


def check_refused(make, spoil, match=None):
    optimizer, twin = make(model := weights(SMALL)), make(other := weights(SMALL))
    run(model, optimizer, range(1))
    saved = optimizers.reloaded(optimizer)
    run(model, optimizer, range(1, 3))
    saved["param_groups"][0]["lr"] = 0.9
    spoil(saved)
    with pytest.raises((ValueError, TypeError), match=match):
        optimizer.load_state_dict(saved)
    run(model, optimizer, range(3, 5))
    run(other, twin, range(5))
    assert_same_weights(model, other, 0)


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("RMSprop", {"momentum": 0.5}, "momentum_buffer"),
        ("RMSprop", {"centered": True}, "grad_avg"),
        ("Adam", {"amsgrad": True}, "max_exp_avg_sq"),
        ("AdamW", {}, "step"),
    ],
)
def test_a_checkpoint_that_lacks_an_entry(name, options, key):
    def make(model):
        return getattr(fo.optim, name)(model.parameters(), **options, backend="torch")

    check_refused(make, lambda saved: saved["state"][1].pop(key), key)


@EACH_FRONT
def test_a_checkpoint_of_another_librarys_quantized_moments(front):
    def spoil(saved):
        entries = saved["state"][0]
        entries |= {key: Quantized(x) for key, x in entries.items() if x.ndim}

    check_refused(partial(build, front), spoil)


@EACH_FRONT
@pytest.mark.parametrize("other", ["SGD", "RMSprop", "Adagrad"])
def test_a_checkpoint_of_another_optimizer(front, other):
    theirs = build(front, model := weights(SMALL), other)
    run(model, theirs, range(1))
    check_refused(partial(build, front), lambda saved: saved.update(theirs.state_dict()))


@EACH_FRONT
@pytest.mark.parametrize("lr", ["fast", None, [0.1, 0.2]], ids=str)
def test_a_checkpoint_whose_rate_is_no_number(front, lr):
    check_refused(partial(build, front), lambda saved: saved["param_groups"][0].update(lr=lr), "lr")


# Gradients in another dtype, and changes that need no new trace.


@EACH_FRONT
@pytest.mark.parametrize("bound", [None, 100.0])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_grad_dtype(front, bound, dtype, grad_dtype):
    model = zeros(dtype=dtype)
    model["a"].grad_dtype = grad_dtype
    optimizer = build(front, model, "SGD", 0.5, max_grad_norm=bound)
    (3 * model["a"] + model["b"]).backward()
    assert model["a"].grad.dtype == grad_dtype
    optimizer.step()
    assert (model["a"].item(), model["b"].item(), model["a"].dtype) == (-1.5, -0.5, dtype)


@ALL_FOUR
def test_a_new_max_grad_norm_needs_no_trace(front):
    settings = {} if front == "MuonAdamW" else {"backend": "torch"}
    optimizer = any_of_ours(front, model := Net(), max_grad_norm=1.0, **settings)
    run(model, optimizer, range(2))
    traces = optimizer.explain().splitlines()[-1]
    assert traces.startswith("Traced")
    for step in range(5):
        optimizer.max_grad_norm = 2.0 + step
        run(model, optimizer, [step])
        assert optimizer.explain().splitlines()[-1] == traces


@pytest.mark.parametrize("front", FRONTS[:2])
def test_groups_that_are_swapped_between_calls(front):
    """As DeepSpeed steps one group at a time."""
    ends = []
    for each in (front, "torch"):
        optimizer = build(each, apart(model := weights(SMALL)), backend="torch")
        groups, reports = optimizer.param_groups, []
        groups[1]["lr"] = 0.2
        for step in range(6):
            give(model, step)
            for group in groups:
                optimizer.param_groups = [group]
                optimizer.step()
                optimizer.param_groups = groups
                reports += [optimizer.explain()] if each == front else []
        assert reports[4:6] * 4 == reports[4:]
        ends.append(model)
    assert_same_weights(*ends)
