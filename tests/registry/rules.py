"""The per-element optimizers and their parts."""

from tests.registry import Entry
from tests.registry.core import MATRICES, warm_cosine

RANDOM = {"optax": "Its draws are not JAX's, so it is checked by their distribution."}
REAL = {"complex": "It compares values with zero. Use contrib.split_real_and_imaginary."}


def this_step(lib, *args):
    """optax's Rprop, made to emit the update that it keeps for the next step."""
    late = lib.scale_by_rprop(*args)

    def update(updates, state, params=None):
        state = late.update(updates, state)[1]
        return state.prev_updates, state

    return lib.GradientTransformation(late.init, update)


def rprop(name, *args):
    return Entry(
        name,
        lambda lib: lib.rprop(*args),
        oracle=lambda lib: lib.chain(this_step(lib, *args), lib.scale(-1.0)),
        exempt=REAL,
    )


def stalling(call):
    """Falls, stalls through two reductions and their cooldowns, and falls again."""
    return {"value": [5.0, 4.0, 4.0, 4.5, *[3.99] * 14, 1.0, 1.0][call.step % 20]}


def plateau(name, **kwargs):
    def build(lib):
        return lib.chain(lib.adam(0.05), lib.contrib.reduce_on_plateau(**kwargs))

    def oracle(lib):
        """optax's branches need an int32 count, whatever the others are."""
        tx = build(lib)

        def update(updates, state, params, **extra):
            watch = state[1]._replace(count=state[1].count.astype("int32"))
            return tx.update(updates, (state[0], watch), params, **extra)

        return lib.GradientTransformationExtraArgs(tx.init, update)

    return Entry(name, build, oracle, extras=stalling, steps=20)


def schedule_free(name, build, parts=None):
    """`parts(optax)` gives the base optimizer, its warming rate, and the other arguments.

    optax weighs an iterate by the next step's rate, so it is given a rate that lags. Its update is
    a difference of parameters, so where it should be 0 it is rounding.
    """

    def oracle(lib):
        base, rate, *rest = parts(lib)
        tx = lib.contrib.schedule_free(base, lambda count: rate(count - 1), *rest)

        def update(updates, state, params):
            updates, new = tx.update(updates, state, params)
            moved = lib.tree.norm(lib.tree.sub(new.z, state.z)) > 0
            return lib.tree.scale(moved, updates), new

        return lib.GradientTransformation(tx.init, update)

    return Entry(f"contrib.{name}", build, parts and oracle, chains=False)


def warming_sgd(lib):
    rate = lib.linear_schedule(0.0, 0.5, 4)
    return lib.chain(lib.add_decayed_weights(0.1), lib.sgd(rate)), rate, 0.8, 1.0


def warming_adamw(lib):
    rate = lib.linear_schedule(0.0, 0.25, 4)
    return lib.adamw(rate, 0.0, 0.9, 1e-3, weight_decay=0.1), rate, 0.8


def ademamix(lib):
    b3, alpha = lib.linear_schedule(0.5, 0.875, 4), lib.linear_schedule(0.0, 4.0, 4)
    return lib.contrib.ademamix(0.05, 0.8, 0.9, b3, alpha, 1e-3, 1e-4, None, 0.1, MATRICES)


