"""`custom_root` beside closed forms and TorchOpt's."""

import pytest
import torch
from torch.func import grad, jacfwd, vmap
from torch.testing import assert_close

import funcopt as fo
from tests.autodiff.test_scan import WAYS
from tests.support import ranks
from tests.support.front_ends import draw

X, Y, DECAY = draw((9, 4), "x"), draw(9, "y"), torch.tensor(0.3).double()
ZEROS = {"a": torch.zeros(3).double(), "b": torch.zeros(()).double()}


def joined(w):
    return torch.cat([w["a"], w["b"][None]])


def ridge(w, y, decay):
    return (X @ joined(w) - y).square().sum() + decay * joined(w).square().sum()


def closed_form(_, y, decay):
    w = torch.linalg.solve(X.T @ X + decay * torch.eye(4), X.T @ y)
    return {"a": w[:3], "b": w[3]}


def skewed(w, y, decay):
    """The same root, with a Jacobian that is not symmetric."""
    found = grad(ridge)(w, y, decay)
    return {"a": found["a"] + 3 * found["b"], "b": -found["b"]}


@pytest.mark.torch_version
@pytest.mark.parametrize("way", [way for way in WAYS if way != "hessian"])
@pytest.mark.parametrize("optimality", [grad(ridge), skewed], ids=["symmetric", "skewed"])
def test_it_is_ridge_regressions_closed_form(way, optimality):
    def after(solver):
        return WAYS[way](lambda y, decay: joined(solver(ZEROS, y, decay)).sin().sum())(Y, DECAY)

    assert_close(after(fo.custom_root(optimality)(closed_form)), after(closed_form))


def test_it_is_torchopts():
    torchopt = pytest.importorskip("torchopt")

    def objective(w, start, gain):
        return (X @ w - Y).tanh().square().mean() * gain + (w - start).square().sum()

    def solver(w, start, gain):
        for _ in range(60):
            w = w - 0.2 * grad(objective)(w, start, gain)
        return w, 60

    def after(decorator):
        given = Y[:4].clone().requires_grad_(), DECAY.clone().requires_grad_()
        w, steps = decorator(solver)(torch.zeros(4).double(), *given)
        return steps, torch.autograd.grad(w.sin().sum(), given)

    solve = torchopt.linear_solve.solve_normal_cg(rtol=1e-12, atol=0)
    theirs = torchopt.diff.implicit.custom_root(grad(objective), (1, 2), True, solve)
    assert_close(after(fo.custom_root(grad(objective), has_aux=True)), after(theirs))


@pytest.mark.parametrize("way", ["grad", "autograd"])
def test_a_solver_may_use_backward_and_close_over_data(way):
    def outer(y, decay):
        x = X + 0  # which under `grad` is a tensor of that level
        objective = lambda w, y, decay: (x @ w - y).square().sum() + decay * w.square().sum()  # noqa: E731

        @fo.custom_root(grad(objective))
        def solver(w, y, decay):
            optimizer = torch.optim.LBFGS([w := w.clone().requires_grad_()], tolerance_change=0)

            def closure():
                optimizer.zero_grad()
                (value := objective(w, y, decay)).backward()
                return value

            optimizer.step(closure)
            return w

        return solver(torch.zeros(4).double(), y, decay).sin().sum()

    exact = lambda y, decay: joined(closed_form(None, y, decay)).sin().sum()  # noqa: E731
    assert_close(WAYS[way](outer)(Y, DECAY), WAYS[way](exact)(Y, DECAY), rtol=1e-5, atol=1e-6)


def test_a_solver_that_works_in_place_leaves_its_start_alone():
    slope = grad(lambda w, start: (w - 3).square().sum() + (w - start).square().sum())

    @fo.custom_root(slope)
    def solver(w, start):
        for _ in range(9):
            w -= 0.25 * slope(w, start)
        return w

    start = torch.ones((), requires_grad=True)
    (w := solver(start, start)).backward()
    assert (start.item(), w.item(), start.grad.item()) == (1, 2, 0.5)


