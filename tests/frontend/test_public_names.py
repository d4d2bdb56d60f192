"""The package's names, as editors, type checkers and the reference page see them."""

import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import tile
from scripts.reference import page as reference
from tests.frontend import typed_kernels
from tile.library.registry import operations

ROOT = Path(__file__).parents[2]


def test_every_public_name_is_exported():
    public = {name for name, value in vars(tile).items() if not isinstance(value, ModuleType)}
    assert {name for name in public if not name.startswith("_")} <= set(tile.__all__)
    assert all(hasattr(tile, name) for name in tile.__all__)


def test_the_private_names_that_tilegym_imports():
    from tile._datatype import float4_e2m1fn, float8_e4m3fn
    from tile._numeric_semantics import RoundingMode
    from tile._stub import pack_to_bytes

    for each in (float4_e2m1fn, float8_e4m3fn, RoundingMode, pack_to_bytes):
        assert each is getattr(tile, each.__name__)


def test_the_version_is_the_distribution_s():
    assert (
        tile.__version__
        == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )


def test_the_reference_is_up_to_date():
    """This runs each of its examples."""
    assert reference.PAGE.read_text() == reference.page(), "run: python -m scripts.reference"


def test_each_entry_of_the_reference_is_complete():
    assert list(reference.omissions()) == [], "add these to scripts/reference/entries.toml"


def test_every_elementwise_operation_is_exported():
    defined = {name for name, x in vars(operations).items() if ".elementwise." in x.__module__}
    assert "cbrt" in defined and defined <= set(tile.__all__)


def test_annotated_kernels_run_and_pass_mypy():
    typed_kernels.main()
    command = sys.executable, "-m", "mypy", "--follow-imports=silent", typed_kernels.__file__
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout + checked.stderr
