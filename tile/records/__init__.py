"""Record types: their dtypes, and the classes that declare them."""
