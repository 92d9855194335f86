"""torch's own samples of its operators, as users' rules: fused equals eager, or a true refusal."""

import collections
import itertools
import random
import warnings

import optree
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import funcopt as fo
from funcopt._core import samples as engine_samples
from tests.support.engine import assert_same

pytestmark = pytest.mark.slow
PARTS = 16
RECAST = {torch.half, torch.bfloat16, torch.double, torch.chalf, torch.cdouble}  # as a rule's slots
# Their results are memory that nothing has written, or are no dense tensors.
UNDEFINED = ("empty", "new_empty", "resize_", "to_sparse", "sparse.", "jiterator")


class Sample(fo.Stage):
    """An operator on a sample's tensors, which are in the state, as its results will be."""

    def __init__(self, fn, treedef, leaves):
        self.fn, self.treedef, self.leaves = fn, treedef, leaves

    def results(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if x is torch.Tensor else x for x in self.leaves]
        first, args, kwargs = optree.tree_unflatten(self.treedef, leaves)
        results = optree.tree_leaves(self.fn(first, *args, **kwargs))
        return [torch.as_tensor(x) for x in results]

    def update(self, updates, state, params):
        return updates, (state[0], self.results(state[0]))


class SampleRule(fo.Rule):
    """The same as a rule, whose gradient is the first tensor. Its one slot holds all the others."""

    State = collections.namedtuple("State", ["given", "results"])

    def __init__(self, sample):
        self.sample = sample

    def init_slot(self, name, param):
        raise ValueError("The test makes the state.")

    def update_leaf(self, grad, param, shared, given, results):
        return grad, given, self.sample.results([grad, *given])


class Watch(TorchDispatchMode):
    """What an eager call does that `fuse` may refuse."""

    def __init__(self, inputs):
        super().__init__()
        self.inputs, self.before = inputs, [x.clone() for x in inputs]
        self.reads = self.trains = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.reads |= torch.Tag.data_dependent_output in op.tags
        self.trains |= "batch_norm" in str(op) and any(x is True for x in args)  # at any momentum
        return op(*args, **(kwargs or {}))

    def allows(self, error):
        if "reads a tensor's values" in str(error):
            return self.reads or "as a number" in str(error) or "its address" in str(error)
        changed = any(not torch.equal(*pair) for pair in zip(self.inputs, self.before))
        return "changes an input" in str(error) and (changed or self.trains)


def on_a_temporary(fn):
    def formula(first, *args, **kwargs):
        view = (temporary := first.clone())[...]
        fn(temporary, *args, **kwargs)
        return [temporary, view][: 1 + (temporary.numel() == first.numel())]  # `addbmm_` may resize

    return formula


def into_a_temporary(fn):
    def formula(*args, **kwargs):
        results = fn(*args, **kwargs)
        out = [x.new_empty(0) for x in optree.tree_leaves(results)]
        fn(*args, **kwargs, out=out[0] if isinstance(results, torch.Tensor) else out)
        return out

    return formula


def unseeded(fn):
    """The samples' wrappers seed the generator at each call. Here the test does, outside."""

    def formula(*args, **kwargs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "manual_seed", lambda _: None)
            patch.setattr(torch.testing._utils, "freeze_rng_state", warnings.catch_warnings)
            return fn(*args, **kwargs)

    return formula


def outcome(fn, sample, backend):
    leaves, treedef = optree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x.detach() for x in leaves if isinstance(x, torch.Tensor)]
    if any(x.layout != torch.strided for x in tensors):
        return "skipped"
    tensors = [x.resolve_conj().clone() for x in tensors]
    tx = Sample(fn, treedef, [torch.Tensor if isinstance(x, torch.Tensor) else x for x in leaves])
    try:
        torch.manual_seed(0)
        with Watch([x.clone() for x in tensors]) as watch:
            tx.results(watch.inputs)
        torch.manual_seed(0)
        expected = [tx.results([x.clone() for x in tensors]) for _ in range(2)]
    except (RuntimeError, TypeError, IndexError, AttributeError):
        return "skipped"  # torch has no such form of it
    blank = [x.new_zeros(x.shape) for x in expected[0]]
    params, state = [torch.zeros(1)], (tensors, blank)
    if (
        tensors
        and tensors[0].dtype == torch.float32
        and not {x.dtype for x in tensors + blank} & RECAST
    ):
        tx, params = SampleRule(tx), tensors[:1]
        state = tx.State([tensors[1:]], [blank])
    step = fo.fuse(tx, backend=backend)
    torch.manual_seed(0)
    try:
        found = [optree.tree_leaves(step(params, params, state)[1][1]) for _ in range(2)]
    except ValueError as error:
        if not watch.allows(error):
            raise
        return "refused"
    assert_same(found, expected, rtol=2e-4, atol=2e-4)
    return "as written" if "Runs as written" in step.explain() else "fused"


def check(pick, samples, backend="torch", device="cpu"):
    from torch.testing._internal.common_methods_invocations import op_db

    counts, failures = collections.Counter(), []
    for info in pick([x for x in op_db if not x.name.startswith(UNDEFINED)]):
        dtypes = [x for x in (torch.float32, torch.int64) if x in info.supported_dtypes(device)]
        forms = {"out of place": info.op}
        if info.inplace_variant:
            forms["in place"] = on_a_temporary(info.inplace_variant)
        if info.supports_out and "matrix_rank" not in info.name:  # torch skips `out` in any mode
            forms["out="] = into_a_temporary(info.op)
        given = list(itertools.islice(info.sample_inputs(device, dtypes[0]), 60)) if dtypes else []
        for sample in random.Random(info.full_name).sample(given, min(samples, len(given))):
            for form, fn in forms.items():
                try:
                    counts[outcome(unseeded(fn), sample, backend)] += 1
                except Exception as error:
                    failures.append(f"{info.full_name}, {form}: {error!r:.400}")
    print(dict(counts))
    assert not failures, "\n".join(failures)
    assert counts["fused"] > 3 * (counts["refused"] + counts["as written"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("backend", "size"), [("torch", 60), ("cpp", 6)])
def test_a_sample_of_the_operators(backend, size):
    check(lambda infos: random.Random(0).sample(infos, size), 1, backend)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_all_the_operators(part):
    check(lambda infos: infos[part::PARTS], 4)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(4))
def test_all_the_operators_as_if_they_were_large(part, monkeypatch):
    monkeypatch.setattr(engine_samples, "SMALL", 0)
    # In evaluation, this one's meta kernel gives its saved statistics other shapes than the CPU's.
    check(lambda infos: [x for x in infos[part::4] if "native_batch_norm" not in x.name], 2)


@pytest.mark.full
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_all_the_operators_on_a_gpu(part):
    # One returns a seed that nothing has written. The other reads its lengths on the host there.
    others = "_efficient_attention_forward", "ctc_loss"
    check(
        lambda infos: [x for x in infos[part::PARTS] if not x.name.endswith(others)],
        2,
        device="cuda",
    )
