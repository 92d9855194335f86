"""Public names, gathered into the package."""

from funcopt._checkpoint.distributed import load_distributed_checkpoint
from funcopt._checkpoint.flat import load_state_dict, state_dict

__all__ = ["load_distributed_checkpoint", "load_state_dict", "state_dict"]
