"""Check the nets of one file."""

from typing import NamedTuple

from archdsl import limits
from archdsl.analysis import expectations
from archdsl.analysis.graph import Place, size_trace
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.diagnostics import Diagnostic, Fault, Span, UsageError, distinct
from archdsl.diagnostics.words import listed, near_spellings
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.files import Defined, Namespace, link
from archdsl.evaluate.names import check_names
from archdsl.wiring.wirer import Wirer

ABOUT_SIZES = ("shape-mismatch", "too-small", "claim")
_LONGEST_TRACE = 12


class Checked(NamedTuple):
    reports: list[Report]
    shared: list[Diagnostic]
    """The errors of the file as a whole."""

    @property
    def errors(self) -> list[Diagnostic]:
        return distinct(
            [*self.shared, *(each for report in self.reports for each in report.faults)]
        )

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return distinct(
            [
                *self.shared,
                *(each for report in self.reports for each in report.diagnostics),
            ]
        )


@limits.deep
def check_file(target: Target, overrides: Overrides, only_one: bool = False) -> Checked:
    """With `only_one`, a file of several nets is a `UsageError` unless `target` names one."""
    overrides = overrides.over(target.saved)
    try:
        namespace = link(target.source)
        shared = [
            problem
            for each in namespace.with_imports()
            for problem in check_names(each.file)
        ]
        # A file of blocks alone is a library, unless a net is asked for.
        if not namespace.nets and (only_one or not namespace.members):
            help = "write one as `3×224×224 → …`, or as `net Name = 3×224×224 → …`"
            raise Fault(
                "input", "the spec has no net", Span(target.source, 0, 0), help=help
            )
    except Fault as fault:
        return Checked([], [fault.diagnostic])
    nets = _chosen(namespace, target, only_one)
    _require_parameters(nets, overrides)
    reports = [_check_net(net, target, overrides, shared) for net in nets]
    return Checked(reports, shared)


def the_report(checked: Checked, target: Target) -> Report:
    """The report of the one net, or one that holds only the reasons why there is none."""
    if checked.reports:
        return checked.reports[0]
    return Report(target.net or target.source.name, checked.errors)


def _chosen(namespace: Namespace, target: Target, only_one: bool) -> list[Defined]:
    nets, file = namespace.nets, target.source.name
    names = listed(net.name for net in nets)
    if target.net is not None:
        wanted = target.net
        found = [net for net in nets if net.name == wanted] or [
            net for net in nets if net.name.lower() == wanted.lower()
        ]
        if not found:
            raise UsageError(
                f"{file} has no net {wanted!r}" + (f"; it has {names}" if nets else "")
            )
        nets = found
    if only_one and len(nets) > 1:
        raise UsageError(
            f"{file} has several nets: {names}. Choose one, as in {file}:{nets[0].name}"
        )
    return nets


def _require_parameters(nets: list[Defined], overrides: Overrides) -> None:
    offered = list(dict.fromkeys(name for net in nets for name in net.parameters))
    for name in overrides.parameters:
        if name not in offered:
            near = near_spellings(name, offered)
            advice = (
                f"did you mean {near[0]}?"
                if near
                else f"there is {listed(offered) or 'none'}"
            )
            owner = (
                nets[0].name + " has no"
                if len(nets) == 1
                else "none of these nets has a"
            )
            raise UsageError(f"{owner} parameter {name!r}; {advice}")


def _check_net(
    net: Defined, target: Target, overrides: Overrides, shared: list[Diagnostic]
) -> Report:
    evaluator = Evaluator()
    arguments = overrides.arguments(net, evaluator)
    given = overrides.input_part(net, evaluator)
    report = Report(
        net.name,
        target=target._replace(source=net.namespace.file.source, net=net.name),
        given_input=given,
        overridden=(*arguments, *(["input"] if given else [])),
    )
    found = list(shared)
    try:
        if all(parameter.default for parameter in net.parameters.values()):
            report.circuit = Wirer(evaluator).net(
                net, evaluator.bind(net, arguments, net.node.name.span), given
            )
    except Fault as fault:
        found.append(fault.diagnostic)
    except RecursionError:
        found.append(
            limits.exceeded(
                f"{net.name} is nested too deeply", limits.NESTING, net.node.name.span
            ).diagnostic
        )
    if report.circuit and report.circuit.failed:
        found += _located(report.places)
    found += evaluator.recovered

    def actual(quantity: str) -> list[int]:
        return report.sizes if quantity == "size" else [getattr(report, quantity)]

    applies = report.complete and not report.overridden
    report.expectations = [
        expectations.judge(node, actual if applies else None)
        for node in net.node.expectations
    ]
    report.faults = distinct(
        found + [each.problem for each in report.expectations if each.problem]
    )
    return report


def _located(places: list[Place]) -> list[Diagnostic]:
    """The faults of a circuit, each told where it first occurs and by what sizes it is reached."""
    first = {id(place.step.problem): place for place in reversed(places)}
    ordered = [place for place in places if first[id(place.step.problem)] is place]
    kept = distinct(place.step.problem for place in ordered if place.step.problem)
    for diagnostic in kept:
        place = first[id(diagnostic)]
        sizes: list[object] = (
            [*size_trace(place.after)] if diagnostic.code in ABOUT_SIZES else []
        )
        if len(sizes) > _LONGEST_TRACE:
            sizes[_LONGEST_TRACE // 2 : -_LONGEST_TRACE // 2] = ["…"]
        where = [f"in {place.within}"] if place.within else []
        where += (
            [f"reached by {expectations.trace_text(sizes)}"] if len(sizes) > 1 else []
        )
        if where:
            diagnostic.notes.insert(0, ", ".join(where))
    return kept
