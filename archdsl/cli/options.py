"""The arguments and options that commands share."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import click
from click.shell_completion import CompletionItem

from archdsl.analysis.formats import Format
from archdsl.analysis.memory import DTYPES, OPTIMIZERS
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.cli.selection import Selection
from archdsl.diagnostics import UsageError
from archdsl.resources import bundled_nets


def completing(
    names: Callable[[], Iterable[str]], files: bool = True
) -> Callable[..., list[CompletionItem]]:
    """Completes from `names`, and from the files that start alike."""

    def complete(
        ctx: click.Context, parameter: click.Parameter, typed: str
    ) -> list[CompletionItem]:
        found = [name for name in names() if name.lower().startswith(typed.lower())]
        if files and not (typed and found):
            return [CompletionItem(typed, type="file")]
        # A shell is told either to offer files or to offer words, so here files go as words.
        paths = Path().glob(f"{typed}*") if files else ()
        return [CompletionItem(each) for each in (*found, *map(str, paths))]

    return complete


complete_spec = completing(bundled_nets)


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


format_option = click.option(
    "--format",
    type=click.Choice(get_args(Format)),
    help="Print the table in this format, to paste.",
)
dtype_option = click.option(
    "--dtype",
    type=click.Choice(list(DTYPES)),
    help="Of the weights and activations; float32 by default.",
)


def optimizer_option[Command: Callable[..., Any]](
    help: str,
) -> Callable[[Command], Command]:
    choice = click.Choice(list(OPTIMIZERS), case_sensitive=False)
    return click.option(
        "--optimizer", "--optimiser", "optimizer", type=choice, help=help
    )


def net_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the `Selection` that these options stand for, as its first argument."""

    @click.argument(
        "specs", nargs=-1, metavar="[SPEC]...", shell_complete=complete_spec
    )
    @click.option(
        "-e", "text", metavar="TEXT", help="The text of a spec, in place of SPEC."
    )
    @click.option(
        "--input", "shape", metavar="SHAPE", help="Override the input, as in 3x256x256."
    )
    @click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="NAME=VALUE",
        help="Override a parameter of the net.",
    )
    @plugin_option
    @wraps(command)
    def selecting(
        specs: Sequence[str],
        text: str | None,
        shape: str | None,
        settings: Sequence[str],
        **others: Any,
    ) -> None:
        command(Selection(specs, text, overrides_of(shape, settings)), **others)

    return selecting


def require_extra(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if not find_spec(package)]:
        raise UsageError(
            f"this needs {missing[0]}, from the `{extra}` extra; "
            f'install archdsl again with it, as in: pip install ".[{extra}]"'
        )


def overrides_of(shape: str | None, settings: Sequence[str]) -> Overrides:
    parameters = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not (equals and value.strip()):
            raise UsageError(
                f"--set takes NAME=VALUE, as in classes=10, not {setting!r}"
            )
        parameters[name.strip()] = Expression(value)
    return Overrides(parameters, shape)
