"""Differentially private training: clip each example's gradient, add noise, count the cost."""

from funcopt._core import recipes as _recipes
from funcopt.privacy._accounting import calibrate_noise, epsilon
from funcopt.privacy._clip import clipped_grad
from funcopt.privacy._noise import add_noise
from funcopt.privacy._sampler import PoissonSampler

__all__ = ["PoissonSampler", "add_noise", "calibrate_noise", "clipped_grad", "epsilon"]


_recipes.publish(globals())
