"""`python -m tile`: what it found on this machine, what is in its cache, and exports."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import sys
import time
from collections.abc import Iterator

from tile.errors import TileError
from tile.lowering.target import find_target
from tile.runtime.compiling import disk_cache
from tile.runtime.compiling.ptxas import find_ptxas
from tile.runtime.driver import DriverError
from tile.runtime.drivers import current_driver
from tile.runtime.settings import current_device


def _version(distribution: str, otherwise: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return otherwise


def _gpus() -> Iterator[tuple[str, str]]:
    try:
        driver = current_driver()
    except DriverError as error:
        yield "GPU", f"none: {error}"
        return
    yield "driver", str(driver)
    for ordinal, card in enumerate(driver.cards()):
        try:
            code = f"runs {find_target(card.arch).name} code"
        except TileError as error:
            code = error.message
        yield f"GPU {ordinal}", f"{card.name}, {card.arch}, {card.processors} SMs; {code}"


def _libdevice() -> str:
    from tile.lowering.libdevice import find_libdevice

    try:
        return str(find_libdevice())
    except TileError as error:
        return str(error)


def info() -> None:
    rows = [
        ("tile", _version("tile-gpu", "from a checkout")),
        ("Python", platform.python_version()),
    ]
    for name in ("numpy", "ml_dtypes", "llvmlite", "cuda-bindings", "cuda-pathfinder"):
        rows.append((name, _version(name, f"missing: pip install {name}")))
    rows += [
        *_gpus(),
        ("host arrays", f"run on {current_device()}"),
        ("libdevice", _libdevice()),
        ("ptxas", find_ptxas() or "none; for registers in explain(): pip install nvidia-cuda-nvcc"),
        ("cache", _cache_summary()),
    ]
    for name, text in rows:
        print(f"{name:16}{text}")


def _cache_summary() -> str:
    if disk_cache.directory() is None:
        return "off, by TILE_CACHE_DIR"
    sizes = [status.st_size for _, status in disk_cache.entries()]
    used, limit = sum(sizes) / 2**20, disk_cache.size_limit() / 2**20
    return f"{disk_cache.directory()}: {len(sizes)} entries, {used:.1f} of {limit:.0f} MiB"


def cache(action: str) -> None:
    if action == "clear":
        disk_cache.trim(0)
    for path, status in disk_cache.entries():
        content = disk_cache.read(path.name, touch=False) or {}
        name = content.get("entry") or content.get("kernel") or "(damaged)"
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime))
        print(f"{used}  {status.st_size / 1024:8.1f} KiB  {path.name.split('.')[1]:8} {name}")
    print(_cache_summary())


def export(arguments: argparse.Namespace) -> None:
    from tile.runtime.export.spelling import examples, find_kernel

    kernel, scope = find_kernel(arguments.kernel)
    args, constants = examples(arguments.arguments, scope)
    options = {"arch": arguments.arch} if arguments.arch else {}
    paths = kernel.export(arguments.folder, *args, name=arguments.name, **options, **constants)
    print(*paths, sep="\n")


def _export_parser(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("kernel", help="FILE.py:NAME or MODULE:NAME")
    parser.add_argument("folder")
    parser.add_argument("arguments", nargs="*", help="such as 'float16[:,:]', 0.5 or TILE=128")
    parser.add_argument(
        "--arch", action="append", help="may be repeated; sm_80 and sm_90 if absent"
    )
    parser.add_argument("--name", help="of the C function and the files; the kernel's if absent")
    return parser


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tile")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show what was found, and what to install")
    cache_parser = commands.add_parser("cache", help="list or clear the disk cache")
    cache_parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache_parser.add_argument("--clear", action="store_true", help="the same as `clear`")
    exporting = _export_parser(commands.add_parser("export", help="write a kernel as C"))
    if sys.argv[1:2] == ["export"]:  # only a parser with no commands lets options come anywhere
        arguments = exporting.parse_intermixed_args(
            sys.argv[2:], argparse.Namespace(command="export")
        )
    else:
        arguments = parser.parse_args()
    try:
        if arguments.command == "info":
            info()
        elif arguments.command == "export":
            export(arguments)
        else:
            cache("clear" if arguments.clear else arguments.action)
    except (ImportError, OSError, TileError, TypeError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
