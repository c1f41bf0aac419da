"""Check the nets of one file."""

from itertools import chain
from typing import Any, NamedTuple

from archdsl import limits
from archdsl.analysis import expectations
from archdsl.analysis.flattening import Places
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides, input_text
from archdsl.analysis.report import Report
from archdsl.analysis.size_trace import size_trace
from archdsl.diagnostics import Diagnostic, Fault, Source, Span, UsageError, distinct
from archdsl.diagnostics.words import listed, near_spellings
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.files import Defined, Namespace, link
from archdsl.evaluate.names import name_errors
from archdsl.graph import Graph
from archdsl.memo import Memos
from archdsl.wiring.wirer import Wirer

ABOUT_SIZES = ("shape-mismatch", "too-small", "claim")
_LONGEST_TRACE = 12


class Checked(NamedTuple):
    reports: list[Report]
    shared: list[Diagnostic]
    """The errors of the file as a whole."""
    memos: Memos

    @property
    def errors(self) -> list[Diagnostic]:
        return distinct(chain(self.shared, *(each.faults for each in self.reports)))

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return distinct(
            chain(self.shared, *(each.diagnostics for each in self.reports))
        )


@limits.deep
def check_file(
    target: Target,
    overrides: Overrides,
    memos: Memos | None = None,
    only_one: bool = False,
) -> Checked:
    """Checks the nets of a file.

    With `only_one`, a file of several nets is a `UsageError` unless `target` names one.
    """
    overrides, memos = overrides.over(target.saved), memos or Memos()
    try:
        namespace = link(target.source, memos)
        shared = [
            problem
            for each in namespace.with_imports()
            for problem in name_errors(each.names)
        ]
        # A file of blocks alone is a library, unless a net is asked for.
        if not namespace.nets and (only_one or not namespace.members):
            help = "write one as `3×224×224 → …`, or as `net Name = 3×224×224 → …`"
            raise Fault(
                "input", "the spec has no net", Span(target.source, 0, 0), help=help
            )
    except Fault as fault:
        return Checked([], [fault.diagnostic], memos)
    nets = _chosen(namespace, target, only_one)
    _require_parameters(nets, overrides)
    reports = [_check_net(net, target, overrides, memos, shared) for net in nets]
    return Checked(reports, shared, memos)


def the_report(checked: Checked, target: Target) -> Report:
    """The report of the one net, or one that holds only the reasons why there is none."""
    if checked.reports:
        return checked.reports[0]
    return Report(target.net or target.source.name, checked.errors)


def check_text(source: Source) -> Report:
    target = Target(source)
    return the_report(check_file(target, Overrides()), target)


def input_graph(given: Any) -> Graph:
    """A graph with only the inputs that a user describes, as in `input=(3, 224, 224)`."""
    report = check_text(Source("input", input_text(given)))
    for problem in report.faults:
        if problem.code != "unused":
            advice = problem.help or "write it as in 3x224x224"
            raise UsageError(f"the input cannot be used: {problem.message}; {advice}")
    return report.flat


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


@limits.deep
def _wired(net: Defined, target: Target, overrides: Overrides, memos: Memos) -> Report:
    """A report with the circuit, and the faults that were met on the way to it."""
    evaluator = Evaluator()
    arguments = overrides.arguments(net, evaluator)
    given = overrides.input_part(net, evaluator)
    report = Report(
        net.name,
        target=target._replace(source=net.namespace.file.source, net=net.name),
        overrides=overrides,
        given_input=given,
        overridden=(*arguments, *(["input"] if given else [])),
        memos=memos,
    )
    try:
        if all(parameter.default for parameter in net.parameters.values()):
            scope = evaluator.bind(net, arguments, net.node.name.span)
            report.circuit = Wirer(evaluator, memos).net(net, scope, given)
    except Fault as fault:
        report.faults.append(fault.diagnostic)
    if report.circuit and report.circuit.failed:
        report.faults += _located(report.places)
    report.faults += evaluator.recovered
    return report


def _check_net(
    net: Defined,
    target: Target,
    overrides: Overrides,
    memos: Memos,
    shared: list[Diagnostic],
) -> Report:
    try:
        report = _wired(net, target, overrides, memos)
    except RecursionError:
        what = f"{net.name} is nested too deeply"
        fault = limits.exceeded(what, limits.NESTING, net.node.name.span)
        report = Report(net.name, [fault.diagnostic])

    def actual(quantity: str) -> list[int]:
        return report.sizes if quantity == "size" else [getattr(report, quantity)]

    applies = report.complete and not report.overridden
    report.expectations = [
        expectations.judge_causal(node, report.flat if report.complete else None)
        if node.quantity.text == "causal"
        else expectations.judge(node, actual if applies else None, lambda: report.flat)
        for node in net.node.expectations
    ]
    unmet = [each.problem for each in report.expectations if each.problem]
    report.faults = distinct(shared + report.faults + unmet)
    return report


def _located(places: Places) -> list[Diagnostic]:
    """The faults of a circuit, each with a note of the block it is in and the sizes that lead to it."""
    kept = distinct(places)
    for diagnostic in kept:
        place = places[diagnostic]
        sizes: list[object] = (
            [*size_trace(place.after)] if diagnostic.code in ABOUT_SIZES else []
        )
        if len(sizes) > _LONGEST_TRACE:
            sizes[_LONGEST_TRACE // 2 : -_LONGEST_TRACE // 2] = ["…"]
        where = [f"in {place.within}"] if place.within else []
        if len(sizes) > 1:
            where.append(f"reached by {expectations.trace_text(sizes)}")
        if where:
            diagnostic.notes.insert(0, ", ".join(where))
    return kept
