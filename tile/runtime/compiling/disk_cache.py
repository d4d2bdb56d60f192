"""Files that outlive the process. A missing, damaged or read-only cache only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import threading
from functools import cache
from pathlib import Path
from typing import Any

DEFAULT_BYTES = 1 << 30
_ENTRY = re.compile(r"[0-9a-f]{64}\.(host|native|program|tuning)\.json(\.[\d.]+\.tmp)?")


def directory() -> Path | None:
    """None if the user has turned the cache off."""
    chosen = os.environ.get("TILE_CACHE_DIR")
    if chosen is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tile")
    return None if chosen.lower() in ("", "0", "off", "none") else Path(chosen)


def size_limit() -> int:
    text = os.environ.get("TILE_CACHE_SIZE") or str(DEFAULT_BYTES)
    if not text.isdecimal():
        raise ValueError(f"TILE_CACHE_SIZE must be a number of bytes, not {text!r}")
    return int(text)


@cache
def compiler_version() -> str:
    """A digest of the compiler's own source, so that no edit or upgrade meets an old entry."""
    import llvmlite  # which does not load LLVM

    digest = hashlib.sha256(llvmlite.__version__.encode())
    for folder, folders, files in os.walk(Path(__file__).parents[2], followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in files if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:  # pathlib takes twice as long
                digest.update(file.read())
    return digest.hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def entry_name(kind: str, *parts: str) -> str:
    return f"{_digest(parts)}.{kind}.json"


def read(name: str, touch: bool = True, *, own: bool = False) -> Any:
    """What was written under that name, or None.

    With `own`, only if no other user could have written it. That is for code that the host runs.
    """
    if (folder := directory()) is None:
        return None
    try:
        with open(folder / name, "rb") as file:
            if own and not _is_own(os.fstat(file.fileno())):
                return None
            entry = json.loads(file.read())
        if entry["checksum"] != _digest([name, entry["content"]]):
            return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    if touch:  # entries leave in the order of their last use
        with contextlib.suppress(OSError):
            os.utime(folder / name)
    return entry["content"]


def _is_own(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def write(name: str, content: Any) -> None:
    """Other processes see the whole entry or none of it."""
    if (folder := directory()) is None:
        return
    text = json.dumps({"checksum": _digest([name, content]), "content": content}, indent=1)
    partial = folder / f"{name}.{os.getpid()}.{threading.get_ident()}.tmp"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.touch(0o644)
        partial.write_text(text)
        partial.replace(folder / name)
        # Listing a large cache takes as long as a compile, so it waits for a 64th of the limit.
        limit = size_limit()
        if int(name[:8], 16) / 16**8 * limit < 64 * len(text):
            trim(limit)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Our own files, least recently used first."""
    folder, found = directory(), []
    with contextlib.suppress(OSError):
        for path in folder.iterdir() if folder else ():
            if _ENTRY.fullmatch(path.name):
                with contextlib.suppress(OSError):  # another process has removed it
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def trim(limit: int) -> None:
    found = entries()
    excess = sum(status.st_size for _, status in found) - limit
    for path, status in found:
        if excess <= 0 and limit:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size
