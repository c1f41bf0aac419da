"""Every example in the manual runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import archdsl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    """The rest of the opening line, and the text, of each code block."""
    return re.findall(
        rf"^```{language}\b(.*)\n((?s:.*?))^```", page.read_text("utf-8"), re.MULTILINE
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, python, from_hub):
    for _, text in examples(page, "arch"):
        assert archdsl.check(text=text).diagnostics == []

    script = []
    for remark, text in examples(page, "python"):
        for repo in set(re.findall(r'"hf:([^"]+)"', text)):
            from_hub(repo)
        if "title=" in remark:
            (tmp_path / remark.partition("=")[2]).write_text(text, "utf-8")
        else:
            script.append(text)
    python("-c", "\n".join(script))

    (tmp_path / "specs").symlink_to(ROOT / "specs")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for remark, text in examples(page, "sh"):
        if "untested" not in remark:
            subprocess.run(
                ["bash", "-ec", text],
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                check=True,
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
