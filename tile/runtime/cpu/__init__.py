"""The interpreter, and the checks of `tile.checked`."""
