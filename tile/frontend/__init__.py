"""From Python source to IR."""

from tile.frontend.arguments import Placeholder

__all__ = ["Placeholder"]
