"""The `triton` back end: one kernel for each pass, which finds its leaves in a table."""
