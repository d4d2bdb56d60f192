"""The functions and classes that kernels call. Each checks its arguments and emits `tile.ops`."""
