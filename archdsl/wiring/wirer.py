"""Open nets and blocks, each once for every set of arguments and inputs."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from archdsl.diagnostics import Fault
from archdsl.evaluate import plan
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.files import Defined
from archdsl.evaluate.plan import Path
from archdsl.evaluate.scope import Scope
from archdsl.layers import Layout, Tensor
from archdsl.memo import Memo, Memos
from archdsl.symbols import EarlierFault, Undecided, ValueNeeded, key_of, known
from archdsl.wiring import claims, labels
from archdsl.wiring.builder import Builder
from archdsl.wiring.circuit import Instance, Wire
from archdsl.wiring.measuring import Measurer, Start

Input = tuple[plan.Label | None, Wire]

_STEPS_A_BLOCK = 40
_LARGEST_KEPT = 64
_MOST_STEPS_KEPT = 2_000


class Wirer:
    builder: type[Builder] = Builder

    def __init__(self, evaluator: Evaluator, memos: Memos) -> None:
        self.evaluator, self.memos = evaluator, memos
        self._instances: dict[Hashable, Instance] = {}

    def net(
        self, net: Defined, scope: Scope, given: plan.Part | None = None
    ) -> Instance:
        """Wire a net, on its own input unless another is `given`."""

        def start(first: plan.Part | None) -> tuple[list[Input], plan.Part | None]:
            if first is None:
                raise Fault(
                    "input",
                    "a shape can be read only after the input",
                    net.node.body.span,
                )
            head, rest = _split_head(first)
            return self._inputs(net, head, given), rest

        head, body = _split_head(self._plan_of(net, scope, start))
        try:
            inputs = self._inputs(net, head, given)
        except (Fault, Undecided) as error:
            broken = self.evaluator.recover(error, head.span)
            is_input = isinstance(head, plan.Claim | plan.Inputs | plan.Broken)
            body = plan.Chain(
                body.span, (broken, body) if is_input else (broken, head, body)
            )
            named = head.inputs if isinstance(head, plan.Inputs) else [(None, head)]
            inputs = [
                (label, Wire(Tensor.unknown(), part.span)) for label, part in named
            ]
        return self._wire(net, scope, body, inputs, is_net=True)

    def _inputs(
        self, net: Defined, head: plan.Part, given: plan.Part | None
    ) -> list[Input]:
        if isinstance(head, plan.Broken):
            raise head.fault or EarlierFault()
        if isinstance(head, plan.Choice):
            raise ValueNeeded(head.condition, reason="chooses the input")
        if not isinstance(head, plan.Claim | plan.Inputs):
            message = f"{net.name} does not start with its input"
            raise Fault(
                "input",
                message,
                head.span,
                help="put the input's shape first, as in 3×224×224 → …",
            )
        named: dict[plan.Label | None, plan.Claim] = (
            dict(head.inputs) if isinstance(head, plan.Inputs) else {None: head}
        )
        if given:
            named = _overridden(named, given)
        return [
            (label, Wire(claims.input_tensor(claim), claim.span))
            for label, claim in named.items()
        ]

    def block(
        self, call: plan.BlockCall, x: Tensor, passed: list[tuple[plan.Label, Tensor]]
    ) -> Instance:
        """Wire a block. `passed` holds the labelled tensors among its arguments."""
        key = call.final_key, _key_of(x), *[_key_of(each) for _, each in passed]
        if key not in self._instances:
            # A layer that is passed in brings its place in the text with it.
            self._instances[key] = self._kept(
                self.memos.blocks,
                (key, call.passed_spans),
                call,
                lambda: self._evaluated(call, x, passed),
                lambda instance: not instance.failed and instance.size <= _LARGEST_KEPT,
            )
        return self._instances[key]

    def _kept[Result](
        self,
        memo: Memo[tuple[Result, int]],
        key: Hashable,
        call: plan.BlockCall,
        make: Callable[[], Result],
        worth_keeping: Callable[[Result], bool] = lambda _: True,
    ) -> Result:
        """Small, sound results are kept for later checks, as a search over architectures makes many."""
        evaluator = self.evaluator
        if kept := memo.get(key):
            # An earlier check must not get a spec under the limit on steps.
            evaluator.spend(kept[1], call.name)
            return kept[0]
        faults, start = len(evaluator.recovered), evaluator.steps
        result = make()
        steps = evaluator.steps - start
        if (
            steps <= _MOST_STEPS_KEPT
            and faults == len(evaluator.recovered)
            and worth_keeping(result)
        ):
            memo.remember(key, (result, steps))
        return result

    def _evaluated(
        self, call: plan.BlockCall, x: Tensor, passed: list[tuple[plan.Label, Tensor]]
    ) -> Instance:
        self.evaluator.spend(_STEPS_A_BLOCK, call.name)
        with self.evaluator.calling(call.block, call.name):
            scope, body = self._planned(call, x, passed)
            return self.open(call, scope, x, passed, body)

    def _planned(
        self, call: plan.BlockCall, x: Tensor, passed: list[tuple[plan.Label, Tensor]]
    ) -> tuple[Scope, plan.Part]:
        """A block's plan serves for every input size, unless it reads one."""

        def new_plan() -> tuple[Scope, plan.Part]:
            scope = self.evaluator.bind(
                call.block, call.arguments, call.span, x.features
            )
            return scope, self.plan_of(call, scope, x, passed)

        # A tensor that is passed in gets a new label at each use, which the plan holds.
        if call.uses_labels:
            return new_plan()
        key = call.final_key, key_of(x.features), call.passed_spans
        return self._kept(
            self.memos.plans, key, call, new_plan, lambda made: not made[0].reads_sizes
        )

    def open(
        self,
        call: plan.BlockCall,
        scope: Scope,
        x: Tensor,
        passed: list[tuple[plan.Label, Tensor]],
        body: plan.Part,
    ) -> Instance:
        inputs, rest = self._start_of(call, x, passed, body)
        return self._wire(call.block, scope, rest or body, inputs, keep=call.keep)

    def _start_of(
        self,
        call: plan.BlockCall,
        x: Tensor,
        passed: list[tuple[plan.Label, Tensor]],
        first: plan.Part | None,
    ) -> tuple[list[Input], plan.Part | None]:
        """The inputs of a block, and its first item without the input that a net starts with."""
        defined = call.block
        inputs: list[Input] = [(None, Wire(x, defined.node.name.span))]
        inputs += [(label, Wire(tensor, label.span)) for label, tensor in passed]
        if defined.node.keyword != "net" or first is None:
            return inputs, first
        head, rest = _split_head(first)
        if isinstance(head, plan.Inputs):
            return _named_inputs(call, head, inputs), rest
        if not isinstance(head, plan.Claim):
            self._inputs(defined, head, None)
        return inputs, rest

    def plan_of(
        self,
        call: plan.BlockCall,
        scope: Scope,
        x: Tensor,
        passed: list[tuple[plan.Label, Tensor]],
    ) -> plan.Part:
        return self._plan_of(
            call.block, scope, partial(self._start_of, call, x, passed)
        )

    def _plan_of(self, defined: Defined, scope: Scope, start: Start) -> plan.Part:
        evaluator = self.evaluator
        outer, evaluator.measure = evaluator.measure, Measurer(self, scope, start)
        try:
            body: plan.Part = evaluator.result(defined, scope)
        except (Fault, Undecided) as error:
            return evaluator.recover(error, defined.node.body.span)
        finally:
            evaluator.measure = outer
        return body

    def measuring(self, ref: plan.Ref) -> None:
        """Called when the shape of a computed tensor is first read, which makes the net compute it."""

    def trying(self) -> AbstractContextManager[None]:
        """The context in which steps are placed only to learn their sizes."""
        return nullcontext()

    def _wire(
        self,
        defined: Defined,
        scope: Scope,
        body: plan.Part,
        inputs: list[Input],
        keep: frozenset[Path] | None = None,
        is_net: bool = False,
    ) -> Instance:
        alias = _is_one_call(body)
        if keep:
            body = labels.truncated_net(body, keep)
        cuts: dict[plan.Label, frozenset[Path]] = {}
        while True:
            fresh = [(label, Wire(wire.tensor, wire.span)) for label, wire in inputs]
            builder = self.builder(self, fresh, cuts, scope)
            outputs = builder.run(body, is_net, defined.node.keyword == "net")
            # Only now is it known which labelled items are needed only in part.
            if not (more := builder.needless_ends()):
                break
            cuts = cuts | more
        arguments = {name: scope.names[name] for name in defined.parameters}
        return builder.finish(
            defined,
            arguments,
            outputs,
            alias=alias,
            whole=not keep,
            is_net=is_net,
        )


