"""archdsl lsp"""

import gc

import click

from archdsl.cli import options


@click.command("lsp")
@options.plugin_option
@click.option(
    "--stdio",
    is_flag=True,
    expose_value=False,
    help="Accepted because editors pass it; it is the only way.",
)
def command() -> None:
    """Run the language server on standard input and output. Editors start it.

    \b
    archdsl lsp
    """
    options.require_extra("lsp", "pygls")
    from archdsl.editor.server import server

    # A server lives long, so it collects garbage in small amounts, and not among its libraries.
    gc.freeze()
    gc.set_threshold(10_000)
    server.start_io()
