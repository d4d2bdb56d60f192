"""The ready kernels of a transformer, forward and backward, beside PyTorch and `torch.compile`."""
