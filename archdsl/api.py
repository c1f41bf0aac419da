"""The functions that take a spec."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from archdsl.advice.review import review_one
from archdsl.analysis.locate import Target, locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.diagnostics import Fault, Source, SpecError, UsageError
from archdsl.memo import Memos

if TYPE_CHECKING:
    import torch

    from archdsl.advice.budget import Fitted
    from archdsl.advice.lineup import Lineup
    from archdsl.advice.sizes import Sizes
    from archdsl.analysis.difference import Difference
    from archdsl.drawing import Direction, Style
    from archdsl.formulas import Costs
    from archdsl.runtime.weights import Weights

Spec = str | os.PathLike[str]

# Calls share these, so that a search over architectures checks each block once.
_MEMOS = Memos()


def _target(spec: Spec | None, text: str | None) -> Target:
    if text is not None and spec is None:
        return Target(Source("<text>", str(text)))
    if spec is not None and text is None:
        return locate(spec)
    raise UsageError("give either a spec (a path or a bundled net's name) or text=")


def check(
    spec: Spec | None = None,
    *,
    text: str | None = None,
    input: Any = None,
    **overrides: Any,
) -> Report:
    """Check one net. Faults in the spec are in the report; they are not raised.

    >>> check("resnet18", classes=10).outputs
    [(10,)]

    `spec` is a path, `path:Net` or a bundled net's name; `text` is a spec itself. `input`
    replaces the input's shape, and other keywords replace the net's parameters.
    """
    report = review_one(_target(spec, text), Overrides(overrides, input), _MEMOS)
    report.as_html = _as_html
    return report


def _as_html(report: Report) -> str:
    from archdsl.drawing.notebook import as_html

    return as_html(report)


def emit(
    spec: Spec | None = None,
    *,
    text: str | None = None,
    input: Any = None,
    **overrides: Any,
) -> str:
    """The net as Python source that needs only torch. Raises `SpecError` if it has errors."""
    from archdsl.lower import generate

    return generate(check(spec, text=text, input=input, **overrides)).source


def load(
    spec: Spec | None = None,
    *,
    text: str | None = None,
    input: Any = None,
    device: "torch.device | str | int | None" = None,
    dtype: "torch.dtype | None" = None,
    weights: "Weights | None" = None,
    **overrides: Any,
) -> "torch.nn.Module":
    """Build the net by running the program that `emit` prints. Raises `SpecError` if it has errors.

    The weights are created on `device` and in `dtype`. `weights` is as for `load_weights`.
    A training run or a published model brings its weights. A model with weights starts
    in evaluation mode, and any other in training mode. An imported spec brings its constants
    and its map: from the files beside it, or as the `text` that `from_module` returned.
    """
    report = check(spec, text=text, input=input, **overrides)
    report.sound_circuit()

    from archdsl.runtime.building import build, usable_device
    from archdsl.runtime.weights import build_with

    assert report.target
    own = report.target.weights
    if weights is None and own and usable_device(device).type != "meta":
        weights = own
    model = (
        build(report, device, dtype, text=text)
        if weights is None
        else build_with(weights, report, device, dtype, text)
    )
    return model.train(weights is None and own is None)


def _checked(net: Spec | Report) -> Report:
    return net if isinstance(net, Report) else check(net)


def sizes(net: Spec | Report) -> "Sizes":
    """Which input sizes a net takes, and which of them fit the same weights.

    >>> sizes("alexnet").axes[0].working[0]
    67

    Here and in `fit`, `diff` and `draw`, pass `check`'s report to give a text or overrides.
    """
    from archdsl.advice.sizes import explore

    return explore(_checked(net))


def fit(
    net: Spec | Report,
    vary: str,
    *,
    params: float | str | None = None,
    macs: float | str | None = None,
    memory: float | str | None = None,
    batch: int = 1,
    dtype: "str | torch.dtype" = "float32",
    optimizer: str | None = None,
) -> "Fitted":
    """The largest valid value of the parameter `vary` that keeps a net within a budget.

    It may also be "batch", "length" or "size". With an `optimizer`, `memory` is that of training.

    >>> fit("unet", "width", params="5M").best.value
    25
    """
    from archdsl.advice import budget

    usage = budget.Usage(batch, str(dtype), optimizer)
    return budget.fit(
        _checked(net), vary, usage, params=params, macs=macs, memory=memory
    )


def costs(net: Spec | Report, *names: str, input: Any = None) -> "Costs":
    """A net's costs as exact formulas in these parameters, and in the names that `input` has.

    >>> costs("gpt2", "width", "depth").params
    '12*depth*width**2 + 13*depth*width + 51283*width'
    """
    from archdsl.formulas import derive

    return derive(_checked(net), names, input)


def compare(
    *nets: Spec | Report, sweep: Mapping[str, Sequence[Any]] | None = None
) -> "Lineup":
    """A row for each net, at each combination of the values in `sweep`.

    >>> [row.report.params for row in compare("lenet5", sweep={"classes": [10, 26]}).rows]
    [61706, 63066]
    """
    from archdsl.advice.lineup import line_up

    given = []
    for net in nets:
        if not isinstance(net, Report):
            given.append((locate(net), Overrides()))
        elif net.target:
            given.append((net.target, net.overrides))
        else:
            raise SpecError(net.errors)
    return line_up(given, sweep or {}, _MEMOS)


def show(spec: Spec) -> str:
    """The text of a spec: a bundled net's, a training run's, or a published model's."""
    return locate(spec).text()


def diff(old: Spec | Report, new: Spec | Report) -> "Difference":
    """The layers that differ between two nets, and which of the old weights still fit.

    >>> len(diff("vgg16", "vgg16_bn").layers)
    13
    """
    from archdsl.analysis.difference import Difference

    return Difference(_checked(old), _checked(new))


def draw(
    net: Spec | Report,
    style: "Style" = "blocks",
    *,
    depth: int = 0,
    direction: "Direction" = "down",
    format: Literal["svg", "tikz"] = "svg",
) -> str:
    """A picture. `style` is "blocks" or "volumes".

    A block diagram runs "down" or to the "right", and `depth` opens that many levels of its blocks.
    """
    from archdsl.drawing import picture
    from archdsl.drawing.tikz import tikz

    if format not in ("svg", "tikz"):
        raise UsageError(f'format must be "svg" or "tikz", not {format!r}')
    canvas = picture(_checked(net), style, depth, direction)
    return canvas.svg() if format == "svg" else tikz(canvas)


def fmt(text: str, *, ascii: bool = False) -> str:
    """A spec's text in the one style. Raises `SpecError` if it does not parse.

    >>> fmt("[784]->FC(128)->Linear(10)")
    '[784] → FC(128) → Linear(10)\\n'
    """
    from archdsl.syntax.formatter import formatted

    try:
        return formatted(Source("<text>", text), ascii)
    except Fault as fault:
        raise SpecError([fault.diagnostic]) from None
