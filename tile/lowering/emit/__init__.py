"""From scheduled IR to LLVM IR, one register at a time."""
