"""cuTile's ahead-of-time interface, which is not supported. Ours is `kernel.export`."""

from tile.cutile.unsupported import Unsupported

_NAMES = """
    ArrayConstraint CallingConvention ConstantConstraint ConstantValue DataclassConstraint
    KernelSignature ListConstraint MulticastArrayConstraint ParameterConstraint ScalarConstraint
    TupleConstraint demangle_kernel_name export_kernel mangle_kernel_name
"""


def __getattr__(name: str) -> Unsupported:
    if name not in _NAMES.split():  # PyTorch, for one, asks every module for names of its own
        raise AttributeError(name)
    return Unsupported(f"compilation.{name}")
