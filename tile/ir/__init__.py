"""The typed SSA form of a kernel, which the CPU executor runs and the back end lowers."""
