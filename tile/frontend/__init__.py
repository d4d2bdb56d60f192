"""From Python source to IR, by interpreting the syntax tree with proxies for run-time values."""

from tile.frontend.source import capture_source
from tile.frontend.translation import Placeholder, translate

__all__ = ["Placeholder", "capture_source", "translate"]
