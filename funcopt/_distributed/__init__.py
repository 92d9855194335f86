"""All that knows DTensor and process groups. torch.distributed is imported only when used."""
