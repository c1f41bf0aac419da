"""The acceptance cases. The first line of each says what `check --json` must report."""

import json
import re
from pathlib import Path

import pytest

CASES = sorted(Path(__file__).with_name("cases").rglob("*.arch"))


def mentions(diagnostic, word):
    text = " ".join(
        [diagnostic["message"], *diagnostic["notes"], diagnostic["help"] or ""]
    )
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text).lower()
    return word in re.findall(r"\d+", text) if word.isdigit() else word.lower() in text


@pytest.mark.parametrize(
    "case", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_case(case, run):
    want = json.loads(case.read_text("utf-8-sig").splitlines()[0].partition(":")[2])
    result = run("check", "--json", case)
    got = json.loads(result.stdout)

    assert result.exit_code == ("error" in want)
    for key in want.keys() & {"params", "macs", "outputs", "sizes"}:
        assert got["nets"][-1][key] == want[key]
    severity = next(iter(want.keys() & {"error", "warning"}), None)
    if severity is None:
        assert got["diagnostics"] == []
        return
    found = [each for each in got["diagnostics"] if each["severity"] == severity]
    lines = [
        each["line"]
        for each in found
        if all(mentions(each, word) for word in want[severity])
    ]
    assert lines
    assert want.get("line", lines[0]) in lines
    assert want.get("errors", len(found)) == len(found)
