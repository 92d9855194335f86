"""Each container that torch knows gives, on every path, what plain dicts give."""

import functools
import io
import pickle
import types
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

import optree
import pytest
import torch
import torch.utils._pytree as torch_trees
from torch.testing import assert_close

import funcopt as fo
from tests.registry import MECHANISMS, SHAPES, entries
from tests.support.paths import compiled
from tests.support.pure import eager_step


@dataclass
class Layer:
    weight: torch.Tensor
    bias: torch.Tensor


class Strict:
    """It takes only tensors."""

    def __init__(self, weight, bias):
        self.weight, self.bias = weight, bias
        if not all([isinstance(x, torch.Tensor) for x in (weight, bias)]):
            raise TypeError("Pass tensors.")


torch.export.register_dataclass(Layer, serialized_type_name="tests.Layer")
torch_trees.register_pytree_node(
    Strict,
    lambda x: ([x.weight, x.bias], None),
    lambda values, _: Strict(*values),
    flatten_with_keys_fn=lambda x: (
        [(torch_trees.GetAttrKey("weight"), x.weight), (torch_trees.GetAttrKey("bias"), x.bias)],
        None,
    ),
)


def tensordict(batch_size=(), **values):
    return pytest.importorskip("tensordict").TensorDict(values, batch_size=batch_size)


def model_output(**values):
    if not OUTPUT:

        @dataclass
        class Output(pytest.importorskip("transformers.utils").ModelOutput):
            weight: torch.Tensor | None = None
            bias: torch.Tensor | None = None

        OUTPUT.append(Output)
    return OUTPUT[0](**values)


OUTPUT = []
KINDS = {
    "dataclass": Layer,
    "strict": Strict,
    "tensordict": tensordict,
    "batched": lambda **values: tensordict((3,), **values),
    "output": model_output,
}
SLOW = ("batched", "output")
every_kind = pytest.mark.parametrize(
    "make",
    [pytest.param(x, id=k, marks=[pytest.mark.full] * (k in SLOW)) for k, x in KINDS.items()],
)


def sample(make, seed=0, width=4):
    rng = torch.Generator().manual_seed(seed)
    weight, bias = torch.randn(3, width, generator=rng), torch.randn(3, generator=rng)
    return {"layer": make(weight=weight, bias=bias)}


def named(tree):
    found = {}
    fo.tree.map_with_path(lambda path, x: found.update({path: x}), tree)
    return found


def chain():
    decay = fo.adamw(0.1, weight_decay=0.5, mask=~fo.match("layer.bias"))
    return fo.chain(
        fo.clip_by_global_norm(1.0), fo.masked(fo.trace(0.5), fo.match("*.bias")), decay
    )


def expected_after(tx, steps, width=4):
    params = sample(OrderedDict, 0, width)
    state = tx.init(params)
    for i in range(steps):
        params, state = eager_step(tx, params, sample(OrderedDict, i + 1, width), state)
    return params, state


WAYS = {
    "eager": lambda tx: functools.partial(eager_step, tx),
    "step": lambda tx: lambda *trees: fo.step(tx, *trees),
    "fuse": lambda tx: fo.fuse(tx, backend="torch"),
    "donated": lambda tx: fo.fuse(tx, donate=True, backend="torch"),
    "compile": lambda tx: compiled(lambda *trees: fo.step(tx, *trees), "eager"),
    "compile-donated": lambda tx: compiled(fo.fuse(tx, donate=True), "eager"),
}
QUICK, FULL = ("eager", "fuse", "donated"), pytest.mark.full


@pytest.mark.torch_version
@every_kind
@pytest.mark.parametrize("way", [x if x in QUICK else pytest.param(x, marks=FULL) for x in WAYS])
def test_a_step(make, way):
    width = 2048 if way == "step" else 4
    tx, params = chain(), sample(make, 0, width)
    step, state, first = WAYS[way](tx), tx.init(params), params
    structure = fo.tree.flatten(state)[1]
    for i in range(2):
        params, state = step(params, sample(make, i + 1, width), state)
    assert_close(named((params, state)), named(expected_after(tx, 2, width)))
    assert type(params["layer"]) is type(first["layer"])
    assert type(fo.tree.get(state, "mu")["layer"]) is type(first["layer"])
    assert "compile" in way or fo.tree.flatten(state)[1] == structure
    assert (named(params)["layer", "bias"] is named(first)["layer", "bias"]) == ("donated" in way)
    if way in ("fuse", "donated"):
        assert "fallback" not in step.explain()


