"""The text of the spec for a tidied trace."""

import re
import textwrap
from collections.abc import Mapping

from archdsl import limits
from archdsl.diagnostics import Fault, Source
from archdsl.diagnostics.words import abridged, listed, numbered
from archdsl.importing import printing
from archdsl.importing.errors import ImportRefused
from archdsl.importing.generalising import folded, generalise
from archdsl.importing.labels import usable
from archdsl.importing.measuring import Measurements
from archdsl.importing.structure import Structurer
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing import Trace
from archdsl.syntax.formatter import formatted

_COMMENT_WIDTH = 96


def output_names(trace: Trace) -> list[str]:
    """The model's own, as far as a spec can use them."""
    names: list[str] = []
    for own in trace.graph.outputs:
        wanted = usable(own) or f"out{re.sub(r'[^0-9]', '', own)}"
        names.append(numbered(wanted, names.__contains__))
    return names if names[1:] else [""]


def spec_text(
    trace: Trace, name: str, starts: Mapping[str, str], remarks: list[str]
) -> str:
    comments = "".join(
        textwrap.fill(each, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ")
        + "\n"
        for each in (*remarks, *_left_out(trace))
    )
    text = _definitions(trace, Measurements(trace), name, starts)
    try:
        return formatted(
            Source("<imported>", f"{comments}\n{text}" if comments else text)
        )
    except Fault as fault:
        raise ImportRefused(f"the recovered spec has a fault:\n{fault}") from None


@limits.deep
def _definitions(
    trace: Trace, measurements: Measurements, name: str, starts: Mapping[str, str]
) -> str:
    """The text of a trace's net and blocks. It changes nothing, so it may run twice."""
    net = Structurer(trace, measurements, starts).net()
    blocks = generalise(net, name)
    return printing.spec_text(name, trace.graph.inputs, folded(net), blocks)


def _left_out(trace: Trace) -> list[str]:
    """Sentences that name the parameters that play no part in inference, and the outputs that are missing."""
    used = trace.storages()
    is_used = {
        name: storage_of(each) in used
        for name, each in trace.modules[None].named_parameters()
    }
    running = {name.partition(".")[0] for name in is_used if is_used[name]}
    owners = dict.fromkeys(
        name if (owner := name.partition(".")[0]) in running else owner
        for name in is_used
        if not is_used[name]
    )
    sentences = []
    if owners:
        sentences.append(
            f"Left out, because they do not run in inference: {listed(abridged([*owners], 6))}."
        )
    if trace.left_out:
        outputs = listed(abridged(trace.left_out, 6))
        sentences.append(
            f"Outputs left out, as constants, inner states or comparisons between samples: {outputs}."
        )
    return sentences
