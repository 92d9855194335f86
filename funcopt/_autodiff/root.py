"""Derivatives of a solver's result, by the implicit function theorem."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcopt._autodiff import linear, reverse
from funcopt._autodiff.reverse import Flat, Tensors, detached, linearized
from funcopt._base import checks, numerics, pytrees
from funcopt._base.compat import transforms
from funcopt._base.compat.optim import never_compiled
from funcopt._base.pytrees import Tree

Residual = Callable[[Tensors, Tensors], Tensors]  # of the solution and the arguments
Solve = Callable[[Flat, Tensors], Tensors]


def custom_root(
    optimality_fun: Callable[..., Tree],
    has_aux: bool = False,
    solve: Callable[[Callable[[Tree], Tree], Tree], Tree] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that gives `solver(init, *args)` its reverse derivatives with respect to `args`.

    With F = `optimality_fun(x, *args)` = 0, the solution x moves by -(∂F/∂x)⁻¹·∂F/∂args.
    The solver gets a copy of `init`, which has no derivative, and nothing of its work is kept.
    Blondel et al., "Efficient and Modular Implicit Differentiation", 2022.

    Args:
        optimality_fun: It returns a tree like the solution, such as `torch.func.grad(loss)` does.
            A tensor that it needs a derivative for must be in `args`.
        has_aux: The solver returns `(solution, aux)`, and `aux` gets no derivative.
        solve: `solve(matvec, b)` returns the tree x with `matvec(x) = b`. By default it is
            conjugate gradients on the normal equations, and it is an error if they do not converge.
            Your own may stop early, but must do better than x = 0.

    >>> @fo.custom_root(lambda x, square: x**2 - square)
    ... def root_of(x, square):
    ...     for _ in range(20):
    ...         x = (x + square / x) / 2
    ...     return x
    >>> torch.func.grad(root_of, 1)(torch.tensor(1.0), torch.tensor(4.0))
    tensor(0.2500)
    """
    checks.function("optimality_fun", optimality_fun), checks.flag("has_aux", has_aux)
    given = None if solve is None else checks.function("solve", solve)

    def decorate(solver: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(checks.function("solver", solver))
        def solved(*args: Any, **named: Any) -> Any:
            if named:
                (bound := inspect.signature(solver).bind(*args, **named)).apply_defaults()
                args, named = bound.args, bound.kwargs
            if named or not args:
                raise TypeError("A solver takes (init, *args), and no keyword-only argument.")
            init, args = args[0], args[1:]
            return _solved(optimality_fun, has_aux, given, solver, init, args)

        return solved

    return decorate


@never_compiled
def _solved(optimality: Any, has_aux: bool, solve: Any, solver: Any, init: Tree, args: Any) -> Any:
    if transforms.is_forward_mode():
        raise RuntimeError(
            "custom_root has no forward derivative. Use jacrev, and for a Hessian, jacrev twice."
        )
    (start, init_tree), (inputs, args_tree) = reverse.split(init), reverse.split(args)

    def run(tensors: Tensors) -> Any:
        first = reverse.copied(init_tree(tensors[: len(start)]))
        return solver(first, *args_tree(tensors[len(start) :]))

    result = pytrees.map_kind(Tensor.detach, Tensor, _plainly(run, detached(start + inputs)))
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("With `has_aux=True`, the solver must return the pair (solution, aux).")
    leaves, spec = pytrees.flatten(result[0] if has_aux else result, "the solution")
    for index in [i for i, x in enumerate(leaves) if not numerics.is_inexact(x)]:
        raise TypeError(
            f"{pytrees.leaf_name('solution', spec, index)} is no floating tensor. Return whatever "
            "is not solved for as `aux`, with has_aux=True."
        )

    def flat(tree: Tree, name: str) -> Tensors:
        found = pytrees.line_up(spec, tree, name, "the solution")
        for index, (x, shape) in enumerate(zip(found, shapes)):
            if getattr(x, "shape", None) != shape:
                raise ValueError(
                    f"{pytrees.leaf_name(name, spec, index)} is no tensor of the solution's shape, "
                    f"{tuple(shape)}. Return one, as torch.func.grad of a loss does."
                )
        return found

    def residual(solution: Tensors, inputs: Tensors) -> Tensors:
        tree = optimality(pytrees.unflatten(spec, solution), *args_tree(inputs))
        return flat(tree, "optimality_fun(...)")

    def on_trees(matvec: Flat, b: Tensors) -> Tensors:
        times = lambda tree: pytrees.unflatten(spec, matvec(flat(tree, "x")))  # noqa: E731
        return flat(solve(times, pytrees.unflatten(spec, b)), "solve(...)")

    shapes = [x.shape for x in leaves]
    if torch.is_grad_enabled():
        found = residual(leaves, detached(inputs))
        reverse.check_closed_over(found, "optimality_fun", "Pass it to the solver")
    leaves = _implicit(residual, leaves, inputs, on_trees if solve else None)
    solution = pytrees.unflatten(spec, leaves)
    return (solution, result[1]) if has_aux else solution


def _plainly(run: Callable[[Tensors], Any], tensors: Tensors) -> Any:
    """Outside the innermost levels of `grad`, so that a solver may call `backward` or NumPy."""
    level = transforms.innermost()
    if level is None or not transforms.are_all(transforms.GRAD):
        return run(tensors)
    return transforms.below(
        level, _plainly, run, [transforms.untracked(x, level.level()) for x in tensors]
    )


def _implicit(residual: Residual, root: Tensors, inputs: Tensors, solve: Solve | None) -> Tensors:
    """The adjoint is itself the root of an equation, which gives the higher derivatives."""
    count, size = len(inputs), len(root)

    def pulled(both: Tensors, wanted: Sequence[bool]) -> Flat:
        """From u to the cotangents of the inputs, and then of the root."""
        return linearized(lambda x: residual(x[count:], x[:count]), both, wanted, reuses=True)

    def of_adjoint(u: Tensors, rest: Tensors) -> Tensors:
        products = _filled(pulled(rest[:-size], of_root)(u)[count:], u)
        return list(map(torch.add, products, rest[-size:]))

    def pull(saved: Tensors, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        if any([x is not None and transforms.is_old_batch(x) for x in cotangents]):
            raise RuntimeError(
                "custom_root cannot solve under `is_grads_batched` or `vectorize=True`. "
                "Use torch.func.jacrev."
            )
        b, transposed = _filled(cotangents, saved[count:]), pulled(detached(saved), of_root)
        u = _checked(solve, lambda u: _filled(transposed(u)[count:], u), [-x for x in detached(b)])
        u = _implicit(of_adjoint, detached(u), saved + b, solve)
        return pulled(saved, [*wanted, *[False] * size])(u)[:count]

    of_root = [False] * count + [True] * size
    return reverse.attached(root, inputs, pull, keeps=True)


def _filled(tensors: Tensors, like: Tensors) -> Tensors:
    return [torch.zeros_like(y) if x is None else x for x, y in zip(tensors, like)]


def _checked(solve: Solve | None, matvec: Flat, b: Tensors) -> Tensors:
    """A cotangent that is not finite passes, as it does through any operation."""
    x, whole = (solve or linear.least_residual)(matvec, b), linear.ravel(b)
    size = torch.linalg.vector_norm(whole)
    left = torch.linalg.vector_norm(linear.ravel(matvec(x)) - whole) / size
    bound = 1.0 if solve else linear.precision(b) ** (1 / 3)
    if linear.for_any(failed := ~(left < bound) & (size > 0) & size.isfinite()):
        left = transforms.bare(left.masked_fill(~failed, 0))
        with transforms.no_levels():
            worst = left.max().item()
        raise RuntimeError(
            f"The linear solve of custom_root did not converge: its residual is {worst:.2g} of its "
            f"right-hand side, and must be under {bound:.2g}. The Jacobian of `optimality_fun` may "
            "be singular there. Regularize the problem, use float64, or pass another `solve`."
        )
    return x
