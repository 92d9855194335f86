"""`scan` beside a Python loop and JAX's."""

import pytest
import torch
from torch.func import grad, hessian, jacrev, vjp, vmap
from torch.testing import assert_close

import funcopt as fo
from tests.support.front_ends import draw

START, XS, RATE = draw(4, "start"), draw((11, 3, 4), "xs"), torch.tensor(0.1).double()


def loop(f, carry, xs=None, length=None, *, args=()):
    ys = []
    for x in [None] * length if xs is None else xs:
        carry, y = f(carry, x, *args)
        ys.append(y)
    return carry, None if ys[0] is None else torch.stack(ys)


def loss(w, x):
    return (x @ w).sin().square().mean()


def trained(scan, start, rate, xs=XS, noise=lambda w: 0):
    def step(carry, x, rate):
        w, state = carry
        tx = fo.chain(fo.clip_by_global_norm(0.5), fo.adam(rate, eps=1e-3))
        return fo.step(tx, w, grad(loss)(w, x) + noise(w), state), loss(w, x)

    state = fo.chain(fo.clip_by_global_norm(0.5), fo.adam(rate)).init(start)
    (w, _), losses = scan(step, (start, state), xs, args=(rate,))
    return w.square().sum() + losses.cumsum(0).mean()


def by_autograd(fn, order=1):
    def run(*args):
        args = [x.clone().requires_grad_() for x in args]
        value = fn(*args)
        for _ in range(order - 1):
            value = sum(
                x.square().sum() for x in torch.autograd.grad(value, args, create_graph=True)
            )
        return torch.autograd.grad(value, args)

    return run


def on_members(fn, **options):
    return lambda w, r: vmap(fn, (None, 0), **options)(w, torch.stack([r, 2 * r]))


WAYS = {
    "value": lambda f: f,
    "no_grad": torch.no_grad(),
    "autograd": by_autograd,
    "autograd twice": lambda f: by_autograd(f, 2),
    "grad": lambda f: grad(f, (0, 1)),
    "grad twice": lambda f: grad(grad(f, 1), (0, 1)),
    "jacrev twice": lambda f: jacrev(jacrev(f)),
    "hessian": hessian,
    "vmap of grad": lambda f: on_members(grad(f, (0, 1))),
    "grad of vmap": lambda f: grad(lambda *x: on_members(f)(*x).square().sum(), (0, 1)),
    "autograd of vmap": lambda f: by_autograd(lambda *x: on_members(f)(*x).square().sum()),
    "autograd of grad": lambda f: by_autograd(grad(f, 1)),
}


@pytest.mark.torch_version
@pytest.mark.parametrize("way", WAYS)
def test_it_is_a_loop(way):
    ours, theirs = (WAYS[way](lambda *x, s=s: trained(s, *x))(START, RATE) for s in (fo.scan, loop))
    assert_close(ours, theirs)


def test_the_derivative_of_the_inputs_and_of_a_fused_step():
    start, xs = draw(4096, "start"), draw((5, 2, 4096), "xs") / 64
    ours, theirs = (grad(trained, (1, 2, 3))(s, start, RATE, xs) for s in (fo.scan, loop))
    assert_close(ours, theirs)


@pytest.mark.parametrize("way", ["grad", "autograd", "autograd twice"])
@pytest.mark.parametrize("is_own", [False, True])
def test_it_draws_the_same_again_and_leaves_the_generator_alone(way, is_own):
    def after(scan):
        default, own = torch.manual_seed(0), torch.Generator().manual_seed(1)
        noise = lambda w: torch.randn(4, generator=own if is_own else None) * w * 1e-3  # noqa: E731
        found = WAYS[way](lambda *x: trained(scan, *x, noise=noise))(START, RATE)
        return found, default.get_state(), own.get_state()

    assert_close(after(fo.scan), after(loop))


def test_a_generator_that_is_first_used_late_draws_the_same_again():
    def slope(scan):
        own = torch.Generator().manual_seed(1)

        def step(carry, _):
            w, count = carry
            gain = 1 + 1e-3 * torch.randn(4, generator=own) if count % 4 == 3 and count > 4 else 1
            return ((w * gain).sin(), count + 1), None

        return grad(lambda w: scan(step, (w, 0), length=16)[0][0].sum())(START)

    assert_close(slope(fo.scan), slope(loop))


@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_members_with_their_own_draws_and_closures(order):
    def after(scan):
        def member(w, gain):
            step = lambda w, _: ((w * gain * torch.rand_like(gain)).sin(), None)  # noqa: E731
            return scan(step, w, length=7)[0].sum()

        torch.manual_seed(0)
        each = lambda f, w: vmap(f, (None, 0), randomness="different")(w, XS[0, 0])  # noqa: E731
        if order == "vmap of grad":
            return each(grad(member), START)
        return grad(lambda w: each(member, w).square().sum())(START)

    assert_close(after(fo.scan), after(loop))


