"""Open definitions: bind their parameters, read their `where`, and keep within the limits."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from archdsl import limits
from archdsl.diagnostics import Diagnostic, Fault, Span
from archdsl.diagnostics.words import listed
from archdsl.evaluate import legend, plan, values
from archdsl.evaluate.files import Defined, Namespace
from archdsl.evaluate.functions import Form, Function
from archdsl.evaluate.plan import Arguments
from archdsl.evaluate.scope import Scope
from archdsl.layers.activation import Abs
from archdsl.layers.registry import Entry
from archdsl.symbols import Undecided
from archdsl.syntax import tree

AnyPart = TypeVar("AnyPart", bound=plan.Part)
_IN_PROGRESS: Any = object()


class Definitions(ABC):
    """The half of the evaluator that works on whole definitions."""

    def __init__(self) -> None:
        self.steps = 0
        self.recovered: list[Diagnostic] = []
        """Every fault recovered from, also in items that are never placed, as under `^0`."""
        self._depth = 0
        self._constants: dict[Defined, Any] = {}
        self._defaults: dict[Namespace, dict[Entry, Arguments]] = {}

    @abstractmethod
    def value(self, node: tree.SyntaxNode, scope: Scope) -> Any: ...

    def spend(self, steps: int, span: Span) -> None:
        self.steps += steps
        if self.steps > limits.STEPS:
            raise limits.exceeded(
                "the spec takes too many steps to evaluate", limits.STEPS, span
            )

    def sized(self, part: AnyPart) -> AnyPart:
        if part.size > limits.LAYERS:
            raise limits.exceeded(
                "this expands to too many layers", limits.LAYERS, part.span
            )
        return part

    def assuming(self, condition: Any) -> AbstractContextManager[None]:
        """The context of what is evaluated only if `condition` holds."""
        return nullcontext()

    def recover(self, error: Fault | Undecided, span: Span) -> plan.Part:
        """What stands for a faulty item, so that the items after it are checked too."""
        if isinstance(error, Fault) and error.diagnostic.code == "limit":
            raise error
        if isinstance(error, Undecided):
            return plan.Broken(span, None)
        self.recovered.append(error.diagnostic)
        return plan.Broken(span, error)

    def part(self, node: tree.SyntaxNode, scope: Scope) -> plan.Part:
        try:
            return self.as_part(self.value(node, scope), node.span)
        except (Fault, Undecided) as error:
            return self.recover(error, node.span)

    def as_part(self, value: Any, span: Span) -> plan.Part:
        """What a value means in a chain."""
        if isinstance(value, plan.Part):
            return value
        if isinstance(value, Function) and value.compute is abs:
            # In a chain, `abs` is the layer Abs.
            return plan.LayerCall(span, span, {}, Entry(Abs), {}, plan.Legend())
        if claim := values.claim(value, span):
            return claim
        if isinstance(value, values.ForList):
            parts = tuple(self.as_part(item, span) for item in value)
            return self.sized(
                plan.Chain(span, parts, listed=True, loop=value.loop, stem=value.stem)
            )
        if values.is_list(value) and len(value) == 1:
            return plan.Chain(span, (self.as_part(value[0], span),))
        help = None
        if values.is_list(value) and any(map(values.is_layers, value)):
            help = "for one after the other write A → B; for side by side, Concat(A, B) or Add(A, B)"
            raise Fault(
                "ambiguous",
                "a list of layers could run in order or side by side",
                span,
                help=help,
            )
        if values.is_number(value):
            help = f"a vector's shape is [{span.brief}]; a layer of that size is Linear({span.brief})"
        elif isinstance(value, Defined | Function | Form):
            help = f"give it its arguments: {span.brief}(…)"
        raise values.wrong_type(
            "each item of a chain", "a layer or a shape", value, span, help
        )

    def member(self, member: Defined, span: Span) -> Any:
        """The value of a file's own name."""
        if member.node.keyword != "let":
            return plan.BlockCall(span, span, {}, member)
        if member.node.parameters is not None:
            return member
        if member not in self._constants:
            self._constants[member] = _IN_PROGRESS
            try:
                self._constants[member] = self.call_function(member, {}, span)
            except Exception:
                del self._constants[member]
                raise
        if self._constants[member] is _IN_PROGRESS:
            raise Fault(
                "recursion", f"`{member.name}` is defined in terms of itself", span
            )
        return self._constants[member]

    def defaults(self, namespace: Namespace, entry: Entry) -> Arguments:
        """What a file's `default` lines give a layer."""
        if namespace not in self._defaults:
            found = self._defaults[namespace] = {}
            # A constant that these lines use must not be remembered without them.
            constants = dict(self._constants)
            try:
                for node in namespace.file.defaults:
                    part = self.as_part(self.value(node, Scope(namespace)), node.span)
                    for call in legend.layer_calls(part, "default"):
                        found[call.entry] = found.get(call.entry, {}) | call.arguments
            except Exception:
                del self._defaults[namespace]
                raise
            finally:
                self._constants = constants
        table = self._defaults[namespace]
        return table.get(Entry(entry.layer), {}) | table.get(entry, {}) if table else {}

    def bind(
        self, defined: Defined, arguments: Arguments, span: Span, cin: Any = None
    ) -> Scope:
        """The scope of a definition, with a value for each parameter."""
        scope = Scope(defined.namespace)
        if defined.node.keyword == "block":
            scope.names["cin"] = cin
        missing = [
            name
            for name, each in defined.parameters.items()
            if name not in arguments and not each.default
        ]
        if missing:
            raise Fault(
                "call",
                f"{defined.name} needs {listed(f'`{name}`' for name in missing)}",
                span,
                related=[(defined.parameters[missing[0]].span, "declared here")],
            )
        for name, parameter in defined.parameters.items():
            if name in arguments:
                scope.names[name] = arguments[name].value
            elif parameter.default:
                scope.names[name] = self.value(parameter.default, scope)
        return scope

    def call_function(self, function: Defined, arguments: Arguments, span: Span) -> Any:
        with self.calling(function, span):
            return self.result(function, self.bind(function, arguments, span))

    @contextmanager
    def calling(self, defined: Defined, span: Span) -> Iterator[None]:
        if self._depth >= limits.CALL_DEPTH:
            help = f"stop it with a condition, as in {defined.name}(n - 1) if n > 0"
            raise limits.exceeded(
                f"calls of {defined.name} nest too deeply",
                limits.CALL_DEPTH,
                span,
                help,
            )
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def local(self, name: tree.Word, value: Any, scope: Scope) -> Any:
        """What a `where` name stands for."""
        return value

    def result(self, defined: Defined, scope: Scope) -> Any:
        """The value of a definition's body: for a net or block, its plan."""
        node = defined.node
        entries = []
        for entry in node.where:
            if isinstance(entry, tree.Keyword):
                scope.names[entry.name.text] = self.local(
                    entry.name, self.value(entry.value, scope), scope
                )
            else:
                entries.append(self.as_part(self.value(entry, scope), entry.span))
        if entries:
            legend.fill(scope.legend, entries, scope.namespace.names.mentioned[node])
        body = (
            self.value(node.body, scope)
            if node.keyword == "let"
            else self.part(node.body, scope)
        )
        if scope.legend.listed:
            return legend.hand_out(scope.legend, self.as_part(body, node.body.span))
        return body
