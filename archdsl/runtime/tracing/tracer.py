"""Follow a model's run through PyTorch's function modes and module hooks."""

import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from archdsl.graph import Node, Region, Value
from archdsl.layers import DType
from archdsl.runtime.examples import name_of, named_results, results, storage_of
from archdsl.runtime.tracing import constants, guards, mistakes, repairs, sizes
from archdsl.runtime.tracing.operands import operand
from archdsl.runtime.tracing.readers import DECOMPOSITIONS, read_function, read_module
from archdsl.runtime.tracing.readers.table import Reading
from archdsl.runtime.tracing.recording import Recording, Unfit
from archdsl.runtime.tracing.trace import (
    DROPOUTS,
    Blame,
    Trace,
    Unreadable,
    is_from_torch,
    lacking,
)
from archdsl.runtime.tracing.views import Batch, View, size_of

_QUERIES = frozenset(
    """shape size numel nelement dim ndim ndimension dtype device requires_grad is_cuda is_meta is_nested
    is_floating_point is_complex is_contiguous stride layout data_ptr __len__ __hash__""".split()  # noqa: SIM905
)


class Tracer(TorchFunctionMode):
    """Records one run of a model, in the mode that the model is in.

    `training` says that this mode is training. With `importing`, a model whose sizes do not fit is
    read to its end on made-up values. With `any_size`, numbers that come from the input's size are
    followed. A subclass can watch the run through the last two methods.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        training: bool = False,
        importing: bool = False,
        any_size: bool = False,
        measuring: bool = False,
        closed: Container[nn.Module] = (),
    ) -> None:
        """With `measuring`, as in importing, the sizes that the model reads remember where they come from.

        A call of a module in `closed` becomes one opaque node.
        """
        super().__init__()
        self._is_measuring, self._closed = measuring or importing, closed
        self.recording = Recording(model, Tracer.run.__code__, training, importing)
        self.trace = self.recording.trace
        self._any_size = any_size
        self._paths = {module: path for path, module in model.named_modules()}
        self._callers: list[Region | None] = []
        self._whole: tuple[nn.Module, Reading] | None = None
        """The running module that is read as one operation, such as an LSTM."""
        self._is_paused = False
        self._decomposing: list[str] = []

    def run(
        self,
        types: Sequence[Value],
        inputs: Sequence[torch.Tensor],
        call: Callable[..., Any] | None = None,
    ) -> Trace:
        """Traces one call.

        `types` give the inputs' names and layouts. `call` runs the model, if not `model(*inputs)`.
        """
        # The model may change its input in place.
        inputs, self.recording.batch = [x.clone() for x in inputs], len(inputs[0])
        for each, x in zip(types, inputs):
            self._add_input(each, x)
        with ExitStack() as stack:
            for module in self._paths:
                if not isinstance(module, torch.jit.ScriptModule):
                    before = module.register_forward_pre_hook
                    after = module.register_forward_hook
                    stack.enter_context(
                        before(self._enter, with_kwargs=True, prepend=True)
                    )
                    stack.enter_context(after(self._leave, with_kwargs=True))
            stack.enter_context(self)
            self.trace.returned = (call or self.recording.module)(*inputs)
        self._add_outputs(named_results(self.trace.returned))
        return self.trace

    def _add_input(self, like: Value, x: torch.Tensor) -> None:
        r, tensor = self.recording, like.tensor._replace(shape=tuple(x.shape[1:]))
        value = Value(tensor, None, like.name)
        self.trace.graph.inputs.append(value)
        positions = map(r.new_dim, tensor.spatial) if self._any_size else None
        self.trace.dims[value] = tensor.resized(spatial=positions).shape
        r.traced[x] = r.view(value, Batch(0, r.batch_axis()))
        r.from_input.add(value)
        if tensor.dtype is not DType.INTEGER:
            r.learned.add(value)

    def _add_outputs(self, outputs: dict[str, torch.Tensor]) -> None:
        r = self.recording
        gaps = (gap for gap in self.trace.gaps if gap.blame is Blame.SPARE)
        spare = r.spare | r.pairwise | {gap.node.output for gap in gaps if gap.node}
        has_more = any(
            r.traced[y].base not in spare for y in outputs.values() if y in r.traced
        )
        for name, y in outputs.items():
            view = r.traced.get(y)
            if (
                view is None
                or (r.is_constant(view) and view.batch.dim is None)
                or (has_more and view.base in spare)
            ):
                self.trace.left_out.append(name)
                continue
            place = view.where[1] if view.where else self._place_of(view)
            if view.base not in r.guessed and view.batch.is_folded:
                r.miss(mistakes.batch_changed(view), place)
            elif view.base not in r.guessed and view.batch.dim != 0:
                r.miss(
                    lacking("output without the batch as its first dimension"), place
                )
            try:
                self.trace.graph.outputs[name] = operand(r, y)[0]
            except Unreadable as why:
                r.miss(why, place)

    def _place_of(self, view: View) -> str:
        node = view.base.producer if isinstance(view.base, Value) else None
        return self.trace.places[node] if node else ""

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
        r, tensors = self.recording, results([args, kwargs])
        self._callers.append(r.region)
        with self.paused():
            passed = self._settled(
                module, dict(zip(_parameters(type(module).forward), args)) | kwargs
            )
            if self._paths[module]:
                r.region = self._region_for(module)
                r.region.inputs = passed
            if tensors:
                self.before(r.region, tensors[0])
            if module in self._closed:
                self._whole = module, lacking("way to call this module")
            elif tensors and tensors[0] in r.traced:
                start = len(r.nodes)
                if reading := read_module(r, module, args, kwargs):
                    self._whole = module, reading
                    self._announce(start, tensors[0])

    def _settled(
        self, module: nn.Module, given: dict[str, Any]
    ) -> list[tuple[str, Value]]:
        """Add the moves that come before or end a module of the model's own, so that they are not split."""
        r, found = self.recording, []
        is_torch = is_from_torch(module)
        for name, each in () if is_torch else given.items():
            for tensor in results(each):
                view = r.traced.get(tensor)
                if (
                    view
                    and isinstance(view.base, Value)
                    and tensor not in r.overwritten
                ):
                    with suppress(Unreadable):
                        value, batch = operand(r, tensor)
                        r.traced[tensor] = r.view(value, batch)
                        found.append((name, value))
        return found

    def _region_for(self, module: nn.Module) -> Region:
        """A region for this call, within one for each holder that is not called, such as a ModuleList."""
        modules, parent = self.trace.modules, self.recording.region
        path, outer = self._paths[module], f"{parent.path}." if parent else ""
        *holders, name = (
            path.removeprefix(outer).split(".") if path.startswith(outer) else [""]
        )
        latest = [each for node in self.recording.nodes[-1:] for each in node.regions()]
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
        with self.paused():
            if self._whole:
                # A module that changes nothing in inference returns the very tensor that it was given.
                output = output.clone() if torch.is_tensor(output) else output
                tensors = results([args, kwargs])
                self._record(
                    self._whole[1], type(module).__name__, tensors, results(output)
                )
                self._whole = None
                if module in self._closed and torch.is_tensor(output):
                    self.trace.calls[self.recording.nodes[-1]] = module, (args, kwargs)
            elif self._paths[module]:
                self._settled(module, {"": output})
        self.recording.region = self._callers.pop()
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, r = kwargs or {}, self.recording
        if self._is_paused or self._whole:
            return func(*sizes.plain(args), **sizes.plain(kwargs))
        name = name_of(func)
        if name in _QUERIES:
            return self._measured(name, args, kwargs, func(*args, **kwargs))
        tensors = results([args, kwargs])
        for each in tensors:
            if isinstance(each, nn.Parameter):
                self.trace.parameters[each] = None
        if name == "__set__" and args[1] is True and args[0].requires_grad:
            # It asks for a gradient that the importer has asked for already.
            return None
        guards.check(r, name, tensors)
        guards.note_length_test(r, name, args)
        call = repairs.TorchCall(func, *sizes.plain((args, kwargs)))
        writes = guards.writes(name, kwargs)
        if r.importing and (writes or kwargs.get("max_norm")):
            call = self._sparing_weights(call, tensors if not writes else tensors[:1])
        is_variable = any(map(self._is_variable, tensors))
        if not is_variable and r.importing:
            call = call.off_meta()
        is_traced = is_variable or sizes.numbers_in([args, kwargs])
        if name in guards.READS_DATA or not (
            is_traced or any(each in r.traced for each in tensors)
        ):
            result = call()
            guards.note_draws(r, name, args, results(result))
            return result

        start = len(r.nodes)
        reading = self._read(name, args, kwargs)
        if tensors:
            self._announce(start, tensors[0])
        result = self._result(reading, call, r.nodes[start:], is_variable)
        outputs = tensors[:1] if writes else results(result)
        guards.note_gradient(r, tensors)
        if is_variable or not isinstance(reading, Unreadable):
            self._record(reading, name.strip("_"), tensors, outputs)
        else:
            # What comes from constants alone is a constant, whatever made it.
            for each in outputs:
                r.traced.pop(each, None)
            guards.note_draws(r, name, args, outputs)
        if writes and not any(node.kind in DROPOUTS for node in r.nodes[start:]):
            self._note_write(tensors[0])
        elif name == "__getitem__" and storage_of(result) == storage_of(args[0]):
            r.slices[result] = args[0], args[1], r.traced.get(args[0])
        return result

    def _note_write(self, tensor: torch.Tensor) -> None:
        """A write to a slice is an assignment to the tensor that it was cut from."""
        r = self.recording
        whole, index, was = r.slices.get(tensor, (None, None, None))
        is_unchanged = was and r.traced.get(whole) is was and whole not in r.overwritten
        if is_unchanged:
            copy = tensor.detach().clone()
            r.traced[copy] = r.traced[tensor]
            assigned = self._read("setitem", (whole, index, copy), {})
        guards.note_write(r, tensor)
        if is_unchanged and not isinstance(assigned, Unreadable):
            self._record(assigned, "setitem", [whole, tensor], [whole])

    def _is_variable(self, tensor: torch.Tensor) -> bool:
        r = self.recording
        if tensor in r.traced:
            return not r.is_constant(r.traced[tensor])
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
            return True
        return r.is_stored(tensor) and not constants.is_table(r.owner(tensor))

    def _sparing_weights(
        self, call: repairs.TorchCall, changed: list[torch.Tensor]
    ) -> repairs.TorchCall:
        """The importer's copy of a model shares its weights with the user's."""
        shared = [each for each in changed if self.recording.is_stored(each)]
        args, kwargs = tree_map_only(
            lambda x: any(x is each for each in shared), torch.clone, call[1:]
        )
        return call._replace(args=args, kwargs=kwargs)

    def _measured(self, name: str, args: Any, kwargs: Any, answer: Any) -> Any:
        view = self.recording.traced.get(args[0]) if args else None
        if not (view and self._is_measuring):
            return answer
        if name in ("numel", "nelement"):
            return size_of(sum(view.axes, ()))
        if name not in ("shape", "size"):
            return answer
        if isinstance(answer, int):
            return size_of(view.axes[[*args[1:], *kwargs.values()][0]])
        return torch.Size(view.shape)

    def _read(self, name: str, args: Any, kwargs: Any) -> Reading:
        r, name = self.recording, name.strip("_")
        reading = read_function(r, name, args, kwargs)
        is_lacking = getattr(reading, "blame", None) is Blame.LANGUAGE
        # A table that is filled piece by piece is better stored than written out.
        fills_table = name == "setitem" and not any(
            map(self._is_variable, results(args))
        )
        is_circular = self._decomposing.count(name) > 2
        if fills_table or is_circular or not (is_lacking and name in DECOMPOSITIONS):
            return reading
        # A decomposition is traced like the model's own code.
        self._decomposing.append(name)
        try:
            with self:
                parts = DECOMPOSITIONS[name](*args, **kwargs)
            return [r.traced[each] for each in results(parts)]
        except Unreadable as why:
            return why.with_traceback(None)
        except (TypeError, ValueError, LookupError, RuntimeError):
            if isinstance(reading, Unfit):
                return reading
            return lacking(f"function for `{name}` with these arguments")
        finally:
            self._decomposing.pop()

    def _announce(self, start: int, x: torch.Tensor) -> None:
        for node in self.recording.nodes[start:]:
            if node in self.trace.weights and node not in self.recording.announced:
                self.recording.announced.add(node)
                self.before(node, x)

    def _result(
        self,
        reading: Reading,
        call: repairs.TorchCall,
        nodes: list[Node],
        is_variable: bool,
    ) -> Any:
        r = self.recording
        if nodes and nodes[-1].kind == "ShapeClaim":
            return repairs.result(r, reading)
        if r.importing and is_variable:
            call = call.on_meta()
        try:
            return self.compute(nodes[-1], call) if nodes and is_variable else call()
        except (RuntimeError, ValueError, IndexError):
            if not r.importing or (made_up := repairs.result(r, reading)) is None:
                raise
            return made_up

    def _record(
        self,
        reading: Reading,
        name: str,
        tensors: list[torch.Tensor],
        outputs: list[torch.Tensor],
    ) -> None:
        r = self.recording
        readings = reading if isinstance(reading, list) else [reading] * len(outputs)
        views = [r.traced[each] for each in tensors if each in r.traced]
        for found, output in zip(readings, outputs):
            if isinstance(found, View) and sizes.plain(found.shape) != output.shape:
                found = lacking(f"function for `{name}` with these arguments")
            if isinstance(found, View):
                r.traced[output] = found
            elif output not in r.made_up:
                r.traced[output] = r.opaque(name, views, output, found)
            r.overwritten.pop(output, None)

    def before(self, site: Node | Region | None, x: torch.Tensor) -> None:
        """Called with the first input of each module, and of each layer with weights."""

    def compute(self, node: Node, call: repairs.TorchCall) -> Any:
        """Run a function that has been read. `node` is the last that was added for it."""
        return call()


@cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    """The names of the arguments of a module's `forward`, with enough for any call."""
    try:
        named = list(inspect.signature(forward).parameters)[1:]
    except (TypeError, ValueError, AttributeError):
        named = []
    return named + [f"input{number}" for number in range(len(named) + 1, 65)]
