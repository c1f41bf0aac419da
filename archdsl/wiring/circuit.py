"""A circuit: steps joined by wires. It keeps the hierarchy of blocks, and a span on every step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, cast

from archdsl.diagnostics import Diagnostic, Span
from archdsl.evaluate import plan
from archdsl.evaluate.files import Defined
from archdsl.evaluate.plan import Path
from archdsl.layers import Layer, Shape, Tensor
from archdsl.layers.base import called_with
from archdsl.layers.experts import MoE
from archdsl.records import record
from archdsl.symbols import Sym, opaque


@record
class Wire:
    """One tensor, from the step that makes it to those that use it."""

    tensor: Tensor
    span: Span
    """The place in the spec that last changed the shape."""
    used: bool = False
    name: str | None = None
    """The label by which something further right refers to it."""


@record
class Step:
    span: Span
    inputs: list[Wire]
    output: Wire
    stem: str | None = field(default=None, kw_only=True)
    """The start of its automatic name, as `conv` in conv1. With no stem and no label it has no name."""
    label: plan.Label | None = field(default=None, kw_only=True)
    problem: Diagnostic | None = field(default=None, kw_only=True)
    equation: plan.Label | None = field(default=None, kw_only=True)
    """The name, if any, and the text of the equation that it is part of."""
    sizes: dict[Any, Wire] | None = field(default=None, kw_only=True)
    """In generated code, the sizes that it reads at run time, each with its tensor."""

    def named(self, number: Any, in_sequence: bool) -> str:
        """Its name in the module that holds it; empty if it has none."""
        if self.label:
            return self.label.name
        return (
            "" if self.stem is None else f"{'' if in_sequence else self.stem}{number}"
        )

    def consumed(self) -> list[Wire]:
        return self.inputs

    def nested(self) -> list["Step"]:
        """The steps directly inside it, within the same definition."""
        return []

    @property
    def params(self) -> int:
        return sum(step.params for step in self.nested())

    @property
    def macs(self) -> int:
        return sum(step.macs for step in self.nested())

    @property
    def idle_params(self) -> int:
        """How many of `params` one position does not use, since it goes to other experts."""
        return sum(step.idle_params for step in self.nested())


def all_steps(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from all_steps(step.nested())


class Cost(NamedTuple):
    weights: dict[str, Shape]
    params: int
    macs: int


@record
class LayerStep(Step):
    """One layer. Its inputs are the current tensor and then a merge's other branches, or `input_names`."""

    layer: Layer
    call: plan.LayerCall
    input_names: tuple[str, ...] = ()
    tie: list[Step] | None = None
    """The way to the `Embed` whose weight it shares: a step for each definition passed through."""
    fork: tuple[plan.MergeCall, Wire] | None = None
    """For a merge, its branches as written and the tensor that feeds them."""
    division: tuple[int, int] | None = None
    """A size and the number that fails to divide it, if that is its problem."""
    cost: Cost | None = None
    """None while a size that it depends on is unknown."""
    implied: bool = False
    """Whether it is the flatten before a `Linear`, the ReLU of a `CNN` or `FC`, or a conversion."""

    @property
    def x(self) -> Tensor:
        return self.inputs[0].tensor

    def ask[Result](self, rule: Callable[..., Result]) -> Result:
        """What one of the layer's rules says of this step's inputs."""
        tensors = [wire.tensor for wire in self.inputs]
        return called_with(rule, tensors, self.input_names)

    @property
    def params(self) -> int:
        if self.cost is None:
            return cast("int", opaque())
        return self.cost.params - (prod(self.cost.weights["weight"]) if self.tie else 0)

    @property
    def macs(self) -> int:
        return self.cost.macs if self.cost else opaque()


@record
class MixtureStep(LayerStep):
    """A `MoE`. Its cost is the gate's, and one expert stands for all."""

    layer: MoE
    token: Wire = field(kw_only=True)
    """What an expert gets."""
    expert: list[Step] = field(kw_only=True)
    """One step, unless it has a fault."""

    def _of_expert(self, quantity: str) -> int:
        return sum(getattr(step, quantity) for step in self.expert)

    @property
    def params(self) -> int:
        return super().params + self.layer.experts * self._of_expert("params")

    @property
    def macs(self) -> int:
        runs = self.layer.top_k * self.x.positions * self.x.copies
        return super().macs + runs * self._of_expert("macs")

    @property
    def idle_params(self) -> int:
        experts, top_k = self.layer.experts, self.layer.top_k
        unchosen = (experts - top_k) * self._of_expert("params")
        return unchosen + top_k * self._of_expert("idle_params")