@every_kind
@pytest.mark.parametrize("way", ["eager", "donated"])
def test_a_missing_gradient(make, way):
    tx, params, weight = fo.adam(0.1), sample(make), torch.ones(3, 4)
    before, state, step = fo.tree.map(torch.clone, named(params)), tx.init(params), WAYS[way](tx)
    for kind in [dict] if make is Strict else [dict, make]:
        params, state = step(params, {"layer": kind(weight=weight, bias=None)}, state)
        assert type(state[0].mu["layer"]) is type(params["layer"]) is type(sample(make)["layer"])
        assert_close(named(params)["layer", "bias"], before["layer", "bias"])
        moved = before["layer", "weight"] - 0.1 * state[0].count
        assert_close(named(params)["layer", "weight"], moved)


@dataclass
class Weights:
    bias: torch.Tensor
    gain: torch.Tensor
    kernel: torch.Tensor
    weight: torch.Tensor

    def values(self):
        return vars(self).values()

    def items(self):  # for the entries' own functions
        return vars(self).items()


torch.export.register_dataclass(Weights)


@pytest.mark.full
@pytest.mark.parametrize("make", [Weights, tensordict])
@pytest.mark.parametrize("entry", [x for x in entries() if x.shapes is SHAPES], ids=str)
def test_every_stage(entry, make):
    def run(make, way):
        tx, params = entry.make(), make(**entry.params())
        step, state = WAYS[way](tx), tx.init(params)
        for i in range(3):
            plain = {name: x for (name,), x in named(params).items()}
            grads = make(**entry.grads(plain, i))
            params, state = step(params, grads, state, **entry.extra(params, grads, i))
        return named((params, fo.load_state_dict(state, fo.state_dict(state))))[0, "weight"]

    way = "donated" if entry.name in MECHANISMS.values() else "eager"
    assert_close(run(make, way), run(dict, "eager"), rtol=1e-4, atol=1e-5)


def test_a_dataclass_keeps_none_in_its_field():
    tx, params = fo.adam(0.1), Layer(torch.ones(2), torch.ones(2))
    updates, state = tx.update(Layer(torch.ones(2), None), tx.init(params))
    assert type(updates) is Layer and updates.bias is None
    assert_close(state[0].mu.bias, torch.zeros(2))
    assert fo.step(tx, updates, updates, tx.init(updates))[0].bias is None


@pytest.mark.parametrize("make", [Layer, tensordict])
def test_a_mask_or_labels_in_the_container_or_beside_it(make):
    params, ones = sample(make), fo.tree.ones_like(sample(make))
    masks = [fo.tree.map(lambda x: x.ndim > 1, params), {"layer": {"bias": False, "weight": True}}]
    stages = [fo.masked(fo.scale(2.0), mask) for mask in masks]
    labels = fo.tree.map_with_path(lambda path, _: path[-1], params)
    stages.append(fo.partition({"weight": fo.scale(2.0), "bias": fo.identity()}, labels))
    for tx in stages:
        for step in (WAYS["eager"](tx), WAYS["fuse"](tx)):
            moved = named(fo.tree.sub(step(params, ones, tx.init(params))[0], params))
            assert_close(moved["layer", "weight"], torch.full((3, 4), 2.0))
            assert_close(moved["layer", "bias"], torch.ones(3))


def test_a_trace_knows_the_values_of_a_mask():
    params, mask = Layer(torch.ones(1), torch.ones(1)), Layer(True, False)

    state = fo.masked(fo.scale(2.0), mask).init(params)

    def moved(step):
        return [x.item() for x in fo.tree.leaves(step(params, params, state)[0])]

    step = WAYS["fuse"](fo.masked(fo.scale(2.0), mask))
    assert moved(step) == [3, 2]
    assert moved(WAYS["fuse"](fo.masked(fo.scale(2.0), Layer(False, True)))) == [2, 3]
    mask.bias = True
    assert moved(step) == [3, 3]


@pytest.mark.torch_version
@every_kind
def test_grad_and_vmap(make):
    if make is Strict:
        pytest.skip("torch's vmap fills a container with ints")

    def run(make):
        def loss(params, rate):
            tx = fo.chain(chain(), fo.scale(rate))
            grads = torch.func.grad(lambda p: fo.tree.norm(p, squared=True))(params)
            return fo.tree.norm(fo.step(tx, params, grads, tx.init(params))[0])

        slopes = torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0))
        tx, members = chain(), fo.tree.batch_shape(sample(make), (3,))
        state = torch.func.vmap(tx.init)(members)
        stepped = torch.func.vmap(lambda p, s: fo.step(tx, p, p, s))(members, state)
        return named((slopes(sample(make), torch.tensor([0.5, 2.0, 3.0])), stepped))

    assert_close(run(make), run(OrderedDict))


