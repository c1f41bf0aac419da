"""Which nets a command works on."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from archdsl import limits
from archdsl.advice.review import review_one
from archdsl.analysis.locate import Target, is_run, locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.cli import console
from archdsl.diagnostics import Source, UsageError
from archdsl.evaluate.files import SUFFIX, decode


class Selection(NamedTuple):
    specs: Sequence[str]
    text: str | None = None
    overrides: Overrides = Overrides()

    @property
    def is_given(self) -> bool:
        return bool(self.specs) or self.text is not None

    def each(self) -> Iterator[str | Target]:
        """Each spec that the arguments stand for. A folder stands for the specs under it."""
        if self.text is not None:
            yield Target(Source("<text>", self.text))
        default = "specs" if Path("specs").is_dir() else "."
        for spec in self.specs if self.is_given else [default]:
            if spec == "-":
                yield Target(
                    decode(sys.stdin.buffer.read(limits.FILE_BYTES + 1), "<stdin>")
                )
            elif is_run(spec):
                yield spec
            elif found := _specs_under(spec):
                yield from found
            elif spec in (".", "specs"):
                raise UsageError(
                    f"there is no {SUFFIX} file here; name a spec, or a bundled net from `archdsl list`"
                )
            else:
                yield spec

    def target(self) -> Target:
        found = list(self.each()) if self.is_given else []
        if len(found) != 1:
            raise UsageError(
                "give one SPEC (a file, file:Net or a bundled net's name), or -e TEXT"
            )
        return located(found[0])

    def report(self) -> Report:
        return review_one(self.target(), self.overrides)

    def sound_report(self) -> Report:
        """The report of the one net, after showing its warnings. Raises `SpecError` if it has errors."""
        report = self.report()
        report.sound_circuit()
        console.show_diagnostics(report.diagnostics)
        return report


def located(spec: str | Target) -> Target:
    return spec if isinstance(spec, Target) else locate(spec)


def _specs_under(folder: str) -> list[str]:
    found = []
    for place, folders, files in os.walk(folder):
        # Virtual environments hold the bundled specs, and runs hold copies to be left alone.
        folders[:] = [
            name
            for name in folders
            if name[0] != "."
            and not Path(place, name, "pyvenv.cfg").exists()
            and not is_run(Path(place, name))
        ]
        found += [
            str(Path(place, name))
            for name in files
            if name.endswith(SUFFIX) and name[0] != "."
        ]
    return sorted(found)
