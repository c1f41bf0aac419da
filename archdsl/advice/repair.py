"""Offer only the fixes that the checker has run and found to work, and apply the certain ones."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from archdsl.advice import sizes
from archdsl.advice.probing import Prober
from archdsl.advice.proposals import proposals
from archdsl.analysis.checker import ABOUT_SIZES, Checked, check_file
from archdsl.analysis.graph import Place
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.diagnostics import Diagnostic, Edit, Fix, Source, UsageError
from archdsl.layers import Tensor

# The search is bounded by work, not by time, so that its answers are the same everywhere.
_WORK = 100_000
_MOST_OFFERED = 2
_INPUT_REACH = 64
_ROUNDS = 100
_ABOUT_CALLS = ("call", "input-size", "value")


def edited(source: Source, edits: Iterable[Edit]) -> Source:
    text = source.text
    for span, new in sorted(edits, key=lambda edit: edit.span.start, reverse=True):
        text = text[: span.start] + new + text[span.end :]
    return replace(source, text=text)


def add_fixes(checked: Checked, target: Target, overrides: Overrides) -> None:
    """Replace each diagnostic's proposed fixes with those that work, and say them in its help."""
    search = _Search(checked, target, overrides)
    homes = {
        place.step.problem: (report, place)
        for report in reversed(checked.reports)
        for place in reversed(report.places)
    }
    for diagnostic in checked.errors:
        if diagnostic.fixes:
            search.verify_own(diagnostic)
        elif diagnostic in homes and diagnostic.code in (*ABOUT_SIZES, "not-divisible"):
            search.find(diagnostic, *homes[diagnostic])


def fixed(target: Target, overrides: Overrides) -> Source:
    """The spec with every fix that has only one sensible form. One fix can uncover the next."""
    for _ in range(_ROUNDS):
        checked = check_file(target, overrides)
        add_fixes(checked, target, overrides)
        fix = next(
            (
                each.fixes[0]
                for each in checked.errors
                if each.fixes and each.fixes[0].certain
            ),
            None,
        )
        if fix is None:
            break
        target = target._replace(source=edited(target.source, fix.edits))
    return target.source


def _faults(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    # An `expect` is only judged once the sizes fit, so it is no sign of a bad fix.
    return [each for each in diagnostics if each.code != "expect"]


class _Search:
    def __init__(self, checked: Checked, target: Target, overrides: Overrides) -> None:
        self._target, self._overrides = target, overrides
        self._before = _faults(checked.errors)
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
                self._target._replace(source=edited(source, fix.edits)), self._overrides
            ).errors
        except UsageError:
            return None

    def verify_own(self, diagnostic: Diagnostic) -> None:
        """A slip in the text hides what follows it, so its fix need only leave its own place in order."""
        working = []
        for fix in diagnostic.fixes:
            span, new = fix.edits[0]
            after = self._after(fix)
            # Past the edit come its call's arguments, which a wrong name would not suit.
            end = span.start + len(new)
            if after is not None and not any(
                each.span.start < end + 2 * (each.code in _ABOUT_CALLS)
                and span.start < each.span.end
                for each in _faults(after)
            ):
                working.append(fix)
        diagnostic.fixes = [
            fix._replace(certain=fix.certain and len(working) == 1) for fix in working
        ]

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
        fixes = list(ranked.values())
        alone = sum(fix.certain for _, fix in found) == 1
        diagnostic.fixes = [
            fix._replace(certain=fix.certain and alone) for fix in fixes[:_MOST_OFFERED]
        ]
        advice = [fix.description for fix in diagnostic.fixes]
        if (
            diagnostic.code in ABOUT_SIZES
            and len(_faults(report.faults)) == 1
            and not any(fix.certain for fix in diagnostic.fixes)
        ):
            advice += self._other_input(report)
        if advice:
            diagnostic.help = "; or ".join(
                [
                    *(
                        [diagnostic.help]
                        if diagnostic.code == "claim" and diagnostic.help
                        else []
                    ),
                    *advice,
                ]
            )

    def _other_input(self, report: Report) -> list[str]:
        prober = Prober(report)
        x = prober.inputs[0]
        assert report.circuit is not None
        cost = 20 + report.circuit.size // 2

        def works(new: dict[int, int]) -> bool:
            self._work -= cost
            circuit = prober.run(prober.resized(new)) if self._work > 0 else None
            return bool(circuit and not circuit.failed)

        if not x.is_map or prober.fails_at_any_size():
            return []
        # The last two axes of a clip are alike, and its depth is not.
        for axes in dict.fromkeys(
            [
                range(x.rank),
                range(x.rank)[-2:],
                *(range(axis, axis + 1) for axis in range(x.rank)),
            ]
        ):
            tried = sorted(
                {
                    n
                    for axis in axes
                    for n in range(
                        max(x.spatial[axis] - _INPUT_REACH, 1),
                        x.spatial[axis] + _INPUT_REACH + 1,
                    )
                }
            )
            working = [n for n in tried if works(dict.fromkeys(axes, n))]
            if not working or self._work <= 0:
                continue
            nearest = {axis: _nearest(working, x.spatial[axis]) for axis in axes}
            if works(nearest):
                return [
                    _input_advice(
                        prober.resized(nearest)[0], sizes.pattern(working, tried)
                    )
                ]
        return []


def _nearest(options: list[int], size: int) -> int:
    return min(options, key=lambda option: (abs(option - size), -option))


def _input_advice(nearest: Tensor, pattern: tuple[int, list[int]] | None) -> str:
    if pattern is None or pattern[0] == 1:
        return f"use an input of {nearest}, the nearest that fits"
    period, remainders = pattern
    plus = "" if remainders == [0] else f" plus {sizes.ranges_text(remainders, 'or')}"
    return (
        f"make the input's size a multiple of {period}{plus}: the nearest is {nearest}"
    )
