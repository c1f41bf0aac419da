"""Build a checked net as an `nn.Module`, directly on its device."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from archdsl.analysis.checker import check_file, the_report
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.storage import bytes_of
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import in_bytes, listed
from archdsl.graph import Graph, Node, Value
from archdsl.helpers.equations import is_blank
from archdsl.layers import Shape, Tensor
from archdsl.layers.experts import MoE
from archdsl.layers.functions.sources import Buffer
from archdsl.lower import generate
from archdsl.runtime import code
from archdsl.runtime.companions import Companions, companions_of
from archdsl.runtime.deferring import DeferredDraws
from archdsl.runtime.misfitting import ORIGIN


class DeviceError(UsageError, RuntimeError):
    """The device is not there, or cannot hold the net."""


class Origin(NamedTuple):
    """What a built model remembers of its spec."""

    graph: Graph
    classes: dict[str, str]
    """The class of each submodule as it was built, to tell if one has been replaced."""
    overridden: Target | None = None
    """Its spec, if it was built with overrides."""
    companions: Companions = Companions()
    spec: Target | None = None
    """Its spec with its parameters, to check it for other inputs."""

    def for_inputs(self, tensors: Mapping[str, Tensor]) -> "Origin":
        """This origin, with the graph that the net has for these inputs."""
        if all(tensors[x.name] == x.tensor for x in self.graph.inputs):
            return self
        assert self.spec
        claims = {name: x.claim() for name, x in tensors.items()}
        overrides = Overrides(
            input=claims.get("input", claims) if len(claims) == 1 else claims
        )
        report = the_report(check_file(self.spec, overrides), self.spec)
        if not report.complete:
            shapes = listed(claims.values())
            raise UsageError(
                f"the net does not take {shapes}: {report.faults[0].message}"
            )
        return self._replace(graph=report.flat)


def origin_of(model: nn.Module) -> Origin | None:
    return vars(model).get(ORIGIN)


def classes_of(model: nn.Module) -> dict[str, str]:
    modules = model.named_modules(remove_duplicate=False)
    return {
        name: f"{type(module).__module__}.{type(module).__qualname__}"
        for name, module in modules
    }


def require_values(model: nn.Module, graph: Graph) -> None:
    """Raises `UsageError` if a `Buffer` is still waiting for its values."""
    origin = origin_of(model)
    advice = origin and origin.companions.advice
    for key in blank_buffers(graph):
        if is_blank(model.get_buffer(key)):
            raise UsageError(
                f"the buffer {key} has no values. {advice}"
                if advice
                else f"the buffer {key} has no values: load weights that have it, or give it an init"
            )


def blank_buffers(graph: Graph) -> dict[str, Shape]:
    """The shapes of the buffers that start without values."""
    return graph.shapes(_loaded_buffers)


def _loaded_buffers(node: Node) -> dict[str, Shape]:
    if node.expert and isinstance(node.layer, MoE):
        return node.layer.for_each_expert(node.expert.shapes(_loaded_buffers))
    is_loaded = isinstance(node.layer, Buffer) and node.layer.init is None
    return node.buffers if is_loaded else {}


class _DefaultDtype(TorchFunctionMode):
    """Like `torch.set_default_dtype`, but for this thread alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            func in (torch.empty, torch.zeros, torch.ones)
            and kwargs.get("dtype") is None
        ):
            kwargs["dtype"] = self._dtype
        return func(*args, **kwargs)


