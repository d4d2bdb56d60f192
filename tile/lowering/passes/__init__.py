"""Rewrites from tile IR to tile IR, which the interpreter can check."""
