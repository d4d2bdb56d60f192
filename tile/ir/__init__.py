"""The typed SSA form of a kernel, which the interpreter runs and the back ends lower."""
