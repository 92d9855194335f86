"""CPU shards on a device's mesh, as under FSDP2's `CPUOffloadPolicy`, on two real ranks.

With `nccl`, they run beside the simulated accelerator, whose groups take no CPU tensors. With
`gloo`, the mesh's device is bare `meta`, so whatever strays there loses its values.
"""

import contextlib
import copy
import functools
import pickle
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.testing import assert_close

import funcopt as fo
from funcopt._base import pytrees
from funcopt._distributed import layout
from tests import registry
from tests.support import ranks
from tests.support.pure import eager_step
from tests.support.sharding import alone, spread, stepper
from tests.support.simulator import SYNC, UPLOAD, Accelerator
from tests.support.trees import CASES, OTHERS

pytestmark = pytest.mark.slow

ENTRIES = {entry.name: entry for entry in registry.entries("sharded")}
# Their own functions add up DTensors with torch's operations, which hand NCCL the CPU's shards.
MEASURING = ("snapshot", "monitor", "measure_with_ema")
COMMUNICATING = ("chain", "lamb", "adafactor:factored", "contrib.muon", "flatten", "scale_by_lbfgs")
each_backend = pytest.mark.parametrize("backend", ["gloo", "nccl"])


@functools.cache
def device_mesh():
    with mock.patch("torch.distributed.device_mesh._get_device_handle", lambda _: None):
        return DeviceMesh.from_group(dist.group.WORLD, "meta")


@contextlib.contextmanager
def machine(backend, *allowed):
    module = types.SimpleNamespace(device_count=lambda: 2)  # DTensor's cost model asks
    device_mesh(), ranks.mesh()
    with mock.patch.object(torch, "meta", module, create=True):
        if backend == "gloo":
            yield
        else:  # A result that comes back to the CPU is waited for.
            with Accelerator() as gpu, gpu.allowing(SYNC, *allowed):
                yield


def on_mesh(x, mesh):
    spec = DTensorSpec(mesh, x.placements, tensor_meta=x._spec.tensor_meta)
    return DTensor(x._local_tensor.detach(), spec, requires_grad=False)


def offloaded(x, placement=None):
    placement = placement or (Shard(-1 if x.ndim == 2 else 0) if x.ndim else Replicate())
    return on_mesh(spread(x, ranks.mesh(), placement), device_mesh())


def offload(tree):
    return fo.tree.map(offloaded, tree)


def gathered(tree):
    """The whole tensors, each of which must be on the CPU, shard and all."""
    leaves, spec = pytrees.flatten(tree)
    for x in leaves:
        assert not isinstance(x, torch.Tensor) or x.is_cpu
        if isinstance(x, DTensor):
            assert x._local_tensor.is_cpu and x.device_mesh.device_type == "meta"
            assert x.device_mesh == device_mesh() or layout.is_owned(x)
    with torch.utils._python_dispatch._disable_current_modes():
        leaves = [
            on_mesh(x, ranks.mesh()).full_tensor() if isinstance(x, DTensor) else x for x in leaves
        ]
    return pytrees.unflatten(spec, leaves)


def whole_loss(params):
    return registry.loss(fo.tree.map(layout.gather, params))


