"""Foreign arrays, dtypes and streams, read into one description, and exported again."""
