"""Run a model once, and record each operation on its input through PyTorch's function modes and hooks."""

import inspect
import linecache
import os
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from archdsl.importing import views
from archdsl.importing.proving import steady
from archdsl.importing.readers import READERS, read_module
from archdsl.importing.trace import BATCH, Frame, ImportRefused, Lacking, Op, Value
from archdsl.layers import Layout, Tensor
from archdsl.layers.rearrange import WILDCARD
from archdsl.runtime.examples import fingerprint, name_of, results

_LIBRARIES = (
    str(Path(torch.__file__).parent) + os.sep,
    str(Path(__file__).parents[1]) + os.sep,
)
_READS_DATA = (
    "bool",
    "item",
    "tolist",
    "int",
    "float",
    "index",
    "numpy",
    "array",
    "equal",
    "allclose",
    "is_nonzero",
)
_CHANGES_NOTHING = ("to", "float", "type", "type_as", "expand", "expand_as")


class Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.broken = False
        """Whether PyTorch could not have run the model. Its faults are then claims in the spec."""
        self._model = model
        self._paths = {module: path for path, module in model.named_modules()}
        self._frames: list[tuple[Frame, ...]] = [()]
        # Weak, so that a deep net's activations are freed as they are in a plain run.
        self._traced: MutableMapping[torch.Tensor, Value | views.Moved] = (
            WeakIdKeyDictionary()
        )
        self._weights = {
            tensor.untyped_storage().data_ptr(): tensor
            for tensor in (*model.buffers(), *model.parameters())
        }
        self._whole: tuple[nn.Module, Op] | None = None
        self._entered: set[nn.Module] = set()
        self._reading = False

    def run(
        self, inputs: Mapping[Value, torch.Tensor]
    ) -> tuple[dict[str, Value], list[torch.Tensor]]:
        """The model's outputs by name, and their tensors."""
        self._traced.update((tensor, value) for value, tensor in inputs.items())
        with ExitStack() as stack:
            for module in list(self._paths)[1:]:
                stack.enter_context(
                    module.register_forward_pre_hook(self._enter, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(self._leave))
            stack.enter_context(self)
            output = self._model(*inputs.values())
        named = output._asdict() if hasattr(output, "_asdict") else output
        tensors = results(output)
        names = (
            list(named)
            if isinstance(named, Mapping) and len(named) == len(tensors)
            else [f"out{n + 1}" for n in range(len(tensors))]
        )
        try:
            return {
                str(name): self.value(tensor) for name, tensor in zip(names, tensors)
            }, tensors
        except Lacking as lack:
            raise ImportRefused(
                f"the language has no {lack}, which the model's output needs"
            ) from None

    def _enter(
        self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        frames = self._frames[-1]
        outer = self._paths[frames[-1].module] + "." if frames else ""
        path = self._paths[module]
        # Modules that hold this one without being called, such as a ModuleList.
        *holders, name = (
            path.removeprefix(outer).split(".") if path.startswith(outer) else [""]
        )
        latest = self.ops[-1].frames if self.ops else ()
        for holder in holders:
            owner = (frames[-1].module if frames else self._model).get_submodule(holder)
            continued = latest[: len(frames)] == frames and [
                each.module for each in latest[len(frames) :][:1]
            ] == [owner]
            frames = (
                *frames,
                latest[len(frames)]
                if continued
                else Frame(owner, holder, called=False),
            )
        self._frames.append((*frames, Frame(module, name)))
        if module not in self._entered and arguments:
            self._entered.add(module)
            self._read(type(module).__name__, lambda: steady(module, arguments[0]))
        if self._whole is None and any(
            map(self.is_traced, results([arguments, keywords]))
        ):
            op = self._read(
                type(module).__name__,
                lambda: read_module(self, module, arguments, keywords),
            )
            self._whole = (module, op) if op else None

    def _leave(self, module: nn.Module, _: Any, output: Any) -> Any:
        if self._whole and self._whole[0] is module:
            # A module that changes nothing in inference returns the very tensor that it was given.
            output = output.clone() if isinstance(output, torch.Tensor) else output
            self._add(self._whole[1], results(output)[0])
            self._whole = None
        elif self._whole is None and self.is_traced(output):
            self._settle(output)
        self._frames.pop()
        return output

    def _settle(self, output: torch.Tensor) -> None:
        """Name a rearrangement that ends a module, unless its layout is still in doubt."""
        known = self._traced[output]
        self._reading = True
        with suppress(Lacking):
            if isinstance(known, views.Moved) and all(
                move.kind != "Reshape"
                for move in views.recognise(known.base.tensor, known.indices, None)
            ):
                self.value(output)
        self._reading = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            self._whole
            or self._reading
            or not any(map(self.is_traced, results([args, kwargs])))
        ):
            return func(*args, **kwargs)
        written = name_of(func)
        name = written.strip("_")
        if name in _READS_DATA and written != "float":
            raise ImportRefused(
                f"the model reads a tensor's values, as in control flow that depends on data:\n{_place()}"
            )
        if written in views.MOVES or name in _CHANGES_NOTHING:
            return self._move(func, name, args, kwargs)
        if name not in READERS:
            result = func(*args, **kwargs)
            if results(result) or name == "setitem":
                self._read(name, _lacking(f"layer for `{name}`"))
            return result
        read = self._read(name, lambda: READERS[name](self, *args, **kwargs))
        result = (
            func(*args, **kwargs)
            if isinstance(read, Value)
            else self._result(func, args, kwargs, read)
        )
        if isinstance(read, Value):
            self._traced[result] = read
        else:
            self._add(read, result)
        return result

    def _read(self, name: str, read: Callable[[], Any]) -> Any:
        self._reading = True
        try:
            return read()
        except Lacking as lack:
            raise ImportRefused(f"the language has no {lack}:\n{_place()}") from None
        except TypeError:
            raise ImportRefused(
                f"the language has no layer for `{name}` with these arguments:\n{_place()}"
            ) from None
        finally:
            self._reading = False

    def _result(self, func: Callable[..., Any], args: Any, kwargs: Any, op: Op) -> Any:
        """Run an operation. If the model is broken here, make up a result, so that the rest can be read."""
        x = op.inputs[0].tensor
        if op.inputs[0].op and op.inputs[0].op.kind == "claim":
            return func(torch.zeros(BATCH, *x.shape), *args[1:], **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if len(op.inputs) == 1 and "k" not in op.arguments:
                raise
        self.broken = True
        if op.kind == "Concat":
            return torch.zeros(
                BATCH, *x.resized(sum(each.tensor.features for each in op.inputs)).shape
            )
        too_small = x.resized(op.arguments.get("out"), [1] * x.rank)
        return torch.zeros(BATCH, *(x if len(op.inputs) > 1 else too_small).shape)

    def _add(self, op: Op, result: torch.Tensor) -> None:
        layout = (
            Layout.LAST
            if op.kind == "Embed"
            else max((each.tensor for each in op.inputs), key=lambda x: x.rank).layout
        )
        self._append(
            op,
            Tensor(
                tuple(result.shape[1:]), layout if result.dim() > 2 else Layout.FIRST
            ),
            self._frames[-1],
        )
        op.seen = fingerprint(result) if op.weights else None
        self._traced[result] = op.output

    def _append(self, op: Op, result: Tensor, frames: tuple[Frame, ...]) -> Value:
        op.frames, op.output = frames, Value(result, op)
        self.ops.append(op)
        return op.output

    def _move(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        x, *rest = args
        if not self.is_traced(x):
            return func(*args, **kwargs)
        if name == "getitem" and results(rest):
            self._read(name, _lacking("indexing by a tensor"))
        known = self._traced[x]
        if name in _CHANGES_NOTHING:
            result = func(*args, **kwargs)
            self._traced[result] = known
            return result
        if (
            name in ("view", "reshape")
            and (flat := self._flattened_wrongly(x, rest)) is not None
        ):
            return flat
        result = func(*args, **kwargs)
        base, indices = (
            known[:2]
            if isinstance(known, views.Moved)
            else (known, views.indices_of(known.tensor))
        )
        # The indices are not laid out in memory as the tensor is, so `view` could refuse them.
        replay = (
            torch.Tensor.reshape
            if name == "view"
            else torch.Tensor.reshape_as
            if name == "view_as"
            else func
        )
        for tensor, moved in zip(
            results(result), results(replay(indices, *rest, **kwargs))
        ):
            self._traced[tensor] = views.Moved(base, moved, self._frames[-1], _place())
        return result

    def _flattened_wrongly(
        self, x: torch.Tensor, sizes: list[Any]
    ) -> torch.Tensor | None:
        """`x.view(-1, 400)` where a sample does not have 400 values."""
        sizes = (
            list(sizes[0])
            if len(sizes) == 1 and isinstance(sizes[0], list | tuple)
            else sizes
        )
        if (
            len(sizes) != 2
            or sizes[0] not in (-1, BATCH)
            or sizes[1] in (-1, x[0].numel(), x.size(-1))
        ):
            return None
        value = self._read("view", lambda: self.value(x))
        flat = self._append(
            Op("Flatten", {}, [value]), Tensor((x[0].numel(),)), self._frames[-1]
        )
        result = torch.zeros(BATCH, sizes[1])
        claimed = self.claiming(flat, sizes[1])
        self._traced[result] = claimed
        return result

    def is_traced(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor in self._traced

    def weight_behind(self, tensor: Any) -> torch.Tensor | None:
        """The parameter or buffer that a tensor is, or is a view of."""
        return (
            self._weights.get(tensor.untyped_storage().data_ptr())
            if isinstance(tensor, torch.Tensor)
            else None
        )

    def is_weight(self, tensor: Any) -> bool:
        return self.weight_behind(tensor) is not None

    def is_learned(self, tensor: Any) -> bool:
        return isinstance(self.weight_behind(tensor), nn.Parameter)

    def value(self, tensor: Any, wanted: Layout | None = None) -> Value:
        if not self.is_traced(tensor):
            raise Lacking(
                "tensor that does not come from the input, such as a constant or an RNN's state"
            )
        known = self._traced[tensor]
        if isinstance(known, Value):
            if wanted is Layout.FIRST and known.tensor.layout is Layout.LAST:
                raise Lacking(
                    "layer that takes the second axis of a features-last tensor as its channels"
                )
            return known
        value = known.base
        try:
            moves = views.recognise(value.tensor, known.indices, wanted)
        except Lacking as lack:
            raise ImportRefused(f"the language has no {lack}:\n{known.place}") from None
        for kind, arguments, result in moves:
            value = self._append(Op(kind, arguments, [value]), result, known.frames)
        self._traced[tensor] = value
        return value

    def claiming(self, x: Value, features: int) -> Value:
        """Where a layer was built for other features than it gets, say what it expects."""
        if x.tensor.features == features:
            return x
        self.broken = True
        expected = x.tensor.resized(features)
        pattern = expected.resized(spatial=[WILDCARD] * expected.rank).shape
        return self._append(
            Op("claim", {"shape": pattern}, [x]), expected, self._frames[-1]
        )


def _lacking(what: str) -> Callable[[], None]:
    def read() -> None:
        raise Lacking(what)

    return read


def _place() -> str:
    """The innermost line being run that is the model's own."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"  {file}:{line}: {linecache.getline(file, line).strip()}"