@ranks.on(2)
def test_uneven_shards_beside_a_plain_leaf():
    from torch.distributed.tensor import Shard, distribute_tensor

    def optimality(x, a):
        return [x[0] ** 2 - a, x[1] - x[0].sum().full_tensor()]

    whole = draw((5, 3), "a").abs() + 1
    a = distribute_tensor(whole, ranks.mesh(), [Shard(0)]).requires_grad_()
    solver = fo.custom_root(optimality)(lambda _, a: [a.sqrt(), a.sqrt().sum().full_tensor()])
    root, total = solver(None, a)
    (root.sum().full_tensor() + total).backward()
    assert_close(a.grad.full_tensor(), whole.rsqrt())


def hypergradient(optimality=grad(ridge), solver=closed_form, gain=1.0, **options):  # noqa: B008
    solved = fo.custom_root(optimality, **options)(solver)
    return grad(lambda decay: gain * joined(solved(ZEROS, Y, decay)).sum())(DECAY)


def test_a_solve_of_ones_own_gets_trees_and_may_stop_early():
    def neumann(matvec, b):
        x = fo.tree.zeros_like(b)
        for _ in range(40):
            x = fo.tree.add_scale(x, 0.02, fo.tree.sub(b, matvec(x)))
        return x

    assert_close(hypergradient(solve=neumann), hypergradient(), rtol=0.1, atol=0)
    with pytest.raises(RuntimeError, match="residual is 1 "):
        hypergradient(solve=lambda matvec, b: fo.tree.zeros_like(b))


@pytest.mark.parametrize("gain", [0.0, 1e-30, 1e30])
def test_a_cotangent_of_any_size(gain):
    assert_close(hypergradient(gain=gain), gain * hypergradient(), rtol=1e-9, atol=0)


def test_arguments_may_go_by_name():
    solved = fo.custom_root(grad(ridge))(closed_form)
    assert_close(grad(lambda x: joined(solved(ZEROS, Y, decay=x)).sum())(DECAY), hypergradient())


def test_a_cotangent_that_is_not_finite_passes():
    assert hypergradient(gain=torch.nan).isnan()


def test_an_ill_conditioned_system_in_float32():
    scales = torch.logspace(0, 4, 200)
    solver = fo.custom_root(lambda x, b: scales * x - b)(lambda _, b: b / scales)
    assert_close(grad(lambda b: solver(None, b).sum())(scales), 1 / scales, rtol=1e-2, atol=0)


def test_one_singular_member_is_an_error():
    solver = fo.custom_root(lambda x, a: a * x - a)(lambda x, a: x)
    with pytest.raises(RuntimeError, match="did not converge: its residual is 0.71"):
        vmap(grad(lambda a: solver(torch.ones(2), a).sum()))(torch.tensor([[1.0, 2], [1, 0]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimality": lambda w, y, decay: w["a"]}, r"optimality_fun\(...\) is a Tensor"),
        ({"optimality": lambda w, *_: w | {"b": w["a"]}}, r"\['b'\] is no tensor of the solution"),
        ({"solver": lambda w, *_: w | {"steps": 3}}, r"solution\['steps'\].*has_aux"),
        ({"has_aux": True}, "the pair"),
        ({"solve": 3}, "`solve`"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hypergradient(**options)


def test_a_tensor_that_is_closed_over_and_forward_mode_are_refused():
    def closing(decay):
        solver = fo.custom_root(lambda w: grad(ridge)(w, Y, decay))(lambda w: w)
        return solver(ZEROS)["b"]

    with pytest.raises(ValueError, match="Pass it to the solver"):
        grad(closing)(DECAY)
    with pytest.raises(RuntimeError, match="Use jacrev"):
        jacfwd(fo.custom_root(grad(ridge))(closed_form), 2)(ZEROS, Y, DECAY)


def test_autograds_own_batches_are_refused():
    solver = fo.custom_root(lambda x, a: x - a)(lambda _, a: a)
    with pytest.raises(RuntimeError, match=r"Use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(lambda a: solver(None, a), Y, vectorize=True)
