"""Write docs/reference.md: python -m scripts.reference"""

from scripts.reference.page import PAGE, page

PAGE.write_text(page())
