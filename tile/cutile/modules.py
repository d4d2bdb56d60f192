"""The modules that cuTile source imports from, beside the package itself."""

import sys
from types import ModuleType

from tile.cutile import compilation

# cuTile's private modules, each with the public names that TileGym imports from it.
_PRIVATE = {
    "_datatype": ("float4_e2m1fn", "float8_e4m3fn"),
    "_numeric_semantics": ("RoundingMode",),
    "_stub": ("pack_to_bytes",),
}


def add_modules(package_name: str) -> None:
    """Make them importable from the package, which already has its public names."""
    package = sys.modules[package_name]
    modules: dict[str, ModuleType] = {"compilation": compilation}
    for name, members in _PRIVATE.items():
        modules[name] = ModuleType(f"{package_name}.{name}")
        vars(modules[name]).update({member: getattr(package, member) for member in members})
    for name, module in modules.items():
        setattr(package, name, module)
        sys.modules[f"{package_name}.{name}"] = module
