"""Where the elements of a tile live: in which thread, or at which byte of shared memory."""
