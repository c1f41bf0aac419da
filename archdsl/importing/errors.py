"""The error that everything in this package raises."""

from archdsl.diagnostics import UsageError


class ImportRefused(UsageError):
    """The model does something that the language cannot say."""


def refusal(what: str, place: str, cure: str) -> ImportRefused:
    return ImportRefused(f"{what}:\n{place}\n{cure}")
