"""archdsl explain"""

import textwrap

import click

from archdsl.advice.explanations import meaning
from archdsl.advice.review import review
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.cli import console, options
from archdsl.diagnostics import Diagnostic, Source, SpecError, UsageError
from archdsl.diagnostics.codes import Explanation, all_codes
from archdsl.diagnostics.render import render
from archdsl.diagnostics.words import listed, near_spellings
from archdsl.layers import reference, registry
from archdsl.layers.functions.table import FUNCTIONS


@click.command("explain")
@click.argument(
    "name",
    required=False,
    shell_complete=options.completing(
        lambda: [*sorted(_names()), *all_codes()], files=False
    ),
)
@options.plugin_option
def command(name: str | None) -> None:
    """Describe a layer, a function or an error code. Without NAME, list them.

    \b
    archdsl explain Conv
    archdsl explain shape-mismatch
    """
    codes = all_codes()
    if name is None:
        layers = [
            each for layer in registry.all_layers() for each in registry.names_of(layer)
        ]
        for title, names in [
            ("Layers", layers),
            ("Functions", list(FUNCTIONS)),
            ("Forms", list(reference.FORMS)),
            ("Codes", sorted(codes)),
        ]:
            console.say(console.paint(title, "strong"))
            console.say(
                textwrap.fill(" ".join(names), 88, break_on_hyphens=False) + "\n"
            )
    elif name.lower() in codes:
        console.say(_code_text(codes[name.lower()]))
    elif found := meaning(name) or meaning(_spelled(name)):
        if found.signature:
            console.say(console.paint(found.signature, "strong") + "\n")
        console.say(found.text)
    else:
        near = near_spellings(name, [*codes, *_names()])
        advice = (
            f"did you mean {listed(near, 'or')}?"
            if near
            else "`archdsl explain` lists them"
        )
        raise UsageError(f"there is no layer, function or code {name!r}; {advice}")


def _names() -> list[str]:
    return [*registry.NAMES, *FUNCTIONS, *reference.FORMS]


def _spelled(name: str) -> str:
    return next((each for each in _names() if each.lower() == name.lower()), name)


def _diagnostics(code: Explanation) -> list[Diagnostic]:
    checked = review(Target(Source("example.arch", code.wrong)), Overrides())
    command, *options = code.command.split()
    if command == "costs":
        from archdsl.formulas import derive

        try:
            derive(checked.reports[0], options[1:])
        except SpecError as error:
            return error.diagnostics
    return checked.diagnostics


def _code_text(code: Explanation) -> str:
    (diagnostic, *_) = _diagnostics(code)
    shown = textwrap.indent(render(diagnostic, console.paint), "    ")
    return "\n\n".join(
        [code.about, shown, code.cure, textwrap.indent(code.right, "    ")]
    )
