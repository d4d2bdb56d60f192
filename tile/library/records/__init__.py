"""Tiles of records, which are split into a plain tile for each field."""
