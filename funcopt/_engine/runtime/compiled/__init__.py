"""A step as one operator inside `torch.compile`. Dynamo follows only `calls`."""
