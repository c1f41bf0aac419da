"""Run a causal net one position at a time, and generate text with that."""

from archdsl.runtime.stepping.form import stepwise
from archdsl.runtime.stepping.generating import generate

__all__ = ["generate", "stepwise"]
