"""From the tile IR to PTX. `compiler.lower` is the way in; importing it loads LLVM."""
