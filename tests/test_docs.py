"""Every example in the manual runs, in the order of its page, and prints what the page shows.

A block's opening line can add `title=FILE` to save it, `fails` for a command that exits with 1,
`from=COMMAND` for output whose command is not shown, or `untested` for what needs other software.
"""

import os
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from support.paths import ROOT

import archdsl
from archdsl.runtime.weights.maps import read_map

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)(.*)\n((?s:.*?))^```", re.MULTILINE)
# This page is written from codes.toml, whose examples test_diagnostics.py runs.
GENERATED = "errors.md"


class Reader:
    """Does what a page says. Each method takes one kind of block."""

    def __init__(self, folder):
        self.folder, self.printed = folder, ""
        (folder / "specs").symlink_to(ROOT / "specs")

    def run(self, *command, status=0):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {
            "PATH": path,
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        }
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, check=False
        )
        self.printed = (done.stdout + done.stderr).decode()
        assert done.returncode == status, self.printed

    def arch(self, text, remark):
        report = archdsl.check(text=text)
        assert report.ok != ("fails" in remark), report
        assert report.diagnostics == report.errors

    def sh(self, text, remark):
        self.run("bash", "-ec", text, status=int("fails" in remark))

    def python(self, text, remark):
        if "title=" not in remark:
            self.run(sys.executable, "-c", text)

    def text(self, text, remark):
        if "from=" in remark:
            self.sh(remark.partition("=")[2], "")
        printed = " ".join(self.printed.split())
        for piece in re.split("[\n…]", text):
            assert " ".join(piece.split()) in printed

    def diagram(self, text, remark):
        for stage in re.findall(r"─([a-z]+)→", text):
            assert (ROOT / "archdsl" / stage).is_dir()

    def toml(self, text, remark):
        content = tomllib.loads(text)
        assert read_map(content) if "tensors" in content else content

    def yaml(self, text, remark):
        offered = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
        (repo,) = yaml.safe_load(text)["repos"]
        assert {hook["id"] for hook in repo["hooks"]} == {
            hook["id"] for hook in offered
        }
        for hook in offered:
            self.sh(f"{hook['entry']} specs/lenet.arch", "")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != GENERATED],
    ids=lambda page: page.name,
)
def test_examples(page, tmp_path, from_hub):
    reader = Reader(tmp_path)
    for language, remark, text in BLOCK.findall(page.read_text("utf-8")):
        for repo in set(re.findall(r'"hf:([^"]+)"', text)):
            from_hub(repo)
        if title := re.search(r"title=(\S+)", remark):
            (tmp_path / title[1]).write_text(text, "utf-8")
        if "untested" not in remark:
            getattr(reader, language)(text, remark)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-")
                for each in headings
            ]


@pytest.mark.parametrize(
    ("picture", "arguments"), [("alexnet", ["volumes"]), ("resnet50", [])]
)
def test_the_pictures_are_current(picture, arguments):
    assert (ROOT / "docs" / f"{picture}.svg").read_text("utf-8") == archdsl.draw(
        picture, *arguments
    )
