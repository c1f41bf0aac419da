"""Turn Lark's reductions into tree nodes. Each public method is a rule of the grammar."""

import re
import unicodedata
from typing import Any

from lark import Token, Transformer

from archdsl import limits
from archdsl.diagnostics import Fault, Source, Span
from archdsl.syntax import tree
from archdsl.syntax.arrows import missing_arrow

Children = list[Any]


class TreeBuilder(Transformer[Token, tree.File]):
    source: Source
    text: str

    def _span(self, token: Token) -> Span:
        return Span(self.source, token.start_pos or 0, token.end_pos or 0)

    def _word(self, token: Token) -> tree.Word:
        return tree.Word(token.value, self._span(token))

    def _identifier(self, token: Token) -> tree.Word:
        # Python compares identifiers in this form, and labels become attributes.
        name = unicodedata.normalize("NFKC", token.value)
        if not name.isidentifier():
            raise Fault("syntax", f"`{token}` cannot be a name", self._span(token))
        return tree.Word(name, self._span(token))

    def _on_same_line(self, left: tree.SyntaxNode, token: Token) -> None:
        """Refuse a line that would continue the one above by accident."""
        span = self._span(token)
        if re.search(r"[\r\n]", self.text[left.span.end : span.start]):
            raise missing_arrow(span, self.text)

    def start(self, children: Children) -> tree.File:
        return tree.File(
            self.source,
            tuple(child for child in children if isinstance(child, tree.Import)),
            tuple(
                call for child in children if isinstance(child, list) for call in child
            ),
            tuple(child for child in children if isinstance(child, tree.Definition)),
        )

    def import_(self, children: Children) -> tree.Import:
        module = tree.Word(children[0].value[1:-1], self._span(children[0]))
        names = tuple(map(self._identifier, children[1:]))
        return tree.Import(module.span.to(names[-1].span), module, names)

    def bare(self, children: Children) -> tree.Definition:
        body, *clauses = children
        name = self.source.path.stem if self.source.path else "Net"
        start = Span(self.source, body.span.start, body.span.start + 1)
        return _definition("net", start, tree.Word(name, start), None, body, clauses)

    def definition(self, children: Children) -> tree.Definition:
        keyword, name, parameters, body, *clauses = children
        start, name = self._span(keyword), self._identifier(name)
        return _definition(keyword.value, start, name, parameters, body, clauses)

    def default(self, children: Children) -> Children:
        return children

    def parameters(self, children: Children) -> tuple[Any, ...]:
        return tuple(children)

    elements = arguments = parameters

    def parameter(self, children: Children) -> tree.Parameter:
        name, default = self._identifier(children[0]), children[1]
        return tree.Parameter(name.span.to((default or name).span), name, default)

    def where(self, children: Children) -> Children:
        return [
            tree.LocalName(entry.span, entry.name, entry.value)
            if isinstance(entry, tree.Keyword)
            else entry
            for entry in children[1:]
        ]

    def unpacking(self, children: Children) -> tree.LocalName:
        names, value = children
        return tree.LocalName(names.span.to(value.span), _target(names), value)

    def expect(self, children: Children) -> tree.Expectation:
        keyword, quantity, *values = words = list(map(self._word, children))
        names = tuple(each for each in values if each.text not in "()")
        return tree.Expectation(keyword.span.to(words[-1].span), quantity, names)

    def chain(self, items: Children) -> tree.ChainExpr:
        return tree.ChainExpr(items[0].span.to(items[-1].span), tuple(items))

    def label(self, children: Children) -> tree.LabelExpr:
        name, item = self._identifier(children[0]), children[1]
        return tree.LabelExpr(name.span.to(item.span), name, item)

    def keyword(self, children: Children) -> tree.Keyword:
        name, value = self._identifier(children[0]), children[1]
        return tree.Keyword(name.span.to(value.span), name, value)

    def conditional(self, children: Children) -> tree.ConditionalExpr:
        if_true, condition, if_false = children
        span = if_true.span.to((if_false or condition).span)
        return tree.ConditionalExpr(span, if_true, condition, if_false)

    def unary(self, children: Children) -> tree.UnaryExpr:
        operator, operand = children
        return tree.UnaryExpr(
            self._span(operator).to(operand.span), operator.value, operand
        )

    def spread(self, children: Children) -> tree.SpreadExpr:
        return tree.SpreadExpr(
            self._span(children[0]).to(children[1].span), children[1]
        )

    def binary(self, children: Children) -> tree.BinaryExpr:
        left, token, right = children
        operator = self._word(token)
        if operator.text in ("x", "X"):
            self._on_same_line(left, token)
            operator = operator._replace(text="×")
        exponent = right.operand if isinstance(right, tree.UnaryExpr) else right
        if operator.text == "^" and isinstance(exponent, tree.BinaryExpr):
            raise Fault(
                "ambiguous",
                f"`{left.span.to(right.span).brief}` can be read in two ways",
                exponent.operator.span,
                help="add parentheses: (A^2)^3 or A^(2^3)",
            )
        return tree.BinaryExpr(left.span.to(right.span), operator, left, right)

    def power_mark(self, children: Children) -> tree.BinaryExpr:
        left, span = children[0], self._span(children[1])
        count = _number(unicodedata.normalize("NFKC", children[1].value), span)
        return tree.BinaryExpr(left.span.to(span), tree.Word("^", span), left, count)

    def comparison(self, children: Children) -> tree.ComparisonExpr:
        span = children[0].span.to(children[-1].span)
        operators = tuple(map(self._word, children[1::2]))
        return tree.ComparisonExpr(span, operators, tuple(children[::2]))

    def name(self, children: Children) -> tree.NameExpr:
        word = self._identifier(children[0])
        return tree.NameExpr(word.span, word.text)

    def number(self, children: Children) -> tree.ConstantExpr:
        return _number(children[0].value, self._span(children[0]))

    def string(self, children: Children) -> tree.ConstantExpr:
        return tree.ConstantExpr(self._span(children[0]), children[0].value[1:-1])

    def call(self, children: Children) -> tree.CallExpr:
        callee, opening, arguments, closing = children
        self._on_same_line(callee, opening)
        return tree.CallExpr(
            callee.span.to(self._span(closing)), callee, arguments or ()
        )

    def index(self, children: Children) -> tree.IndexExpr:
        items, opening, *subscripts, closing = children
        self._on_same_line(items, opening)
        span = items.span.to(self._span(closing))
        return tree.IndexExpr(span, items, tuple(subscripts))

    def slice(self, children: Children) -> tree.SliceExpr:
        start, colon, stop, step = children
        middle, last = self._span(colon), step or stop
        span = (start.span if start else middle).to(last.span if last else middle)
        return tree.SliceExpr(span, start, stop, step)

    def ellipsis(self, children: Children) -> tree.EllipsisExpr:
        return tree.EllipsisExpr(self._span(children[0]))

    def member(self, children: Children) -> tree.MemberExpr:
        owner, name = children[0], self._identifier(children[1])
        return tree.MemberExpr(owner.span.to(name.span), owner, name)

    def _around(self, children: Children) -> Span:
        return self._span(children[0]).to(self._span(children[-1]))

    def group(self, children: Children) -> tree.GroupExpr:
        return tree.GroupExpr(self._around(children), children[1])

    def round_list(self, children: Children) -> tree.ListExpr:
        return tree.ListExpr(
            self._around(children), (children[1], *(children[2] or ()))
        )

    def square_list(self, children: Children) -> tree.ListExpr:
        return tree.ListExpr(self._around(children), children[1] or ())

    def bracketed(self, children: Children) -> tree.ComprehensionExpr:
        inner = children[1]
        return tree.ComprehensionExpr(
            self._around(children), inner.loops, inner.element
        )

    def comprehension(self, children: Children) -> tree.ComprehensionExpr:
        element, *loops = children
        return tree.ComprehensionExpr(
            element.span.to(loops[-1].span), tuple(loops), element
        )

    def loop(self, children: Children) -> tree.ForClause:
        target, items, condition = children
        return tree.ForClause(
            items.span.to((condition or items).span), target, items, condition
        )

    def targets(self, children: Children) -> tree.Target:
        targets = [
            tree.Word(child.name, child.span)
            if isinstance(child, tree.NameExpr)
            else child
            for child in children
        ]
        return targets[0] if len(targets) == 1 else targets


