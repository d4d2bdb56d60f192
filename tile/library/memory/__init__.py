"""Arrays, and the ways to read and write them."""
