"""A kernel as a header and a C file, which need only the CUDA driver."""
