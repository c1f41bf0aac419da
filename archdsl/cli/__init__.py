"""The command line. Each command is a module, imported only when it runs or is listed."""

import errno
import gc
import os
import sys
from importlib import import_module
from keyword import iskeyword
from typing import Any

import click

from archdsl.cli import console
from archdsl.diagnostics import SpecError, UsageError

_JOBS = {
    "Write a net": ("check", "explain", "fmt", "lsp"),
    "Start from another": ("list", "show", "import"),
    "Study it": ("draw", "costs", "sizes", "fit", "compare", "diff"),
    "Run it": ("build", "train", "eval", "predict", "bench"),
}
_COMMANDS = [name for names in _JOBS.values() for name in names]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        command: click.Command = import_module(
            f"{__name__}.{name}{'_' * iskeyword(name)}"
        ).command
        return command

    def format_commands(
        self, ctx: click.Context, formatter: click.HelpFormatter
    ) -> None:
        widest = max(map(len, _COMMANDS))
        for job, names in _JOBS.items():
            commands = ((name, self.get_command(ctx, name)) for name in names)
            # Each summary is a first sentence, which is wrapped and not cut.
            rows = [
                (name.ljust(widest), each.get_short_help_str(200))
                for name, each in commands
                if each
            ]
            with formatter.section(job):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SpecError as error:
            console.show_diagnostics(error.diagnostics)
            ctx.exit(1)
        except UsageError as error:
            console.complain(str(error))
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="archdsl")
def cli() -> None:
    """Write a neural network as papers do; check every size; get PyTorch.

    \b
    archdsl check alexnet
    archdsl check -e '1x28x28 -> CNN(16, 5) -> MP(2) -> Linear(10)'
    """


def main() -> None:
    # Start-up makes many objects that all live on; searching them for cycles is wasted time.
    gc.set_threshold(200_000)
    # Pydantic would search every installed package for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    console.survive_any_encoding()
    try:
        cli(prog_name="archdsl")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        console.complain(
            f"cannot write {error.filename or 'the output'}: {error.strerror}"
        )
        # Python would try to flush what is left as it exits, and fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2)
    finally:
        # The last collection takes a sixth of a check. But without it, Triton reports leaks.
        if "torch" not in sys.modules:
            gc.freeze()
