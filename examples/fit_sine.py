"""Fit a + bx + cx² + dx³ to sin x. Gradients are values, so there are none to zero."""

import math

import torch

import funcopt as fo

x = torch.linspace(-math.pi, math.pi, 2000)


def loss(p):
    return (p["a"] + p["b"] * x + p["c"] * x**2 + p["d"] * x**3 - x.sin()).square().sum()


def fit():
    params = {name: torch.zeros(()) for name in "abcd"}
    tx = fo.sgd(1e-6)
    state = tx.init(params)
    for _ in range(2000):
        grads = torch.func.grad(loss)(params)
        params, state = fo.step(tx, params, grads, state)
    return params


if __name__ == "__main__":
    params = fit()
    print(*(f"{name} = {value:.5f}," for name, value in params.items()), f"loss {loss(params):.5f}")
