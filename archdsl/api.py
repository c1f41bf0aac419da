"""The functions that take a spec."""

import os
from typing import TYPE_CHECKING, Any

from archdsl.advice.review import review_one
from archdsl.analysis.locate import Target, locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.diagnostics import Source, UsageError

if TYPE_CHECKING:
    import torch

    from archdsl.runtime.weights import Weights

Spec = str | os.PathLike[str]


def _target(spec: Spec | None, text: str | None) -> Target:
    if text is not None and spec is None:
        return Target(Source("<text>", text))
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
    target = _target(spec, text)
    return review_one(target, Overrides(overrides, input))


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
    """Build the net by running the source that `emit` gives. Raises `SpecError` if it has errors.

    The weights are created on `device` and in `dtype`. `weights` is as for `load_weights`.
    A training run's folder gives its trained model, in evaluation mode.
    """
    report = check(spec, text=text, input=input, **overrides)
    report.sound_circuit()

    from archdsl.runtime.building import build
    from archdsl.runtime.examples import placement
    from archdsl.runtime.weights import load_weights

    model = build(report, device, dtype)
    run = report.target and report.target.run
    if weights is not None:
        load_weights(model, weights)
    elif run and placement(model)[0].type != "meta":
        load_weights(model, run)
    return model.train(run is None)
