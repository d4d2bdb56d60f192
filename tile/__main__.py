"""`python -m tile info` and `python -m tile cache`."""

from tile.runtime.command_line import main

main()