def _key_of(x: Tensor) -> Hashable:
    return x if known(*x.shape, x.batch) else key_of(x)


def _split_head(body: plan.Part) -> tuple[plan.Part, plan.Part]:
    """The first item of a chain, however it is bracketed, and the rest."""
    if not isinstance(body, plan.Chain) or not body.parts or body.listed:
        return body, plan.Chain(body.span, ())
    head, rest = _split_head(body.parts[0])
    leftover = rest.children()
    return head, plan.Chain(body.span, (*leftover, *body.parts[1:]))


def _named_inputs(
    call: plan.BlockCall, head: plan.Inputs, inputs: list[Input]
) -> list[Input]:
    """The inputs of a net that is used as a block: the current tensor, and the others by name."""
    first, *others = (label for label, _ in head.inputs)
    own: dict[plan.Label | None, plan.Label] = {None: first}
    for label in others:
        given = call.arguments.get(label.name)
        if not (given and isinstance(given.value, plan.Ref)):
            raise Fault(
                "input",
                f"{call.block.name} needs a tensor for its input `{label.name}`",
                given.span if given else call.name,
                help=f"give it as {label.name}=…, or have an input or a label of that name",
            )
        own[given.value.label] = label
    return [(own.get(label, label), wire) for label, wire in inputs]


