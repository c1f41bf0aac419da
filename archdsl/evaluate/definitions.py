"""Open definitions: bind their parameters, read their `where`, and keep within the limits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from archdsl import limits
from archdsl.diagnostics import Diagnostic, Fault, Span
from archdsl.diagnostics.words import listed
from archdsl.evaluate import equations, legend, plan, values
from archdsl.evaluate.files import Defined, Namespace
from archdsl.evaluate.functions import Form, Function
from archdsl.evaluate.plan import Arguments
from archdsl.evaluate.scope import Deferred, Scope
from archdsl.layers import Tensor
from archdsl.layers.activation import Abs, Exp
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.layers.registry import Entry
from archdsl.symbols import Undecided
from archdsl.syntax import tree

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
        self._for_span: Span | None = None
        self.measure: Callable[[plan.Ref], Tensor] | None = None
        """Finds the type of a tensor in the definition that is being opened."""

    @abstractmethod
    def value(self, node: tree.SyntaxNode, scope: Scope) -> Any: ...

    def spend(self, steps: int, span: Span) -> None:
        self.steps += steps
        if self.steps > limits.STEPS:
            raise limits.exceeded(
                "the spec takes too many steps to evaluate", limits.STEPS, span
            )

    def sized[AnyPart: plan.Part](self, part: AnyPart) -> AnyPart:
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
        if isinstance(value, Function) and value.name in FUNCTIONS:
            layer = {"abs": Abs, "exp": Exp}.get(value.name, FUNCTIONS[value.name])
            return equations.call_of(layer, span)
        if claim := values.claim(value, span):
            return claim
        if isinstance(value, values.ForList):
            parts = tuple(self.as_part(item, span) for item in value)
            return self.sized(
                plan.Chain(span, parts, True, value.loop, value.span, stem=value.stem)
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

    @contextmanager
    def in_for(self, span: Span) -> Iterator[None]:
        outer, self._for_span = self._for_span, span
        try:
            yield
        finally:
            self._for_span = outer

    def shared(self, value: Any, name: str = "") -> Any:
        """A value in which each tensor is computed once, however often it is used."""
        if isinstance(value, tuple) and values.has_tensor(value):
            return type(value)(self.shared(item) for item in value)
        if not values.is_tensor(value):
            return value
        if isinstance(value, plan.Ref) and not (name and value.label.source):
            return value
        return plan.Ref(value.span, plan.label_for(value, name, self._for_span))

    def given_as(self, value: Any, name: tree.Word, scope: Scope) -> Any:
        """What a parameter or a `for` variable stands for.

        A chain that starts from a label and is mentioned once is built where it is mentioned.
        """
        if scope.namespace.names.uses[name] > 1:
            return self.shared(value)
        return self.computed_here(value)

    def computed_here(self, value: Any) -> Any:
        """Like `shared`, but a chain that starts from a label stays as it is."""
        if isinstance(value, tuple) and values.has_tensor(value):
            return type(value)(map(self.computed_here, value))
        return self.shared(value) if equations.is_equation(value) else value

    def read(self, deferred: Deferred) -> dict[str, Any]:
        """The values of a `where` entry's names."""
        if deferred.values is None:
            entry, labels = deferred.entry, deferred.home.labels
            for name in deferred.home.namespace.names.deferred.get(entry, ()):
                labels.unread.pop(name, None)
            outer = labels.count, labels.upstream, self._for_span
            labels.upstream, self._for_span = plan.Upstream(None, labels.upstream), None
            try:
                value = self.value(entry.value, deferred.visible)
                deferred.values = {
                    name.text: self.local(
                        name, self.shared(item, name.text), deferred.home
                    )
                    for name, item in unpacked(
                        entry.target, value, "this value", entry.value.span
                    )
                }
            finally:
                labels.count, labels.upstream, self._for_span = outer
        return deferred.values

    def result(self, defined: Defined, scope: Scope) -> Any:
        """The value of a definition's body: for a net or block, its plan."""
        node, usage = defined.node, scope.namespace.names
        if node.keyword != "let":
            scope.input = plan.Label("x", node.name.span, is_input=True)
        for name, parameter in defined.parameters.items():
            if isinstance(scope.names[name], tuple | plan.Part):
                scope.names[name] = self.given_as(
                    scope.names[name], parameter.name, scope
                )
        entries = []
        for entry in node.where:
            if not isinstance(entry, tree.LocalName):
                entries.append(self.as_part(self.value(entry, scope), entry.span))
            elif entry in usage.deferred:
                deferred = Deferred(entry, scope.nested(), scope)
                scope.names |= {name.text: deferred for name in entry.names()}
                scope.labels.unread |= dict.fromkeys(usage.deferred[entry], deferred)
            else:
                scope.names |= self.read(Deferred(entry, scope, scope))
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


def unpacked(
    target: tree.Target, value: Any, what: str, span: Span
) -> Iterator[tuple[tree.Word, Any]]:
    """Each name of a target with its part of a value."""
    if isinstance(target, tree.Word):
        if target.text != "_":
            yield target, value
        return
    if not values.is_list(value) or len(value) != len(target):
        found = f"a list of {len(value)}" if values.is_list(value) else None
        if found and values.has_tensor(value):
            raise Fault(
                "type", f"{what} must be a list of {len(target)}, not {found}", span
            )
        raise values.wrong_type(what, f"a list of {len(target)}", value, span)
    for inner, item in zip(target, value):
        yield from unpacked(inner, item, what, span)
