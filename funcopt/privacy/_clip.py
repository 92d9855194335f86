"""`clipped_grad`: the sum of the examples' gradients, each clipped to a bound."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from funcopt._base import checks, numerics, pytrees
from funcopt._base.compat.privacy import backward, outside_dynamo, runs_python, transform_level
from funcopt._base.pytrees import Spec
from funcopt._core import sums
from funcopt.privacy import _inputs, _looped
from funcopt.privacy._batched import Batched, Diverged, Leaf
from funcopt.privacy._factors import ExampleGradients, has_coarse_products
from funcopt.privacy._guards import Guard
from funcopt.privacy._looped import Looped
from funcopt.privacy._rerun import Witness
from funcopt.privacy._taps import is_tap
from funcopt.privacy._watch import Watch

Mode = Literal["auto", "ghost", "vmap", "loop"]

# Examples that disagree at an `if` are split in two, at most this many times over.
_MAX_SPLITS = 4


class Aux(NamedTuple):
    """Each example's loss and gradient norm before clipping. Neither is private."""

    losses: Tensor
    norms: Tensor


def clipped_grad(
    loss_fn: Callable[[Any, Any], Tensor],
    max_norm: float | Tensor = 1.0,
    mode: Mode = "auto",
    microbatch_size: int | None = None,
) -> "ClippedGrad":
    """Make a function that sums the examples' gradients, each clipped to `max_norm`.

    `grad_fn(params, batch, mask=None)` returns `(grads, aux)`, where `grads` is
    Σ g · min(1, max_norm / ‖g‖) over the examples, and ‖g‖ is taken over all of `params`.
    `aux.losses` and `aux.norms` hold each example's loss and ‖g‖. An example whose loss or norm
    is not finite adds nothing. A loss that changes a parameter, a buffer or a tensor that it
    captures is refused, and what it wrote is put back. If it reads a value on the host, one example
    is run again after the rest, and must give what it gave before.

    Args:
        loss_fn: `loss_fn(params, example)` returns a scalar. `example` is the batch, cut to one
            example with a leading axis of 1.
        max_norm: The most that one example can add, in L2 norm.
        mode: `"ghost"` gets the norms of linear, embedding and convolution weights from Gram
            matrices, without forming their gradients. `"vmap"` forms every gradient. `"loop"`
            runs one example at a time, and takes any loss. `"auto"` picks the smaller of the
            first two for each leaf, and loops if the loss cannot be batched. All are exact.
        microbatch_size: Run at most this many examples at once, to bound memory.

    Example:
        >>> def loss(params, x):
        ...     return (params["scale"] * x).sum()
        >>> grad_fn = fo.privacy.clipped_grad(loss, max_norm=1.0)
        >>> grads, aux = grad_fn({"scale": torch.tensor(1.0)}, torch.tensor([0.5, 4.0]))
        >>> grads, aux.norms
        ({'scale': tensor(1.5000)}, tensor([0.5000, 4.0000]))
    """
    if microbatch_size is not None:
        microbatch_size = checks.integer("microbatch_size", microbatch_size, at_least=1)
    return ClippedGrad(
        checks.function("loss_fn", loss_fn),
        checks.number("max_norm", max_norm, above=0),
        checks.choice("mode", mode, get_args(Mode)),
        microbatch_size,
    )


