"""What an editor asks about a spec, by offsets into its text."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from archdsl.advice.explanations import meaning
from archdsl.advice.review import review
from archdsl.analysis.checker import Checked, check_file
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.diagnostics import Diagnostic, Fault, Source, Span
from archdsl.diagnostics.words import abridged, listed
from archdsl.editor import shapes
from archdsl.evaluate.calls import argument_names
from archdsl.evaluate.files import Defined, Namespace, link
from archdsl.evaluate.functions import BUILT_INS
from archdsl.layers import Tensor, reference, registry
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.memo import Memos
from archdsl.symbols import known
from archdsl.syntax import tree
from archdsl.syntax.typed import normalise
from archdsl.wiring.circuit import Instance, all_instances

_KEYWORDS = (
    "net",
    "block",
    "let",
    "default",
    "from",
    "import",
    "where",
    "expect",
    "if",
    "else",
    "for",
    "in",
    "cin",
)


class Completion(NamedTuple):
    text: str
    kind: str
    detail: str = ""


class Marker(NamedTuple):
    """A diagnostic as an editor shows it."""

    span: Span
    message: str
    related: list[tuple[Span, str]]

    @classmethod
    def of(cls, diagnostic: Diagnostic, home: Source) -> "Marker":
        help = [f"help: {diagnostic.help}"] if diagnostic.help else []
        message = "\n".join([diagnostic.message, *diagnostic.notes, *help])
        if diagnostic.span.source == home:
            return cls(diagnostic.span, message, diagnostic.related)
        # A fault in an imported block is shown at the top of the file that uses it.
        related = [(diagnostic.span, diagnostic.message), *diagnostic.related]
        return cls(Span(home, 0, len(home.line(1))), message, related)


class Answers:
    """Completion and hover on layers need only the text, so they work while it does not parse."""

    def __init__(
        self,
        source: Source,
        memos: Memos,
        net: str | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        self.source, self._memos = source, memos
        self._request = Target(source, net), overrides or Overrides(), memos

    @cached_property
    def checked(self) -> Checked:
        return check_file(*self._request)

    @cached_property
    def reviewed(self) -> Checked:
        """The check with its fixes. They take many checks, so they are searched for only when asked."""
        return review(*self._request) if self.checked.errors else self.checked

    @cached_property
    def _namespace(self) -> Namespace | None:
        with suppress(Fault):
            return link(self.source, self._memos)
        return None

    @property
    def nets(self) -> list[Defined]:
        return self._namespace.nets if self._namespace else []

    @cached_property
    def _text(self) -> str:
        return normalise(self.source.text)

    @cached_property
    def _instances(self) -> list[Instance]:
        return all_instances(each.circuit for each in self.checked.reports)

    def shape_hints(self) -> Iterator[tuple[int, str]]:
        """The shape after each layer or equation: the first, if it has several."""
        ends: dict[int, dict[str, None]] = {}
        for instance in self._instances:
            for span, tensor in shapes.results(instance):
                if span.source == self.source and known(tensor):
                    ends.setdefault(span.end, {})[str(tensor)] = None
        for offset, found in ends.items():
            yield offset, next(iter(found)) + " …" * (len(found) > 1)

    def hints(self) -> Iterator[tuple[int, str]]:
        """The shapes, and each net's total."""
        yield from self.shape_hints()
        for report in self.checked.reports:
            if report.circuit and report.complete:
                node = report.circuit.defined.node
                yield (
                    node.span.start if node.bare else node.name.span.end,
                    f"{report.params:,} parameters",
                )

    def word_at(self, offset: int) -> Span | None:
        start = offset - len(
            re.split(r"\W", self._text[max(offset - 200, 0) : offset])[-1]
        )
        match = re.compile(r"[^\W\d][^\W²³]*").match(self._text, start)
        return Span(self.source, *match.span()) if match else None

    def hover(self, offset: int) -> str | None:
        """The Markdown to show for the word at this offset."""
        word = self.word_at(offset)
        texts = [self._shapes_at(offset, word), word and self._about(word)]
        return "\n\n".join(filter(None, texts)) or None

    def _shapes_at(self, offset: int, word: Span | None) -> str:
        """The shapes of a named tensor or of an operation's result, in each call of its definition."""
        here = Span(self.source, offset, offset)
        declared = word and self._local(word)
        tensors: list[Tensor] = []
        for instance in self._instances:
            if not instance.defined.node.span.holds(here):
                continue
            if declared:
                tensors += shapes.named(instance, declared)
            elif word and word.text == "x":
                tensors.append(instance.inputs[0].tensor)
            else:
                tensors += shapes.operations_at(instance, offset)
        found = list(dict.fromkeys(f"`{each}`" for each in tensors if known(each)))
        return f"Shape: {listed(abridged(found, 4), 'or')}" if found else ""

    def _about(self, word: Span) -> str | None:
        if member := self._member(word):
            node = member.node
            head = Span(
                node.span.source, node.span.start, node.body.span.start
            ).text.rpartition("=")[0]
            return f"```\n{' '.join(normalise(head).split()).replace('`', '')}\n```"
        if self._local(word) or not (found := meaning(word.text)):
            return None
        code = f"```\n{found.signature}\n```\n\n" if found.signature else ""
        return code + found.text

    def definition(self, offset: int) -> Span | None:
        namespace, word = self._namespace, self.word_at(offset)
        for statement, other in (
            zip(namespace.file.imports, namespace.imported) if namespace else ()
        ):
            if statement.module.span.start <= offset <= statement.module.span.end:
                return Span(other.file.source, 0, 0)
        if word is None:
            return None
        member = self._member(word)
        return member.node.name.span if member else self._local(word)

    def _member(self, word: Span) -> Defined | None:
        if not self._namespace or self._local(word):
            return None
        return self._namespace.named(word.text)

    def _local(self, word: Span) -> Span | None:
        """The parameter, local name, loop variable or label that a word stands for."""
        definitions = self._namespace.file.definitions if self._namespace else ()
        found: list[tree.Word] = []
        for definition in (each for each in definitions if each.span.holds(word)):
            found += [
                name
                for entry in definition.where
                if isinstance(entry, tree.LocalName)
                for name in entry.names()
            ]
            for node in definition.walk():
                if isinstance(node, tree.Parameter) or (
                    isinstance(node, tree.LabelExpr)
                    and (node.span.end <= word.start or node.name.span == word)
                ):
                    found.append(node.name)
                elif isinstance(node, tree.ComprehensionExpr) and node.span.holds(word):
                    found += [name for loop in node.loops for name in loop.names()]
        return next(
            (name.span for name in reversed(found) if name.text == word.text), None
        )

    def completions(self, offset: int) -> Iterator[Completion]:
        signatures = dict(
            re.findall(
                r"\b(?:net|block|let)\s+(\w+)\s*(\([^=]*?(?:=[^()]*?)*\)(?=\s*=))?",
                self._text,
            )
        )
        callee = _open_call(self._text[:offset])
        if callee in signatures:
            yield from (
                Completion(f"{name}=", "argument")
                for name in re.findall(r"[(,]\s*([^\W\d]\w*)", signatures[callee])
            )
        elif callee and (entry := _entry(callee)):
            names = argument_names(entry) + ["shortcut", "when"] * (entry.name == "Res")
            yield from (Completion(f"{name}=", "argument") for name in names)
        imported = re.findall(
            r"\w+", " ".join(re.findall(r"\bimport\s+(\w+(?:\s*,\s*\w+)*)", self._text))
        )
        yield from (
            Completion(name, "block", signatures.get(name, ""))
            for name in (*signatures, *imported)
        )
        local = _local_names(self._text, offset)
        yield from (Completion(name, "variable") for name in local)
        for layer in registry.all_layers():
            yield from (
                Completion(name, "layer", reference.signature(layer))
                for name in registry.names_of(layer)
            )
        for name, function in FUNCTIONS.items():
            yield Completion(name, "function", reference.signature(function))
        others = (name for name in (*BUILT_INS, *_KEYWORDS) if name not in FUNCTIONS)
        yield from (Completion(name, "keyword") for name in others)


