"""Small functions for the host's own processor, for what Python would do too slowly."""
