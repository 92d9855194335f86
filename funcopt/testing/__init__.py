"""Checks that a stage of your own keeps the promises that the built-in ones do."""

from funcopt._base import exports as _exports
from funcopt.testing._check import CHECKS as CHECKS, check_transform as check_transform

_exports.list_exports(globals())
