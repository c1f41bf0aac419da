"""Stage 1: text to a tree. Every node keeps its span in the text as it was typed."""

from archdsl.syntax.parser import parse

__all__ = ["parse"]
