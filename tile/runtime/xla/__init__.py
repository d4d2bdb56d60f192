"""Launches as custom calls of XLA, for `tile.jax`."""
