"""Keep only the fixes that the checker has run and found to work."""

from collections.abc import Iterable
from dataclasses import replace

from archdsl.advice.proposals import proposals
from archdsl.analysis.checker import Checked, check_file
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.diagnostics import Edit, Source


def edited(source: Source, edits: Iterable[Edit]) -> Source:
    text = source.text
    for span, new in sorted(edits, key=lambda edit: edit.span.start, reverse=True):
        text = text[: span.start] + new + text[span.end :]
    return replace(source, text=text)


def add_fixes(checked: Checked, target: Target, overrides: Overrides) -> None:
    for place in (place for report in checked.reports for place in report.places):
        diagnostic = place.step.problem
        if diagnostic not in checked.diagnostics or diagnostic.fixes:
            continue
        for fix in proposals(place):
            after = check_file(
                target._replace(source=edited(target.source, fix.edits)), overrides
            )
            if len(after.diagnostics) < len(checked.diagnostics):
                diagnostic.fixes, diagnostic.help = [fix], fix.description
                break