@dataclass(eq=False)
class ClippedGrad:
    """What `clipped_grad` returns."""

    loss_fn: Callable[[Any, Any], Tensor]
    max_norm: float | Tensor
    mode: Mode
    microbatch_size: int | None
    _report: "_Report | None" = field(default=None, init=False, repr=False)

    def __call__(self, params: Any, batch: Any, mask: Tensor | None = None) -> tuple[Any, Aux]:
        """Return the sum of the clipped gradients, and each example's loss and norm.

        Args:
            params: A tree of tensors. Gradients are at least float32. An `nn.Parameter` with
                `requires_grad=False` gets `None`, as does an integer leaf.
            batch: A tree of tensors, with one example for each index of their first axis.
            mask: One boolean for each example. `False` leaves it out, with 0 in `aux`.
        """
        if torch.is_inference_mode_enabled() or transform_level() is not None:
            raise RuntimeError(
                "clipped_grad runs its own backward pass: call it outside torch.inference_mode() "
                "and outside torch.func transforms."
            )
        return outside_dynamo(self._run)(params, batch, mask)

    def _run(self, params: Any, batch: Any, mask: Tensor | None) -> tuple[Any, Aux]:
        call = _Call(self, _inputs.Params(params), _inputs.Batch(batch, mask))
        # A compiled kernel shows none of its operators.
        callback: Any = torch.compiler.set_stance if call.memory.uncompiled else nullcontext
        with callback("force_eager"), call.watch:
            result = call.run()
        self._report = call.report()
        return result

    def explain(self) -> str:
        """Say how the last call ran, and how it handled each leaf."""
        return "Not called yet." if self._report is None else self._report.text()


class _Report(NamedTuple):
    summary: list[str]
    spec: Spec
    handling: dict[int, dict[str, None]]  # by leaf, an ordered set of the ways it was handled

    def text(self) -> str:
        paths = pytrees.key_paths(pytrees.unflatten(self.spec, [None] * self.spec.num_leaves))
        lines = list(self.summary)
        for index, path in enumerate(paths):
            ways = ", ".join(self.handling.get(index, ["frozen"])) or "no examples"
            lines.append(f"  {pytrees.dotted(path) or 'params'}: {ways}")
        return "\n".join(lines)


class _Part(NamedTuple):
    """Some examples of the batch, after their backward pass."""

    rows: slice | Tensor
    losses: Tensor
    gradients: list[ExampleGradients]
    is_doubled: bool = False  # It has one example twice, and only the first counts.


