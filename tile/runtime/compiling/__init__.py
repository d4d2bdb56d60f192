"""From IR to programs, each made once, and what `kernel.compile` shows of them."""
