"""Where the weights map and the constants of an imported spec are kept."""

from pathlib import Path

from archdsl import files
from archdsl.diagnostics import Source
from archdsl.evaluate.files import SUFFIX

MAP = ".map.toml"
CONSTANTS = ".constants.safetensors"


def beside(spec: Path, suffix: str) -> Path:
    return spec.with_name(spec.name.removesuffix(SUFFIX) + suffix)


def copy(source: Source, other: Path) -> None:
    """Give a copy of a spec the same side files."""
    for suffix in (MAP, CONSTANTS):
        if source.path and (path := beside(source.path, suffix)).is_file():
            files.write_bytes(beside(other, suffix), path.read_bytes())


def constants_file(source: Source) -> str | None:
    """The name of a spec's file of constants, for messages. A comment from `import` tells of a lost one."""
    path = source.path and beside(source.path, CONSTANTS)
    if CONSTANTS in source.text or (path and path.is_file()):
        return path.name if path else f"its {CONSTANTS} file"
    return None
