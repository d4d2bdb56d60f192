"""Launches as operations in PyTorch's graphs. Only a tracer loads the parts that import PyTorch."""
