"""Stages that transform updates, a file for each family."""
