"""Running a kernel: the general way for any arguments, and generated code for repeats."""
