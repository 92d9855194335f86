"""What has optax's name has optax's arguments, in their order and with their defaults."""

import inspect
import operator
import re

import jax.numpy as jnp
import optax
import pytest
import torch

import funcopt as fo
from funcopt._distributed.groups import LEFT_OUT
from tests.registry import entries

NAMES = """
GradientTransformation GradientTransformationExtraArgs EmptyState LookaheadParams safe_increment
contrib.MuonDimensionNumbers adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan
amsgrad fromage lamb lars lbfgs lion nadam nadamw noisy_sgd novograd optimistic_adam_v2
optimistic_gradient_descent polyak_sgd radam rmsprop rprop sgd sign_sgd signum sm3 yogi
adaptive_grad_clip add_decayed_weights add_noise apply_every centralize clip clip_by_block_rms
clip_by_global_norm ema identity keep_params_nonnegative normalize_by_update_norm scale
scale_by_adadelta scale_by_adam scale_by_adamax scale_by_adan scale_by_amsgrad scale_by_belief
scale_by_distance_over_gradients scale_by_factored_rms scale_by_lbfgs scale_by_learning_rate
scale_by_lion scale_by_novograd scale_by_optimistic_gradient scale_by_param_block_norm
scale_by_param_block_rms scale_by_polyak scale_by_radam scale_by_rms scale_by_rprop scale_by_rss
scale_by_schedule scale_by_sign scale_by_sm3 scale_by_stddev scale_by_trust_ratio scale_by_yogi
set_to_zero trace zero_nans apply_if_finite chain conditionally_mask conditionally_transform flatten
freeze inject_hyperparams lookahead masked multi_transform MultiSteps named_chain partition
selective_transform skip_large_updates skip_not_finite stateless stateless_with_tree_map
with_extra_args_support measure_with_ema monitor snapshot constant_schedule cosine_decay_schedule
cosine_onecycle_schedule exponential_decay join_schedules linear_onecycle_schedule linear_schedule
piecewise_constant_schedule piecewise_interpolate_schedule polynomial_schedule sgdr_schedule
warmup_constant_schedule warmup_cosine_decay_schedule warmup_exponential_decay_schedule
apply_updates incremental_update periodic_update scale_by_backtracking_linesearch
scale_by_zoom_linesearch value_and_grad_from_state tree.add tree.add_scale tree.allclose
tree.batch_shape tree.bias_correction tree.cast tree.cast_like tree.clip tree.conj tree.div
tree.dtype tree.full_like tree.get tree.get_all_with_path tree.map_params tree.max tree.min tree.mul
tree.norm tree.ones_like tree.random_like tree.real tree.scale tree.set tree.size
tree.split_key_like tree.sub tree.sum tree.update_infinity_moment tree.update_moment
tree.update_moment_per_elem_norm tree.vdot tree.where tree.zeros_like contrib.muon
contrib.acprop contrib.scale_by_acprop contrib.cocob contrib.scale_by_cocob contrib.dadapt_adamw
contrib.dog contrib.dowg contrib.madgrad contrib.scale_by_madgrad contrib.momo contrib.momo_adam
bias_correction update_moment update_moment_per_elem_norm update_infinity_moment safe_norm
safe_root_mean_squares scale_gradient init_empty_state power_iteration matrix_inverse_pth_root
contrib.galore contrib.scale_by_galore contrib.GaLoreDimensionNumbers contrib.sam contrib.sophia
contrib.hutchinson_estimator_diag_hessian contrib.mechanize
contrib.normalize contrib.simplified_ademamix contrib.scale_by_simplified_ademamix
contrib.scale_by_muon contrib.ademamix contrib.adopt contrib.prodigy contrib.schedule_free
contrib.schedule_free_adamw contrib.schedule_free_sgd contrib.schedule_free_eval_params
contrib.reduce_on_plateau contrib.split_real_and_imaginary contrib.scale_by_ademamix
contrib.scale_by_adopt
""".split()  # noqa: SIM905

# Defaults that are objects of one library; other tests compare what they do.
OWN_DEFAULTS = (
    "clip_value_fn",
    "decay_rate_fn",
    "sampler",
    "linesearch",
    "precision",
    "hessian_diagonal_fn",
)
DEPARTURES = {
    ("contrib.GaLoreDimensionNumbers", "reduction_axis"): 1,
    ("contrib.GaLoreDimensionNumbers", "output_axis"): 0,
    ("contrib.MuonDimensionNumbers", "reduction_axis"): 1,
    ("contrib.MuonDimensionNumbers", "output_axis"): 0,
    ("contrib.sam", "batch_axis_name"): LEFT_OUT,  # None, said aloud, means this rank alone
    ("apply_if_finite", "max_consecutive_errors"): None,  # never gives up
    ("MultiSteps", "accumulator_dtype"): None,  # the leaf's, but at least float32
}
# These hold records, such as the last norm, that optax does not keep.
OWN_FIELDS = ("ClipByGlobalNormState", "ScaleByScheduleState")


def both(name):
    return [operator.attrgetter(name)(lib) for lib in (fo, optax)]


def plain(default):
    if isinstance(default, torch.dtype):
        return str(default).removeprefix("torch.")
    return "float32" if default is jnp.float32 else default


@pytest.mark.parametrize("name", NAMES)
def test_signature(name):
    ours, theirs = [inspect.signature(thing).parameters for thing in both(name)]
    shared = [key for key in ours if key in theirs or ours[key].kind != ours[key].KEYWORD_ONLY]
    assert shared == list(theirs)
    for key, parameter in ours.items():
        if key not in theirs:
            assert parameter.default is not parameter.empty, key
            continue
        assert parameter.kind == theirs[key].kind, key
        if key not in OWN_DEFAULTS:
            wanted = DEPARTURES.get((name, key), plain(theirs[key].default))
            assert plain(parameter.default) == wanted, key


def test_the_list_holds_every_function_that_both_libraries_have():
    for prefix in ("", "tree.", "contrib."):
        ours, theirs = both(prefix[:-1]) if prefix else (fo, optax)
        functions = {n for n in dir(ours) if inspect.isfunction(getattr(ours, n)) and n[0] != "_"}
        unlisted = {prefix + n for n in functions & set(dir(theirs))} - set(NAMES)
        assert unlisted <= {"global_norm"}


def test_the_other_namespaces_hold_the_same_functions():
    for name in NAMES:
        if name.startswith("tree."):
            assert getattr(fo.tree_utils, name.replace(".", "_")) is both(name)[0]
        elif name.endswith(("_schedule", "_schedules", "_decay")) and "scale_by" not in name:
            assert getattr(fo.schedules, name) is getattr(fo, name)


@pytest.mark.parametrize(
    "name", [n for n in dir(optax) if re.fullmatch(r"(?!OptState)[A-Z]\w+State", n)]
)
def test_state_classes(name):
    ours, theirs = both(name)
    if name == "InjectHyperparamsState":  # no inject_hyperparams of optax makes this one
        theirs = optax.InjectStatefulHyperparamsState
    assert name in OWN_FIELDS or ours._fields == theirs._fields


def test_every_optimizer_and_transform_is_in_the_registry():
    listed = {entry.name.partition(":")[0].removeprefix("contrib.") for entry in entries()}
    stages = {
        name.removeprefix("contrib.")
        for name in NAMES
        if inspect.signature(both(name)[0]).return_annotation is fo.GradientTransformation
    }
    assert stages - listed <= {"multi_transform"}
