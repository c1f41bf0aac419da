"""Where the bundled specs and templates are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries them inside the package; a checkout has them beside it.
_DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

SPECS = _DATA / "specs"
TEMPLATES = _DATA / "templates"

RUN_RECORD = "run.json"
"""The file that makes a folder a training run."""