def follows(name, path, backend):
    entry, dtype = ENTRIES[name], torch.float64
    tx, plain = entry.make(), entry.params(dtype)
    plain_state, step = tx.init(plain), stepper(path, tx)
    with machine(
        backend, *[UPLOAD] * ("device" in entry.exempt or "obj_fn" in tx._extras())
    ):  # in a line search's backward
        params = offload(plain)
        gathered(state := tx.init(params))
        for i in range(min(entry.steps, 4)):
            grads = entry.grads(plain, i)
            extra, sharded = entry.extra(plain, grads, i), offload(grads)
            ours = {key: sharded if value is grads else value for key, value in extra.items()}
            ours |= {"value_fn": whole_loss} if "value_fn" in extra else {}
            params, state = step(params, sharded, state, **ours)
            with alone():
                plain, plain_state = eager_step(tx, plain, grads, plain_state, **extra)
        for key, x in gathered(params).items():
            bound = entry.tolerance(dtype) * plain[key].abs().max()
            assert_close(x, plain[key], rtol=0, atol=bound)
        loaded = fo.load_state_dict(tx.init(params), fo.state_dict(state))
        expected = fo.state_dict(gathered(state))
        assert_close(fo.state_dict(gathered(loaded)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.full
@ranks.on(2)
def test_every_state_starts_with_its_shards():
    with machine("gloo"):
        for entry in ENTRIES.values():
            tx, plain = entry.make(), entry.params()
            found, expected = gathered(tx.init(offload(plain))), tx.init(plain)
            assert_close(fo.state_dict(found), fo.state_dict(expected), equal_nan=True)


def backend_for(entry):
    return "gloo" if entry.name in MEASURING else "nccl"


@pytest.mark.parametrize("entry", registry.tiered(ENTRIES.values(), *COMMUNICATING))
def test_eager(entry):
    ranks.run(2, follows, entry.name, "step", backend_for(entry))


@pytest.mark.parametrize(
    "entry", registry.tiered(registry.entries("sharded", "fuse"), *COMMUNICATING[:4])
)
def test_fused(entry):
    ranks.run(2, follows, entry.name, "torch", backend_for(entry))


def partly_follows(name, path, parity):
    entry, dtype = ENTRIES[name], torch.float64
    tx, plain = entry.make(), entry.params(dtype)
    plain_state, step = tx.init(plain), stepper(path, tx)

    def placed(tree):
        leaves = enumerate(offload(tree).items())
        return {key: x.to("meta") if i % 2 == parity else x for i, (key, x) in leaves}

    with machine("nccl", UPLOAD):
        state = tx.init(params := placed(plain))
        homes = [x.device for x in pytrees.leaves((params, state))]
        for i in range(2):
            grads = entry.grads(plain, i)
            params, state = step(params, placed(grads), state)
            plain, plain_state = eager_step(tx, plain, grads, plain_state)
        assert [x.device for x in pytrees.leaves((params, state))] == homes
        for key, x in gathered(fo.tree.map(torch.Tensor.cpu, params)).items():
            assert_close(
                x, plain[key], rtol=0, atol=entry.tolerance(dtype) * plain[key].abs().max()
            )


PARTLY = [e for e in ENTRIES.values() if e.extras is None and e.name not in MEASURING]


@pytest.mark.parametrize(("path", "parity"), [("step", 0), ("torch", 1)])
@pytest.mark.parametrize("entry", registry.tiered(PARTLY, "chain", "sm3"))
def test_a_model_that_is_partly_offloaded(entry, path, parity):
    ranks.run(2, partly_follows, entry.name, path, parity)


@pytest.mark.parametrize("path", ["step", "fuse"])
def test_groups_that_take_cpu_tensors_get_them(path):
    ranks.run(2, follows, "chain", path, "gloo")


@pytest.mark.full
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
@ranks.on(2)
def test_a_compiled_step(compiler):
    tx, plain = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1)), [torch.randn(5, 3)]
    step, plain_state = stepper("compile", tx, compiler), tx.init(plain)
    with machine("gloo"), torch._dynamo.config.patch(error_on_recompile=True):
        state = tx.init(params := offload(plain))
        for grads in [torch.randn(5, 3)], [torch.randn(5, 3)]:
            params, state = step(params, offload(grads), state)
            plain, plain_state = eager_step(tx, plain, grads, plain_state)
    assert_close(gathered((params, state)), (plain, plain_state))


@ranks.on(2)
def test_a_compiled_collective_is_on_the_device_that_its_group_needs():
    """The graph is only read, since the simulator cannot run it."""
    devices = []

    def read(graph, _):
        reductions = [node for node in graph.graph.nodes if "all_reduce" in str(node.target)]
        devices.extend(node.meta["example_value"].device.type for node in reductions)
        return lambda *_: (torch.zeros(()),)

    with machine("gloo"), mock.patch.object(dist, "get_backend_config", lambda _: "meta:nccl"):
        torch.compiler.reset()
        torch.compile(fo.global_norm, fullgraph=True, backend=read)(offload([torch.ones(4)]))
    assert devices == ["meta"]


@pytest.mark.full
@pytest.mark.parametrize("name", [*COMMUNICATING, "noisy_sgd"])
def test_compiled(name):
    ranks.run(2, follows, name, "compile", "gloo")


@each_backend
@ranks.on(2)
def test_gradients_that_are_placed_otherwise(backend):
    tx, w = fo.sgd(1.0), torch.randn(4, 3)
    partial = DTensor.from_local(w / 2, ranks.mesh(), [Partial()])
    with machine(backend):
        params = [offloaded(w * 0, Shard(0))]
        for grad in (on_mesh(partial, device_mesh()), offloaded(w), offloaded(w, Replicate())):
            assert_close(gathered(fo.step(tx, params, [grad], tx.init(params))[0]), [-w])


@each_backend
@ranks.on(2)
def test_plain_cpu_tensors_cross_a_group(backend):
    world, own = dist.group.WORLD, torch.full((2, 2), 1.5 + dist.get_rank() / 2)
    with machine(backend):
        assert fo.global_norm([own], sharded_over=world) == 5
        tx = fo.accumulate(fo.sgd(1.0), 1, loss="sum", group=world)
        assert_close(tx.update([own], tx.init([own]))[0], [torch.full((2, 2), -3.5)])