class Tap(NamedTuple):
    """A labelled tensor inside a block, and the wire that carries it out."""

    inside: Wire
    outside: Wire


@record
class BlockStep(Step):
    """One call of a block."""

    call: plan.BlockCall
    instance: "Instance"
    passed: list[plan.Label]
    """What the block calls its inputs after the first."""
    taps: dict[Path, Tap] = field(default_factory=dict)

    def consumed(self) -> list[Wire]:
        return [
            outer
            for outer, inner in zip(self.inputs, self.instance.inputs)
            if inner.used
        ]

    @property
    def params(self) -> int:
        return self.instance.params

    @property
    def macs(self) -> int:
        return self.instance.macs

    @property
    def idle_params(self) -> int:
        return self.instance.idle_params


@record
class CompoundStep(Step):
    steps: list[Step]

    def nested(self) -> list[Step]:
        return self.steps


@record
class GroupStep(CompoundStep):
    """A module with no definition of its own: an `nn.Sequential`, or a merge that needs one place."""

    sequential: bool


@record
class RepeatStep(CompoundStep):
    """One round of a repeat that keeps its input's shape. It stands for `times` equal rounds."""

    times: int

    @property
    def params(self) -> int:
        return self.times * super().params

    @property
    def macs(self) -> int:
        return self.times * super().macs

    @property
    def idle_params(self) -> int:
        return self.times * super().idle_params


@record
class ReuseStep(CompoundStep):
    """`Reuse`: the steps of a labelled item once more. `twin` stands for `original` among them."""

    original: Step
    twin: Step

    @property
    def params(self) -> int:
        return 0

    @property
    def idle_params(self) -> int:
        return 0


@record
class FailedStep(Step):
    """The place of a fault that is not a layer's."""

    call: plan.LayerCall | None = None
    claim: plan.Claim | None = None


@record
class Binding:
    """The tensor and the step that a label names, with the labels inside that step."""

    wire: Wire
    label: plan.Label | None = None
    part: plan.Part | None = None
    step: Step | None = None
    inner: dict[str, "Binding"] = field(default_factory=dict)
    parent: "Binding | None" = None
    blocks: list[BlockStep] = field(default_factory=list)
    """For one round of a repeat, the blocks that it calls."""
    reused: Span | None = None
    opened: Span | None = None
    """Where a label inside it is first used from outside."""
    only_if: Sym | None = None
    """In generated code, the condition of the `if` that it stands in, once that `if` has ended."""


@record
class Instance:
    """A definition with one set of arguments and inputs. Equal calls share it."""

    defined: Defined
    arguments: dict[str, Any]
    inputs: list[Wire]
    steps: list[Step]
    outputs: dict[str, Wire]
    """By name if the net ends in `Outputs`; otherwise one, under the empty name."""
    labels: Binding
    size: int
    failed: bool
    reads_sizes: bool = False
    """Whether it has numbers that come from a tensor's `shape`."""
    has_claims: bool = False
    """Whether it claims a shape. A claim that holds leaves no step."""

    @cached_property
    def reserved_names(self) -> frozenset[str]:
        """What no unlabelled step may be called: each label, whether or not an `if` left it out."""
        written = self.defined.namespace.names.labels[self.defined.node]
        placed = (step.label.name for step in all_steps(self.steps) if step.label)
        return frozenset([*written, *placed, "bfloat16"])

    @property
    def output(self) -> Wire:
        return next(iter(self.outputs.values()))

    @property
    def numeric_arguments(self) -> dict[str, float]:
        return {
            name: x for name, x in self.arguments.items() if type(x) in (int, float)
        }

    @property
    def alias(self) -> BlockStep | None:
        """The block that this definition is, if it is only one unlabelled call."""
        return self.labels.step if isinstance(self.labels.step, BlockStep) else None

    @cached_property
    def params(self) -> int:
        return sum(step.params for step in self.steps)

    @cached_property
    def macs(self) -> int:
        return sum(step.macs for step in self.steps)

    @cached_property
    def idle_params(self) -> int:
        return sum(step.idle_params for step in self.steps)


def all_instances(nets: Iterable[Instance | None]) -> list[Instance]:
    """These nets and every block that they call, each once, outermost first."""
    found = [net for net in nets if net]
    seen = set(found)
    for instance in found:
        steps = list(all_steps(instance.steps))
        for step in steps:
            if isinstance(step, MixtureStep):
                steps += all_steps(step.expert)
            if isinstance(step, BlockStep) and step.instance not in seen:
                seen.add(step.instance)
                found.append(step.instance)
    return found
