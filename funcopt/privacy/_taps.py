"""Layers that run once for the whole batch, and record their factors in the backward pass.

Each function here gets the `Batched` pass and one example's arguments. Where it does not apply it
returns `NotImplemented`, and the call is left to `vmap`, which is exact for any use of a leaf.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from funcopt._base.compat.privacy import is_batched, outside_vmap
from funcopt.privacy._factors import ExampleGradients

if TYPE_CHECKING:
    from funcopt.privacy._batched import Batched


class _Tap(torch.autograd.Function):
    """Passes `y` on, and shows `record` the layer's input and the gradient of its output.

    `anchor` puts the tap on the path of the backward pass even where `y` needs no gradient.
    `y` counts as changed in place, not viewed, so the model may go on to change it too.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, anchor: Tensor, x: Tensor, record: Callable) -> Tensor:
        ctx.mark_dirty(y)
        ctx.save_for_backward(x)
        ctx.record = record
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.record(*ctx.saved_tensors, gradient)
        return gradient, None, None, None


def is_tap(node: Any) -> bool:
    """Whether a node of the backward graph is a tap's."""
    return node.name() == "_TapBackward" and hasattr(node, "record")


def _bias(run: "Batched", bias: Any, size: int) -> tuple[Tensor | None, ExampleGradients | None]:
    """The bias to fold into a layer, with its gradients if it is a leaf."""
    if bias is None or bias.shape != (size,):
        return None, None
    if leaf := run.leaf(bias):
        return leaf.value, leaf.gradients
    return None if is_batched(bias) else bias, None


