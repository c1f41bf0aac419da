"""Where the bundled specs and templates are."""

import re
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries them inside the package; a checkout has them beside it.
_DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

SPECS = _DATA / "specs"
TEMPLATES = _DATA / "templates"

RUN_RECORD = "run.json"
"""The file that makes a folder a training run."""
MODEL_CONFIG = "config.json"
"""The file that makes a folder a published model."""
HUB_PREFIX = "hf:"
"""What the name of a model on the Hugging Face hub starts with."""


@cache
def bundled(keyword: str) -> list[tuple[str, Path]]:
    """Each bundled net or block with its file. Found by pattern, since parsing would slow every start."""
    return [
        (name, path)
        for path in sorted(SPECS.glob("*.arch"))
        for name in re.findall(
            rf"^{keyword} (\w+)", path.read_text("utf-8"), re.MULTILINE
        )
    ]


def bundled_nets() -> dict[str, Path]:
    return dict(bundled("net"))
