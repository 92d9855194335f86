"""Checks, arithmetic on one tensor, pytrees, and every private torch API that we call."""
