"""Places in a spec, and what is said about them. Every stage builds on this one."""

from archdsl.diagnostics.record import (
    Diagnostic,
    Edit,
    Fault,
    Fix,
    SpecError,
    UsageError,
    distinct,
)
from archdsl.diagnostics.source import Source, Span

__all__ = [
    "Diagnostic",
    "Edit",
    "Fault",
    "Fix",
    "Source",
    "Span",
    "SpecError",
    "UsageError",
    "distinct",
]
