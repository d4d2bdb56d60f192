"""The reference page, from the docstrings and entries.toml."""
