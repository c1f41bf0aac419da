"""The whole check, as users get it."""

from archdsl.analysis.checker import Checked, check_file, the_report
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report


def review(target: Target, overrides: Overrides, only_one: bool = False) -> Checked:
    checked = check_file(target, overrides, only_one)
    if checked.errors:
        from archdsl.advice.repair import add_fixes

        add_fixes(checked, target, overrides)
    return checked


def review_one(target: Target, overrides: Overrides) -> Report:
    """The report of the one net that `target` stands for."""
    return the_report(review(target, overrides, only_one=True), target)
