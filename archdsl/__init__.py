"""Write a neural network as papers do; check every size; get PyTorch.

>>> import archdsl
>>> archdsl.check(text="[784] → FC(128) → Linear(10)").params
101770
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from archdsl.analysis.report import Report
    from archdsl.api import (
        check,
        compare,
        costs,
        diff,
        draw,
        emit,
        fit,
        fmt,
        load,
        show,
        sizes,
    )
    from archdsl.diagnostics import Diagnostic, SpecError, UsageError
    from archdsl.importing import ImportedSpec, ImportRefused, from_module
    from archdsl.layers import Misfit, Module, Tensor
    from archdsl.layers.plugin import Layer
    from archdsl.layers.registry import register
    from archdsl.runtime.building import DeviceError
    from archdsl.runtime.stepping import generate, stepwise
    from archdsl.runtime.tuning import optimize
    from archdsl.runtime.weights import WeightsError, load_weights, save_weights
    from archdsl.training.predicting import Predictor

__all__ = [
    "DeviceError",
    "Diagnostic",
    "ImportRefused",
    "ImportedSpec",
    "Layer",
    "Misfit",
    "Module",
    "Predictor",
    "Report",
    "SpecError",
    "Tensor",
    "UsageError",
    "WeightsError",
    "check",
    "compare",
    "costs",
    "diff",
    "draw",
    "emit",
    "fit",
    "fmt",
    "from_module",
    "generate",
    "load",
    "load_weights",
    "optimize",
    "register",
    "save_weights",
    "show",
    "sizes",
    "stepwise",
]

# Each name is imported when it is first used, so that checking never pays for torch.
_HOMES = {
    "analysis.report": ["Report"],
    "api": [
        "check",
        "compare",
        "costs",
        "diff",
        "draw",
        "emit",
        "fit",
        "fmt",
        "load",
        "show",
        "sizes",
    ],
    "diagnostics": ["Diagnostic", "SpecError", "UsageError"],
    "importing": ["ImportRefused", "ImportedSpec", "from_module"],
    "layers": ["Misfit", "Module", "Tensor"],
    "layers.plugin": ["Layer"],
    "layers.registry": ["register"],
    "runtime.building": ["DeviceError"],
    "runtime.stepping": ["generate", "stepwise"],
    "runtime.tuning": ["optimize"],
    "runtime.weights": ["WeightsError", "load_weights", "save_weights"],
    "training.predicting": ["Predictor"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
