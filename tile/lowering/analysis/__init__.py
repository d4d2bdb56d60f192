"""What can be proved about a kernel without running it."""
