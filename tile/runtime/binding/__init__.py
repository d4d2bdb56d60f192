"""From the Python values of a call to what is compiled in, and what is passed at run time."""