@pytest.mark.torch_version
@pytest.mark.parametrize("way", ["jacrev twice", "vjp"])
def test_dropout_is_the_same_again_at_other_levels(way):
    def after(scan):
        def step(w, x, rate):
            return w + rate * torch.dropout(w.outer(x).T, 0.5, True).sum(0).sin(), None

        torch.manual_seed(0)
        run = lambda w, rate: scan(step, w, XS[:5, 0], args=(rate,))[0]  # noqa: E731
        return vjp(run, START, RATE)[1](START) if way == "vjp" else WAYS[way](run)(START, RATE)

    assert_close(after(fo.scan), after(loop))


@pytest.mark.parametrize("way", ["grad", "autograd", "vmap of grad"])
def test_a_scan_within_a_scan(way):
    def after(scan):
        def outer(w, x, rate):
            inner = lambda w, y, x: ((w * x + y).sin(), None)  # noqa: E731
            return scan(inner, w, XS[0], args=(x * rate,))[0], None

        return WAYS[way](lambda w, r: scan(outer, w, XS[:5, 0], args=(r,))[0].sum())(START, RATE)

    assert_close(after(fo.scan), after(loop))


def test_a_vectorized_jacobian():
    def after(scan):
        run = lambda w: scan(lambda w, x: ((w * x).sin(), w), w, XS[:, 0])[1]  # noqa: E731
        return torch.autograd.functional.jacobian(run, START, vectorize=True)

    assert_close(after(fo.scan), after(loop))


@pytest.mark.parametrize("way", ["value", "no_grad", "grad", "grad twice", "autograd twice"])
def test_a_body_may_change_its_carry_in_place(way):
    init = {"count": torch.tensor(0), "total": torch.zeros(4).double()}

    def in_place(carry, x, w):
        carry["count"] += 1
        carry["total"] += (w * (x * carry["count"])).sin()
        return carry, carry["total"]

    def run(w, rate):
        return fo.scan(in_place, init, XS[:, 0], args=(w * rate,))[1].square().sum()

    def exact(w, rate):
        return (w * rate * XS[:, 0] * torch.arange(1, 12)[:, None]).sin().cumsum(0).square().sum()

    assert_close(WAYS[way](run)(START, RATE), WAYS[way](exact)(START, RATE))
    assert not init["count"] and not init["total"].any()


@pytest.mark.parametrize("way", ["grad", "autograd"])
def test_batch_norms_buffers_in_the_carry(way):
    def after(scan):
        def step(carry, x):
            w, buffers = carry
            moved = torch.nn.functional.batch_norm(x, *buffers, w, training=True).sin().mean(0)
            return (w + moved, buffers), None

        def run(w, rate):
            (w, buffers), _ = scan(step, (w, [START * 0, START * 0 + 1]), XS)
            return torch.nn.functional.batch_norm(XS[0], *buffers, w * rate).sin().sum()

        return WAYS[way](run)(START, RATE)

    assert_close(after(fo.scan), after(loop))


def test_a_carry_of_8_bit_floats():
    small = torch.ones(2).to(torch.float8_e4m3fn)
    assert fo.scan(lambda c, _: (c, c.float()), small, length=3)[1].sum() == 6


def test_it_casts_the_same_again():
    def after(scan):
        w = START.float().requires_grad_()
        with torch.autocast("cpu"):
            step = lambda w, x: (w + (x.T @ (x @ w[:, None])).sin()[:, 0], None)  # noqa: E731
            last = scan(step, w, XS.float())[0]
        return torch.autograd.grad(last.sum(), w)

    assert_close(after(fo.scan), after(loop))


@pytest.mark.parametrize("way", ["grad", "autograd"])
def test_it_keeps_few_carries(way):
    alive, most = set(), [0]

    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda x: x.clone())
        backward = staticmethod(lambda ctx, x: x * ctx.saved_tensors[0].sign().abs())

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)
            memory = torch.func.debug_unwrap(output).untyped_storage()
            alive.add(torch.multiprocessing.reductions.StorageWeakRef(memory))
            alive.difference_update([x for x in alive if x.expired()])
            most[0] = max(most[0], len(alive))

    run = lambda w, _: fo.scan(lambda w, _: (Counted.apply(w), None), w, length=400)[0].sum()  # noqa: E731
    WAYS[way](lambda w, r: run(w, r) * r)(START, RATE)
    assert most[0] <= 2 * 20


