"""Optimisations, analyses and checks of whole kernels, which every device shares."""
