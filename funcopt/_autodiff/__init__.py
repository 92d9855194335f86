"""Derivatives of long loops and of solvers, under autograd and `torch.func` alike."""
