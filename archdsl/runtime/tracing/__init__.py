"""Run a live PyTorch model, and record what it does as a graph of the language's layers."""

from archdsl.runtime.tracing.tidying import tidy
from archdsl.runtime.tracing.trace import BATCH, Trace
from archdsl.runtime.tracing.tracer import Tracer

__all__ = ["BATCH", "Trace", "Tracer", "tidy"]
