"""Where the tests find the project's own files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RUN_OF_FORMAT_1 = ROOT / "tests" / "runs" / "format1"
