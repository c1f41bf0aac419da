"""archdsl build"""

from pathlib import Path

import click

from archdsl import files, stamps
from archdsl.advice.review import review
from archdsl.analysis.report import Report
from archdsl.cli import console, options
from archdsl.cli.selection import Selection, located
from archdsl.diagnostics import SpecError, UsageError, distinct
from archdsl.diagnostics.render import printable
from archdsl.evaluate.files import SUFFIX
from archdsl.lower import generate


@click.command("build")
@options.net_options
@click.option(
    "--emit",
    type=click.Choice(["torch", "onnx"]),
    default="torch",
    show_default=True,
    help="What to write.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="The file to write; without SPEC, the folder.",
)
@click.option(
    "--weights", metavar="SOURCE", help="For ONNX: a checkpoint, or hf:owner/name."
)
@click.option(
    "--force",
    is_flag=True,
    help="Replace a file that was edited, or that archdsl did not write.",
)
def command(
    nets: Selection,
    emit: str,
    output: Path | None,
    weights: str | None,
    force: bool,
) -> None:
    """Write a net as PyTorch source, or as an ONNX model.

    The source needs only torch. Without SPEC, each net under specs/, or else under the current
    folder, is written to generated/.

    \b
    archdsl build resnet50 --emit torch -o resnet50.py
    archdsl build resnet50 --emit onnx -o resnet50.onnx --weights hf:timm/resnet50.a1_in1k
    """
    if output and output.suffix == SUFFIX:
        raise UsageError(
            f"{output} is the name of a spec; write to a .py or .onnx file"
        )
    if emit == "onnx":
        _build_onnx(nets.sound_report(), output, weights, force)
        return
    if weights:
        raise UsageError("--weights goes with --emit onnx; source holds no weights")
    if not nets.is_given:
        _build_all(nets, output or Path("generated"), force)
        return
    report = nets.sound_report()
    if output is None or str(output) == "-":
        console.say_file(_source(report))
    else:
        stamps.require_replaceable(output, "torch", _inputs(report), force)
        files.write_text(output, _source(report))


def _source(report: Report) -> str:
    return stamps.stamped_source(generate(report).source)


def _inputs(report: Report) -> list[Path]:
    """The files that a net is read from: its spec, all that this imports, and a run's files."""
    namespaces = report.sound_circuit().defined.namespace.with_imports()
    run = report.target and report.target.run
    return [
        *filter(None, (each.file.source.path for each in namespaces)),
        *(run.glob("*.json") if run else ()),
        *(run.glob("*.safetensors") if run else ()),
    ]


def _build_onnx(
    report: Report, output: Path | None, weights: str | None, force: bool
) -> None:
    if output is None:
        raise UsageError("an ONNX model goes to a file: add -o net.onnx")
    options.require_extra("onnx", "onnx", "onnxscript")
    inputs = _inputs(report) + ([Path(weights)] if weights else [])
    stamps.require_replaceable(output, "onnx", inputs, force)

    from archdsl.analysis.runs import Run
    from archdsl.runtime.building import build
    from archdsl.runtime.exporting import export_onnx
    from archdsl.runtime.weights import load_weights

    model = build(report, "cpu", None)
    source = weights or (report.target and report.target.weights)
    note = (
        load_weights(model, source)
        if source
        else "The weights are random; --weights gives others."
    )
    run = Run.behind(source) if source else None
    export_onnx(
        model, report.flat, output, {"archdsl recipe": run.as_json()} if run else {}
    )
    console.say(printable(f"Wrote {output}. {note}"), err=True)


def _build_all(nets: Selection, folder: Path, force: bool) -> None:
    results = [review(located(spec), nets.overrides) for spec in nets.each()]
    diagnostics = distinct(
        diagnostic for checked in results for diagnostic in checked.diagnostics
    )
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise SpecError(diagnostics)
    console.show_diagnostics(diagnostics)

    by_file: dict[Path, Report] = {}
    for report in (report for checked in results for report in checked.reports):
        path = folder / f"{report.name.lower()}.py"
        if by_file.setdefault(path, report) is not report:
            raise UsageError(
                f"two nets are called {report.name}, so one file would replace the other; rename one"
            )
    for path, report in by_file.items():
        stamps.require_replaceable(path, "torch", _inputs(report), force)
    for path, report in by_file.items():
        files.write_text(path, _source(report))
        console.say(printable(str(path)))
