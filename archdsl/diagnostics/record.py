"""One record for every error and warning, whoever shows it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from archdsl.diagnostics.render import render
from archdsl.diagnostics.source import Span


class Edit(NamedTuple):
    span: Span
    text: str


class Premise(NamedTuple):
    """What a fix takes for granted about the input of the layer that is written at `span`."""

    span: Span
    quantity: Literal["rank", "features"]
    value: int


class Fix(NamedTuple):
    """Edits that cure a fault. Only a `certain` one, which keeps the meaning, is applied unasked."""

    description: str
    edits: tuple[Edit, ...]
    certain: bool = False
    premise: Premise | None = None

    @staticmethod
    def replacing(span: Span, text: str, description: str = "") -> "Fix":
        return Fix(description or f"write {text}", (Edit(span, text),))


@dataclass(eq=False)
class Diagnostic:
    code: str
    message: str
    span: Span
    severity: Literal["error", "warning"] = "error"
    label: str = ""
    related: list[tuple[Span, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    help: str | None = None
    fixes: list[Fix] = field(default_factory=list)
    cause: int | None = None
    """Tells apart faults at one place with different causes, such as two entries of a legend."""

    def to_json(self) -> dict[str, Any]:
        return {
            "severity": self.severity,
            "code": self.code,
            "message": self.message,
            "notes": self.notes,
            "help": self.help,
            **_place(self.span),
            "fixes": [
                {
                    "description": fix.description,
                    "certain": fix.certain,
                    "edits": [
                        {**_place(span), "old": span.text, "new": text}
                        for span, text in fix.edits
                    ],
                }
                for fix in self.fixes
            ],
            "related": [
                {"message": message, **_place(span)} for span, message in self.related
            ],
        }

    def __str__(self) -> str:
        return render(self)


def distinct(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """The diagnostics in the order of the text. A fault in a block that is used often is kept once."""
    first: dict[object, Diagnostic] = {}
    for diagnostic in diagnostics:
        span = diagnostic.span
        first.setdefault(
            (diagnostic.code, span.source.name, span.start, span.end, diagnostic.cause),
            diagnostic,
        )
    files = list(
        dict.fromkeys(diagnostic.span.source.name for diagnostic in first.values())
    )
    return sorted(
        first.values(),
        key=lambda each: (files.index(each.span.source.name), each.span.start),
    )


def _place(span: Span) -> dict[str, Any]:
    line, column = span.source.position(span.start)
    return {"file": span.source.name, "line": line, "column": column}


class Fault(Exception):
    """Raised inside the compiler. A stage catches it, records it and carries on."""

    def __init__(
        self,
        code: str,
        message: str,
        span: Span,
        *,
        label: str = "",
        related: Iterable[tuple[Span, str]] = (),
        help: str | None = None,
        fixes: Iterable[Fix] = (),
    ) -> None:
        super().__init__(message)
        self.diagnostic = Diagnostic(
            code, message, span, "error", label, [*related], [], help, [*fixes]
        )


class SpecError(ValueError):
    """The spec has errors. They are in `diagnostics`."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__(diagnostics)
        self.diagnostics = list(diagnostics)

    def __str__(self) -> str:
        return "\n" + "\n\n".join(map(str, self.diagnostics))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a stack that would lead into archdsl."""
        return str(self).strip().splitlines()


class UsageError(ValueError):
    """The request is wrong, not the spec: an unreadable file, an unknown net or override."""
