"""Name the drafts, fill the template, and have ruff lay it out."""

import re
import subprocess
from functools import lru_cache
from typing import Any, NamedTuple

from ruff.__main__ import find_ruff_bin

from archdsl import limits
from archdsl.analysis.report import Report
from archdsl.diagnostics.words import listed
from archdsl.evaluate.values import value_text
from archdsl.layers import Layout, Tensor
from archdsl.lower import helpers
from archdsl.lower.drafts import Draft
from archdsl.lower.expressions import class_name, unique
from archdsl.lower.library import Library
from archdsl.lower.staging import Decisions
from archdsl.symbols import Undecided
from archdsl.templating import template

_MARK = re.compile("\ue000[0-9]+\ue001")
_UNSAFE_IN_DOCSTRING = re.compile(r"[^\w =.,()\[\]×→…^+*/-]")


class Generated(NamedTuple):
    source: str
    class_name: str
    """The net's class. Called without arguments, it builds the net as it was checked."""


@limits.deep
def generate(report: Report) -> Generated:
    """The Python source of a net. Raises `SpecError` if the net has errors."""
    decisions = Decisions()
    while True:
        library = Library(decisions)
        try:
            net, fixed = library.net(report)
            break
        except Undecided as error:
            decisions.settle(error)

    drafts, twins = _merged(library.drafts)
    used = helpers.needed_by(
        "\n".join(line for draft in drafts for line in _lines(draft))
    )
    names = _names(
        drafts, net, {*used, *(module.split(".")[0] for module in library.imports)}
    )
    net.docstring = _docstring(report, fixed)
    text = template("module.py.jinja").render(
        net=net,
        drafts=drafts,
        helpers=used.values(),
        imports=sorted(library.imports),
        examples=[_example(wire.tensor) for wire in report.sound_circuit().inputs],
    )
    text = _MARK.sub(lambda mark: names[twins[mark.group()]], text)
    return Generated(_laid_out(text), names[net])


def _lines(draft: Draft) -> list[str]:
    declared = [
        f"{parameter.name}={parameter.default}" for parameter in draft.parameters
    ]
    return [
        draft.base.mark if draft.base else "",
        *declared,
        *draft.body,
        draft.returns,
        *draft.forward_parameters,
        *draft.forward,
    ]


def _merged(drafts: list[Draft]) -> tuple[list[Draft], dict[str, Draft]]:
    """The drafts that differ in more than their parameters' types, and the one that each mark stands for."""
    twins = {draft.mark: draft for draft in drafts}
    by_text: dict[tuple[str, str], Draft] = {}
    for draft in drafts:
        text = "\n".join(_lines(draft)).replace(draft.mark, "itself")
        text = _MARK.sub(lambda mark: twins[mark.group()].mark, text)
        # The net comes last, and keeps its own class even if a block reads the same.
        first = twins[draft.mark] = by_text.setdefault(
            ("" if draft is drafts[-1] else draft.wanted_name, text), draft
        )
        for kept, parameter in zip(first.parameters, draft.parameters):
            kept.kinds = [*kept.kinds, *parameter.kinds]
            kept.required &= parameter.required

    ordered: dict[Draft, None] = {}

    def add(draft: Draft) -> None:
        if draft.base:
            add(twins[draft.base.mark])
        ordered[draft] = None

    for draft in sorted(by_text.values(), key=lambda draft: not draft.is_function):
        add(draft)
    return list(ordered), twins


def _names(drafts: list[Draft], net: Draft, taken: set[str]) -> dict[Draft, str]:
    names = {net: class_name(_spelled(net), taken, "Net")}
    taken.add(names[net])
    # A function must not be hidden by a variable of the same name.
    variables = set(
        re.findall(r"\w+", " ".join(line for draft in drafts for line in _lines(draft)))
    )
    for draft in drafts:
        if draft.is_function:
            names[draft] = unique(
                draft.wanted_name, lambda name: name in taken or name in variables
            )
        elif draft is not net:
            several = (
                sum(
                    other.wanted_name == draft.wanted_name
                    for other in drafts
                    if other is not net
                )
                > 1
            )
            names[draft] = class_name(
                _spelled(draft) + draft.variant * several, taken, "Block"
            )
        taken.add(names[draft])
    return names


def _spelled(draft: Draft) -> str:
    """`alexnet` is AlexNet, and `vgg16` on the block VGG is VGG16."""
    name, family = draft.wanted_name, draft.base.wanted_name if draft.base else ""
    if name.islower():
        name = re.sub(r"(?<=[a-z])net(?![a-z])", "Net", name)
    if name.lower().startswith(family.lower()) and len(name) > len(family):
        name = family + name[len(family) :]
    return name


def _docstring(report: Report, fixed: dict[str, Any]) -> str:
    circuit = report.sound_circuit()
    inputs, outputs = (
        listed(wire.tensor for wire in wires)
        for wires in (circuit.inputs, circuit.outputs.values())
    )
    text = f"From {inputs} to {outputs}, with {report.params:,} parameters."
    if fixed:
        settings = listed(
            f"{name}={value_text(value)}" for name, value in fixed.items()
        )
        text += f"\n\n    Built for {_UNSAFE_IN_DOCSTRING.sub('', settings)}.\n    "
    return text


def _example(x: Tensor) -> str:
    sizes = ", ".join(map(str, (1, *x.shape)))
    return (
        f"torch.zeros({sizes}, dtype=torch.long)"
        if x.layout is Layout.IDS
        else f"torch.randn({sizes})"
    )


@lru_cache(maxsize=64)
def _laid_out(text: str) -> str:
    """Drop the imports that are not needed, sort the rest, and format."""
    for command in (["check", "--fix-only", "--extend-select=F401,I001"], ["format"]):
        options = [
            "--isolated",
            "--no-cache",
            "--quiet",
            "--target-version=py311",
            "--stdin-filename=net.py",
        ]
        done = subprocess.run(
            [find_ruff_bin(), *command, *options],
            input=text.encode(),
            capture_output=True,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(
                f"ruff could not read the generated source:\n{done.stderr.decode()}\n{text}"
            )
        text = done.stdout.decode()
    return text
