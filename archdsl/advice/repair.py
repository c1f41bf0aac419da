"""Offer only the fixes that the checker has run and found to work."""

from collections import Counter
from collections.abc import Iterable

from archdsl.advice.autofix import safe_edits
from archdsl.advice.editing import edited, faulted_range
from archdsl.advice.foreign_calls import translation
from archdsl.advice.other_input import other_input
from archdsl.advice.proposals import proposals
from archdsl.analysis.checker import ABOUT_SIZES, Checked, check_file
from archdsl.analysis.flattening import Place
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.diagnostics import Diagnostic, Fix, UsageError

# The search is bounded by work, not by time, so that its answers are the same everywhere.
_WORK = 100_000
_TRANSLATING = 200
_MOST_OFFERED = 2
_ABOUT_CALLS = "syntax", "unknown-name", "call", "input-size", "type"


def add_fixes(checked: Checked, target: Target, overrides: Overrides) -> None:
    """Replace each diagnostic's proposed fixes with those that work, and say them in its help."""
    search = _FixSearch(checked, target, overrides)
    homes = {
        problem: (report, place)
        for report in reversed(checked.reports)
        for problem, place in report.places.items()
    }
    for diagnostic in checked.errors:
        if diagnostic.fixes:
            search.verify_own(diagnostic)
        elif diagnostic in homes and diagnostic.code in (*ABOUT_SIZES, "not-divisible"):
            search.find(diagnostic, *homes[diagnostic])
        if diagnostic.code in _ABOUT_CALLS:
            search.translate(diagnostic)


def _faults(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    # An `expect` is only judged once the sizes fit, so it is no sign of a bad fix.
    return [each for each in diagnostics if each.code != "expect"]


class _FixSearch:
    def __init__(self, checked: Checked, target: Target, overrides: Overrides) -> None:
        self._target, self._overrides = target, overrides
        self._before = _faults(checked.errors)
        self._safe = set(safe_edits(checked, target, overrides))
        self._memos = checked.memos
        self._nets = len(checked.reports)
        self._work = _WORK
        self._cost = (
            100
            + len(target.source.text) // 8
            + sum(report.circuit.size for report in checked.reports if report.circuit)
        )

    def _after(self, fix: Fix) -> list[Diagnostic] | None:
        """The diagnostics once a fix is made; None if it cannot be tried."""
        source = self._target.source
        self._work -= self._cost
        if self._work < 0 or any(edit.span.source != source for edit in fix.edits):
            return None
        try:
            return check_file(
                self._target._replace(source=edited(source, fix.edits)),
                self._overrides,
                self._memos,
            ).errors
        except UsageError:
            return None

    def _judged(self, fix: Fix) -> Fix:
        return fix._replace(certain=self._safe.issuperset(fix.edits))

    def _mends(self, fix: Fix) -> bool:
        """Whether it leaves no error where it edits. Errors that it uncovers elsewhere are fine."""
        span, new = fix.edits[0]
        after = self._after(fix)
        return after is not None and not any(
            doubted.start < span.start + len(new) and span.start < doubted.stop
            for doubted in map(faulted_range, _faults(after))
        )

    def verify_own(self, diagnostic: Diagnostic) -> None:
        judged = map(self._judged, diagnostic.fixes)
        diagnostic.fixes = [fix for fix in judged if fix.certain or self._mends(fix)]

    def translate(self, diagnostic: Diagnostic) -> None:
        """For a call of another library, say at once all that has to change."""
        self._work -= _TRANSLATING
        if self._work < 0 or not (found := translation(diagnostic)):
            return
        span, text = found
        if " ".join(span.text.split()) != text and text not in (diagnostic.help or ""):
            diagnostic.help = f"write {text}"
            fix = Fix.replacing(span, text)
            diagnostic.fixes += [fix] * self._mends(fix)

    def find(self, diagnostic: Diagnostic, report: Report, place: Place) -> None:
        wanted = Counter(each.code for each in self._before if each is not diagnostic)
        found: list[tuple[bool, Fix]] = []
        for rivals in proposals(place):
            for fix in rivals:
                after = self._after(fix)
                if (
                    after is not None
                    and Counter(each.code for each in _faults(after)) <= wanted
                ):
                    found.append((any(each.code == "expect" for each in after), fix))
                    break
        # Those that also satisfy the `expect` lines come first.
        ranked: dict[str, Fix] = {}
        for _, fix in sorted(found, key=lambda pair: pair[0]):
            ranked.setdefault(fix.description, fix)
        fixes = sorted(
            map(self._judged, ranked.values()), key=lambda fix: not fix.certain
        )
        diagnostic.fixes = fixes[:_MOST_OFFERED]
        advice = [fix.description for fix in diagnostic.fixes]
        if (
            diagnostic.code in ABOUT_SIZES
            and len(_faults(report.faults)) == 1
            and not any(fix.certain for fix in diagnostic.fixes)
            and (another := other_input(report, self._nets))
        ):
            advice.append(another)
        if diagnostic.code == "claim" and diagnostic.help:
            advice.insert(0, diagnostic.help)
        diagnostic.help = "; or ".join(advice) or diagnostic.help
