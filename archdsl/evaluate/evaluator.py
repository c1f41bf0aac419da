"""Evaluate expressions. A block call stays a value; it is opened once its input is known."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import equations, operators, plan, values
from archdsl.evaluate.calling import Calling
from archdsl.evaluate.definitions import unpacked
from archdsl.evaluate.names import UNKNOWN
from archdsl.evaluate.scope import Deferred, Scope
from archdsl.evaluate.stems import block_stem, loop_stem
from archdsl.evaluate.values import ForList
from archdsl.layers import Shape, Tensor
from archdsl.layers.activation import Activation
from archdsl.layers.functions.indexing import Range
from archdsl.symbols import known
from archdsl.syntax import tree


class Evaluator(Calling):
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
            tree.ConditionalExpr: self._conditional,
            tree.UnaryExpr: self._unary,
            tree.BinaryExpr: self._binary,
            tree.ComparisonExpr: self._comparison,
            tree.CallExpr: self._call,
            tree.IndexExpr: self._index,
            tree.SliceExpr: self._slice,
            tree.EllipsisExpr: lambda *_: Ellipsis,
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

    def _name(self, node: tree.NameExpr, scope: Scope) -> Any:
        name = node.name
        member = scope.namespace.named(name)
        if name in scope.labels.unread and name not in scope.labels.names:
            self.read(scope.labels.unread[name])
        if name in scope.labels.names and (label := scope.labels.find(node)):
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
            value = scope.names[name]
            if not isinstance(value, Deferred):
                return value
            value = self.read(value)[name]
            return replace(value, span=node.span) if values.is_tensor(value) else value
        if member:
            value = self.member(member, node.span)
            return _with_inputs(value, scope) if member.further_inputs else value
        if name == "x" and scope.input:
            return plan.Ref(node.span, scope.input)
        found = scope.namespace.names.built_in(name)
        if found is UNKNOWN:
            help = (
                "if it is a label, an `if` has left it out"
                if name in scope.namespace.names.declared
                else None
            )
            raise Fault(
                "unknown-name", f"`{name}` is not defined here", node.span, help=help
            )
        return self.built_in(found, node.span, scope)

    def _list(self, node: tree.ListExpr, scope: Scope) -> tuple[Any, ...]:
        return tuple([self.value(item, scope) for item in node.items])

    def _chain(self, node: tree.ChainExpr, scope: Scope) -> plan.Part:
        labels, parts = scope.labels, []
        outer = labels.upstream
        try:
            for position, item in enumerate(node.items):
                part = self.part(item, scope)
                if part.is_tensor and (fault := equations.unbracketed(node, position)):
                    part = self.recover(fault, item.span)
                parts.append(part)
                labels.upstream = plan.Upstream(part, labels.upstream)
        finally:
            labels.upstream = outer
        return self.sized(plan.Chain(node.span, tuple(parts)))

    def _label(self, node: tree.LabelExpr, scope: Scope) -> plan.Labelled:
        scope.labels.enter()
        try:
            part = self.part(node.item, scope)
        finally:
            scope.labels.leave()
        label = plan.Label(*node.name, part, scope.labels.upstream)
        scope.labels.add(label)
        return plan.Labelled(node.span, label, part)

    def condition(self, node: tree.SyntaxNode, scope: Scope) -> Any:
        return values.flag(self.value(node, scope), "a condition", node.span)

    def _truth(self, node: tree.SyntaxNode, scope: Scope) -> Any:
        """A condition, or a tensor of them."""
        value = self.value(node, scope)
        if values.is_tensor(value):
            return value
        return values.flag(value, "a condition", node.span)

    def _conditional(self, node: tree.ConditionalExpr, scope: Scope) -> Any:
        condition = self._truth(node.condition, scope)
        if not values.is_tensor(condition):
            return self.conditional(node, condition, scope)
        if node.if_false is None:
            message = (
                "an `if` on a tensor chooses value by value, so it needs an `else`"
            )
            raise Fault("type", message, node.span)
        arms = self.value(node.if_true, scope), self.value(node.if_false, scope)
        return self.sized(equations.chosen(node.span, condition, *arms))

    def conditional(
        self, node: tree.ConditionalExpr, condition: Any, scope: Scope
    ) -> Any:
        return self.arm(node, bool(condition), scope)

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
        is_not = node.operator == "not"
        value = (self._truth if is_not else self.value)(node.operand, scope)
        if values.is_tensor(value):
            return equations.unary(node, value)
        if is_not:
            return operators.negated(value)
        if not values.is_number(value):
            raise values.wrong_type(
                "what follows `-`",
                "a number",
                value,
                node.span,
                "layers are joined by →",
            )
        return -value

    def _logical(self, word: tree.Word, span: Span, left: Any, right: Any) -> Any:
        if values.is_tensor(left) or values.is_tensor(right):
            return self.sized(equations.binary(word, span, left, right))
        return operators.logical(word.text, left, right)

    def _binary(self, node: tree.BinaryExpr, scope: Scope) -> Any:
        symbol = node.operator.text
        if symbol in ("and", "or"):
            left = self._truth(node.left, scope)
            if left is (symbol == "or"):
                return left
            with self.assuming(left):
                right = self._truth(node.right, scope)
                return self._logical(node.operator, node.span, left, right)
        labels = scope.labels.count
        left, right = self.value(node.left, scope), self.value(node.right, scope)
        if values.is_tensor(left) or values.is_tensor(right):
            return self.sized(equations.binary(node.operator, node.span, left, right))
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
        return self.arithmetic(node, left, right)

    def arithmetic(self, node: tree.BinaryExpr, left: Any, right: Any) -> Any:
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
                if values.is_tensor(left) or values.is_tensor(right):
                    right = (
                        right if operand is node.operands[-1] else self.shared(right)
                    )
                    holds = equations.comparison(symbol, node.span, left, right)
                else:
                    holds = operators.compare(symbol, left, right)
                if result is not True:
                    both = symbol._replace(text="and")
                    holds = self._logical(both, node.span, result, holds)
                result = holds
            if result is False:
                break
            left = right
        return result

    def _index(self, node: tree.IndexExpr, scope: Scope) -> Any:
        items = self.value(node.items, scope)
        subscripts = [self.value(each, scope) for each in node.subscripts]
        if values.is_tensor(items) or any(map(values.is_tensor, subscripts)):
            return self.sized(equations.index(node, items, subscripts))
        return operators.index(node, items, subscripts[0])

    def _slice(self, node: tree.SliceExpr, scope: Scope) -> Range:
        def bound(each: tree.SyntaxNode | None) -> Any:
            value = each and self.value(each, scope)
            if each is None or value is None:
                return None
            return values.integer(value, "a bound", each.span)

        return Range(bound(node.start), bound(node.stop), bound(node.step))

    def _member(self, node: tree.MemberExpr, scope: Scope) -> Any:
        owner, name = self.value(node.owner, scope), node.name.text
        has_labels = isinstance(owner, plan.Ref) and not (
            owner.label.source or owner.label.is_input
        )
        if name in ("shape", "T") and values.is_tensor(owner):
            if has_labels and _is_a_label(name, scope):
                return plan.Ref(node.span, owner.label, (*owner.path, name))
            if name == "T":
                return equations.transposed(node.span, owner)
            if self.measure is None:
                raise Fault("type", "only a net or a block can read a shape", node.span)
            ref = self.shared(owner)
            return self.sizes(node, ref, self.measure(ref))
        if not has_labels:
            help = (
                f"a tensor has only .shape and .T; a function is written {name}(t)"
                if values.is_tensor(owner)
                else "label the item first, as in `body: ResNet(…)`, then write body.layer2"
            )
            raise values.wrong_type(
                "what comes before `.`", "a label", owner, node.owner.span, help
            )
        return plan.Ref(node.span, owner.label, (*owner.path, name))

    def sizes(self, node: tree.MemberExpr, ref: plan.Ref, tensor: Tensor) -> Shape:
        """The value of `t.shape`."""
        return tensor.shape

    def comprehension(self, node: tree.ComprehensionExpr, scope: Scope) -> Any:
        labels = scope.labels.count
        with self.in_for(node.span):
            result = ForList(
                [
                    self.value(node.element, inner)
                    for inner in self._rounds(node.loops, scope.nested())
                ]
            )
        self.refuse_labels(scope, labels, node.element.span)
        result.stem, result.span = loop_stem(node, scope), node.span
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
            what = "each item of this `for`"
            for name, value in unpacked(loop.target, item, what, loop.items.span):
                scope.names[name.text] = self.given_as(value, name, scope)
            if loop.condition is None or self.condition(loop.condition, scope):
                yield from self._rounds(loops[1:], scope)


def _with_inputs(call: Any, scope: Scope) -> Any:
    """A net with several inputs, given the labels that have their names."""
    if not isinstance(call, plan.BlockCall):
        return call
    arguments = {}
    for name in call.block.further_inputs:
        label = scope.labels.find(tree.NameExpr(call.span, name))
        given = plan.Ref(call.span, label) if label else scope.names.get(name)
        if isinstance(given, plan.Ref):
            arguments[name] = plan.Argument(given, call.span)
    return replace(call, arguments=arguments)


def _is_a_label(name: str, scope: Scope) -> bool:
    """Whether any definition that this one may use has a label of this name."""
    files = scope.namespace.with_imports()
    return any(
        name in labels for each in files for labels in each.names.labels.values()
    )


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
