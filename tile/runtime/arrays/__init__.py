"""`tile.DeviceArray`, and the functions that make and copy arrays."""
