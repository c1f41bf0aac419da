"""The whole check, as users get it."""

from functools import partial

from archdsl.analysis.checker import Checked, check_file, the_report
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.memo import Memos


def _check(
    target: Target, overrides: Overrides, memos: Memos | None, only_one: bool
) -> Checked:
    checked = check_file(target, overrides, memos, only_one)
    if checked.errors:
        from archdsl.advice import dashes

        # Each of its parts would be an error of its own, and none would be the cause.
        if chain := dashes.explain(target.source, checked.errors):
            return Checked([], [chain], checked.memos)
    return checked


def review(target: Target, overrides: Overrides, memos: Memos | None = None) -> Checked:
    checked = _check(target, overrides, memos, only_one=False)
    _add_fixes(checked, target, overrides)
    return checked


def review_one(
    target: Target, overrides: Overrides, memos: Memos | None = None
) -> Report:
    """The report of the one net that `target` stands for."""
    checked = _check(target, overrides, memos, only_one=True)
    report = the_report(checked, target)
    if not report.ok:
        report.find_fixes = partial(_add_fixes, checked, target, overrides)
    return report


def _add_fixes(checked: Checked, target: Target, overrides: Overrides) -> None:
    if checked.errors:
        from archdsl.advice.repair import add_fixes

        add_fixes(checked, target, overrides)
