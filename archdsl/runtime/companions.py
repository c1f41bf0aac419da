"""The weights map and the constants that come with an imported spec, in memory or in files beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from torch import Tensor

from archdsl.analysis import side_files
from archdsl.analysis.checker import check_text
from archdsl.analysis.comparison import Comparison, compare
from archdsl.analysis.report import Report
from archdsl.diagnostics import Source, UsageError
from archdsl.graph import Graph

WRITTEN_FOR = "written_for"
"""Under this key each file has the spec as it was imported, since an edit can renumber layers."""


class AccompaniedText(str):
    """The text of a spec, with what would be in the files beside it."""

    map: Mapping[str, Any] | None = None
    """How the model's checkpoints load into it; None if they do by name, with no config.json to check."""
    constants: Mapping[str, Tensor] = {}
    """The values of those of its buffers that no checkpoint has, by their keys."""


class Companions(NamedTuple):
    """What a built model remembers of them."""

    text: str = ""
    """The spec as it is now."""
    map: Path | Mapping[str, Any] | None = None
    constants: frozenset[str] = frozenset()
    """The keys that a checkpoint need not have."""
    advice: str = ""
    """If a buffer is left without values, the sentence that says which file should have them."""

    def renumbered(
        self, written_for: str | None, graph: Graph
    ) -> tuple[Report, Comparison] | None:
        """The net that a file was written for, if by name its tensors could land on other layers."""
        if written_for in (None, self.text):
            return None
        earlier = check_text(Source(WRITTEN_FOR, written_for or ""))
        if not earlier.ok:
            raise UsageError(
                f"the spec under {WRITTEN_FOR} has a fault: {earlier.errors[0].message}"
            )
        comparison = compare(earlier.flat, graph)
        moves = comparison.moves()
        fitting = earlier.flat.state_shapes.items() & graph.state_shapes.items()
        is_same = all(moves.get(key) == key for key in (*moves, *dict(fitting)))
        return (
            (earlier, comparison) if any(comparison.doubts()) or not is_same else None
        )


def companions_of(
    report: Report, text: str | None = None
) -> tuple[Companions, Mapping[str, Tensor]]:
    """The files beside a spec, and its constants by their keys in the net as it is now.

    `text` is the report's source.
    """
    if isinstance(text, AccompaniedText):
        found = Companions(str(text), text.map, frozenset(text.constants))
        return found, text.constants
    if report.target is None:
        return Companions(), {}
    source = report.target.source
    found, constants = Companions(source.text), dict[str, Tensor]()
    if file := side_files.constants_file(source):
        found = found._replace(advice=f"Beside the spec, {file} is missing.")
    if source.path is None:
        return found, constants
    if (path := side_files.beside(source.path, side_files.MAP)).is_file():
        found = found._replace(map=path.absolute())
    if (path := side_files.beside(source.path, side_files.CONSTANTS)).is_file():
        constants, written_for = _read(path)
        advice = f"{path.name} is for the spec as it was imported."
        if renumbered := found.renumbered(written_for, report.flat):
            comparison = renumbered[1]
            moves = comparison.moves()
            if any(node.kind == "Buffer" for node in comparison.ambiguous):
                moves, advice = {}, " ".join([advice, *comparison.doubts()])
            constants = {moves[key]: x for key, x in constants.items() if key in moves}
        found = found._replace(constants=frozenset(constants), advice=advice)
    return found, constants


def _read(path: Path) -> tuple[dict[str, Tensor], str | None]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            return tensors, (file.metadata() or {}).get(WRITTEN_FOR)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read the constants in {path}: {error}") from None
