"""Run a model, and record each operation on its input through PyTorch's function modes and hooks."""

import inspect
import linecache
import os
from collections.abc import Callable, Collection, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from archdsl.importing import guards, views
from archdsl.importing.proving import steady
from archdsl.importing.readers import READERS, read_module
from archdsl.importing.trace import (
    Frame,
    ImportRefused,
    Lacking,
    Op,
    Trace,
    Value,
    refusal,
)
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
    """Records one run. Where `values_matter` is false, the costly layers give zeros of the right shape."""

    def __init__(
        self, model: nn.Module, *, training: bool = False, values_matter: bool = True
    ) -> None:
        super().__init__()
        self.training = training
        self.entered: set[nn.Module] = set()
        self.bypassed: list[str] = []
        """The places at which a module that was to be ignored ran."""
        self.ops: list[Op] = []
        self.broken = False
        """Whether PyTorch could not have run the model. Its faults are then claims in the spec."""
        self._model, self._values_matter = model, values_matter
        self._batch = 0
        self._paths = {module: path for path, module in model.named_modules()}
        self._frames: list[tuple[Frame, ...]] = [()]
        # Weak, so that a deep net's activations are freed as they are in a plain run.
        self._traced: MutableMapping[torch.Tensor, Value | views.Moved] = (
            WeakIdKeyDictionary()
        )
        self._overwritten: MutableMapping[torch.Tensor, str] = WeakIdKeyDictionary()
        self._weights = {
            tensor.untyped_storage().data_ptr(): tensor
            for tensor in (*model.buffers(), *model.parameters())
        }
        self._whole: tuple[nn.Module, Op] | None = None
        self._reading = self._ignoring = False

    def run(
        self, inputs: Mapping[Value, torch.Tensor], ignored: Collection[nn.Module] = ()
    ) -> tuple[Trace, list[torch.Tensor]]:
        """The trace and the output tensors. Outputs that come from `ignored` modules are not in the trace."""
        self._batch = len(next(iter(inputs.values())))
        self._traced.update((tensor, value) for value, tensor in inputs.items())
        with ExitStack() as stack:
            for module in list(self._paths)[1:]:
                stack.enter_context(
                    module.register_forward_pre_hook(self._enter, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(self._leave))
            for module in ignored:
                vars(module)["forward"] = partial(self._ignore, module.forward)
                stack.callback(vars(module).pop, "forward")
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
            outputs = {
                str(name): self.value(tensor)
                for name, tensor in zip(names, tensors)
                if self.is_traced(tensor) or not self.bypassed
            }
        except Lacking as lack:
            raise ImportRefused(
                f"the language has no {lack}, which the model's output needs"
            ) from None
        return Trace(list(inputs), self.ops, outputs), tensors

    def _ignore(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run an auxiliary head unrecorded. It may fail on an input that the rest of the model takes."""
        self.bypassed.append(self._place())
        before = self._ignoring
        self._ignoring = True
        try:
            return forward(*args, **kwargs)
        except (RuntimeError, ValueError):
            return torch.zeros(0)
        finally:
            self._ignoring = before

    def _enter(
        self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        if self._ignoring:
            return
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
        if self._values_matter and module not in self.entered and arguments:
            self._read(type(module).__name__, lambda: steady(module, arguments[0]))
        self.entered.add(module)
        if self._whole is None and any(
            map(self.is_traced, results([arguments, keywords]))
        ):
            op = self._read(
                type(module).__name__,
                lambda: read_module(self, module, arguments, keywords),
            )
            self._whole = (module, op) if op else None

    def _leave(self, module: nn.Module, _: Any, output: Any) -> Any:
        if self._ignoring:
            return output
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
                for move in views.recognise(
                    known.base.tensor, self._batch, known.indices, None
                )
            ):
                self.value(output)
        self._reading = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._whole or self._reading or self._ignoring:
            return func(*args, **kwargs)
        written = name_of(func)
        name = written.strip("_")
        reads_data = name in _READS_DATA and written != "float"
        tensors = results([args, kwargs])
        if not any(map(self.is_traced, tensors)):
            guards.check_constant(self, written, reads_data, tensors)
            return func(*args, **kwargs)
        if name == "register_hook":
            self.refuse(
                "a hook on this tensor may change its gradient",
                "Remove it for the import.",
            )
        if reads_data:
            self.refuse(
                "the model reads a tensor's values, as in control flow that depends on data",
                "Move that out of the model, into the code that calls it.",
            )
        if written in views.MOVES or name in _CHANGES_NOTHING:
            guards.check_gradient(self, tensors)
            return self._move(func, name, args, kwargs)
        if name not in READERS:
            result = func(*args, **kwargs)
            if results(result) or name == "setitem":
                self._read(name, _lacking(f"layer for `{name}`"))
            return result
        guards.check_gradient(self, tensors)
        read = self._read(name, lambda: READERS[name](self, *args, **kwargs))
        version = tensors[0]._version
        result = (
            func(*args, **kwargs)
            if isinstance(read, Value)
            else self._result(func, args, kwargs, read)
        )
        if tensors[0]._version != version:
            for view in guards.overlapping(tensors[0], self._traced):
                self._overwritten[view] = self._place()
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
            raise ImportRefused(
                f"the language has no {lack}:\n{self._place()}"
            ) from None
        except TypeError:
            raise ImportRefused(
                f"the language has no layer for `{name}` with these arguments:\n{self._place()}"
            ) from None
        finally:
            self._reading = False

    def _result(self, func: Callable[..., Any], args: Any, kwargs: Any, op: Op) -> Any:
        """Run an operation. If the model is broken here, make up a result, so that the rest can be read."""
        x = op.inputs[0].tensor
        if op.inputs[0].op and op.inputs[0].op.kind == "claim":
            return func(torch.zeros(self._batch, *x.shape), *args[1:], **kwargs)
        try:
            if (
                self._values_matter
                or not args
                or op.kind not in ("Conv", "ConvT", "Linear")
            ):
                return func(*args, **kwargs)
            # An empty batch gives the shape for free, and its sum is a zero that has a gradient.
            empty = func(args[0][:0], *args[1:], **kwargs)
            return empty.sum().expand(self._batch, *empty.shape[1:]).clone()
        except RuntimeError:
            if len(op.inputs) == 1 and "k" not in op.arguments:
                raise
        self.broken = True
        if op.kind == "Concat":
            return torch.zeros(
                self._batch,
                *x.resized(sum(each.tensor.features for each in op.inputs)).shape,
            )
        too_small = x.resized(op.arguments.get("out"), [1] * x.rank)
        return torch.zeros(self._batch, *(x if len(op.inputs) > 1 else too_small).shape)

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
        op.seen = fingerprint(result) if op.weights and self._values_matter else None
        self._traced[result] = op.output

    def _append(self, op: Op, result: Tensor, frames: tuple[Frame, ...]) -> Value:
        op.frames, op.output = frames, Value(result, op)
        op.place = op.place or self._place()
        self.ops.append(op)
        return op.output

    def _move(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        x, *rest = args
        if not self.is_traced(x):
            return func(*args, **kwargs)
        if name == "getitem" and results(rest):
            self._read(name, _lacking("indexing by a tensor"))
        known = self._known(x)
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
            else (known, views.indices_of(known.tensor, self._batch))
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
            self._traced[tensor] = views.Moved(
                base, moved, self._frames[-1], self._place()
            )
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
            or sizes[0] not in (-1, self._batch)
            or sizes[1] in (-1, x[0].numel(), x.size(-1))
        ):
            return None
        value = self._read("view", lambda: self.value(x))
        flat = self.inserted(Op("Flatten", {}, [value]), Tensor((x[0].numel(),)))
        result = torch.zeros(self._batch, sizes[1])
        claimed = self.claiming(flat, sizes[1])
        self._traced[result] = claimed
        return result

    @property
    def module(self) -> nn.Module:
        """The innermost module that is running."""
        return self._frames[-1][-1].module if self._frames[-1] else self._model

    def refuse(self, what: str, cure: str) -> NoReturn:
        raise refusal(what, self._place(), cure)

    def _place(self) -> str:
        """The innermost line being run that is the model's own or, if it has none, the module's name."""
        frame = inspect.currentframe()
        while frame and frame.f_code is not Recorder.run.__code__:
            file, line = frame.f_code.co_filename, frame.f_lineno
            if not file.startswith(_LIBRARIES):
                return f"  {file}:{line}: {linecache.getline(file, line).strip()}"
            frame = frame.f_back
        return (
            f"  {type(self.module).__name__} at {self._paths[self.module] or 'the top'}"
        )

    def _known(self, tensor: torch.Tensor) -> Value | views.Moved:
        if tensor in self._overwritten:
            what = "this changes a tensor in place, and the model goes on to use another view of it"
            raise refusal(
                what, self._overwritten[tensor], "Compute a new tensor instead."
            )
        return self._traced[tensor]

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
        known = self._known(tensor)
        if isinstance(known, Value):
            if wanted is Layout.FIRST and known.tensor.layout is Layout.LAST:
                raise Lacking(
                    "layer that takes the second axis of a features-last tensor as its channels"
                )
            return known
        value = known.base
        try:
            moves = views.recognise(value.tensor, self._batch, known.indices, wanted)
        except Lacking as lack:
            raise ImportRefused(f"the language has no {lack}:\n{known.place}") from None
        for kind, arguments, result in moves:
            value = self._append(
                Op(kind, arguments, [value], place=known.place), result, known.frames
            )
        self._traced[tensor] = value
        return value

    def inserted(self, op: Op, result: Tensor) -> Value:
        """Record an operation that has no call of its own in the model."""
        return self._append(op, result, self._frames[-1])

    def claiming(self, x: Value, features: int) -> Value:
        """Where a layer was built for other features than it gets, say what it expects."""
        if x.tensor.features == features:
            return x
        self.broken = True
        expected = x.tensor.resized(features)
        pattern = expected.resized(spatial=[WILDCARD] * expected.rank).shape
        return self.inserted(Op("claim", {"shape": pattern}, [x]), expected)


def _lacking(what: str) -> Callable[[], None]:
    def read() -> None:
        raise Lacking(what)

    return read
