"""GPU kernels written as programs on whole tiles."""