@every_kind
def test_scan_and_custom_root(make):
    def run(make):
        tx = chain()

        def body(carry, gain):
            return fo.step(tx, carry[0], fo.tree.scale(gain, carry[0]), carry[1]), carry[0]

        @fo.custom_root(lambda x, target: fo.tree.sub(fo.tree.scale(2.0, x), target))
        def halve(init, target):
            return fo.tree.scale(0.5, target)

        def loss(params):
            (last, _), each = fo.scan(body, (params, tx.init(params)), torch.arange(1.0, 5.0))
            return fo.tree.norm(halve(params, last)) + fo.tree.sum(each)

        return named(torch.func.grad(loss)(sample(make)))

    assert_close(run(make), run(OrderedDict))


@every_kind
def test_a_checkpoint_goes_by_names(make):
    tx = chain()
    state = expected_after(tx, 1)[1]
    saved = fo.state_dict(state)
    loaded = fo.load_state_dict(tx.init(sample(make)), saved)
    assert_close(named(loaded), named(state))
    assert type(fo.tree.get(loaded, "nu")["layer"]) is type(sample(make)["layer"])
    assert fo.state_dict(loaded).keys() == saved.keys()
    if make is not model_output:  # whose class is local
        assert_close(named(pickle.loads(pickle.dumps(loaded))), named(state))


@every_kind
def test_errors_name_the_leaf(make):
    tx, params = fo.sgd(0.1), sample(make)
    assert fo.tree.size(params) == 15
    with pytest.raises(ValueError, match=r"grads\['layer.weight'\] has shape \(3, 5\)"):
        fo.step(tx, params, sample(make, 0, 5), tx.init(params))
    with pytest.raises(ValueError, match=r"grads\['layer'\] does not match.*lacks 'bias'"):
        fo.step(tx, params, {"layer": {"weight": torch.ones(3, 4)}}, tx.init(params))
    with pytest.raises(ValueError, match="The paths are 'layer.weight', 'layer.bias'"):
        fo.match("gain")(params)


@pytest.mark.parametrize("make", [Layer, KINDS["batched"]], ids=["dataclass", "tensordict"])
def test_private_gradients(make):
    def run(make):
        def loss(params, batch):
            x, y = [named(tree) for tree in (params, batch)]
            return sum((x[key] * y[key]).sin().sum() for key in x)

        return named(fo.privacy.clipped_grad(loss, 0.5)(sample(make), sample(make, 1)))

    assert_close(run(make), run(dict))


def test_nested_tensordicts_in_another_order_and_with_text():
    a, b = torch.ones(2), torch.ones(3)
    params = tensordict(name="net", inner=tensordict(a=a, b=b))
    grads = tensordict(inner=tensordict(b=2 * b, a=a), name="net")
    tx = fo.sgd(0.5, momentum=0.9)
    for step in (WAYS["eager"](tx), WAYS["fuse"](tx)):
        new = step(params, grads, tx.init(params))[0]
        assert new["name"] == "net"
        assert_close(named(new), {("inner", "a"): a / 2, ("inner", "b"): 0 * b})


def test_a_type_counts_from_its_registration_and_optree_never_sees_it():
    class Pair:
        def __init__(self, *items):
            self.items = items

    tx, params = fo.sgd(0.5), Pair(torch.ones(2), deque([torch.ones(1)]))
    with pytest.raises(TypeError, match="params is a Pair.*register_pytree_node"):
        tx.init(params)
    torch_trees.register_pytree_node(Pair, lambda x: (x.items, None), lambda x, _: Pair(*x))
    new = WAYS["fuse"](tx)(params, params, tx.init(params))[0]
    assert_close(named(new), {(0,): torch.full((2,), 0.5), (1, 0): torch.full((1,), 0.5)})
    assert optree.tree_leaves(params) == [params]
    assert fo.tree.leaves([torch.Size([1, 2])]) == [torch.Size([1, 2])]


@dataclass
class Unregistered:
    weight: torch.Tensor


