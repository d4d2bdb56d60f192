"""Launches as operations in PyTorch's graphs. Only `operators` and `dynamo` import PyTorch."""