def test_it_is_jaxs():
    jax = pytest.importorskip("jax")

    def run(scan, sin, rate, xs):
        def step(carry, x):
            total = sin(carry["total"] * rate + x[0].sum())
            return {"total": total, "count": carry["count"] + 1}, (total * x[1], None)

        return scan(step, {"total": 0.0, "count": 0}, (xs[:, 0], xs[:, 1]))

    carry, (ys, none) = run(fo.scan, torch.sin, 0.5, XS.float())
    theirs, (their_ys, _) = run(jax.lax.scan, jax.numpy.sin, 0.5, XS.float().numpy())
    assert (carry["count"], none) == (11, None)
    assert_close(carry["total"].item(), theirs["total"].item(), rtol=1e-5, atol=1e-5)
    assert_close(ys, torch.tensor(their_ys.tolist()))


@pytest.mark.parametrize("way", ["grad", "autograd", "vmap of grad"])
def test_a_tensor_that_is_closed_over_is_refused_whenever_it_is_used(way):
    def run(w, rate):
        return fo.scan(
            lambda c, _: ((c[0] * (rate if c[1] == 7 else 1), c[1] + 1), None), (w, 0), length=9
        )[0][0].sum()

    with pytest.raises(ValueError, match="Pass it in `args`"):
        WAYS[way](run)(START, RATE)


def test_a_body_that_takes_other_data_the_second_time_is_refused():
    batches = iter(draw((20, 4), "batches"))
    with pytest.raises(RuntimeError, match="steps 6 to 8 of `f` gave other results"):
        grad(lambda w: fo.scan(lambda w, _: (w * next(batches), None), w, length=9)[0].sum())(START)


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda c, x: ({"v": c["w"]}, None), {}, "the new carry does not match init: it lacks 'w'"),
        (lambda c, x: ({"w": c["w"][:2]}, None), {}, r"carry\['w'\] from .*\(4,\) to .*\(2,\)"),
        (lambda c, x: ({"w": c["w"].float()}, None), {}, "float64 .* to torch.float32"),
        (lambda c, x: c, {}, "the pair"),
        (lambda c, x: (c, c["w"][: int(x)]), {"xs": torch.arange(3)}, "y cannot be stacked"),
        (None, {"xs": {"a": XS}}, r"xs\['a'\] has 11 steps, and `length` 3"),
        (None, {"xs": [1, 2, 3]}, "no tensor with an axis"),
        (None, {"length": None}, "Pass the number of steps"),
        (None, {"length": -1}, "length"),
        (None, {"args": RATE}, "Pass a tuple"),
    ],
)
def test_bad_input(f, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fo.scan(f or (lambda c, x: (c, None)), {"w": START}, **{"length": 3} | options)


def test_no_steps():
    assert fo.scan(lambda c, x: (c + 1, c), 0, length=0) == (0, None)


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize(
    ("batch", "shape"), [((7, 7), (7, 7, 3)), ((4, 2), (4, 2, 2)), ((3,), (3, 3, 3)), ((1,), (1,))]
)
def test_a_tensordict_loses_and_gains_the_first_axis_of_its_batch(batch, shape, records):
    make = pytest.importorskip("tensordict").TensorDict
    x = draw(shape, "x").requires_grad_(records)
    xs = make({"x": x, "inner": make({"x": x}, shape)}, batch)

    def step(carry, row):
        assert (row.batch_size, row["inner"].batch_size) == (batch[1:], shape[1:])
        return carry, row.apply(lambda x: 2 * x)

    with torch.set_grad_enabled(records):
        ys = fo.scan(step, None, xs)[1]
    assert (ys.batch_size, ys["inner"].batch_size) == (batch, shape)
    assert_close([ys["x"], ys["inner", "x"]], [2 * x] * 2)
    if records:
        assert_close(torch.autograd.grad(ys["x"].sum(), x)[0], torch.full_like(x, 2))


@pytest.mark.parametrize("kind", ["no batch", "lazy", "text"])
def test_other_tensordicts_are_cut_into_steps(kind):
    tensordict, x = pytest.importorskip("tensordict"), draw((5, 5), "x")
    rows = [tensordict.TensorDict(x=row, name=str(i)) for i, row in enumerate(x)]
    xs = {
        "no batch": tensordict.TensorDict(x=x),
        "lazy": tensordict.lazy_stack(rows),
        "text": torch.stack(rows),
    }[kind]
    names = []

    def step(total, row):
        names.append(row["name"] if "name" in row else str(len(names)))
        return total + row["x"], row.select("x")

    total, ys = fo.scan(step, torch.zeros(5).double(), xs)
    assert names == list("01234") and ys.batch_size == (5,)
    assert_close([total, ys["x"]], [x.sum(0), x])
