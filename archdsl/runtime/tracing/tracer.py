"""Follow a model's run through PyTorch's function modes and module hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from archdsl.graph import Node, Region, Value
from archdsl.layers import Layout
from archdsl.runtime.examples import name_of, named_results, results
from archdsl.runtime.tracing import guards, repairs, views
from archdsl.runtime.tracing.readers import read_function, read_module
from archdsl.runtime.tracing.recording import Recording, type_of
from archdsl.runtime.tracing.trace import DROPOUTS, Trace, Unreadable

Reading = Node | Value | Unreadable
"""What a call is: a layer, an earlier value unchanged, or something that no layer does."""

_KEEP_VALUES = ("to", "float", "type", "type_as", "expand", "expand_as", "contiguous")


class Tracer(TorchFunctionMode):
    """Records one run of a model, in the mode that the model is in.

    `training` says that this mode is training. With `repairs`, a model whose sizes do not fit is
    read to its end on made-up values. A subclass can watch the run through the last three methods.
    """

    def __init__(
        self, model: nn.Module, *, training: bool = False, repairs: bool = False
    ) -> None:
        super().__init__()
        self.recording = Recording(model, Tracer.run.__code__, training, repairs)
        self.trace = self.recording.trace
        self._paths = {module: path for path, module in model.named_modules()}
        self._callers: list[Region | None] = []
        self._whole: tuple[nn.Module, Reading] | None = None
        """The running module that is read as one operation, such as an LSTM."""
        self._is_paused = False

    def run(
        self,
        types: Sequence[Value],
        inputs: Sequence[torch.Tensor],
        call: Callable[..., Any] | None = None,
    ) -> Trace:
        """`types` give the inputs' names and layouts. `call` runs the model, if not `model(*inputs)`."""
        recording, graph = self.recording, self.trace.graph
        # The model may change its input in place.
        inputs, recording.batch = [x.clone() for x in inputs], len(inputs[0])
        for each, x in zip(types, inputs):
            tensor = each.tensor._replace(shape=tuple(x.shape[1:]))
            graph.inputs.append(Value(tensor, None, each.name))
            recording.traced[x] = graph.inputs[-1]
        with ExitStack() as stack:
            for module in self._paths:
                if not isinstance(module, torch.jit.ScriptModule):
                    before = module.register_forward_pre_hook
                    after = module.register_forward_hook
                    stack.enter_context(before(self._enter, with_kwargs=True))
                    stack.enter_context(after(self._leave, with_kwargs=True))
            stack.enter_context(self)
            self.trace.returned = (call or recording.module)(*inputs)
        for name, y in named_results(self.trace.returned).items():
            if recording.is_traced(y):
                graph.outputs[name] = recording.settled(y)
        return self.trace

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing that runs in here is recorded."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_paused or self._whole:
            return
        recording, tensors = self.recording, results([args, kwargs])
        self._callers.append(recording.region)
        if self._paths[module]:
            recording.region = self._region_for(module)
        with self.paused():
            if tensors:
                self.before(recording.region, tensors[0])
            if any(map(recording.is_traced, tensors)):
                reading = read_module(recording, module, args, kwargs)
                self._whole = (module, reading) if reading else None
                if isinstance(reading, Node) and reading.weights:
                    self.before(reading, tensors[0])

    def _region_for(self, module: nn.Module) -> Region:
        """A region for this call, within one for each holder that is not called, such as a ModuleList."""
        modules, parent = self.trace.modules, self.recording.region
        path, outer = self._paths[module], f"{parent.path}." if parent else ""
        *holders, name = (
            path.removeprefix(outer).split(".") if path.startswith(outer) else [""]
        )
        latest = list(self.recording.latest.regions()) if self.recording.latest else []
        for holder in holders:
            owner, outer = modules[parent].get_submodule(holder), f"{outer}{holder}."
            # Entries that run one after the other share their holder's region.
            ongoing = (r for r in latest if r.parent is parent and modules[r] is owner)
            parent = next(ongoing, Region("container", parent, holder, outer[:-1]))
            modules[parent] = owner
        is_sequence = isinstance(module, nn.Sequential)
        region = Region("sequence" if is_sequence else "block", parent, name, path)
        region.title, modules[region] = type(module).__name__, module
        return region

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if self._is_paused or (self._whole and self._whole[0] is not module):
            return output
        recording = self.recording
        with self.paused(), suppress(Unreadable):
            if self._whole:
                # A module that changes nothing in inference returns the very tensor that it was given.
                output = output.clone() if torch.is_tensor(output) else output
                self._record(self._whole[1], module, args, kwargs, results(output))
                self._whole = None
            elif recording.is_traced(output):
                self._settle(output)
        recording.region = self._callers.pop()
        return output

    def _settle(self, output: torch.Tensor) -> None:
        """Add the rearrangement that ends a module, unless only its user can tell its layout."""
        if isinstance(moved := self.recording.traced[output], views.Moved):
            moves = views.recognise(moved, self.recording.batch, None)
            if all(move.kind != "Reshape" for move in moves):
                self.recording.settled(output)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, recording = kwargs or {}, self.recording
        if self._is_paused or self._whole:
            return func(*args, **kwargs)
        name, tensors = name_of(func), results([*args, *kwargs.values()])
        for each in tensors:
            if isinstance(each, nn.Parameter):
                self.trace.parameters[each] = None
        traced = [each for each in tensors if each in recording.traced]
        guards.check(recording, name, tensors, bool(traced))
        writes = guards.writes(name, kwargs)
        changes_weight = writes and any(map(recording.is_learned, tensors[:1]))
        if recording.repairs and (changes_weight or kwargs.get("max_norm")):
            # The importer's copy of a model shares its weights with the user's.
            args, kwargs = tree_map_only(
                recording.is_learned, torch.clone, (args, kwargs)
            )
        if not traced:
            return func(*args, **kwargs)
        if (moved := self._move(func, name, args, kwargs, traced)) is not None:
            return moved
        reading = read_function(recording, name.strip("_"), args, kwargs)
        if isinstance(reading, Node):
            if reading in self.trace.weights:
                self.before(reading, traced[0])
            result = self.compute(reading, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if writes and not (isinstance(reading, Node) and reading.kind in DROPOUTS):
            guards.note_write(recording, tensors[0])
        if outputs := tensors[:1] if writes else results(result):
            guards.note_gradient(recording, tensors)
            self._record(reading, func, args, kwargs, outputs)
        return result

    def _record(
        self,
        reading: Reading,
        func: Callable[..., Any],
        args: Any,
        kwargs: Mapping[str, Any],
        outputs: list[torch.Tensor],
    ) -> None:
        recording = self.recording
        if isinstance(reading, Value):
            recording.traced[outputs[0]] = reading
        elif isinstance(reading, Node):
            result = type_of(outputs[0], reading.inputs)
            recording.traced[outputs[0]] = recording.add(reading, result)
            self.after(reading, outputs[0])
        else:
            name = type(func).__name__ if isinstance(func, nn.Module) else name_of(func)
            traced = list(filter(recording.is_traced, results([args, kwargs])))
            inputs = [recording.settled(each) for each in traced]
            for output in outputs:
                recording.traced[output] = recording.add_opaque(
                    name.strip("_"), inputs, output, reading
                )

    def _move(
        self,
        func: Callable[..., Any],
        name: str,
        args: Any,
        kwargs: Any,
        traced: list[torch.Tensor],
    ) -> Any:
        """The result of an operation that only rearranges values; None for any other."""
        if not args or (name not in views.MOVES and name not in _KEEP_VALUES):
            return None
        recording, (x, *rest) = self.recording, args
        if name == "__getitem__" and results(rest):
            return None
        if x is not traced[0]:
            return func(*args, **kwargs)
        known = recording.known(x)
        base = known.base if isinstance(known, views.Moved) else known
        if base.tensor.layout is Layout.UNKNOWN:
            return None
        held = known.indices.numel() if isinstance(known, views.Moved) else x.numel()
        if name in views.MOVES and held != x.numel():
            # It was expanded, which only a broadcast may ignore.
            return None
        guards.note_gradient(recording, [x])
        if (flat := repairs.wrong_flatten(recording, name, x, rest)) is not None:
            return flat
        result = func(*args, **kwargs)
        if name not in _KEEP_VALUES:
            moved = views.replayed(known, recording.batch, func, rest, kwargs)
            where = recording.region, recording.place()
            for tensor, indices in zip(results(result), moved):
                recording.traced[tensor] = views.Moved(base, indices, *where)
        elif torch.is_tensor(result):
            recording.traced[result] = known
        return result

    def before(self, site: Node | Region | None, x: torch.Tensor) -> None:
        """Called with the first input of each module, and of each layer with weights."""

    def compute(
        self, node: Node, func: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run a function that has been read as a layer."""
        if self.recording.repairs:
            return repairs.result(self.recording, node, func, args, kwargs)
        return func(*args, **kwargs)

    def after(self, node: Node, result: torch.Tensor) -> None:
        """Called with the result of each call that has been read as a layer."""
