"""A chain inside a `torch.optim.Optimizer`, for loops and trainers that expect one."""
