"""The one style. Spacing, symbols and indentation are fixed; the author's line breaks are kept."""

import re
import unicodedata
from dataclasses import dataclass, field

from archdsl.diagnostics import Source
from archdsl.diagnostics.render import width
from archdsl.syntax import parser, typed

WIDTH = 100
_OPENS_STATEMENT = ("NET", "BLOCK", "LET", "_DEFAULT", "_FROM")
_ENDS_OPERAND = ("NAME", "NUMBER", "STRING", "QUANTITY", "RPAR", "RSQB", "SUPERSCRIPT")
# Within one pair of brackets, a line breaks before what binds least tightly. A comma has rank 0.
_BREAK_RANKS = {
    **dict.fromkeys(["_ARROW", "_FOR"], 1),
    **dict.fromkeys(["_IF", "_ELSE"], 2),
    **dict.fromkeys(["AND", "OR", "COMPARE"], 3),
    **dict.fromkeys(["PLUS", "MINUS"], 4),
    **dict.fromkeys(["STAR", "DIVIDE", "AT"], 5),
}
_OPENERS, _CLOSERS = ("LPAR", "LSQB"), ("RPAR", "RSQB")


@dataclass
class _Token:
    kind: str
    text: str
    breaks: int
    """The line breaks before it: 0, 1, or 2 for an empty line."""
    spaced: bool = True
    depth: int = 0
    in_index: bool = False


@dataclass
class _Line:
    tokens: list[_Token] = field(default_factory=list)
    comment: str = ""


def formatted(source: Source, ascii: bool = False) -> str:
    """The text in the standard layout.

    Windows line ends are kept. Raises `Fault` if the text does not parse.
    """
    tokens = _tokens(source, ascii)
    _space(tokens, ascii)
    _move_breaks(tokens)
    text = "\n".join(_Layout().lines(tokens)).strip("\n")
    line_end = "\r\n" if "\r\n" in source.text else "\n"
    return f"{text}\n".replace("\n", line_end) if text else ""


def _tokens(source: Source, ascii: bool) -> list[_Token]:
    spellings = {
        "_ARROW": "->" if ascii else "→",
        "TIMES": "x" if ascii else "×",
        "ELLIPSIS": "...",
    }
    found = [
        (token.start_pos or 0, token.end_pos or 0, token.type, token.value)
        for token in parser.tokens(source)
    ]
    found += [
        (start, end, "COMMENT", "#" + source.text[start + 1 : end].rstrip())
        for start, end in typed.comments(source.text)
    ]
    tokens: list[_Token] = []
    position = 0
    for start, end, kind, text in sorted(found):
        breaks = min(len(re.findall(r"\r\n|\r|\n", source.text[position:start])), 2)
        text = (
            "^" + unicodedata.normalize("NFKC", text)
            if kind == "SUPERSCRIPT"
            else spellings.get(kind, text)
        )
        tokens.append(_Token(kind, text, breaks if tokens else 1))
        position = end
    return tokens


def _space(tokens: list[_Token], ascii: bool) -> None:
    code = [token for token in tokens if token.kind != "COMMENT"]
    brackets: list[str] = []
    is_prefix = in_expect = False
    for position, token in enumerate(code):
        earlier, before = (
            code[position - back].kind if position >= back else "" for back in (2, 1)
        )
        kinds, inside = (before, token.kind), brackets[-1] if brackets else ""
        in_expect = token.kind == "EXPECT" or (
            in_expect and token.kind not in (*_OPENS_STATEMENT, "WHERE")
        )
        applies = (
            token.kind in _OPENERS
            and before in _ENDS_OPERAND
            and earlier != "_IMPORT"
            and not (earlier == "COMMA" and _is_import(code, position))
        )
        times = position - (before == "TIMES")
        token.spaced = not (
            applies
            or is_prefix
            or before in _OPENERS
            or token.kind in (*_CLOSERS, "COMMA", "SUPERSCRIPT")
            or (token.kind == "COLON" and before != "COMMA")
            or "CARET" in kinds
            or "DOT" in kinds
            or ("EQUAL" in kinds and inside == "call")
            or (before == "COLON" and inside == "index")
            or (in_expect and "_ARROW" in kinds)
            or (
                "TIMES" in kinds
                and _joins_sizes(code[times - 1], code[times + 1], ascii)
            )
        )
        is_prefix = token.kind in ("MINUS", "STAR") and before not in _ENDS_OPERAND
        if token.kind in _CLOSERS:
            brackets.pop()
        token.depth, token.in_index = len(brackets), inside == "index"
        if token.kind in _OPENERS:
            declares = earlier in _OPENS_STATEMENT[:3] and not brackets
            brackets.append(
                "parameters"
                if declares
                else "index"
                if applies and token.kind == "LSQB"
                else "call"
            )


def _is_import(code: list[_Token], position: int) -> bool:
    """Whether the names before this place are those of an import, which a bare chain may follow."""
    return (
        next(
            (
                token.kind
                for token in reversed(code[:position])
                if token.kind not in ("NAME", "COMMA")
            ),
            "",
        )
        == "_IMPORT"
    )


