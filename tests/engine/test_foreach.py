"""The torch back end works in chunks."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import funcopt as fo
from funcopt._engine.backends.foreach import launch, source
from tests.support.engine import clipped_adamw, follow, tree
from tests.support.kernels import follow_a_random_formula

SHAPES = dict(enumerate([(37, 11), (3,), (2, 2), (5, 4, 9), (), (200,), (7,), (2, 151)]))
SHAPES |= {8: (3, 2), 9: (), 10: (1, 2), 11: (2, 1, 3), 12: (1, 1, 3)}
CHAINS = {
    "adamw": clipped_adamw,
    "lamb": lambda: fo.lamb(0.1),
    "noise": lambda: fo.noisy_sgd(0.1, key=1),
    "sums along axes": lambda: fo.adafactor(0.1, min_dim_size_to_factor=2),
    "maxima along axes": lambda: fo.sm3(0.1),
}


def as_for_accelerators(monkeypatch):
    function = source.function
    monkeypatch.setattr(source, "function", lambda *args: function(*args[:3], on_host=False))


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_chunks_may_cut_a_leaf_anywhere(monkeypatch, name, donate):
    monkeypatch.setattr(launch, "CPU_SIZES", (50, 8))

    def make(_=None):
        return tree(shapes=SHAPES)

    follow(CHAINS[name](), make(), make, donate=donate, backend="torch", steps=3)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("make", [fo.lamb, fo.lars, fo.novograd, fo.fromage])
def test_leaves_with_scalars_of_their_own_share_calls(monkeypatch, make, on_host):
    monkeypatch.setattr(launch, "CPU_SIZES", (50, 8))
    if not on_host:
        as_for_accelerators(monkeypatch)
    params, tx = tree(shapes=SHAPES), make(0.1)
    follow(tx, params, lambda _: tree(shapes=SHAPES), donate=True, backend="torch", steps=3)
    (fused := fo.fuse(tx, backend="torch"))(params, params, tx.init(params))
    assert ".unbind()" in fused.source()


def test_no_temporary_is_larger_than_a_chunk():
    sizes, names = [], set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            names.add(op.overloadpacket.__name__)
            if not op.is_view and not op._schema.is_mutable:
                sizes.append(
                    sum(x.numel() for x in (result if isinstance(result, list) else [result]))
                )
            return result

    limit, tx = launch.CPU_SIZES[0], clipped_adamw()
    params = [torch.ones(n) for n in (5 * limit + 1, *[limit // 3] * 5, *[1000] * 600)]
    grads, state = [p.clone() for p in params], tx.init(params)
    fused = fo.fuse(tx, donate=True, backend="torch")
    fused(params, grads, state)
    with Watch():
        fused(params, grads, state)
    assert limit // 2 < max(sizes) <= limit
    assert {"_foreach_lerp_", "_foreach_addcmul_"} <= names and "_local_scalar_dense" not in names


@pytest.mark.parametrize(("device", "width"), [("meta", 768), ("meta", 16), ("cpu", 16)])
def test_a_transformer_takes_fewer_calls_than_it_has_leaves(device, width):
    calls = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(op)
            return op(*args, **kwargs or {})

    block = [(3, 1), (1, 1), (4, 1), (1, 4), (3,), (4,), *[(1,)] * 6]
    shapes = [[n * width for n in x] for x in [(65, 1), (2, 1), (1,), (1,), *block * 12]]
    params, grads = ([torch.ones(x, device=device) for x in shapes] for _ in range(2))
    bound, *options = torch.tensor([1, 1e-3, 0.9, 0.99, 1e-8], dtype=torch.float64).to(device)
    tx = fo.chain(fo.clip_by_global_norm(bound), fo.adamw(*options))
    fused, state = fo.fuse(tx, donate=True, backend="torch"), tx.init(params)
    fused(params, grads, state)
    with Count():
        fused(params, grads, state)
    assert 0 < len(calls) < len(params) == 148


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-19, 0.1, 1e19, 1e30, torch.inf, torch.nan])
def test_a_norm_keeps_its_range_and_its_digits(size):
    tx, grads = fo.clip_by_global_norm(1.0), [torch.full((2**17 - 7,), size)]
    (norm,) = fo.fuse(tx, backend="torch")(grads, grads, tx.init(grads))[1]
    torch.testing.assert_close(norm, fo.global_norm(grads), rtol=4e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(24))
def test_random_formulas_in_the_code_for_accelerators(monkeypatch, seed):
    as_for_accelerators(monkeypatch)
    follow_a_random_formula("torch", seed)
