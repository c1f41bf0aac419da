"""A net's `expect` lines."""

import re
from collections.abc import Callable, Sequence
from decimal import ROUND_HALF_UP, Decimal
from typing import Literal, NamedTuple

from archdsl.diagnostics import Diagnostic, Fault, Span
from archdsl.diagnostics.words import listed
from archdsl.graph import Graph, Value
from archdsl.syntax import tree

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "B": 10**9, "T": 10**12}
_QUANTITY = re.compile(r"(\d{1,30}(?:\.\d{1,12})?) ?([KMGBT]?)")


class Outcome(NamedTuple):
    text: str
    status: Literal["held", "failed", "skipped"]
    problem: Diagnostic | None = None


class Quantity(NamedTuple):
    """A count such as `62_378_344`, or one rounded to its last digit such as `1.14G`."""

    digits: Decimal
    unit: str

    @classmethod
    def read(cls, text: str) -> "Quantity | None":
        match = _QUANTITY.fullmatch(re.sub("[_,]", "", text.upper()))
        return (
            cls(Decimal(match[1]), match[2])
            if match and (match[2] or "." not in text)
            else None
        )

    @property
    def value(self) -> int:
        return int(self.digits * _UNITS[self.unit])

    def like(self, count: int) -> "Quantity":
        """Another count, written to the same digit."""
        places = -int(self.digits.as_tuple().exponent)
        scaled = (Decimal(count * 10**places) / _UNITS[self.unit]).to_integral_value(
            ROUND_HALF_UP
        )
        return Quantity(scaled.scaleb(-places), self.unit)

    def __str__(self) -> str:
        return f"{self.digits:,f}{self.unit}"


def trace_text(sizes: Sequence[object]) -> str:
    return "→".join(map(str, sizes))


def _quantities(node: tree.Expectation) -> list[Quantity]:
    name = node.quantity.text
    if name not in ("size", "params", "macs"):
        raise Fault(
            "expect",
            f"`expect` takes size, params, macs or causal, not `{name}`",
            node.quantity.span,
        )
    if name != "size" and len(node.values) > 1:
        raise Fault("expect", f"`expect {name}` takes one number", node.values[1].span)
    if not node.values:
        raise Fault("expect", f"`expect {name}` needs a number", node.span)
    quantities = []
    for word in node.values:
        quantity = Quantity.read(word.text)
        if quantity is None or (name == "size" and quantity.unit):
            help = (
                None
                if name == "size"
                else "write it in full, or with a unit: 62_378_344 or 62.4M"
            )
            raise Fault(
                "expect",
                f"`{word.span.brief}` is not a whole number",
                word.span,
                help=help,
            )
        quantities.append(quantity)
    return quantities


def judge(
    node: tree.Expectation,
    actual: Callable[[str], list[int]] | None,
    graph: Callable[[], Graph],
) -> Outcome:
    """Whether an `expect` line holds.

    `actual` gives the net's numbers for a quantity's name. Without it the line is only read.
    """
    text = " ".join(node.span.text.split())
    try:
        expected = _quantities(node)
        if actual is None:
            return Outcome(text, "skipped")
        found = actual(node.quantity.text)
        if node.quantity.text == "size":
            _compare_sizes(node, [quantity.value for quantity in expected], found)
        else:
            _compare_count(node, expected[0], found[0], graph)
    except Fault as fault:
        return Outcome(text, "failed", fault.diagnostic)
    return Outcome(text, "held")


def judge_causal(node: tree.Expectation, graph: Graph | None) -> Outcome:
    """Whether an `expect causal` line holds.

    It holds under overrides too, so only a net with faults has no `graph`.
    """
    from archdsl.analysis.causality import Leak, Timeline

    text = " ".join(node.span.text.split())
    if graph is None:
        return Outcome(text, "skipped")
    try:
        Timeline(graph, _sequences(node, graph))
    except Leak as leak:
        related = [(node.span, "expected here")]
        fault = Fault(
            "expect", str(leak), leak.node.span, help=leak.help, related=related
        )
        return Outcome(text, "failed", fault.diagnostic)
    except Fault as fault:
        return Outcome(text, "failed", fault.diagnostic)
    return Outcome(text, "held")


def _sequences(node: tree.Expectation, graph: Graph) -> list[Value]:
    inputs = {x.name: x for x in graph.inputs if x.tensor.rank}
    if not inputs:
        raise Fault("expect", "the net has no input with positions", node.span)
    for word in node.values:
        if word.text not in inputs:
            message = f"`{word.span.brief}` is not an input with positions"
            raise Fault(
                "expect", message, word.span, help=f"name {listed(inputs, 'or')}"
            )
    return [inputs[word.text] for word in node.values] or list(inputs.values())


def _compare_sizes(
    node: tree.Expectation, expected: list[int], found: list[int]
) -> None:
    if expected == found:
        return
    span: Span = node.values[0].span.to(node.values[-1].span)
    label = ""
    for word, wanted, size in zip(node.values, expected, found):
        if wanted != size:
            span, label = word.span, f"this is {size}"
            break
    sizes = (
        f"the sizes are {trace_text(found)}" if found else "the net has no feature maps"
    )
    raise Fault("expect", f"{sizes}, not {trace_text(expected)}", span, label=label)


def _compare_count(
    node: tree.Expectation, expected: Quantity, found: int, graph: Callable[[], Graph]
) -> None:
    if expected.like(found) == expected:
        return
    noun = "parameters" if node.quantity.text == "params" else "MACs"
    gap = found - expected.value
    remark = (
        f"that is {expected.like(found)}"
        if expected.unit
        else f"{abs(gap):,} {'more' if gap > 0 else 'fewer'}"
    )
    doubled = noun == "MACs" and expected.like(2 * found) == expected
    help = (
        "the expected figure counts FLOPs, two for each multiply-add"
        if doubled
        else None
    )
    raise Fault(
        "expect",
        f"the net has {found:,} {noun}, not {expected}",
        node.values[0].span,
        label=remark,
        help=_as_keras_counts(expected, found, graph())
        if noun == "parameters"
        else help,
    )


def _as_keras_counts(expected: Quantity, found: int, graph: Graph) -> str | None:
    """The differences between the two libraries, if they make up the whole gap."""
    own = [node for node in graph if node.is_first_run]
    statistics = sum(
        2 * node.x.features for node in own if node.kind == "BN" and node.buffers
    )
    # The GRU of Keras has both biases, as PyTorch's has.
    biases = sum(
        shape[0]
        for node in own
        for name, shape in node.weights.items()
        if node.kind in ("LSTM", "RNN") and name.startswith("bias_hh")
    )
    reasons = {
        statistics: f"counts the {statistics:,} running statistics of batch norms, which are buffers here",
        -biases: f"has one bias in a recurrent layer, where PyTorch has a second with {biases:,} values",
    }
    for gaps in ([statistics], [-biases], [statistics, -biases]):
        if all(gaps) and expected.like(found + sum(gaps)) == expected:
            return f"the figure is that of Keras, which {' and '.join(map(reasons.__getitem__, gaps))}"
    return None
