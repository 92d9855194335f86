"""Tensors and arrays, in whole trees."""

import subprocess
import sys
from collections import OrderedDict

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import funcopt as fo
from funcopt.interop import from_jax, to_jax

NARROW = "bfloat16 float16 float32 complex64 bool int8 uint8 int32 uint32 float8_e4m3fn".split()  # noqa: SIM905


def grid():
    return torch.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (2, 3)])
def test_each_dtype_and_shape_crosses_without_a_copy(name, shape):
    x = torch.randint(0, 5, shape).to(getattr(torch, name))
    array = to_jax(x)
    back = from_jax(array)
    assert (array.dtype.name, array.shape, back.dtype, back.shape) == (name, shape, x.dtype, shape)
    assert np.asarray(array).tolist() == back.tolist() == x.tolist()
    if x.numel():
        assert array.unsafe_buffer_pointer() == back.data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("view", "shared"),
    [
        (lambda x: x.permute(2, 0, 1), True),
        (lambda x: x[0].T, True),
        (lambda x: x[:1, :1], True),
        (lambda x: x[:1].transpose(1, 2), True),
        (lambda x: x.view(-1)[1:], False),
        (lambda x: x[..., ::2], False),
        (lambda x: x[:, 0], False),
        (lambda x: x[0, 0].expand(3, 4), False),
        (lambda x: torch.complex(x, x).conj(), False),
        (lambda x: torch.complex(x, x).conj().imag, False),
    ],
)
def test_any_layout_gives_right_values(view, shared):
    x = view(grid())
    array = to_jax(x)
    assert (array.unsafe_buffer_pointer() == x.data_ptr()) == shared
    assert jax.jit(lambda a: a + 1)(array).tolist() == (x + 1).tolist()
    assert torch.equal(from_jax(array), x)


def test_a_tree_keeps_its_types_order_and_other_leaves():
    weight = torch.nn.Parameter(torch.ones(2))
    tree = {"z": fo.TraceState([weight, weight * 2]), "a": OrderedDict(n=None, m=("text", 3))}
    arrays = to_jax(tree)
    assert list(arrays) == ["z", "a"]
    assert type(arrays["z"]) is fo.TraceState
    assert arrays["a"] == tree["a"] and type(arrays["a"]) is OrderedDict
    back = from_jax(arrays)
    assert [(x.tolist(), x.requires_grad) for x in back["z"].trace] == [
        ([1, 1], False),
        ([2, 2], False),
    ]


def test_jax_containers_keys_and_numpy_come_as_dicts_of_tensors():
    tree = flax.core.freeze({"key": jax.random.key(7), "half": np.ones(2, jnp.bfloat16)})
    back = from_jax([tree, np.array(2**40)])
    assert type(back[0]) is dict
    assert back[0]["key"].tolist() == [0, 7]
    assert back[0]["half"].dtype == torch.bfloat16
    assert back[1].item() == 2**40


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.complex128])
def test_nothing_is_narrowed_silently(dtype):
    tree = {"deep": [torch.tensor(2**40 + 1, dtype=dtype)]}
    with pytest.raises(TypeError, match=r"tree\['deep.0'\] is .*cut down.*jax_enable_x64"):
        to_jax(tree)
    with jax.enable_x64(True):
        assert to_jax(tree)["deep"][0].item() == 2**40 + 1


def test_a_shared_value_follows_a_write_and_a_copy_does_not():
    x, array = torch.zeros(2), jnp.zeros(2)
    shared, copied = to_jax(x), to_jax(x, copy=True)
    x.add_(1)
    assert (shared.tolist(), copied.tolist()) == ([1, 1], [0, 0])
    from_jax(array, copy=True).add_(1)
    assert array.tolist() == [0, 0]


def test_donation_in_jax_leaves_a_shared_tensor_alone():
    x, array = torch.zeros(64), jnp.zeros(64)
    view, bump = from_jax(array), jax.jit(lambda a: a + 1, donate_argnums=0)
    assert bump(to_jax(x)).sum() == bump(array).sum() == 64
    assert not x.any() and not view.any()


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.ones(1, device="meta"), "no memory"),
        (lambda: torch.nn.Linear(1, 1), "named_parameters"),
    ],
)
def test_to_jax_names_a_bad_leaf(leaf, message):
    with pytest.raises(TypeError, match=rf"tree\['w'\].*{message}"):
        to_jax({"w": leaf()})


def test_from_jax_names_a_bad_leaf():
    with pytest.raises(TypeError, match=r"tree\['w'\] is being traced.*to_optax"):
        jax.jit(from_jax)({"w": jnp.ones(1)})
    gone = jnp.ones(1)
    gone.delete()
    with pytest.raises(ValueError, match=r"tree\['w'\] was deleted"):
        from_jax({"w": gone})


@pytest.mark.slow
def test_without_jax_the_package_imports_and_says_what_to_install():
    code = """
import sys, funcopt.interop
assert callable(funcopt.interop.from_torch_optim)
assert not {"jax", "optax"} & set(sys.modules)
sys.modules["jax"] = None
funcopt.interop.to_optax
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "interop.to_optax needs JAX" in done.stderr and "funcopt[jax]" in done.stderr
