"""Prove that no position of a net sees a later one, and say how each value can grow position by position."""

from archdsl.analysis.causality.timeline import Leak, Timeline

__all__ = ["Leak", "Timeline"]