def _joins_sizes(left: _Token, right: _Token, ascii: bool) -> bool:
    def is_size(token: _Token) -> bool:
        return token.text.isdigit() or (
            not ascii and token.kind == "NAME" and not token.text[0].isupper()
        )

    return is_size(left) and is_size(right)


def _move_breaks(tokens: list[_Token]) -> None:
    """An arrow starts its line, and `×` ends its line, as `x` must."""
    for position in range(1, len(tokens)):
        token = tokens[position]
        if token.kind in _OPENS_STATEMENT and not token.breaks:
            token.breaks = 1
        if token.kind == "TIMES" and token.breaks:
            last = max(at for at in range(position) if tokens[at].kind != "COMMENT")
            following = tokens[position + 1]
            following.breaks, token.breaks = max(following.breaks, 1), 0
            tokens.insert(last + 1, tokens.pop(position))
    for arrow, following in zip(tokens, tokens[1:]):  # noqa: RUF007
        if arrow.kind == "_ARROW" and following.breaks and following.kind != "COMMENT":
            arrow.breaks, following.breaks = max(arrow.breaks, following.breaks), 0


class _Layout:
    def __init__(self) -> None:
        self._columns: list[int] = []
        """Where a new line starts within each open bracket."""
        self._base = 0
        self._in_where = False
        self._value_column = 0
        """Where the value of the current `where` entry starts; 0 if it has none."""

    def lines(self, tokens: list[_Token]) -> list[str]:
        pending: list[_Line] = []
        for token in tokens:
            if token.breaks:
                pending.append(_Line())
            if token.kind == "COMMENT" and pending[-1].tokens:
                pending[-1].comment = token.text
            else:
                pending[-1].tokens.append(token)
        pending.reverse()

        result: list[str] = []
        while pending:
            line = pending.pop()
            first = line.tokens[0]
            result += [""] * (first.breaks - 1)
            if first.kind == "COMMENT":
                below = next(
                    (
                        each.tokens[0]
                        for each in reversed(pending)
                        if each.tokens[0].kind != "COMMENT"
                    ),
                    None,
                )
                result.append(" " * (self._indent(below) if below else 0) + first.text)
                continue
            indent = self._indent(first)
            # A comment at the end may silence a warning on its line, so that line stays whole.
            if not line.comment and (cut := _cut(line.tokens, indent, self._in_where)):
                line.tokens[cut].breaks = 1
                pending.append(_Line(line.tokens[cut:]))
                del line.tokens[cut:]
            result.append(
                self._text(line.tokens, indent)
                + (f"  {line.comment}" if line.comment else "")
            )
        return result

    def _indent(self, first: _Token) -> int:
        if self._columns:
            return self._columns[-1]
        if first.kind in _OPENS_STATEMENT:
            return 0
        if not self._in_where or first.kind in ("WHERE", "EXPECT"):
            return self._base
        return self._value_column or self._base + len("where ")

    def _text(self, tokens: list[_Token], indent: int) -> str:
        text = " " * indent
        for token in tokens:
            text += " " * (token.spaced and token is not tokens[0]) + token.text
            if token.kind in _OPENERS:
                self._columns.append(
                    indent + 2 if token is tokens[-1] else min(width(text), WIDTH // 2)
                )
            elif token.kind in _CLOSERS:
                self._columns.pop()
            elif token.kind == "COMMA" and not token.depth:
                self._value_column = 0
            elif token.kind == "EQUAL" and not token.depth:
                is_aligned = token is not tokens[-1] and width(text) < WIDTH // 4
                hanging = self._base + len("where ") + 2
                self._value_column = width(text) + 1 if is_aligned else hanging
            elif token.kind in (*_OPENS_STATEMENT, "WHERE", "EXPECT"):
                self._in_where, self._value_column = token.kind == "WHERE", 0
                self._base = {
                    "WHERE": self._base,
                    "EXPECT": self._base,
                    "_FROM": 0,
                }.get(token.kind, 2)
        return text


def _cut(tokens: list[_Token], indent: int, in_where: bool) -> int:
    """Where to break a long line: the last of the least nested places, or 0 if none."""
    column, places = indent, []
    for position, token in enumerate(tokens):
        if token.kind in (*_OPENS_STATEMENT, "WHERE"):
            in_where = token.kind == "WHERE"
        if position and column <= WIDTH:
            before = tokens[position - 1]
            starts_body = before.kind == "EQUAL" and not (token.depth or in_where)
            is_infix = before.kind in _ENDS_OPERAND and token.spaced
            if token.kind in ("WHERE", "EXPECT") or starts_body:
                places.append(((-1, 0), position))
            elif token.kind in _BREAK_RANKS and is_infix:
                places.append(((token.depth, _BREAK_RANKS[token.kind]), position))
            elif before.kind == "COMMA" and token.kind not in _CLOSERS:
                # An index reads as one word, so it is the last to be broken.
                places.append(((token.depth + WIDTH * token.in_index, 0), position))
        column += width(token.text) + (token.spaced and position > 0)
        if column > WIDTH:
            least = min((nesting for nesting, _ in places), default=None)
            return max((at for nesting, at in places if nesting == least), default=0)
    return 0
