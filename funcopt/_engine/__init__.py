"""The tuned path: trace a step once, and replay it as a few fused passes over memory."""
