"""The CPU back end: from tile IR to machine code in which one thread runs a block at a time."""
