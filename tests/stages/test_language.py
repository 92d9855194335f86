"""The built-in stages are written in the language that users have. This lists all else they use."""

import ast
import fnmatch
import importlib
import inspect
from pathlib import Path

import pytest

import funcopt as fo
from funcopt import _stages

ROOT = Path(_stages.__file__).parent
FILES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*.py"))
PUBLIC = {id(getattr(module, name)) for module in (fo, fo.tree) for name in module.__all__}

# The reason, the files that may, and what they may use.
EXCEPTIONS = [
    (
        "Checks of arguments and of a state, for errors that name the leaf.",
        "*",
        "_base.checks.* tree._validate.* _core.protocol.check_stage",
    ),
    (
        "Plain torch arithmetic and optree's flattening. They know nothing of traces or shards.",
        "*",
        "_base.numerics.* _base.pytrees.*",
    ),
    (
        "Which products a device has, which torch tells in part through a private call.",
        "orthogonal.py",
        "_base.compat.hardware.narrow_products",
    ),
    (
        "Derivatives need float32's range, and torch.func hides `requires_grad`.",
        "orthogonal.py",
        "_base.compat.transforms.is_differentiated",
    ),
    ("Printing and pickling as the call that made the stage.", "*", "_core.recipes.*"),
    (
        "A user's schedule is not promised to be pure, so it is called at every step.",
        "*",
        "schedules._base.*",
    ),
    (
        "The stages inside see how the weights are rounded, and their counts seed a rounding.",
        "wrappers/flatten.py wrappers/lookahead.py",
        "_core.narrow.seen_as _base.descriptions.leaves_of_kind",
    ),
    (
        "A narrow carry is rounded as a rule's 16-bit slots are.",
        "rounding.py",
        "_core.narrow.phase",
    ),
    (
        "States of earlier releases lack a field, and still load.",
        "refreshes.py rounding.py",
        "_base.descriptions.Added _base.descriptions.Owed _base.descriptions.last_optional",
    ),
    (
        "On a window's idle step, the carry needs no pass over memory.",
        "rounding.py",
        "tree._leafwise.is_no_update",
    ),
    (
        "The released history has a new first axis, which shifts a DTensor's placements.",
        "lbfgs.py",
        "_distributed.stacks.* _base.descriptions.Stacked",
    ),
    (
        "A stage that runs others passes on a guard's flags, the extras and its stages' reports, "
        "as `chain` does, and shows its stages to the check of their order.",
        "wrappers/*",
        "_core.wrapper.* _core.protocol.* _core.combine.Partition "
        "_core.skipping.* _core.reports.* _core.properties.* _base.descriptions.fields_of "
        "_base.descriptions.Skips _base.descriptions.positions",
    ),
    (
        "These call a user's function or loss on real tensors, as a plain stage would.",
        "wrappers/* linesearch/line.py",
        "tree._leafwise.callback tree._leafwise.tracer _core.protocol.* _distributed.layout.* "
        "_base.compat.under_torch_func _core.own_counts.callback",
    ),
    (
        "A window adds up the ranks' gradients and counts, and a checkpoint their parts.",
        "wrappers/accumulate.py wrappers/loss_scale.py wrappers/multi_steps.py",
        "_distributed.groups.* _distributed.overlaps.* _distributed.flat_shards.* "
        "tree._norms.across "
        "_base.compat.is_compiling _base.descriptions.Summed _base.descriptions.Tally",
    ),
    (
        "Packing is the engine's work, and reaches into every stage that it wraps.",
        "wrappers/compact.py",
        "_core.codes.* _core.lazy_fills.* tree._dither.numbers _base.descriptions.field_of "
        "_base.compat.optim.never_compiled _checkpoint.packed.by_slot "
        "_core.ownership.only_exact",
    ),
    (
        "A stage that reads its own rank's batch averages that over `group`.",
        "polyak.py momo.py plateau.py linesearch/* wrappers/sophia.py wrappers/sam.py "
        "wrappers/conditional.py",
        "_core.replicas.* _distributed.groups.LEFT_OUT _distributed.groups.checked_group",
    ),
    (
        "A Hessian's product is placed as its leaf is, or refused where torch would lose it.",
        "wrappers/sophia.py",
        "tree._leafwise.placed_like _base.compat.drops_curvature",
    ),
    (
        "Where the host can read a flag, as `cond` does, leaves that differ in it part ways.",
        "refreshes.py wrappers/window.py",
        "tree._leafwise.decide tree._cond.select_leaves",
    ),
    (
        "It tells whoever takes a step which stages can work on some rows, and tries the others.",
        "wrappers/sparse.py",
        "_core.sparse.* _core.gathered.Fix _core.window_rows.* _base.rows.* _core.combine.*",
    ),
    (
        "A trial watches what a stage does with some rows.",
        "wrappers/row_trial.py",
        "_base.compat.engine.Interceptor",
    ),
    ("All leaves' norms share one collective.", "wrappers/norms.py", "tree._norms.Spread"),
    ("A checkpoint names the parts of the vector.", "wrappers/flatten.py", "_checkpoint.vectors.*"),
]


def private_names(file):
    """What a file uses of funcopt, apart from public names and the other stages."""
    nodes = list(ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8"))))
    plain = [alias.name for x in nodes if isinstance(x, ast.Import) for alias in x.names]
    assert not [name for name in plain if name.startswith("funcopt")]
    for node in [x for x in nodes if isinstance(x, ast.ImportFrom)]:
        assert node.level == 0
        if node.module.partition(".")[0] != "funcopt" or node.module.startswith("funcopt._stages"):
            continue
        for alias in node.names:
            path = f"{node.module}.{alias.name}".removeprefix("funcopt.")
            value = getattr(importlib.import_module(node.module), alias.name)
            if not inspect.ismodule(value):
                yield from [path] * (id(value) not in PUBLIC)
                continue
            for x in nodes:
                is_use = isinstance(x, ast.Attribute) and isinstance(x.value, ast.Name)
                if is_use and x.value.id == (alias.asname or alias.name):
                    yield from [f"{path}.{x.attr}"] * (id(getattr(value, x.attr)) not in PUBLIC)


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


@pytest.mark.parametrize("file", FILES)
def test_a_stage_imports_only_what_a_user_can(file):
    allowed = " ".join(names for _, files, names in EXCEPTIONS if matches(file, files))
    assert {name for name in private_names(file) if not matches(name, allowed)} == set()


def test_every_exception_is_needed():
    for reason, files, names in EXCEPTIONS:
        used = {name for file in FILES if matches(file, files) for name in private_names(file)}
        for pattern in names.split():
            assert any(matches(name, pattern) for name in used), (reason, pattern)


@pytest.mark.parametrize("file", [name for name in FILES if "/" not in name])
def test_a_stage_is_a_rule_or_a_stage_and_overrides_nothing_private(file):
    module = importlib.import_module(f"funcopt._stages.{file.removesuffix('.py')}")
    for node in ast.parse(inspect.getsource(module)).body:
        cls = getattr(module, node.name) if isinstance(node, ast.ClassDef) else object
        if issubclass(cls, fo.GradientTransformation):
            base = fo.Rule if issubclass(cls, fo.Rule) else fo.Stage
            own = [x.name for x in node.body if isinstance(x, ast.FunctionDef)]
            assert issubclass(cls, base)
            assert not [name for name in own if name.startswith("_") and hasattr(base, name)]
