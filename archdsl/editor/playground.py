"""What the page in `playground/` asks, and the answers, as JSON.

The page counts a text in UTF-16's units, so offsets are converted on the way in and out.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

from archdsl.analysis.checker import Checked
from archdsl.analysis.locate import locate
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.rows import rows
from archdsl.analysis.table import cells_of, summary
from archdsl.diagnostics import Diagnostic, Source, Span, SpecError, UsageError
from archdsl.editor.answers import Answers, Marker
from archdsl.memo import Memos

Json = dict[str, Any]
INPUT = "<input>"
"""The field for the input. No parameter can have this name."""


class Playground:
    def __init__(self) -> None:
        self._memos = Memos()
        self._last: tuple[Json, _Page] | None = None

    def answer(self, request: str) -> str:
        """Answers the page, in JSON.

        `request` has the `question`, its `arguments`, and the `draft` that it is about.
        """
        given = json.loads(request)
        if not self._last or self._last[0] != given["draft"]:
            self._last = given["draft"], _Page(self._memos, **given["draft"])
        try:
            answer = _QUESTIONS[given["question"]](self._last[1], *given["arguments"])
        except (SpecError, UsageError) as error:
            answer = {"refusal": str(error).strip()}
        return json.dumps(answer)


class _Page:
    """A spec's text, with the net that is chosen in it and what is typed in its fields."""

    def __init__(
        self, memos: Memos, text: str, net: str, fields: Mapping[str, str]
    ) -> None:
        self._source = Source("spec", text)
        self._wide = [
            match.start() for match in re.finditer("[\U00010000-\U0010ffff]", text)
        ]
        self._nets = Answers(self._source, memos).nets
        named = (each for each in self._nets if each.name == net)
        self._net = next(named, self._nets[0] if self._nets else None)
        typed = {
            name: value for name, value in fields.items() if value.strip() and self._net
        }
        offered = self._net.parameters if self._net else {}
        overrides = Overrides(
            {name: Expression(typed[name]) for name in offered if name in typed},
            typed.get(INPUT),
        )
        self._answers = Answers(
            self._source, memos, self._net.name if self._net else None, overrides
        )

    def _units(self, offset: int) -> int:
        return offset + bisect_left(self._wide, offset)

    def _offset(self, units: int) -> int:
        return bisect_left(range(len(self._source.text)), units, key=self._units)

    def _range(self, span: Span) -> list[int] | None:
        return (
            [self._units(span.start), self._units(span.end)]
            if span.source == self._source
            else None
        )

    @property
    def _report(self) -> Report:
        reports = self._answers.checked.reports
        if not reports:
            raise UsageError("there is no net to show yet")
        return reports[0]

    def check(self) -> Json:
        """The fields come even if a value in one is refused, so that it can be put right."""
        parameters = self._net.parameters if self._net else {}
        defaults = {
            name: each.default.span.text if each.default else ""
            for name, each in parameters.items()
        }
        form = {
            "nets": [each.name for each in self._nets],
            "net": self._net.name if self._net else "",
            "fields": {INPUT: "", **defaults} if self._net else None,
        }
        try:
            checked = self._answers.checked
        except UsageError as error:
            return {**form, "refusal": str(error)}
        if checked.reports and (circuit := self._report.circuit):
            form["fields"] = {
                INPUT: ", ".join(str(wire.tensor) for wire in circuit.inputs),
                **defaults,
            }
        is_complete = checked.reports and self._report.complete
        return {
            **form,
            **self._problems(checked),
            "hints": sorted(
                (self._units(at), text) for at, text in self._answers.shape_hints()
            ),
            "table": self._table() if is_complete else None,
        }

    def fixes(self) -> Json:
        return self._problems(self._answers.reviewed)

    def _problems(self, checked: Checked) -> Json:
        return {"problems": [self._problem(each) for each in checked.diagnostics]}

    def _problem(self, diagnostic: Diagnostic) -> Json:
        marker = Marker.of(diagnostic, self._source)
        fixes = [
            {
                "name": fix.description,
                "edits": [[self._range(span), text] for span, text in fix.edits],
            }
            for fix in diagnostic.fixes
            if all(span.source == self._source for span, _ in fix.edits)
        ]
        return {
            "range": self._range(marker.span),
            "severity": diagnostic.severity,
            "message": marker.message,
            "fixes": fixes,
        }

    def _table(self) -> Json:
        report = self._report
        heading, *body, total = cells_of(report)
        ranges = [
            *[None] * len(report.flat.inputs),
            *(self._range(row.span) for row in rows(report.flat)),
        ]
        return {
            "heading": heading,
            "rows": [{"cells": cells, "range": at} for cells, at in zip(body, ranges)],
            "total": total,
            "notes": list(summary(report)),
            "summary": f"{report.params:,} parameters · {report.macs:,} MACs",
        }

    def table(self, format: Any) -> Json:
        return {"text": self._report.written(format)}

    def picture(self, style: Any, direction: Any) -> Json:
        from archdsl.drawing import picture
        from archdsl.drawing.tikz import tikz

        canvas = picture(self._report, style, direction=direction)
        shown = re.sub(
            r'(?<=data-span=")(\d+) (\d+)(?="/>)',
            lambda span: " ".join(str(self._units(int(end))) for end in span.groups()),
            canvas.svg(linked=self._source),
        )
        return {"shown": shown, "svg": canvas.svg(), "tikz": tikz(canvas)}

    def program(self) -> Json:
        from archdsl.lower import generate

        return {"text": generate(self._report).program}

    def costs(self, shape: str) -> Json:
        from archdsl.formulas import derive

        costs = derive(self._report, shape=shape.strip() or None)
        return {"text": costs.text(), "latex": costs.latex()}

    def completions(self, units: int) -> Json:
        return {"completions": list(self._answers.completions(self._offset(units)))}

    def hover(self, units: int) -> Json:
        return {"text": self._answers.hover(self._offset(units))}

    def bundled(self, net: str) -> Json:
        return {"text": locate(net).text()}

    def from_config(self, config: str) -> Json:
        from archdsl.analysis.published.finding import from_config

        return {"text": from_config(config, "this config.json").spec.text}


_QUESTIONS: dict[str, Callable[..., Json]] = {
    name: method for name, method in vars(_Page).items() if not name.startswith("_")
}