def _is_one_call(body: plan.Part) -> bool:
    """Whether a body is one unlabelled block call, claims aside."""
    parts = body.parts if isinstance(body, plan.Chain) and not body.listed else (body,)
    items = [part for part in parts if not isinstance(part, plan.Claim)]
    if len(items) != 1:
        return False
    if isinstance(items[0], plan.Choice) and any(
        map(_is_one_call, items[0].children())
    ):
        raise ValueNeeded(
            items[0].condition, reason="chooses the base class", span=items[0].span
        )
    return isinstance(items[0], plan.BlockCall)


def _overridden(
    named: dict[plan.Label | None, plan.Claim], given: plan.Part
) -> dict[plan.Label | None, plan.Claim]:
    by_name = {label.name: label for label in named if label}
    if isinstance(given, plan.Inputs):
        for label, _ in given.inputs:
            if label.name not in by_name:
                raise Fault("input", f"the net has no input `{label.name}`", label.span)
        new = {by_name[label.name]: claim for label, claim in given.inputs}
    elif isinstance(given, plan.Claim) and len(named) == 1:
        new = dict.fromkeys(named, given)  # type: ignore[arg-type]
    else:
        example = (
            f"Inputs({', '.join(f'{name}=…' for name in by_name)})"
            if by_name
            else "3×224×224"
        )
        raise Fault(
            "input",
            f"`{given.span.brief}` does not describe the net's input",
            given.span,
            help=f"write {example}",
        )
    return {
        label: _laid_out_like(new[label], claim) if label in new else claim
        for label, claim in named.items()
    }


def _laid_out_like(new: plan.Claim, old: plan.Claim) -> plan.Claim:
    """A bare shape given for tokens or ids is still tokens or ids."""
    if (
        new.layout is None
        and old.layout
        and (len(new.shape) > 1 or old.layout is Layout.IDS)
    ):
        return replace(new, layout=old.layout, crossed=False)
    return new
