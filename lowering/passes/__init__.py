"""Rewrites from tile IR to tile IR, which the CPU executor can check."""
