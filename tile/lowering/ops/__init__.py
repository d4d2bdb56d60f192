"""The ops that only the back end has. They have no meaning on the CPU."""
