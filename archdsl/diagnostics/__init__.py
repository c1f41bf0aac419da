"""Places in a spec, and what is said about them. Every stage builds on this one."""

from archdsl.diagnostics.record import (
    Diagnostic,
    Edit,
    Fault,
    Fix,
    Premise,
    SpecError,
    UsageError,
    distinct,
)
from archdsl.diagnostics.source import NOWHERE, Source, Span

__all__ = [
    "NOWHERE",
    "Diagnostic",
    "Edit",
    "Fault",
    "Fix",
    "Premise",
    "Source",
    "Span",
    "SpecError",
    "UsageError",
    "distinct",
]