def _entry(name: str) -> registry.Entry | None:
    return registry.Entry(FUNCTIONS[name]) if name in FUNCTIONS else registry.find(name)


def _local_names(text: str, offset: int) -> list[str]:
    """The labels and `where` names of the definition at an offset, and its input."""
    starts = [match.start() for match in re.finditer(r"\b(net|block|let)\s+\w", text)]
    start = max((at for at in starts if at <= offset), default=0)
    end = min((at for at in starts if at > offset), default=len(text))
    labels = re.findall(r"([^\W\d]\w*):\s", text[start:end])
    where = re.split(r"\bwhere\b", text[start:end], maxsplit=1)[1:]
    entries = re.sub(r"(?:^|(?<=,))\s*\(([\w\s,]+)\)\s*=", _each_named, "".join(where))
    # Without what is in brackets, the names of arguments are gone.
    while (flat := re.sub(r"\([^()]*\)|\[[^][]*\]", "", entries)) != entries:
        entries = flat
    names = re.findall(r"(\w+)\s*=(?!=)", entries.partition("(")[0])
    return list(dict.fromkeys([*names, *labels, "x"]))


def _each_named(names: re.Match[str]) -> str:
    return " ".join(f"{name}=" for name in re.findall(r"\w+", names[1]))


def _open_call(before: str) -> str | None:
    """The name before the innermost bracket that is still open."""
    names: list[str] = []
    for match in re.finditer(r"(\w*)[(\[]|[)\]]", before[-4000:]):
        if match[1] is not None:
            names.append(match[1])
        elif names:
            names.pop()
    return names[-1] if names else None
