"""Compile the scientific workloads at their real sizes, with no GPU, and print what each costs.

    python -m benchmarks.science [--all-tiles] [--explain] [WORD ...]

Words choose cases.
"""

import argparse
import os
import re
import time

os.environ["TILE_CACHE_DIR"] = "off"

from benchmarks.science import WORKLOADS
from tile import TileError
from tile.runtime.compiling.ptxas import assemble


def describe(launch, explain):
    start = time.perf_counter()
    try:
        compiled = launch.compile()
    except TileError as error:
        return f"refused: {str(error).splitlines()[0]}"
    assembly = assemble(compiled.ptx)
    seconds = time.perf_counter() - start
    barriers = len(re.findall(r"\bbar(?:rier)?\.(?:sync|red)", compiled.ptx))
    costs = (
        f"{compiled.program.threads:4} threads {assembly.registers:3} registers "
        f"{assembly.spill_bytes:5} B spilled {compiled.program.shared_bytes:6} B shared "
        f"{barriers:3} barriers {seconds:5.2f} s"
    )
    return f"{costs}\n{compiled.explain()}\n" if explain else costs


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--all-tiles", action="store_true")
    parser.add_argument("--explain", action="store_true")
    options = parser.parse_args()
    for name, workload in WORKLOADS.items():
        if any(word in name for word in options.words or [""]):
            for tiles in workload.tiles if options.all_tiles else [workload.chosen_tiles()]:
                extents = "x".join(map(str, tiles.values()))
                for launch in workload.blank_launches(tiles):
                    costs = describe(launch, options.explain)
                    print(f"{name:22} {extents:9} {costs}", flush=True)


if __name__ == "__main__":
    main()
