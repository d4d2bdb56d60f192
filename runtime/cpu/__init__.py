"""The CPU executor, and the checks of `tile.checked`."""
