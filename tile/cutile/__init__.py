"""Stand-ins for the parts of cuTile that source written for it imports, and that we lack."""
