"""Each command's --help, and completion in the shell."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from archdsl.cli import cli

COMMANDS = cli.list_commands(None)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_the_command_takes(run, name):
    Path("specs").mkdir()
    lines = (line.strip() for line in run(name, "--help").stdout.splitlines())
    examples = [
        shlex.split(re.split(" [|>] ", line)[0])
        for line in lines
        if line.startswith("archdsl ")
    ]
    assert examples
    for _, own_name, *arguments in examples:
        assert own_name == name
        cli.get_command(None, name).make_context(name, arguments)


def test_help_lists_each_command_once_under_its_job(run):
    _, _, jobs = run("--help").stdout.partition("Write a net:")
    assert re.findall(r"^  (\w+) ", jobs, re.MULTILINE) == COMMANDS
    assert jobs.index("Run it:") < jobs.index("  train ") and "..." not in jobs


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_is_described(name):
    options = [
        each
        for each in cli.get_command(None, name).params
        if each.param_type_name == "option"
    ]
    assert [
        each.name for each in options if not each.help or each.help.startswith("[")
    ] == []


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("archdsl ch", ["check"]),
        ("archdsl check resnet10", ["resnet101"]),
        ("archdsl diff lenet5 zfn", ["zfnet"]),
        ("archdsl build --em", ["--emit"]),
        ("archdsl draw --style v", ["volumes"]),
        ("archdsl explain shape-", ["shape-mismatch"]),
        ("archdsl explain Attent", ["Attention"]),
        ("archdsl train --data dig", ["digits"]),
        ("archdsl check lenet", ["lenet5", "lenet_mine.arch"]),
    ],
)
def test_completion_in_bash(tmp_path, typed, offered):
    (tmp_path / "lenet_mine.arch").touch()
    script = f"""PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH
        eval "$(_ARCHDSL_COMPLETE=bash_source archdsl)"
        COMP_WORDS=({typed}) COMP_CWORD={typed.count(" ")}
        _archdsl_completion archdsl
        echo "${{COMPREPLY[@]}}" """
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == offered
