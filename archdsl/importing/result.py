"""What an import gives."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import tomlkit

from archdsl import files
from archdsl.analysis.side_files import CONSTANTS, MAP, beside
from archdsl.diagnostics import UsageError
from archdsl.runtime.companions import WRITTEN_FOR, AccompaniedText
from archdsl.runtime.weights.formats import as_safetensors

_PURPOSES = {
    MAP: "The model's checkpoints load through the {} file beside this one.",
    CONSTANTS: "Its constants are in the {} file beside this one.",
}


class ImportedSpec(AccompaniedText):
    """The text of a spec, with its `map` and its `constants`."""

    faults: Sequence[str] = ()
    """Why PyTorch cannot run the model, if it cannot."""
    warnings: Sequence[str] = ()
    """Likely mistakes in the model, and what was not proved."""

    @property
    def side_files(self) -> list[str]:
        """The suffixes of the files that belong beside it."""
        return [MAP] * (self.map is not None) + [CONSTANTS] * bool(self.constants)

    def with_comments(self, lines: list[str]) -> str:
        gap = "\n" * bool(lines and not self.startswith("#"))
        return "".join([*(f"# {line}\n" for line in lines), gap, self])

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write it, with its map and its constants beside it, and return the files. None may exist yet."""
        path = Path(path).expanduser()
        require_vacant(path)
        text = self.with_comments([_PURPOSES[x].format(x) for x in self.side_files])
        contents = {path: text.encode()}
        if self.map is not None:
            contents[beside(path, MAP)] = self._map_text(text).encode()
        if self.constants:
            contents[beside(path, CONSTANTS)] = as_safetensors(
                self.constants, {WRITTEN_FOR: text}
            )
        # All are written before any appears, and the spec appears last.
        with ExitStack() as stack:
            for file, content in contents.items():
                stack.enter_context(files.replacing(file)).write_bytes(content)
        return list(contents)

    def _map_text(self, spec: str) -> str:
        content = dict(self.map or {})
        document = tomlkit.document()
        for line in (
            "The new names are those of the spec below. An edited one is aligned with it.",
            f"Remove {WRITTEN_FOR} if you rewrite the map for the edited spec.",
        ):
            document.add(tomlkit.comment(line))
        document[WRITTEN_FOR] = tomlkit.string(spec, multiline=True)
        if config := content.pop("imported_config", None):
            document["imported_config"] = tomlkit.string(config, multiline=True)
        if ignore := content.pop("ignore", None):
            document["ignore"] = tomlkit.item(ignore).multiline(True)
        for name, rules in content.items():
            document[name] = table = tomlkit.table()
            for pattern, rule in rules.items():
                # Inline tables keep their order among plain names, and the first match is used.
                inline = tomlkit.inline_table()
                inline.update({} if isinstance(rule, str) else rule)
                table[pattern] = inline or rule
        return tomlkit.dumps(document)


def require_vacant(path: Path) -> None:
    """A side file counts even if the new spec needs none, since it would be taken for that spec's."""
    for file in (path, beside(path, MAP), beside(path, CONSTANTS)):
        if file.is_file():
            raise UsageError(
                f"{file} exists, and may have been edited; remove it, or choose another name"
            )
