"""Native CPU code beside parallel Numba, NumPy's BLAS and PyTorch. See `__main__`."""