@pytest.mark.parametrize(
    ("node", "remedy"),
    [
        (Unregistered(torch.ones(2)), r"register_dataclass\(Unregistered\)"),
        (Unregistered(Unregistered(torch.ones(2))), r"register_dataclass\(Unregistered\)"),
        (torch.nn.Linear(2, 2), "named_parameters"),
        ({torch.ones(2)}, "Pass a list or a dict"),
        (types.SimpleNamespace(weight=torch.ones(2)), "register_pytree_node"),
        ({"weight": torch.ones(2)}.values(), "Pass a dict or a list"),
    ],
)
def test_what_is_no_tree(node, remedy):
    tree = {"net": [node]}
    names = "size", "nbytes", "norm", "leaves", "zeros_like", "dtype"
    calls = [getattr(fo.tree, name) for name in names]
    for call in (*calls, fo.adam(0.1).init, fo.global_norm, lambda x: fo.tree.cast(x, torch.half)):
        with pytest.raises(TypeError, match=rf"\['net.0'\] is a {type(node).__name__}.*{remedy}"):
            call(tree)
    assert fo.tree.map(id, tree, is_leaf=lambda x: x is node) == {"net": [id(node)]}


def test_size_counts_only_numbers():
    with pytest.raises(TypeError, match=r"tree\['name'\] is a str"):
        fo.tree.size({"name": "net"})


@pytest.mark.parametrize("is_leaf", [None, lambda x: x is None, lambda x: isinstance(x, list)])
def test_flattening_is_jaxs(is_leaf):
    jax = pytest.importorskip("jax")
    tree = {"b": (1, None, [2, 3]), "a": fo.TraceState({"z": 4, "y": ()})}
    (ours, treedef), (theirs, other) = [x.tree.flatten(tree, is_leaf) for x in (fo, jax)]
    assert ours == theirs == fo.tree.leaves(tree, is_leaf)
    numbers = range(len(ours))
    assert fo.tree.unflatten(treedef, numbers) == jax.tree.unflatten(other, numbers)
    with pytest.raises(ValueError, match=f"`leaves` has 9 entries, but the tree has {len(ours)}"):
        fo.tree.unflatten(treedef, range(9))
    with pytest.raises(TypeError, match="`treedef` is a list"):
        fo.tree.unflatten(ours, treedef)


def test_map_with_path():
    tree = {"b": [1, None, 2], "a": fo.TraceState(3)}
    found = fo.tree.map_with_path(lambda path, x, y: (*path, x + y), tree, tree)
    assert found == {"b": [("b", 0, 2), None, ("b", 2, 4)], "a": (("a", "trace", 6),)}


@pytest.mark.torch_version
def test_flattening_and_a_step_compile():
    tx = fo.masked(fo.trace(0.5), fo.match("*.bias"))

    def run(tree):
        tree = fo.step(tx, tree, tree, tx.init(tree))[0]
        leaves, treedef = fo.tree.flatten(tree)
        tree = fo.tree.unflatten(treedef, [x + len(leaves) for x in leaves])
        return fo.tree.map_with_path(lambda path, x: x * len(path[-1]), tree)

    tree = {"none": None, "layer": Layer(sample(tensordict)["layer"], torch.ones(2))}
    assert_close(named(compiled(run, "eager")(tree)), named(run(tree)))


class SmoothState(NamedTuple):
    mean: dict


class Smooth(fo.Rule):
    State = SmoothState

    def update_leaf(self, grad, param, shared, mean):
        return (mean + grad) / 2, (mean + grad) / 2


@pytest.mark.torch_version
def test_an_exported_step_saves_and_loads(caplog):
    tx = fo.chain(Smooth(), chain(), fo.flatten(fo.trace(0.5)))

    class Step(torch.nn.Module):
        def forward(self, params, grads, state):
            return fo.step(tx, params, grads, state)

    given = sample(Layer), sample(Layer, 1), tx.init(sample(Layer))
    torch.export.save(torch.export.export(Step(), given), file := io.BytesIO())
    file.seek(0)
    caplog.set_level("ERROR", "torch._export.serde.serialize")  # it unpickles the example inputs
    found = torch.export.load(file).module()(*given)
    assert_close(named(found), named(Step()(*given)))
    assert type(found[1][0]) is SmoothState


def test_every_state_has_its_own_name_for_export():
    for entry in entries():
        spec = torch_trees.tree_structure(entry.make().init(entry.params()))
        assert torch_trees.treespec_loads(torch_trees.treespec_dumps(spec)) == spec, entry