def build(
    report: Report,
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    draws: DeferredDraws | None = None,
    text: str | None = None,
) -> nn.Module:
    """The net as a module. With `draws`, random weights are left for the caller to draw or replace.

    Constants come from the file beside the spec, or with the `text` that an import gave.
    """
    if dtype is not None and not (
        isinstance(dtype, torch.dtype) and dtype.is_floating_point
    ):
        raise UsageError(
            f"dtype must be a floating-point torch.dtype such as torch.bfloat16, not {dtype!r}"
        )
    place = usable_device(device)
    _require_room(report, place, dtype or torch.get_default_dtype())
    generated = generate(report)
    if place.type == "meta":
        # There it draws nothing, but takes a second to import the means.
        draws = DeferredDraws()
    with (
        nullcontext() if device is None else place,
        _DefaultDtype(dtype) if dtype else nullcontext(),
        draws or nullcontext(),
    ):
        model = code.run(generated.program).instantiate(generated.class_name)
    # DDP writes to every buffer, which it cannot do to a constant that is a view with repeats.
    for buffer in model.buffers():
        if not buffer.is_contiguous():
            buffer.data = buffer.contiguous()
    model = model.to(dtype) if dtype else model
    companions, constants = companions_of(report, text)
    given = report.overrides.parameters
    own = {name: given[name] for name in report.overridden if name in given}
    vars(model)[ORIGIN] = Origin(
        report.flat,
        classes_of(model),
        report.target if report.overridden else None,
        companions._replace(constants=_fill(model, report.flat, constants)),
        report.target and report.target._replace(saved=Overrides(own)),
    )
    return model


def _fill(
    model: nn.Module, graph: Graph, constants: Mapping[str, torch.Tensor]
) -> frozenset[str]:
    """Copy constants into the blank buffers of their shapes. Returns those that now have values."""
    if not constants:
        return frozenset()
    blank, buffers = (
        blank_buffers(graph),
        dict(model.named_buffers(remove_duplicate=False)),
    )
    filled = {key for key, x in constants.items() if blank.get(key) == x.shape}
    for key in filled:
        buffers[key].copy_(constants[key])
    return frozenset(filled | (constants.keys() & buffers.keys()) - blank.keys())


def _require_room(report: Report, device: torch.device, dtype: torch.dtype) -> None:
    needed = ((report.params or 0) + report.flat.buffers) * dtype.itemsize
    needed += _bytes_of_constants(report.flat)
    if device.type != "meta" and needed > (room := _free_memory(device, needed)):
        raise DeviceError(
            f"the weights of {report.name} need {in_bytes(needed)} as {dtype}, "
            f"but {device} has {in_bytes(room)} free. "
            'Use a smaller dtype, or device="meta" to build it without weights.'
        )


def _bytes_of_constants(graph: Graph) -> int:
    """The tables and masks that the constructor computes. Those made from a size wait for a call."""
    if graph.reads_sizes:
        return 0
    constants: set[Value] = set()
    for node in graph:
        is_stored = node.weights or isinstance(node.layer, Buffer)
        if not is_stored and constants.issuperset(node.inputs):
            constants.update(node.outputs)
    return sum(
        bytes_of(value.tensor)
        for value in constants
        if any(user.output not in constants for user in graph.users(value))
    )


def _free_memory(device: torch.device, needed: int) -> float:
    if device.type == "cuda":
        # What PyTorch has reserved but is not using looks taken to the driver.
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    free: int = psutil.virtual_memory().available
    if free < needed:
        free += psutil.swap_memory().free
    return min(free, _container_limit())


def _container_limit() -> float:
    """The memory limit of the container that this runs in, which may be less than the machine has."""
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return math.inf


def usable_device(name: torch.device | str | int | None) -> torch.device:
    try:
        device = torch.get_default_device() if name is None else torch.device(name)
    except RuntimeError:
        raise DeviceError(
            f'{name!r} is not a device here; try "cpu", "cuda" or "meta"'
        ) from None
    if device.type in ("cpu", "meta"):
        return device
    backend = getattr(torch, device.type, None)
    count = backend.device_count() if backend and backend.is_available() else 0
    if count == 0:
        reason = (
            "this build of PyTorch has no CUDA"
            if device.type == "cuda" and not torch.version.cuda
            else "PyTorch finds none"
        )
        raise DeviceError(
            f'no {device.type.upper()} device is available: {reason}. Use device="cpu".'
        )
    if (device.index or 0) >= count:
        raise DeviceError(
            f"there is no {device}: the last is {device.type}:{count - 1}"
        )
    return device
