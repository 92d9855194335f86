"""Differentially private training: clip each example's gradient, add noise, count the cost."""

from funcopt._core import recipes as _recipes
from funcopt.privacy._accounting import calibrate_noise as calibrate_noise, epsilon as epsilon
from funcopt.privacy._clip import clipped_grad as clipped_grad
from funcopt.privacy._noise import add_noise as add_noise
from funcopt.privacy._sampler import PoissonSampler as PoissonSampler

_recipes.publish(globals())
