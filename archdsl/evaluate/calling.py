"""Evaluate calls: of layers, blocks, functions and the built-in forms."""

from dataclasses import replace
from typing import Any

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import calls, equations, forms, operators, plan, values
from archdsl.evaluate.calls import Given
from archdsl.evaluate.definitions import Definitions
from archdsl.evaluate.files import Defined
from archdsl.evaluate.functions import BUILT_INS, Form, Function
from archdsl.evaluate.plan import Argument
from archdsl.evaluate.scope import Scope
from archdsl.layers import registry
from archdsl.layers.experts import MoE
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.layers.merge import Merge
from archdsl.layers.registry import Entry
from archdsl.symbols import Sym, ValueNeeded
from archdsl.syntax import tree

_ITEMS_A_STEP = 4


class Calling(Definitions):
    """The part of the evaluator that works on calls."""

    def _go_through(self, value: Any, span: Span) -> None:
        """Count the work of making or reading a list."""
        if isinstance(value, tuple):
            weight = values.weight(value)
            operators.check_length(weight, span)
            self.spend(weight // _ITEMS_A_STEP, span)

    def built_in(self, found: Any, span: Span, scope: Scope) -> Any:
        """The value of a built-in's name."""
        if not isinstance(found, Entry):
            return found
        defaults = self.defaults(scope.namespace, found)
        return plan.LayerCall(span, span, {}, found, defaults, scope.legend)

    def _callee(self, node: tree.SyntaxNode, scope: Scope) -> Any:
        callee = self.value(node, scope)
        # A tensor called `mean` or `norm` does not hide the function, as it cannot be called.
        if isinstance(callee, plan.Ref) and isinstance(node, tree.NameExpr):
            found = BUILT_INS.get(node.name) or registry.find(node.name)
            return self.built_in(found, node.span, scope) if found else callee
        return callee

    def _call_layer(self, callee: plan.LayerCall, given: Given) -> Any:
        if given.named:
            named = [
                (word, argument._replace(value=self.shared(argument.value)))
                for word, argument in given.named
            ]
            given = given._replace(named=named)
        if callee.entry.layer is MoE:
            return self.sized(forms.mixture(callee, given, self.as_part))
        if not equations.takes_tensors(callee, given):
            return calls.call_layer(callee, given)
        result = equations.call_function(callee, given, self._for_span)
        if isinstance(result, plan.Part):
            return self.sized(result)
        self.spend(len(result), given.span)
        return result

    def _call_block(self, callee: plan.BlockCall, given: Given) -> plan.BlockCall:
        block = callee.block
        order, inputs = list(block.parameters), block.further_inputs
        bound = calls.bind(block.name, given, order, order + inputs)
        for name, argument in bound.items():
            if isinstance(argument.value, tuple | plan.Part):
                share = self.computed_here if name in order else self.shared
                bound[name] = argument._replace(value=share(argument.value))
        bound = calls.completed(callee, bound, given.span)
        return self.sized(replace(callee, span=given.span, arguments=bound))

    def _call(self, node: tree.CallExpr, scope: Scope) -> Any:
        callee, labels = self._callee(node.callee, scope), scope.labels
        upstream = labels.upstream
        if not _feeds_branches(callee):
            labels.upstream = plan.Upstream(None, upstream)
        try:
            given = self._arguments(node, scope)
        finally:
            labels.upstream = upstream
        if getattr(callee, "compute", None) is not len:
            for argument in (*given.positional, *(each for _, each in given.named)):
                if isinstance(argument.value, tuple):
                    self._go_through(argument.value, argument.span)
        match callee:
            case plan.LayerCall() if (
                issubclass(callee.entry.layer, Merge) and given.positional
            ):
                return self.sized(forms.call_merge(callee, given, node, self.as_part))
            case plan.LayerCall():
                return self._call_layer(callee, given)
            case plan.BlockCall():
                return self._call_block(callee, given)
            case Defined():
                names = list(callee.parameters)
                return self.call_function(
                    callee, calls.bind(callee.name, given, names, names), node.span
                )
            case Function() if callee.name in FUNCTIONS and equations.is_for_tensors(
                given
            ):
                span = node.callee.span
                if not (given.positional or given.named):
                    return self.as_part(callee, span)
                layer = self.built_in(Entry(FUNCTIONS[callee.name]), span, scope)
                return self._call_layer(layer, given)
            case Function():
                return callee(_in_order(callee, given), node.span)
            case Form(name="Inputs"):
                inputs = forms.inputs(given)
                for label, _ in inputs.inputs:
                    scope.labels.add(label)
                return inputs
            case Form(name="Outputs"):
                return self.sized(forms.outputs(given, self.as_part))
            case Form(name="Each"):
                return self.sized(forms.each(given, self.as_part))
            case Form(name="rounds"):
                return forms.rounds(given)
            case Form():
                return forms.reuse(given)
            case Sym():
                raise ValueNeeded(callee)
        values.require_decided(callee)
        help = (
            "a → may be missing before the bracket"
            if values.is_layers(callee) or values.is_list(callee)
            else None
        )
        raise Fault(
            "type",
            f"`{node.callee.span.brief}` is {values.describe(callee)}, which cannot be called",
            node.callee.span,
            help=help,
        )

    def _arguments(self, node: tree.CallExpr, scope: Scope) -> Given:
        given = Given([], [], node.span)
        for argument in node.arguments:
            span = argument.span
            if isinstance(argument, tree.Keyword):
                given.named.append(
                    (argument.name, Argument(self.value(argument.value, scope), span))
                )
            elif given.named and not isinstance(argument, tree.LabelExpr):
                raise Fault(
                    "call",
                    "an argument without a name cannot follow one with a name",
                    span,
                )
            elif isinstance(argument, tree.SpreadExpr):
                items = values.items(
                    self.value(argument.items, scope), "what follows `*`", span
                )
                given.positional.extend(
                    Argument(item, span, named=False) for item in items
                )
            else:
                given.positional.append(
                    Argument(self.value(argument, scope), span, named=False)
                )
        return given


def _feeds_branches(callee: Any) -> bool:
    """Whether each argument of a call gets the current tensor."""
    if isinstance(callee, plan.LayerCall):
        return issubclass(callee.entry.layer, Merge)
    return isinstance(callee, Form) and callee.name == "Outputs"


def _in_order(function: Function, given: Given) -> list[tuple[Any, Span]]:
    arguments = given.positional
    if given.named:
        bound = calls.bind(function.name, given, function.keywords, function.keywords)
        arguments = [bound[name] for name in function.keywords if name in bound]
    return [(argument.value, argument.span) for argument in arguments]
