"""A PTX simulator that stands in for the GPU in tests. See docs/simulator.md."""
