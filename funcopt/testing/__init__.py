"""Checks that a stage of your own keeps the promises that the built-in ones do."""

from funcopt.testing._check import CHECKS, check_transform

__all__ = ["CHECKS", "check_transform"]
