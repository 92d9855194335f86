"""Optimizers: named chains of stages."""
