"""torch.optim's classes with fused steps. Change `torch.optim` to `funcopt.optim`."""

from funcopt._core import recipes as _recipes
from funcopt.optim._classes import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["Adagrad", "Adam", "AdamW", "RMSprop", "SGD"]

_recipes.publish(globals())
