"""The kernels that scientists write, each as the manual or NumPy suggests, and with no hints.

Nothing here needs a GPU. `python -m benchmarks.science` compiles them all at their real sizes, and
`pytest benchmarks/test_science.py` times them beside CUDA C.
"""

from benchmarks.science import dense, fourier, irregular, pairs, sampling, scatters, stencils

FAMILIES = stencils, pairs, scatters, fourier, irregular, dense, sampling
WORKLOADS = {each.name: each for family in FAMILIES for each in family.WORKLOADS}
