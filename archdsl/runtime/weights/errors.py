"""The error that everything in this package raises."""

from archdsl.diagnostics import UsageError


class WeightsError(UsageError):
    """The weights cannot be read, or do not fit. The model has not been changed."""
