"""Say what a loaded model takes, when PyTorch fails somewhere inside it on another input."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from archdsl.diagnostics.words import listed
from archdsl.graph import Value
from archdsl.layers import DType

ORIGIN = "_archdsl_origin"


def explain_failures(cls: Any) -> None:
    """Makes a model's failing calls say which input does not fit.

    Its `forward` stays as it was written, and a call that works costs nothing more.
    """

    def call(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        try:
            return nn.Module.__call__(self, *inputs, **named)
        except (
            RuntimeError,
            ValueError,
            TypeError,
            IndexError,
            AssertionError,
            AttributeError,
        ) as error:
            if origin := vars(self).get(ORIGIN):
                misfits = listed(_misfits(origin.graph.inputs, inputs, named))
                error.args = (
                    (f"{misfits}. Inside the model: {error}",)
                    if misfits
                    else error.args
                )
            raise

    # torch.compile keeps its graphs and their limit by code object, so each net needs its own.
    call.__code__ = call.__code__.replace(co_name=f"call_{cls.__module__}")
    cls.__call__ = call


def _misfits(
    values: Sequence[Value], inputs: Sequence[Any], named: Mapping[str, Any]
) -> Iterator[str]:
    names = (
        ["x"]
        if len(values) == 1 and values[0].name == "input"
        else [x.name for x in values]
    )
    given = dict(zip(names, inputs)) | dict(named)
    for name, value in zip(names, values):
        if name not in given:
            continue
        x, takes_ids = given[name], value.tensor.dtype is DType.INTEGER
        if not isinstance(x, Tensor):
            found = f"a {type(x).__name__}, which is not a tensor"
        elif tuple(x.shape[1:]) != value.shape or x.is_floating_point() == takes_ids:
            found = f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
        else:
            continue
        shape = ", ".join(["batch", *map(str, value.shape)])
        kind = "integer ids" if takes_ids else "floats"
        yield f"the model takes {name} as {kind} of shape [{shape}], but got {found}"
