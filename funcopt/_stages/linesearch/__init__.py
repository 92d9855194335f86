"""Stages that choose a step's length by evaluating the loss. They read values on the host."""
