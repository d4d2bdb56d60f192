"""The operations of the language. Each module holds IR ops and the functions that build them."""