ENTRIES = [
    Entry("nadam", lambda lib: lib.nadam(0.05)),
    Entry("nadamw", lambda lib: lib.nadamw(0.05)),
    Entry("nadamw:masked", lambda lib: lib.nadamw(0.05, 0.8, 0.9, 1e-3, 1e-4, None, 0.1, MATRICES)),
    Entry("amsgrad", lambda lib: lib.amsgrad(0.05)),
    Entry("amsgrad:raw_mu", lambda lib: lib.amsgrad(0.05, 0.8, 0.5, 1e-3, 1e-4, None, False)),
    Entry("scale_by_amsgrad", lambda lib: lib.scale_by_amsgrad(b2=0.5, bias_correction_nu=False)),
    Entry("adamax", lambda lib: lib.adamax(0.05)),
    Entry("adamaxw", lambda lib: lib.adamaxw(0.05)),
    Entry("adamaxw:masked", lambda lib: lib.adamaxw(0.05, 0.8, 0.7, 1e-2, 0.1, MATRICES)),
    Entry("scale_by_adamax", lambda lib: lib.scale_by_adamax(0.5, 0.9, 0.1)),
    Entry("adabelief", lambda lib: lib.adabelief(0.05)),
    Entry(
        "adabelief:nesterov",
        lambda lib: lib.adabelief(0.05, 0.8, 0.9, 1e-3, 1e-4, 0.1, MATRICES, nesterov=True),
    ),
    Entry("scale_by_belief", lambda lib: lib.scale_by_belief(0.5, 0.9)),
    Entry("yogi", lambda lib: lib.yogi(0.05)),
    Entry("yogi:fast", lambda lib: lib.yogi(warm_cosine(lib), 0.8, 0.5, 0.1)),
    Entry("scale_by_yogi", lambda lib: lib.scale_by_yogi(0.8, 0.9, 1e-2, 1e-3, 0.5)),
    # In float32 optax finds ρ, about 6, as the difference of two numbers near 2,000.
    Entry("radam", lambda lib: lib.radam(0.05), steps=10, slack=1e3),
    Entry(
        "radam:nesterov", lambda lib: lib.radam(0.05, 0.8, 0.875, 1e-3, 1e-4, 4.5, nesterov=True)
    ),
    Entry("scale_by_radam", lambda lib: lib.scale_by_radam(b2=0.875), steps=10),
    Entry("adagrad", lambda lib: lib.adagrad(0.05)),
    Entry("adagrad:from_zero", lambda lib: lib.adagrad(warm_cosine(lib), 0.0, 1e-2)),
    Entry("scale_by_rss", lambda lib: lib.scale_by_rss(1.0, 0.1)),
    Entry("rmsprop", lambda lib: lib.rmsprop(0.05)),
    Entry(
        "rmsprop:centered",
        lambda lib: lib.rmsprop(warm_cosine(lib), 0.8, 1e-2, 0.5, False, True, 0.7, True),
    ),
    Entry("scale_by_rms", lambda lib: lib.scale_by_rms(0.8, 1e-2, 0.5, False, True)),
    Entry("scale_by_stddev", lambda lib: lib.scale_by_stddev()),
    Entry("scale_by_stddev:corrected", lambda lib: lib.scale_by_stddev(0.8, 0.1, 0.5, True, True)),
    Entry("adadelta", lambda lib: lib.adadelta(), oracle=lambda lib: lib.adadelta(1.0)),
    Entry("adadelta:masked", lambda lib: lib.adadelta(0.5, 0.8, 1e-2, 0.1, MATRICES)),
    Entry("scale_by_adadelta", lambda lib: lib.scale_by_adadelta(0.5, 0.1)),
    Entry("sign_sgd", lambda lib: lib.sign_sgd(0.05)),
    Entry("signum", lambda lib: lib.signum(0.05)),
    Entry("signum:fast", lambda lib: lib.signum(warm_cosine(lib), 0.3)),
    Entry("scale_by_sign", lambda lib: lib.scale_by_sign()),
    Entry("lion", lambda lib: lib.lion(0.05)),
    Entry("lion:masked", lambda lib: lib.lion(0.05, 0.5, 0.7, None, 0.1, MATRICES)),
    Entry("scale_by_lion", lambda lib: lib.scale_by_lion(0.3, 0.7, mode="refined")),
    Entry("scale_by_lion:smooth", lambda lib: lib.scale_by_lion(mode="smooth", smooth_beta=3.0)),
    rprop("rprop", 0.05),
    rprop("rprop:bounded", 0.1, 0.3, 1.5, 0.02, 0.2),
    Entry(
        "scale_by_rprop",
        lambda lib: lib.scale_by_rprop(0.1),
        lambda lib: this_step(lib, 0.1),
        exempt=REAL,
    ),
    # optax extrapolates by 1 - b2 and the paper by b2; tests/stages pins the paper's.
    Entry("adan", lambda lib: lib.adan(0.05, extrapolation=0.08), lambda lib: lib.adan(0.05)),
    Entry("adan:masked", lambda lib: lib.adan(0.05, 0.8, 0.5, 0.9, 1e-3, 1e-4, 0.1, MATRICES)),
    Entry("scale_by_adan", lambda lib: lib.scale_by_adan(b2=0.5)),
    Entry("optimistic_gradient_descent", lambda lib: lib.optimistic_gradient_descent(0.05)),
    Entry("optimistic_adam_v2", lambda lib: lib.optimistic_adam_v2(0.05)),
    Entry(
        "optimistic_adam_v2:plain",
        lambda lib: lib.optimistic_adam_v2(0.05, alpha=0.7, beta=0.2, b2=0.9, nesterov=False),
    ),
    Entry("scale_by_optimistic_gradient", lambda lib: lib.scale_by_optimistic_gradient(0.5, 2.0)),
    Entry("ema", lambda lib: lib.ema(0.9)),
    Entry("ema:biased", lambda lib: lib.ema(0.5, debias=False)),
    Entry("keep_params_nonnegative", lambda lib: lib.keep_params_nonnegative(), exempt=REAL),
    Entry("zero_nans", lambda lib: lib.zero_nans()),
    Entry("add_noise", lambda lib: lib.add_noise(0.1, 0.5, key=1), exempt=RANDOM),
    Entry("noisy_sgd", lambda lib: lib.noisy_sgd(0.05, key=2), exempt=RANDOM),
    Entry("contrib.ademamix", lambda lib: lib.contrib.ademamix(0.05)),
    Entry("contrib.ademamix:schedules", ademamix),
    Entry("contrib.scale_by_ademamix", lambda lib: lib.contrib.scale_by_ademamix(b3=0.95)),
    Entry("contrib.adopt", lambda lib: lib.contrib.adopt(0.05)),
    Entry("contrib.adopt:nesterov", lambda lib: lib.contrib.adopt(0.05, 0.8, 0.9, nesterov=True)),
    Entry(
        "contrib.scale_by_adopt",
        lambda lib: lib.contrib.scale_by_adopt(0.5, 0.9, 0.3, use_clipping=False),
    ),
    schedule_free(
        "schedule_free",
        lambda lib: lib.contrib.schedule_free(lib.rmsprop(0.1), warm_cosine(lib), 0.8, 1.0),
        lambda lib: (lib.rmsprop(0.1), warm_cosine(lib), 0.8, 1.0),
    ),
    schedule_free("schedule_free_sgd", lambda lib: lib.contrib.schedule_free_sgd()),
    schedule_free(
        "schedule_free_sgd:warmup",
        lambda lib: lib.contrib.schedule_free_sgd(0.5, 4, 0.8, 0.1, 1.0),
        warming_sgd,
    ),
    schedule_free("schedule_free_adamw", lambda lib: lib.contrib.schedule_free_adamw(0.25)),
    schedule_free(
        "schedule_free_adamw:warmup",
        lambda lib: lib.contrib.schedule_free_adamw(0.25, 4, 0.8, 0.9, 1e-3, 0.1),
        warming_adamw,
    ),
    plateau("contrib.reduce_on_plateau"),
    plateau(
        "contrib.reduce_on_plateau:cooldown",
        factor=0.5,
        patience=2,
        atol=0.1,
        cooldown=1,
        accumulation_size=2,
        min_scale=0.3,
    ),
    Entry(
        "contrib.split_real_and_imaginary",
        lambda lib: lib.contrib.split_real_and_imaginary(lib.adamw(0.05)),
    ),
]
