"""Evaluate expressions. A block call stays a value; it is opened once its input is known."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import calls, forms, operators, plan, values
from archdsl.evaluate.calls import Given
from archdsl.evaluate.definitions import Definitions
from archdsl.evaluate.files import Defined
from archdsl.evaluate.functions import Form, Function
from archdsl.evaluate.names import UNKNOWN
from archdsl.evaluate.plan import Argument
from archdsl.evaluate.scope import Scope
from archdsl.evaluate.stems import block_stem, loop_stem
from archdsl.evaluate.values import ForList
from archdsl.layers.activation import Activation
from archdsl.layers.merge import Merge
from archdsl.layers.registry import Entry
from archdsl.symbols import Sym, ValueNeeded, known
from archdsl.syntax import tree

_ITEMS_A_STEP = 4


class Evaluator(Definitions):
    """One method for each kind of node."""

    def __init__(self) -> None:
        super().__init__()
        self._rules: dict[type, Callable[[Any, Scope], Any]] = {
            tree.ConstantExpr: lambda node, _: node.value,
            tree.NameExpr: self._name,
            tree.GroupExpr: lambda node, scope: self.value(node.inner, scope),
            tree.ListExpr: self._list,
            tree.ChainExpr: self._chain,
            tree.LabelExpr: self._label,
            tree.ConditionalExpr: self.conditional,
            tree.UnaryExpr: self._unary,
            tree.BinaryExpr: self._binary,
            tree.ComparisonExpr: self._comparison,
            tree.CallExpr: self._call,
            tree.IndexExpr: self._index,
            tree.SliceExpr: self._slice,
            tree.MemberExpr: self._member,
            tree.ComprehensionExpr: self.comprehension,
        }

    def value(self, node: tree.SyntaxNode, scope: Scope) -> Any:
        result = self._rules[type(node)](node, scope)
        self.spend(1, node.span)
        if isinstance(result, tuple) and not isinstance(
            node, tree.NameExpr | tree.IndexExpr
        ):
            self._go_through(result, node.span)
        return result

    def _go_through(self, value: Any, span: Span) -> None:
        """Count the work of making or reading a list."""
        if isinstance(value, tuple):
            weight = values.weight(value)
            operators.check_length(weight, span)
            self.spend(weight // _ITEMS_A_STEP, span)

    def _name(self, node: tree.NameExpr, scope: Scope) -> Any:
        name = node.name
        member = scope.namespace.named(name)
        if scope.labels.count and (label := scope.labels.find(node)):
            if name in scope.names or member:
                other = "parameter" if name in scope.names else "definition"
                message = f"`{name}` is both a label and a {other}"
                raise Fault(
                    "ambiguous",
                    message,
                    node.span,
                    related=[(label.span, "the label")],
                    help="rename one",
                )
            return plan.Ref(node.span, label)
        if name in scope.names:
            return scope.names[name]
        if member:
            return self.member(member, node.span)
        found = scope.namespace.names.built_in(name)
        if isinstance(found, Entry):
            return plan.LayerCall(
                node.span,
                node.span,
                {},
                found,
                self.defaults(scope.namespace, found),
                scope.legend,
            )
        if found is UNKNOWN:
            help = (
                "if it is a label, an `if` has left it out"
                if name in scope.namespace.names.declared
                else None
            )
            raise Fault(
                "unknown-name", f"`{name}` is not defined here", node.span, help=help
            )
        return found

    def _list(self, node: tree.ListExpr, scope: Scope) -> tuple[Any, ...]:
        return tuple([self.value(item, scope) for item in node.items])

    def _chain(self, node: tree.ChainExpr, scope: Scope) -> plan.Part:
        return self.sized(
            plan.Chain(
                node.span, tuple([self.part(item, scope) for item in node.items])
            )
        )

    def _label(self, node: tree.LabelExpr, scope: Scope) -> plan.Labelled:
        scope.labels.enter()
        try:
            part = self.part(node.item, scope)
        finally:
            scope.labels.leave()
        label = plan.Label(*node.name)
        scope.labels.add(label)
        return plan.Labelled(node.span, label, part)

    def condition(self, node: tree.SyntaxNode, scope: Scope) -> Any:
        return values.flag(self.value(node, scope), "a condition", node.span)

    def conditional(self, node: tree.ConditionalExpr, scope: Scope) -> Any:
        return self.arm(node, bool(self.condition(node.condition, scope)), scope)

    def arm(self, node: tree.ConditionalExpr, holds: bool, scope: Scope) -> Any:
        if node.if_false:
            return self.value(node.if_true if holds else node.if_false, scope)
        if not holds:
            return plan.Nothing(node.span)
        value = self.value(node.if_true, scope)
        if values.is_number(value) or isinstance(value, bool | str):
            raise Fault(
                "type",
                "only layers can be left out, so this `if` needs an `else`",
                node.span,
            )
        return value

    def _unary(self, node: tree.UnaryExpr, scope: Scope) -> Any:
        if node.operator == "not":
            return operators.negated(self.condition(node.operand, scope))
        value = self.value(node.operand, scope)
        if not values.is_number(value):
            raise values.wrong_type(
                "what follows `-`",
                "a number",
                value,
                node.span,
                "layers are joined by →",
            )
        return -value

    def _binary(self, node: tree.BinaryExpr, scope: Scope) -> Any:
        symbol = node.operator.text
        if symbol in ("and", "or"):
            left = self.condition(node.left, scope)
            if left is (symbol == "or"):
                return left
            with self.assuming(left):
                return operators.logical(
                    symbol, left, self.condition(node.right, scope)
                )
        labels = scope.labels.count
        left, right = self.value(node.left, scope), self.value(node.right, scope)
        sides = [(left, node.left), (right, node.right)]
        for (body, body_node), (count, count_node) in (sides, sides[::-1]):
            if values.is_number(count) and _repeats(
                symbol, body, body_node is node.left
            ):
                self.refuse_labels(scope, labels, body_node.span)
                part = self.as_part(body, body_node.span)
                stem = block_stem(body_node, scope)
                return self.sized(
                    _repeat(
                        node,
                        part,
                        values.integer(count, "a count", count_node.span),
                        stem,
                    )
                )
        return operators.binary(node, left, right)

    def refuse_labels(self, scope: Scope, before: int, span: Span) -> None:
        if scope.labels.count > before:
            message = "a label inside a repeat or a `for` would name several layers"
            raise Fault(
                "label",
                message,
                span,
                help="make the repeated part a block, or label the whole repeat",
            )

    def _comparison(self, node: tree.ComparisonExpr, scope: Scope) -> Any:
        result, left = True, self.value(node.operands[0], scope)
        for symbol, operand in zip(node.operators, node.operands[1:]):
            with self.assuming(result):
                right = self.value(operand, scope)
                self._go_through(right, operand.span)
                result = operators.logical(
                    "and", result, operators.compare(symbol, left, right)
                )
            if result is False:
                break
            left = right
        return result

    def _index(self, node: tree.IndexExpr, scope: Scope) -> Any:
        return operators.index(
            node, self.value(node.items, scope), self.value(node.index, scope)
        )

    def _slice(self, node: tree.SliceExpr, scope: Scope) -> Any:
        items = values.items(
            self.value(node.items, scope), "what is sliced", node.items.span
        )
        start, stop = (
            bound and values.integer(self.value(bound, scope), "a bound", bound.span)
            for bound in (node.start, node.stop)
        )
        return operators.sliced(items, start, stop)

    def _member(self, node: tree.MemberExpr, scope: Scope) -> plan.Ref:
        owner = self.value(node.owner, scope)
        if not isinstance(owner, plan.Ref):
            help = (
                "label the item first, as in `body: ResNet(…)`, then write body.layer2"
            )
            raise values.wrong_type(
                "what comes before `.`", "a label", owner, node.owner.span, help
            )
        return plan.Ref(node.span, owner.label, (*owner.path, node.name.text))

    def comprehension(self, node: tree.ComprehensionExpr, scope: Scope) -> Any:
        labels = scope.labels.count
        result = ForList(
            [
                self.value(node.element, inner)
                for inner in self._rounds(node.loops, scope.nested())
            ]
        )
        self.refuse_labels(scope, labels, node.element.span)
        result.stem = loop_stem(node, scope)
        return result

    def _rounds(
        self, loops: tuple[tree.ForClause, ...], scope: Scope
    ) -> Iterator[Scope]:
        if not loops:
            yield scope
            return
        loop = loops[0]
        for item in values.items(
            self.value(loop.items, scope), "what `for` runs over", loop.items.span
        ):
            self.spend(1, loop.span)
            _unpack(loop.target, item, scope.names, loop.items.span)
            if loop.condition is None or self.condition(loop.condition, scope):
                yield from self._rounds(loops[1:], scope)

    def _call(self, node: tree.CallExpr, scope: Scope) -> Any:
        callee = self.value(node.callee, scope)
        given = self._arguments(node, scope)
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
                return calls.call_layer(callee, given)
            case plan.BlockCall():
                names = list(callee.block.parameters)
                bound = calls.completed(
                    callee,
                    calls.bind(callee.block.name, given, names, names),
                    node.span,
                )
                return self.sized(replace(callee, span=node.span, arguments=bound))
            case Defined():
                names = list(callee.parameters)
                return self.call_function(
                    callee, calls.bind(callee.name, given, names, names), node.span
                )
            case Function():
                return callee(_in_order(callee, given), node.span)
            case Form(name="Inputs"):
                inputs = forms.inputs(given)
                for label, _ in inputs.inputs:
                    scope.labels.add(label)
                return inputs
            case Form(name="Outputs"):
                return self.sized(forms.outputs(given, self.as_part))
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


def _repeats(symbol: str, body: Any, on_left: bool) -> bool:
    empty_for = isinstance(body, ForList) and not body and symbol != "*"
    if not (values.is_layers(body) or empty_for):
        return False
    return (
        symbol == "×"
        or (symbol == "^" and on_left)
        or (symbol == "*" and isinstance(body, tuple))
    )


def _repeat(
    node: tree.BinaryExpr, part: plan.Part, count: Any, stem: str | None
) -> plan.Repeat:
    if known(count) and count < 0:
        raise Fault(
            "type",
            f"`{node.span.brief}` repeats {count} times; a count must be 0 or more",
            node.span,
        )
    if isinstance(part, plan.LayerCall) and issubclass(part.entry.layer, Activation):
        name = part.span.brief
        help = f"for its square write {name} → Mul(Id, Id); to apply it twice, {name} → {name}"
        raise Fault(
            "ambiguous",
            f"`{node.span.brief}` could be a power or a repeat",
            node.span,
            help=help,
        )
    if isinstance(part, plan.Ref | plan.Claim):
        message = (
            f"`{part.span.brief}` is a tensor, not a layer, so it cannot be repeated"
        )
        raise Fault(
            "layer-arithmetic",
            message,
            node.span,
            help="to scale it write → Affine(n); to run its layers again, Reuse(label)",
        )
    return plan.Repeat(node.span, part, count, stem=stem)


def _unpack(target: tree.Target, item: Any, names: dict[str, Any], span: Span) -> None:
    if isinstance(target, tree.Word):
        if target.text != "_":
            names[target.text] = item
        return
    if not values.is_list(item) or len(item) != len(target):
        raise values.wrong_type(
            "each item of this `for`", f"a list of {len(target)}", item, span
        )
    for inner, value in zip(target, item):
        _unpack(inner, value, names, span)


def _in_order(function: Function, given: Given) -> list[tuple[Any, Span]]:
    arguments = given.positional
    if given.named:
        bound = calls.bind(function.name, given, function.keywords, function.keywords)
        arguments = [bound[name] for name in function.keywords if name in bound]
    return [(argument.value, argument.span) for argument in arguments]
