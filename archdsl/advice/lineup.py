"""Several nets, or one at several settings, side by side."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from archdsl.advice.review import review
from archdsl.analysis.formats import Format, Table
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.table import aligned
from archdsl.diagnostics import SpecError, UsageError
from archdsl.diagnostics.render import Paint, plain
from archdsl.layers import Shape
from archdsl.layers.tensor import shape_text
from archdsl.memo import Memos

_MOST_SETTINGS = 10_000


class Contender(NamedTuple):
    """A net in a comparison, with its figures. They are None if the net has faults at this setting."""

    name: str
    setting: Mapping[str, Any]
    report: Report


class Lineup(NamedTuple):
    rows: list[Contender]

    def to_json(self) -> dict[str, Any]:
        figures = "ok", "inputs", "outputs", "params", "active_params", "macs"
        return {
            "nets": [
                {
                    "name": name,
                    "setting": setting,
                    **{each: getattr(report, each) for each in figures},
                }
                for name, setting, report in self.rows
            ]
        }

    def table(self) -> Table:
        swept = list(self.rows[0].setting) if self.rows else []
        counts = {
            "Parameters": "params",
            "Active parameters": "active_params",
            "MACs": "macs",
        }
        if all(row.report.params == row.report.active_params for row in self.rows):
            del counts["Active parameters"]
        body = [
            [
                name,
                *map(str, setting.values()),
                *(
                    _shapes(each) if report.complete else "–"
                    for each in (report.inputs, report.outputs)
                ),
                *(
                    f"{getattr(report, each):,}" if report.complete else "–"
                    for each in counts.values()
                ),
            ]
            for name, setting, report in self.rows
        ]
        return Table(
            [["Net", *swept, "Input", "Output", *counts], *body], len(swept) + 3
        )

    def written(self, format: Format) -> str:
        return self.table().written(format)

    def text(self, paint: Paint = plain) -> str:
        heading, *lines = aligned(*self.table()[:2])
        return "\n".join([paint(heading, "strong"), *lines])

    def __repr__(self) -> str:
        return self.text()

    def _repr_markdown_(self) -> str:
        return self.written("markdown")


def _shapes(shapes: list[Shape]) -> str:
    return ", ".join(map(shape_text, shapes))


def line_up(
    nets: Iterable[tuple[Target, Overrides]],
    sweep: Mapping[str, Sequence[Any]],
    memos: Memos,
) -> Lineup:
    """A row for each net at each combination of the values in `sweep`, in which `input` may be too."""
    if not 0 < prod(map(len, sweep.values())) <= _MOST_SETTINGS:
        raise UsageError(f"a sweep needs from 1 to {_MOST_SETTINGS:,} settings")
    rows = []
    for (target, overrides), values in product(nets, product(*sweep.values())):
        parameters = dict(zip(sweep, values))
        shown = {name: _plain(value) for name, value in parameters.items()}
        shape = _plain(parameters.pop("input", None))
        checked = review(target, Overrides(parameters, shape).over(overrides), memos)
        if not checked.reports and checked.errors:
            raise SpecError(checked.errors)
        title = target.published.spec.name if target.published else target.run
        rows += [
            Contender(str(title or each.name), shown, each) for each in checked.reports
        ]
    return Lineup(rows)


def _plain(value: Any) -> Any:
    if not isinstance(value, Expression):
        return value
    return (
        int(value.text)
        if value.text.isdecimal() and len(value.text) < 20
        else value.text
    )
