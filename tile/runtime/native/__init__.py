"""Runs the CPU back end's code: loads it, finds it threads, and answers what it asks."""
