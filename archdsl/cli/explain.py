"""archdsl explain"""

import textwrap

import click

from archdsl.advice.review import review
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.cli import console, options
from archdsl.diagnostics import Source, UsageError
from archdsl.diagnostics.codes import Explanation, all_codes
from archdsl.diagnostics.render import render
from archdsl.diagnostics.words import listed, near_spellings
from archdsl.layers import reference, registry


@click.command("explain")
@click.argument(
    "name",
    required=False,
    shell_complete=options.completing(
        lambda: [*sorted(registry.NAMES), *all_codes()], files=False
    ),
)
@options.plugin_option
def command(name: str | None) -> None:
    """Describe a layer or an error code. Without NAME, list them.

    \b
    archdsl explain Conv
    archdsl explain shape-mismatch
    """
    codes = all_codes()
    if name is None:
        layers = [
            each for layer in registry.all_layers() for each in registry.names_of(layer)
        ]
        for title, names in [("Layers", layers), ("Codes", sorted(codes))]:
            console.say(console.paint(title, "strong"))
            console.say(
                textwrap.fill(" ".join(names), 88, break_on_hyphens=False) + "\n"
            )
    elif name.lower() in codes:
        console.say(_code_text(codes[name.lower()]))
    elif entry := registry.find(name):
        signature = console.paint(reference.signature(entry.layer), "strong")
        console.say(f"{signature}\n\n{reference.description(entry.layer)}")
    elif name.capitalize() in reference.FORMS:
        console.say(reference.FORMS[name.capitalize()])
    else:
        near = near_spellings(name, [*codes, *registry.NAMES])
        advice = (
            f"did you mean {listed(near, 'or')}?"
            if near
            else "`archdsl explain` lists them"
        )
        raise UsageError(f"there is no layer or code {name!r}; {advice}")


def _code_text(code: Explanation) -> str:
    (diagnostic, *_) = review(
        Target(Source("example.arch", code.wrong)), Overrides()
    ).diagnostics
    shown = textwrap.indent(render(diagnostic, console.paint), "    ")
    return "\n\n".join(
        [code.about, shown, code.cure, textwrap.indent(code.right, "    ")]
    )
