"""Parse a spec with Lark."""

import re
import sys
import threading
from contextlib import suppress
from functools import cache, partial
from io import BytesIO
from pathlib import Path

import lark
from lark import Lark, Token, UnexpectedInput

from archdsl import limits
from archdsl.cache import sealed
from archdsl.diagnostics import Source, Span
from archdsl.syntax import tree
from archdsl.syntax.builder import TreeBuilder
from archdsl.syntax.typed import normalise

_GRAMMAR = Path(__file__).with_name("grammar.lark")
_TOKEN = re.compile(r"\w+|\S")
# Lark binds its transformer once, and ours holds the source being parsed.
_ONE_AT_A_TIME = threading.Lock()


def parse(source: Source) -> tree.File:
    """The tree of a spec. Raises `Fault` at the first syntax error."""
    if len(source.text) > limits.FILE_BYTES:
        raise limits.exceeded(
            "the spec has too many characters", limits.FILE_BYTES, Span(source, 0, 1)
        )
    text = normalise(source.text)
    # Counting is far quicker than parsing, so a refusal need not wait for that.
    if len(text) > limits.TOKENS and len(_TOKEN.findall(text)) > limits.TOKENS:
        raise limits.exceeded(
            "the spec has too many words and symbols", limits.TOKENS, Span(source, 0, 1)
        )
    with _ONE_AT_A_TIME:
        try:
            file = _reading(source, text).parse(text)
        except UnexpectedInput as error:
            from archdsl.syntax.errors import explain

            raise explain(error, source, text) from None
    assert isinstance(file, tree.File)
    return file


def tokens(source: Source) -> list[Token]:
    """The tokens of a spec as the parser reads them. Raises `Fault` like `parse`."""
    parse(source)
    with _ONE_AT_A_TIME:
        text = normalise(source.text)
        return _reading(source, text).parse_interactive(text).exhaust_lexer()


def _reading(source: Source, text: str) -> Lark:
    parser = _parser()
    builder = parser.options.transformer
    assert isinstance(builder, TreeBuilder)
    builder.source, builder.text = source, text
    return parser


@cache
def _parser() -> Lark:
    grammar = _GRAMMAR.read_text("utf-8")
    build = cache(partial(Lark, grammar, parser="lalr", transformer=TreeBuilder()))
    versions = grammar, lark.__version__, sys.implementation.cache_tag
    # Lark's own `cache` option would take a folder that has been moved for a stale one.
    with suppress(OSError), sealed("parser", *versions) as folder:
        if folder and (tables := folder / "tables.pickle").exists():
            return Lark.load(BytesIO(tables.read_bytes()))
        if folder:
            with tables.open("wb") as file:
                build().save(file)
    return build()
