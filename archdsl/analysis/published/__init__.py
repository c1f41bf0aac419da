"""Published models: a `config.json` of the transformers library becomes the spec of a bundled net."""

from archdsl.analysis.published.finding import Published, find

__all__ = ["Published", "find"]
