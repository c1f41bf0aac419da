"""The arguments that say which nets a command works on."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from archdsl import limits
from archdsl.advice.review import review_one
from archdsl.analysis.locate import Target, bundled_nets, is_run, locate
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.analysis.report import Report
from archdsl.cli import console
from archdsl.diagnostics import Source, UsageError
from archdsl.evaluate.files import SUFFIX, decode

Command = TypeVar("Command", bound=Callable[..., Any])


def _complete_spec(
    ctx: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    nets = [
        CompletionItem(name)
        for name in bundled_nets()
        if typed and name.startswith(typed)
    ]
    return nets or [CompletionItem(typed, type="file")]


def _import_plugins(
    ctx: click.Context, parameter: click.Parameter, modules: Sequence[str]
) -> None:
    for module in modules:
        # As with `python -m`, a module in the current folder is found.
        sys.path.append(str(Path.cwd()))
        try:
            import_module(module.removesuffix(".py"))
        except Exception as error:
            raise UsageError(
                f"the plugin {module} cannot be imported: {error!r}"
            ) from error


plugin_option = click.option(
    "--plugin",
    multiple=True,
    metavar="MODULE",
    expose_value=False,
    callback=_import_plugins,
    help="Import a Python module that registers layers.",
)


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object instead."
)


def net_options(command: Command) -> Command:
    """Adds `specs`, `text`, `shape` and `settings` to a command's parameters."""
    for decorate in (
        plugin_option,
        click.option(
            "--set",
            "settings",
            multiple=True,
            metavar="NAME=VALUE",
            help="Override a parameter of the net.",
        ),
        click.option(
            "--input",
            "shape",
            metavar="SHAPE",
            help="Override the input, as in 3x256x256.",
        ),
        click.option(
            "-e", "text", metavar="TEXT", help="The text of a spec, in place of SPEC."
        ),
        click.argument(
            "specs", nargs=-1, metavar="[SPEC]...", shell_complete=_complete_spec
        ),
    ):
        command = decorate(command)
    return command


def require_extra(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if not find_spec(package)]:
        raise UsageError(
            f'this needs {missing[0]}, from the `{extra}` extra; in the clone, run: pip install ".[{extra}]"'
        )


def overrides(shape: str | None, settings: Sequence[str]) -> Overrides:
    parameters = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not (equals and value.strip()):
            raise UsageError(
                f"--set takes NAME=VALUE, as in classes=10, not {setting!r}"
            )
        parameters[name.strip()] = Expression(value)
    return Overrides(parameters, shape)


def expanded(specs: Sequence[str], text: str | None) -> Iterator[str | Target]:
    """Each spec that the arguments stand for. A folder stands for the specs under it."""
    if text is not None:
        yield Target(Source("<text>", text))
    elif not specs:
        specs = ["specs" if Path("specs").is_dir() else "."]
    for spec in specs:
        if spec == "-":
            yield Target(
                decode(sys.stdin.buffer.read(limits.FILE_BYTES + 1), "<stdin>")
            )
        elif is_run(spec):
            yield spec
        elif found := _specs_under(spec):
            yield from found
        elif spec in (".", "specs"):
            raise UsageError(
                f"there is no {SUFFIX} file here; name a spec, or a bundled net from `archdsl list`"
            )
        else:
            yield spec


def _specs_under(folder: str) -> list[str]:
    found = []
    for place, folders, files in os.walk(folder):
        # Virtual environments hold the bundled specs, and runs hold copies to be left alone.
        folders[:] = [
            name
            for name in folders
            if name[0] != "."
            and not Path(place, name, "pyvenv.cfg").exists()
            and not is_run(Path(place, name))
        ]
        found += [
            str(Path(place, name))
            for name in files
            if name.endswith(SUFFIX) and name[0] != "."
        ]
    return sorted(found)


def located(spec: str | Target) -> Target:
    return spec if isinstance(spec, Target) else locate(spec)


def one_target(specs: Sequence[str], text: str | None) -> Target:
    found = list(expanded(specs, text)) if specs or text is not None else []
    if len(found) != 1:
        raise UsageError(
            "give one SPEC (a file, file:Net or a bundled net's name), or -e TEXT"
        )
    return located(found[0])


def sound_report(target: Target, given: Overrides) -> Report:
    """The report of one net, after showing its warnings. Raises `SpecError` if it has errors."""
    report = review_one(target, given)
    report.sound_circuit()
    console.show_diagnostics(report.diagnostics)
    return report
