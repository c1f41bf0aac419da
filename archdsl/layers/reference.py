"""What the layers say about themselves, for `explain` and for the manual."""

import inspect
import sys
from collections.abc import Iterator

from archdsl.diagnostics.words import as_call, listed
from archdsl.layers import merge, registry
from archdsl.layers.base import Layer, spec_text
from archdsl.layers.functions import table
from archdsl.layers.functions.base import TensorFunction

_PREAMBLE = """# Layers

<!-- Written by `python -m archdsl.layers.reference > docs/layers.md`. -->

Arguments before the `;` may be given by position, and the rest by name. No layer takes the
size of its input.

- `k`, `s`, `p`, `d` and `g` may be spelled `kernel_size`, `stride`, `padding`, `dilation` and
  `groups`. The first four take a number, or a list with one for each axis.
- `p` may be `valid` (none), `half` (half the dilated kernel, rounded down) or `same`
  (TensorFlow's rule at any stride; an odd cell goes at the end). `Conv` also takes `causal`.
- `init` is `normal(std)`, `trunc_normal(std)` (a normal cut off at ±2·std), `kaiming` (normal, by
  fan-out, for ReLU), `xavier` (uniform), `orthogonal`, `zeros` or `ones`, and also zeroes the
  biases. Without it a layer starts as it does in PyTorch.
- `tie` takes a label from further left. `like`, `context`, `mask`, `score_bias` and `weight` take
  a tensor, such as a label from further left.

`Inputs`, `Outputs` and `Reuse` are part of [the language](language.md).
You can also [add your own layers](plugins.md)."""


FORMS = {
    "Map": "Map(64, 8, 8) is a map with its 64 channels first. In a chain it tells that of a plain tensor.",
    "Each": "Each(A) runs A, with one set of weights, on each item along the first axis, such as frames.",
    "rounds": "rounds(stack) lists the outputs of the rounds of a labelled repeat or `for`. "
    "`u.skip` is a label inside one.",
    "Inputs": "Inputs(left=1×28×28, right=1×28×28) starts a net with several inputs. Each name is a label.",
    "Outputs": "Outputs(a=A, b=B) ends a net with several results. Each branch gets the current tensor.",
    "Reuse": "Reuse(label) runs the labelled layers again on the current tensor, with the same weights.",
    "Seq": "Seq(197, 768) is 197 tokens with 768 features each, the features last.",
    "Ids": "Ids(length=1024) is that many integer token ids, for Embed.",
}


def signature(layer: type[Layer]) -> str:
    """Such as `MP(k, s=none; p=0, ceil=false)`."""
    shown = {
        name: name if field.is_required else f"{name}={spec_text(field.default)}"
        for name, field in layer.argument_fields.items()
        if name not in layer.internal_fields
    }
    shown |= {
        name: f"{name}={'none' if name in layer.optional_inputs else 'label'}"
        for name in layer.named_inputs
    }
    leading = [shown.pop(name, name) for name in layer.leading_arguments]
    if issubclass(layer, TensorFunction):
        leading += ["a", "b", "…"] if layer.takes_list else layer.operands
    leading += [shown.pop(name) for name in layer.positional]
    if layer.takes_any_name:
        shown["…"] = "name=size, …"
    if layer is merge.Res:
        leading, shown = (
            ["body"],
            {"shortcut": "shortcut=Id", "when": "when=true", **shown},
        )
    elif issubclass(layer, merge.Merge):
        leading = ["A", "B"] if layer.most_branches else ["A", "B", "…"]
    arguments = ", ".join(leading) + (f"; {', '.join(shown.values())}" if shown else "")
    return as_call(layer.spelling(), arguments)


def description(layer: type[Layer]) -> str:
    """The layer's docstring, then its other names and the choices for its arguments, as Markdown."""
    remarks = (
        [f"Also called {listed((f'`{name}`' for name in layer.aliases), 'or')}."]
        if layer.aliases
        else []
    )
    if layer.with_relu:
        remarks.append(f"`{layer.with_relu}` is `{layer.__name__} → ReLU`.")
    for name, field in layer.argument_fields.items():
        if field.choices:
            choices = (f"`{spec_text(choice)}`" for choice in field.choices)
            remarks.append(f"`{name}` is {listed(choices, 'or')}.")
    return "\n\n".join(
        filter(None, [inspect.cleandoc(layer.__doc__ or ""), " ".join(remarks)])
    )


def _sections() -> Iterator[str]:
    yield _PREAMBLE
    for title, family in registry.FAMILIES.items():
        yield f"## {title}"
        for layer in family.LAYERS:
            yield f"### {layer.__name__}\n\n`{signature(layer)}`\n\n{description(layer)}"
    for title, group in table.GROUPS.items():
        yield f"## Functions: {title.lower()}"
        for function in group.FUNCTIONS:
            yield f"### {function.name}\n\n`{signature(function)}`\n\n{description(function)}"


def manual_page() -> str:
    return "\n\n".join(_sections()) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(manual_page().encode())
