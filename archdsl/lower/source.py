"""Generate a net's classes, add the helpers and imports that they use, and print the file."""

import ast
import subprocess
import textwrap
from collections import defaultdict
from typing import NamedTuple

from archdsl import limits
from archdsl.analysis.report import Report
from archdsl.analysis.side_files import constants_file
from archdsl.diagnostics.words import listed
from archdsl.evaluate.values import value_text
from archdsl.layers import DType, Tensor
from archdsl.lower import helpers
from archdsl.lower.declarations import distinct, give_names, in_order
from archdsl.lower.generator import Generator
from archdsl.lower.parameters import NetParameters
from archdsl.lower.staging import Decisions, ParameterOrigin
from archdsl.symbols import Undecided
from archdsl.templating import template

_DOCSTRING_WIDTH = 84


class Generated(NamedTuple):
    program: str
    """The Python that `load` runs."""
    class_name: str
    """The net's class. Called without arguments, it builds the net as it was checked."""

    @property
    def source(self) -> str:
        """The same program, laid out by ruff for people to read."""
        # The playground has no such program, and formats `program` with ruff's WebAssembly.
        from ruff.__main__ import find_ruff_bin

        options = ["--isolated", "--no-cache", "--stdin-filename=net.py"]
        return subprocess.run(
            [find_ruff_bin(), "format", *options],
            input=self.program.encode(),
            stdout=subprocess.PIPE,
            check=True,
        ).stdout.decode()


@limits.deep
def generate(report: Report) -> Generated:
    """The Python source of a net. Raises `SpecError` if the net has errors."""
    decisions = Decisions()
    while True:
        generator = Generator(report, decisions)
        try:
            net, parameters = generator.net()
            break
        except Undecided as error:
            decisions.settle(error)
    net.docstring = _docstring(report, parameters, decisions)

    twins = distinct(generator.declarations)
    others = in_order(twins)
    trees = (tree for each in (*others, net) for tree in each.trees())
    nodes = [node for tree in trees for node in ast.walk(tree)]
    copied, names = helpers.needed_by(nodes)
    imported = (name for name in names if not name.startswith(("nn.", "math.")))
    plugins = {name.rpartition(".")[0] for name in imported if "." in name}
    used = {name.partition(".")[0] for name in names}
    variables = {each.name for other in (*others, net) for each in other.parameters}
    give_names(net, others, used | variables)
    for each, first in twins.items():
        each.reference.id = first.reference.id

    program = template("module.py.jinja").render(
        code=ast.unparse,
        docstring=lambda text: ast.unparse(
            ast.Module([ast.Expr(ast.Constant(text))], [])
        ),
        used=used,
        plugins=plugins,
        helpers=copied,
        declarations=[*others, net],
        net=net,
        examples=[_example(value.tensor) for value in report.flat.inputs],
    )
    return Generated(program, net.reference.id)


def _docstring(report: Report, parameters: NetParameters, decisions: Decisions) -> str:
    """The net's shapes and size, and why each parameter that is no argument was built in."""
    circuit = report.sound_circuit()
    inputs, outputs = (
        listed(wire.tensor for wire in wires)
        for wires in (circuit.inputs, circuit.outputs.values())
    )
    summary = f"From {inputs} to {outputs}, with {report.params:,} parameters."
    by_reason = defaultdict(list)
    for name, value in parameters.fixed.items():
        reason = decisions.explain(ParameterOrigin(circuit.defined, name), value)
        by_reason[reason].append(f"{name}={value_text(value)}")
    notes = [
        f"Built for {listed(settings)}, because {reason}."
        for reason, settings in by_reason.items()
    ]
    lines = [line for note in notes for line in textwrap.wrap(note, _DOCSTRING_WIDTH)]
    if file := report.target and constants_file(report.target.source):
        lines += [
            f"Before it runs, fill its constants from {file}:",
            "model.load_state_dict(safetensors.torch.load_file(path), strict=False)",
        ]
    return "\n    ".join([f"{summary}\n", *lines, ""]) if lines else summary


def _example(x: Tensor) -> str:
    sizes = ", ".join(map(str, (1, *x.shape)))
    if x.dtype is DType.INTEGER:
        return f"torch.zeros({sizes}, dtype=torch.long)"
    return f"torch.randn({sizes})"
