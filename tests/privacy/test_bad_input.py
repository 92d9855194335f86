import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from funcopt.privacy import PoissonSampler, calibrate_noise, clipped_grad, epsilon
from tests.support.privacy import MODES, output_loss, trainable

W, X = {"w": torch.ones(2)}, torch.ones(3, 2)
MODEL = nn.Linear(2, 1)


def dot(params, x):
    return (params["w"] * x).sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *(
            (lambda bound=bound: clipped_grad(dot, bound), "`max_norm`")
            for bound in (0, -1, float("inf"), float("nan"), "1.0", None, torch.ones(2))
        ),
        (lambda: clipped_grad(None), "loss_fn.*Pass a function"),
        (lambda: clipped_grad(dot, mode="fast"), "mode.*one of.*ghost"),
        (lambda: clipped_grad(dot, microbatch_size=0), "microbatch_size.*at least 1"),
        (lambda: clipped_grad(dot, microbatch_size=2.5), "microbatch_size.*whole number"),
        (lambda: clipped_grad(dot)(W, {"x": X, "y": [X[:2]]}), "'x'. has 3 examples.*'y.0'. has 2"),
        (lambda: clipped_grad(dot)(W, {"x": X, "t": X[0, 0]}), "'t'.*no axis of examples"),
        (lambda: clipped_grad(dot)(W, {"x": X, "y": [0, 1, 2]}), "'y.0'.*not a tensor"),
        (lambda: clipped_grad(dot)(W, np.ones((3, 2))), "ndarray.*Stack"),
        (lambda: clipped_grad(dot)(W, []), "tensors of length 0"),
        (lambda: clipped_grad(dot)(W, X, torch.ones(3)), "mask.*one boolean"),
        (lambda: clipped_grad(dot)(W, X, torch.ones(2).bool()), "mask.*the 3 examples"),
        (lambda: clipped_grad(dot)(nn.Linear(2, 2), X), "named_parameters"),
        (lambda: clipped_grad(dot)({}, X), "no floating-point leaf"),
        (lambda: PoissonSampler(100, 32), "sample_rate.*expected batch size over"),
        (lambda: PoissonSampler(100, 0), "sample_rate"),
        (lambda: PoissonSampler(0, 0.1), "num_examples.*at least 1"),
        (lambda: PoissonSampler(100, 0.1, -1), "steps"),
        (lambda: PoissonSampler(100, 0.1, key="secret"), "`key` must be an int"),
        (lambda: epsilon(-1, 0.1, 10, 1e-5), "noise_multiplier.*at least 0"),
        (lambda: epsilon(1, 1.5, 10, 1e-5), "sample_rate"),
        (lambda: epsilon(1, 0.1, 1.5, 1e-5), "steps.*whole number"),
        (lambda: epsilon(1, 0.1, 10, 0), "delta.*such as 1e-5"),
        (lambda: epsilon(1, 0.1, 10, 1), "delta"),
        (lambda: epsilon(1, 0.1, 10, "1e-5"), "delta.*is the text"),
        (lambda: calibrate_noise(0, 0.1, 10, 1e-5), "target_epsilon.*above 0"),
        (lambda: calibrate_noise(1, 0.1, 0, 1e-5), "steps.*at least 1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda p, x: p["w"] * x, r"shape \(1, 2\).*\.sum\(\)"),
        (lambda p, x: (dot(p, x), x), "returned a tuple.*scalar"),
        (lambda p, x: dot(p, x).long(), "floating-point scalar"),
        (lambda p, x: MODEL(x).sum(), "does not depend on params.*functional_call"),
        (lambda p, x: F.linear(x, p["w"].repeat(3, 2)).sum(), "shapes cannot be multiplied"),
    ],
)
def test_bad_losses(mode, loss, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        clipped_grad(loss, mode=mode)(W, X)


@pytest.mark.parametrize("mode", MODES)
def test_an_id_past_the_table_cannot_reach_another_example(mode):
    grad_fn = clipped_grad(lambda w, ids: F.embedding(ids, w).sum(), mode=mode)
    with pytest.raises(IndexError, match="out of range"):
        grad_fn(torch.ones(4, 2), torch.tensor([4, 0]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (nn.BatchNorm1d(2), torch.ones(3, 2, 4), "BatchNorm in training mode.*GroupNorm"),
        (nn.BatchNorm1d(2, momentum=None), X, "BatchNorm"),
        (nn.BatchNorm1d(2, track_running_stats=False).eval(), torch.ones(3, 2, 4), "BatchNorm"),
        (
            nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
            torch.ones(3, 2, 4),
            "track_running_stats=False",
        ),
        (nn.Embedding(2, 2, max_norm=0.01), X.long(), "max_norm=None"),
    ],
)
def test_layers_that_leak_are_refused_and_left_unchanged(mode, layer, x, message):
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        clipped_grad(output_loss(layer), mode=mode)(trainable(layer), x)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_detached_loss_is_refused():
    with pytest.raises(ValueError, match="does not depend on params.*detach"):
        clipped_grad(lambda p, x: dot(p, x).detach())(W, X)


WRITES = {
    "method": lambda kept, x: kept.lerp_(x, 0.5),
    "through-data": lambda kept, x: kept.data.add_(x),
    "as-data": lambda kept, x: setattr(kept, "data", kept + x),
    "item": lambda kept, x: kept.__setitem__(0, x[0]),
    "out": lambda kept, x: torch.add(kept, x, out=kept),
}


@pytest.mark.parametrize("mode", ["auto", "loop"])
@pytest.mark.parametrize("name", WRITES)
def test_a_loss_that_stores_its_example_is_refused(mode, name):
    kept = torch.zeros(2)

    def loss(params, x):
        WRITES[name](kept, x[0])
        return dot(params, x - kept)

    with pytest.raises(ValueError, match=r"shape \(2,\) that the examples share"):
        clipped_grad(loss, mode=mode)(W, X)


def test_spectral_norm_is_taken_only_in_eval_mode():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
    grad_fn = clipped_grad(output_loss(layer))
    with pytest.raises(ValueError, match=r"spectral_norm.*\.eval\(\)"):
        grad_fn(trainable(layer), X)
    norms = grad_fn(trainable(layer.eval()), X)[1].norms
    assert_close(norms, norms[:1].expand(3))


def test_inference_mode_and_transforms_are_refused():
    grad_fn = clipped_grad(dot)
    for run in (torch.inference_mode()(grad_fn), torch.vmap(grad_fn, (None, 0))):
        with pytest.raises(RuntimeError, match="call it outside"):
            run(W, X)