def _definition(
    keyword: str,
    start: Span,
    name: tree.Word,
    parameters: tuple[tree.Parameter, ...] | None,
    body: tree.SyntaxNode,
    clauses: Children,
) -> tree.Definition:
    where = tuple(
        entry for clause in clauses if isinstance(clause, list) for entry in clause
    )
    expectations = tuple(clause for clause in clauses if not isinstance(clause, list))
    if expectations and keyword != "net":
        message = f"`expect` describes a net, and {name.text} is a {keyword}"
        raise Fault("syntax", message, expectations[0].span)
    last = max((body, *where, *expectations), key=lambda node: node.span.end)
    span = start.to(last.span)
    return tree.Definition(span, keyword, name, parameters, where, body, expectations)


def _target(node: tree.SyntaxNode) -> tree.Target:
    if isinstance(node, tree.ListExpr):
        return list(map(_target, node.items))
    if not isinstance(node, tree.NameExpr):
        message = f"only names can stand before `=`, not `{node.span.brief}`"
        raise Fault("syntax", message, node.span)
    return tree.Word(node.name, node.span)


def _number(text: str, span: Span) -> tree.ConstantExpr:
    if re.fullmatch(r"0[0-9_]+", text):
        raise Fault(
            "ambiguous",
            f"the number `{span.brief}` starts with 0",
            span,
            help="a comma separates values: write 4096 or 4_096, not 4,096",
        )
    value = float(text)
    if value > limits.NUMBER:
        raise limits.exceeded("this number is too large", limits.NUMBER, span)
    return tree.ConstantExpr(
        span, int(text) if re.fullmatch(r"[0-9_]+", text) else value
    )