class _Call:
    """The running totals of one call."""

    def __init__(self, options: ClippedGrad, params: _inputs.Params, batch: _inputs.Batch) -> None:
        self.options, self.params, self.batch = options, params, batch
        self.sums: list[Tensor | None] = [None] * len(params.values)
        self.handling: list[dict[str, None]] = [{} for _ in params.values]
        self.losses = params.values[0].new_zeros(
            batch.size, dtype=numerics.record_dtype(params.values)
        )
        self.norms = torch.zeros_like(self.losses)
        self.passes = 0
        self.regrouped = False
        self.loop_reason = 'mode is "loop"' if options.mode == "loop" else None
        self.watch = Watch(options.loss_fn, params, batch)
        self.memory = self.watch.memory
        self.looped = Looped(self.memory, params.leaves)
        # A loss may be constant for the examples that take some branch, but for no other reason.
        self.expects_gradient = False
        self.coarse = set(filter(has_coarse_products, {value.device for value in params.values}))
        self.witness = Witness(params.values)
        self.read_on_host = False

    def run(self) -> tuple[Any, Aux]:
        size = self.batch.size
        step = self.options.microbatch_size or max(size, 1)
        for start in range(0, size, step):
            for part in self._parts(slice(start, min(start + step, size)), _MAX_SPLITS):
                with self._full_precision():
                    self._clip(part)
                self.watch.check()
        if self.read_on_host and self.witness.row is not None:
            with self.witness.same_draws():
                again = self._single(self.witness.row, self._leaves())
            self.watch.check()
            self.witness.check(again.losses, again.gradients)
        self.watch.finish()
        if self.expects_gradient and all(total is None for total in self.sums):
            raise ValueError(
                "The loss does not depend on params. Run the model on them, with "
                "torch.func.functional_call(model, params, inputs), and do not detach the result."
            )
        grads = [
            torch.zeros_like(value, dtype=numerics.working_dtype(value.dtype))
            if total is None
            else total
            for value, total in zip(self.params.values, self.sums)
        ]
        for total in grads:
            sums.note(total, self.options.max_norm)
        return self.params.gradient_tree(grads), Aux(self.losses, self.norms)

    def report(self) -> "_Report":
        lines = [f"Examples: {self.batch.size}. Forward and backward passes: {self.passes}."]
        if self.regrouped:
            lines.append("The loss branches on its input: a loop ran over groups that agree.")
        if self.loop_reason:
            lines.append(f"A loop ran over single examples, because {self.loop_reason}.")
        return _Report(lines, self.params.spec, dict(zip(self.params.places, self.handling)))

    def _parts(self, rows: slice | Tensor, splits: int) -> Iterator[_Part]:
        """Differentiate `rows` in as few passes as the loss allows."""
        indices = torch.arange(self.batch.size)[rows]
        taken = None
        if self.loop_reason is None:
            try:
                # Products have other kernels for a lone example, which would round its gradient
                # otherwise than when it has company.
                if len(indices) == 1 and self.options.microbatch_size != 1:
                    part = self._batched(indices.repeat(2), 2)._replace(rows=rows, is_doubled=True)
                else:
                    part = self._batched(rows, len(indices))
            except Exception as error:  # The loop raises it again, unless vmap was the cause.
                self.watch.abandon()
                if isinstance(error, Diverged) and splits:
                    taken = error.taken.cpu()
                else:
                    self._fall_back(error, int(indices[0]))
            else:
                yield part
                return
        if taken is not None:
            self.regrouped = True
            yield from self._parts(indices[taken], splits - 1)
            yield from self._parts(indices[~taken], splits - 1)
        else:
            self.watch.before_loop()
            leaves = self._leaves()
            order = indices.tolist()
            if self.options.mode != "loop":  # which keeps the batch's order, for a user's log
                order = self.witness.order(order, self.batch.tensors)
            for i in order:
                self.witness.before(i)
                part = self._single(i, leaves)
                self.witness.after(part.losses, part.gradients)
                self.read_on_host |= self.memory.escaped or self.memory.branched
                yield part

    def _fall_back(self, error: Exception, first: int) -> None:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            error.add_note("Pass clipped_grad a smaller microbatch_size.")
            raise error
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        if self.options.mode != "auto":
            # A fault in the loss itself is the better error, and shows on one example.
            leaves = self._leaves()
            self._single(first, leaves)
            self.watch.check()
            raise RuntimeError(
                f'mode="{self.options.mode}" cannot batch this loss: {reason}. '
                'Use mode="auto" or mode="loop".'
            ) from error
        self.loop_reason = f"batching failed: {reason}"

    def _leaves(self) -> list[Tensor]:
        return [value.detach().requires_grad_() for value in self.params.values]

    def _loss(self, leaves: list[Tensor], example: list[Tensor], watcher: Guard) -> Tensor:
        params, tree = self.params.tree(leaves), self.batch.tree(example)
        self.memory.note_examples(example)
        try:
            with self.memory, watcher:
                loss = self.options.loss_fn(params, tree)
        finally:  # What another pass left behind may be what made this one fail.
            self.watch.check_reads()
        return _inputs.scalar_loss(loss)

    @torch.enable_grad()
    def _single(self, i: int, leaves: list[Tensor]) -> _Part:
        loss = self._loss(leaves, [x[i : i + 1].clone() for x in self.batch.tensors], self.looped)
        gradients = [ExampleGradients(value) for value in self.params.values]
        for gradient, found in zip(gradients, self._backward(self.looped.grad, loss, leaves)):
            if found is not None:
                gradient.add_dense(found.to_dense()[None])
        return _Part(slice(i, i + 1), self._record(loss)[None], gradients)

    @torch.enable_grad()
    def _batched(self, rows: slice | Tensor, size: int) -> _Part:
        mode, values = self.options.mode, self.params.values
        gradients = [ExampleGradients(value, always_factor=mode == "ghost") for value in values]
        expanded = [value.expand(size, *value.shape).requires_grad_() for value in values]
        anchor = torch.zeros((), requires_grad=True)

        def loss(leaves: list[Tensor], example: list[Tensor]) -> Tensor:
            tapped = [] if mode == "vmap" else list(map(Leaf, leaves, values, gradients))
            run = Batched(self.memory, size, anchor, tapped)
            result = self._loss(leaves, example, run)
            self.expects_gradient |= not run.branched
            return result

        # Copies, so that a loss that changes its example in place can be run again.
        examples = [x[rows].unsqueeze(1).clone() for x in self.batch.tensors]
        losses = torch.vmap(loss, randomness="different")(expanded, examples)
        dense = self._backward(self._batched_grad, losses, [*expanded, anchor])
        for gradient, found in zip(gradients, dense):
            if found is not None:
                gradient.add_dense(found)
        return _Part(rows, self._record(losses), gradients)

    def _record(self, losses: Tensor) -> Tensor:
        """A copy, so that memory that the pass made lives on only if the loss has stored it."""
        return losses.detach().to(self.losses, copy=True)

    def _batched_grad(self, loss: Tensor, seed: Tensor, inputs: list[Tensor]) -> tuple[Any, ...]:
        """Torch's own formulas write to nothing shared, and run faster unwatched."""
        if all(not runs_python(node) or is_tap(node) for node in _looped.graph(loss)):
            return backward(loss, seed, inputs)
        with self.memory, Guard(self.memory):
            return backward(loss, seed, inputs)

    def _backward(self, grad: Callable, loss: Tensor, inputs: list[Tensor]) -> tuple[Any, ...]:
        if not loss.requires_grad:
            return ()
        self.expects_gradient = True
        with self._full_precision():
            return grad(loss, torch.ones_like(loss), inputs)

    def _full_precision(self) -> ExitStack:
        stack = ExitStack()
        for device in self.params.device_types:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        return stack

    def _clip(self, part: _Part) -> None:
        losses = part.losses
        squares, margins = torch.zeros_like(losses), None
        for gradient, handling in zip(part.gradients, self.handling):
            how = gradient.close()
            handling["loop" if self.loop_reason and gradient.reached else how] = None
            if gradient.reached:
                square, margin = gradient.squared_norms()
                squares += square.to(squares)
                if margin is not None:
                    margin = margin.to(squares)
                    margins = margin if margins is None else margins + margin
        norms = squares.sqrt()
        bounds = norms if margins is None else (squares + margins).sqrt()
        finite = torch.maximum(bounds, losses.abs()) < math.inf  # A NaN passes through `maximum`.
        weights = torch.where(finite, (self.options.max_norm / bounds).clamp(max=1), 0)
        if self.batch.mask is not None:
            mask = self.batch.mask[part.rows].to(weights.device)
            weights, losses, norms = (torch.where(mask, x, 0) for x in (weights, losses, norms))
        if part.is_doubled:
            weights[1:], losses, norms = 0, losses[:1], norms[:1]
        # A weight of 0 does not remove a NaN. Only on the CPU is it free to ask if there is one.
        all_finite = finite.is_cpu and bool(finite.all())

        def clean(x: Tensor) -> Tensor:
            if all_finite:
                return x
            return torch.where(finite.to(x.device).view(-1, *[1] * (x.dim() - 1)), x, 0)

        while part.gradients:  # Each leaf's factors are freed as its sum is made.
            gradient = part.gradients.pop()
            if gradient.reached:
                i = len(part.gradients)
                is_coarse = self.params.values[i].device in self.coarse
                total = gradient.weighted_sum(weights, clean, is_coarse)
                before = self.sums[i]
                self.sums[i] = total if before is None else before.add_(total)
        self.losses[part.rows], self.norms[part.rows] = losses, norms
        self.passes += 1