@each_backend
@ranks.on(2)
def test_tree_functions(backend):
    x, y = [{"w": torch.randn(5, 3), "b": torch.randn(1), "s": torch.randn(())} for _ in range(2)]
    drawn = {"sampler": lambda t, x, y: t.random_like(3, x, lambda _, s, d: torch.ones(s, dtype=d))}
    with machine(backend):
        for name, case in (CASES | OTHERS | drawn).items():
            found = gathered(case(fo.tree, offload(x), offload(y)))
            assert_close({name: found}, {name: case(fo.tree, x, y)})


@each_backend
@ranks.on(2)
def test_private_noise(backend):
    tx, sums = fo.privacy.add_noise(1.0, 1.0, 4, group=dist.group.WORLD), [torch.randn(5, 3)]
    with machine(backend):
        gathered(state := tx.init(offload(sums)))
        assert_close(gathered(tx.update(offload(sums), state)[0]), tx.update(sums, state)[0])


@each_backend
@ranks.on(2)
def test_loading_whole_tensors_and_other_placements(backend):
    tx, plain = fo.adamw(0.1), {"w": torch.randn(5, 3)}
    state = fo.step(tx, plain, plain, tx.init(plain))[1]
    with machine(backend):
        rows = fo.load_state_dict(
            tx.init({"w": offloaded(plain["w"], Shard(0))}), fo.state_dict(state)
        )
        for like in (offload(plain), plain):
            loaded = fo.load_state_dict(tx.init(like), fo.state_dict(rows))
            assert_close(fo.state_dict(gathered(loaded)), fo.state_dict(state))


@ranks.on(2)
def test_a_distributed_checkpoint(tmp_path):
    tx, plain = fo.adamw(0.1), {"w": torch.randn(5, 3)}
    with machine("gloo"):
        params = offload(plain)
        state = fo.step(tx, params, params, tx.init(params))[1]
        dcp.save(fo.state_dict(state), checkpoint_id=tmp_path)
        loaded = fo.load_distributed_checkpoint(tx.init(params), tmp_path)
        assert_close(fo.state_dict(gathered(loaded)), fo.state_dict(gathered(state)))


def train(optimizer, place, steps):
    params = optimizer.param_groups[0]["params"]
    for i in steps:
        for p in params:
            p.grad = place(torch.randn(p.shape, generator=torch.Generator().manual_seed(i)))
        optimizer.step()
        optimizer.zero_grad()
    return [p.detach() for p in params]


@pytest.mark.parametrize("fused", [False, True])
@each_backend
@ranks.on(2)
def test_an_optimizer_steps_saves_and_pickles(backend, fused):
    tx, w = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.1)), torch.randn(5, 3)
    plain = fo.Optimizer({"w": torch.nn.Parameter(w.clone())}, tx, fused=False)
    expected = train(plain, torch.clone, range(4))
    with machine(backend):
        params = {"w": torch.nn.Parameter(offloaded(w))}
        train(first := fo.Optimizer(params, tx, fused=fused), offloaded, range(2))
        second = fo.Optimizer(copy.deepcopy(params), tx, fused=fused)
        second.load_state_dict(first.state_dict())
        for optimizer in (second, copy.deepcopy(first), pickle.loads(pickle.dumps(first)), first):
            gathered(optimizer.chain_state)
            assert_close(gathered(train(optimizer, offloaded, range(2, 4))), expected)


@pytest.mark.parametrize(
    ("name", "path", "backend"),
    [
        ("adamw", "step", "gloo"),
        ("flatten", "step", "nccl"),
        pytest.param("sgd", "compile", "gloo", marks=pytest.mark.full),
    ],
)
@ranks.on(2)
def test_derivatives_through_steps(name, path, backend):
    # A compiled backward pass wants a gradient for each DTensor result, so that step has no state.
    tx = fo.sgd(0.1) if path == "compile" else ENTRIES[name].make()
    w = torch.randn(5, 3, dtype=torch.float64)

    def slopes(step, place):
        params = [start := place(w).requires_grad_()]
        state = tx.init(params)
        for _ in range(2):
            params, state = step(params, [params[0] * params[0]], state)
        twice = name == "adamw"  # in torch 2.11, `redistribute` has no second derivative
        (slope,) = torch.autograd.grad(params, start, place(w.cos()), create_graph=twice)
        return [slope, *(torch.autograd.grad(slope, start, place(w.sin())) if twice else ())]

    expected = slopes(stepper("step", tx), torch.clone)
    with machine(backend, UPLOAD):
        assert_close(gathered(slopes(stepper(path, tx), offloaded)), expected)
