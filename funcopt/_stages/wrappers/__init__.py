"""Stages that wrap another stage, and decide when and how it runs."""
