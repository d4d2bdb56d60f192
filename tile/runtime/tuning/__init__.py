"""Timing kernels, and choosing between configurations by their times."""
