"""Make a built model faster, by rewriting its checked graph."""

from archdsl.runtime.tuning.inference import optimize

__all__ = ["optimize"]
