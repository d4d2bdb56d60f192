"""Set up a virtual environment in .venv, if need be, and run something in it.

python3 scripts/run.py example [ARGS]     a GEMM, on the GPU if there is one
python3 scripts/run.py test [ARGS]        the tests; ARGS go to pytest
python3 scripts/run.py lowest [ARGS]      quick tests, on the lowest versions of our dependencies
python3 scripts/run.py lint               ruff, mypy and the rules for imports
python3 scripts/run.py benchmark [ARGS]   ours beside cuBLAS and others; needs a GPU
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin") / "python"

# They reach each library that we depend on, and take under a minute.
QUICK_TESTS = """
    tests/interop/test_array_interface.py tests/interop/test_dlpack.py tests/interop/test_exports.py
    tests/structs/test_layouts.py tests/ops/test_casts.py tests/ops/test_types.py
    tests/language/test_load_store.py tests/debugging/test_checked.py
    tests/runtime/test_arguments.py tests/runtime/test_cuda_driver.py
    tests/runtime/test_device_array.py tests/runtime/test_driver.py tests/runtime/test_staging.py
"""
BYTECODE = "-m compileall -q tile tests/sim"  # for the tests that start a process
IMPORT_RULES = "-c __import__('importlinter.cli').cli.lint_imports_command()"  # it has no -m
# With worksteal, neighbouring tests run in one process, and so share what it has compiled.
PYTEST = "-m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal"

# The extras that each task needs, and what it gives to Python.
TASKS = {
    "example": ("", ["examples/matmul.py"]),
    "test": ("[test,test-jax,test-torch]", [BYTECODE, PYTEST]),
    "lowest": ("[test]", [f"{PYTEST} {QUICK_TESTS}"]),
    "lint": ("[lint]", ["-m ruff check", "-m ruff format --check", "-m mypy", IMPORT_RULES]),
    "benchmark": ("[benchmark]", ["-m pytest --config-file=benchmarks/pytest.ini benchmarks"]),
}


def python(*arguments):
    if status := subprocess.call([str(PYTHON), *arguments], cwd=ROOT):
        sys.exit(status)


def install(extras):
    wanted = (ROOT / "pyproject.toml").read_bytes() + extras.encode() + bytes(ROOT)
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(wanted).hexdigest()[:16]}"
    if stamp.exists():
        return
    print(f"Installing tile{extras} in {ENVIRONMENT}", flush=True)
    if not any(ENVIRONMENT.glob("installed-*")):
        venv.create(ENVIRONMENT, with_pip=True)
    python("-m", "pip", "install", "--quiet", "--editable", f".{extras}")
    stamp.touch()


def put_lowest_versions_first():
    """Install each dependency at its lower bound, in a folder that hides the environment's."""
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [each.replace(">=", "==", 1) for each in project["dependencies"]]
    folder = ENVIRONMENT / f"lowest-{hashlib.sha256(repr(pins).encode()).hexdigest()[:16]}"
    print("Using", *pins, sep="\n  ", flush=True)
    if not folder.exists():
        python("-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder), *pins)
    os.environ["PYTHONPATH"] = str(folder)


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("tile needs Python 3.11 or later")
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extras, commands = TASKS[sys.argv[1]]
    install(extras)
    if sys.argv[1] == "lowest":
        put_lowest_versions_first()
    for command in commands:
        python(*command.split(), *(() if command is BYTECODE else sys.argv[2:]))


if __name__ == "__main__":
    main()
