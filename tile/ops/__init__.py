"""The ops of the IR, each with its type rule and its meaning in NumPy."""