def linear(run: "Batched", input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _project(run, input, weight, bias, transposed=False)


def matmul(run: "Batched", input: Tensor, other: Tensor | None = None, **rest: Any) -> Any:
    return NotImplemented if rest else _project(run, input, other, None, transposed=True)


def addmm(run: "Batched", *args: Any, **rest: Any) -> Any:
    if rest or len(args) != 3:
        return NotImplemented
    return _project(run, args[1], args[2], args[0], transposed=True)


def _project(run: "Batched", x: Tensor, weight: Any, bias: Any, transposed: bool) -> Any:
    leaf = run.leaf(weight)
    if leaf is None or weight.dim() != 2 or x.numel() == 0:
        if bias is None:
            return NotImplemented
        # vmap's own rule adds the bias with type promotion, which undoes autocast.
        y = x @ weight if transposed else F.linear(x, weight)
        return y + bias.to(y.dtype)
    transposed ^= leaf.transposed
    matrix = leaf.value.T if transposed else leaf.value
    folded, bias_gradients = _bias(run, bias, len(matrix))
    gradients, size = leaf.gradients, run.size
    gradients.announce("linear", x.shape[:-1].numel())

    def record(x: Tensor, g: Tensor) -> None:
        x, g = x.unflatten(0, (size, -1)), g.unflatten(0, (size, -1))
        gradients.add_product(*((x, g) if transposed else (g, x)))
        if bias_gradients is not None:
            is_one = g.shape[1] == 1
            bias_gradients.add_dense(g if is_one else g.sum(1, dtype=bias_gradients.dtype))

    x = run.stack(x)
    with outside_vmap():
        rows = x.flatten(0, -2)
        y = _Tap.apply(F.linear(rows, matrix, folded), run.anchor, rows.detach(), record)
        y = y.view(*x.shape[:-1], -1)
    y = run.split(y)
    return y if bias is None or folded is not None else y + bias.to(y.dtype)


def embedding(
    run: "Batched",
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if not is_batched(weight):
        return NotImplemented
    if scale_grad_by_freq:
        raise NotImplementedError("an embedding with scale_grad_by_freq cannot be batched")
    y = _look_up(run, weight, input, F.embedding)
    if y is NotImplemented:
        # vmap's own rule joins the examples' tables, and then neither checks ids against one
        # table nor applies padding_idx to any but the first.
        y = weight.index_select(0, input.flatten().long()).view(*input.shape, weight.shape[1])
    if padding_idx is not None:
        y = torch.where((input == padding_idx % len(weight))[..., None], y.detach(), y)
    return y


def raw_embedding(
    run: "Batched", weight: Tensor, indices: Tensor, padding_idx: int = -1, *args: Any, **rest: Any
) -> Any:
    padding = None if padding_idx < 0 else padding_idx
    return embedding(run, indices, weight, padding, None, 2.0, *args, **rest)


def index(run: "Batched", table: Tensor, ids: Any) -> Any:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return _look_up(run, table, ids, lambda ids, table: table[ids])


def _look_up(run: "Batched", table: Tensor, ids: Tensor, fetch: Callable) -> Any:
    leaf = run.leaf(table)
    if leaf is None or leaf.transposed or table.dim() != 2 or ids.numel() == 0:
        return NotImplemented
    gradients, size, (rows, columns) = leaf.gradients, run.size, table.shape
    gradients.announce("embedding", ids.numel())

    def record(ids: Tensor, g: Tensor) -> None:
        ids = ids.to(g.device).view(size, -1) % rows
        gradients.add_lookup(ids, g.unflatten(0, (size, -1)))

    ids = run.stack(ids)
    with outside_vmap():
        flat = ids.flatten()
        y = _Tap.apply(fetch(flat, leaf.value), run.anchor, flat, record).view(*ids.shape, columns)
    return run.split(y)


def convolution(
    convolve: Callable,
    weight_gradient: Callable,
    run: "Batched",
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    leaf = run.leaf(weight)
    if leaf is None or input.dim() not in (weight.dim() - 1, weight.dim()) or input.numel() == 0:
        return NotImplemented
    gradients, size, (channels, _, *kernel) = leaf.gradients, run.size, weight.shape
    folded, bias_gradients = _bias(run, bias, channels)
    axes = len(kernel)

    def record(x: Tensor, g: Tensor) -> None:
        x, g = x.to(gradients.dtype), g.to(gradients.dtype)
        steps, gaps = _per_axis(stride, axes), _per_axis(dilation, axes)
        spans = [gap * (width - 1) + 1 for gap, width in zip(gaps, kernel)]
        x = _padded(x, padding, spans)
        if groups == 1 and gradients.worth_factoring:
            left = g.movedim(1, -1).reshape(size, -1, channels)
            gradients.add_product(left, _patches(x, spans, steps, gaps).view(*left.shape[:2], -1))
        else:
            shape = (size * channels, *leaf.value.shape[1:])
            x_wide, g_wide = (
                t.unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2) for t in (x, g)
            )
            formed = weight_gradient(x_wide, shape, g_wide, steps, 0, gaps, size * groups)
            gradients.add_dense(formed.unflatten(0, (size, -1)))
        if bias_gradients is not None:
            bias_gradients.add_dense(g.flatten(2).sum(2).view(size, -1, channels).sum(1))

    x = run.stack(input)
    with outside_vmap():
        images = x.flatten(0, -axes - 2)
        y = convolve(images, leaf.value, folded, stride, padding, dilation, groups)
        gradients.announce("convolution", y.numel() // (size * channels))
        y = _Tap.apply(y, run.anchor, images.detach(), record)
        y = y.unflatten(0, x.shape[: -axes - 1])
    y = run.split(y)
    return y if bias is None or folded is not None else y + bias.to(y.dtype).view(-1, *[1] * axes)


def _per_axis(value: Any, axes: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * (axes // len(values))


def _padded(x: Tensor, padding: Any, spans: list[int]) -> Tensor:
    if padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [(n, n) for n in _per_axis(0 if padding == "valid" else padding, len(spans))]
    amounts = [n for side in reversed(sides) for n in side]
    return F.pad(x, amounts) if any(amounts) else x


def _patches(x: Tensor, spans: list[int], steps: list[int], gaps: list[int]) -> Tensor:
    """What the kernel sees at each position, as (images, *positions, channels, *kernel)."""
    for axis, (span, step, gap) in enumerate(zip(spans, steps, gaps)):
        x = x.unfold(2 + axis, span, step)[..., ::gap]
    return x.movedim(1, 1 + len(spans)).contiguous()


def attention(
    run: "Batched",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """One call for the batch, where `vmap` would make one for each example."""
    if not run.is_innermost():
        return NotImplemented
    given = [t for t in (query, key, value, attn_mask) if t is not None]
    rank = max(4, *(t.dim() for t in given))
    stacked = [run.stack(t[(None,) * (rank - t.dim())]) for t in given]
    with outside_vmap():
        inner = max(t.shape[1] for t in stacked)
        merged = [t.expand(-1, inner, *t.shape[2:]).flatten(0, 1) for t in stacked]
        (q, k, v), mask = merged[:3], None if attn_mask is None else merged[3]
        y = F.scaled_dot_product_attention(q, k, v, mask, *args, **kwargs)
        y = y.view(run.size, *(inner, *y.shape[1:])[-max(t.dim() for t in given) :])
    return run.split(y)


def cross_entropy(
    run: "Batched",
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    ignore_index: int = -100,
    **rest: Any,
) -> Any:
    """Only for speed: `vmap` has no rule for it, and runs a long decomposition in Python."""
    is_plain = all(x is None or (type(x) is float and not x) for x in rest.values())
    if not (is_plain and run.is_innermost() and is_batched(input) and is_batched(target)):
        return NotImplemented
    has_labels = target.dtype == torch.int64 and target.shape == input.shape[:1]
    if not (has_labels and input.dim() == 2 and reduction in ("mean", "sum", "none")):
        return NotImplemented
    input, target = run.stack(input), run.stack(target)
    with outside_vmap():
        losses = F.cross_entropy(
            input.flatten(0, 1), target.flatten(), ignore_index=ignore_index, reduction="none"
        ).view(target.shape)
        if reduction != "none":
            losses = losses.sum(1)
        if reduction == "mean":
            losses = losses / (target != ignore_index).sum(1)
    return run.split(losses)


TAPS: dict[Callable, Callable] = {
    F.cross_entropy: cross_entropy,
    F.linear: linear,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], matmul),
    **dict.fromkeys([torch.addmm, Tensor.addmm], addmm),
    F.embedding: embedding,
    torch.embedding: raw_embedding,
    Tensor.__getitem__: index,
    F.conv1d: partial(convolution, F.conv1d, conv1d_weight),
    F.conv2d: partial(convolution, F.conv2d, conv2d_weight),
    F.conv3d: partial(convolution, F.conv3d, conv3d_weight),
    F.scaled_dot_product_attention: attention,
}
