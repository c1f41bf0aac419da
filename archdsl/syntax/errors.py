"""Say what is wrong with a text that does not parse, in the user's terms."""

import re
import unicodedata

from lark import UnexpectedInput, UnexpectedToken

from archdsl.diagnostics import Fault, Source, Span
from archdsl.diagnostics.words import listed
from archdsl.syntax.arrows import missing_arrow

_CLOSERS = {"(": ")", "[": "]"}
_PIECE = re.compile(r"\\?\w+|\S")
_WORDS_FOR = {
    "NUMBER": "a layer or a value",
    "NAME": "a name",
    "QUANTITY": "a number",
    "STRING": "a name in quotes",
    "_ARROW": "`→`",
    "EQUAL": "`=`",
    "COMMA": "`,`",
    "RPAR": "`)`",
    "RSQB": "`]`",
    "_IN": "`in`",
    "_IMPORT": "`import`",
}
_ADVICE = {
    **dict.fromkeys("–—>⇨↦", "join layers with → or ->"),
    **dict.fromkeys("\"'", "close the quotes on the same line"),
    **dict.fromkeys("|⊕", "layers side by side are Add(A, B) or Concat(A, B)"),
    **dict.fromkeys("&!~¬∧∨", "the logical operators are `and`, `or` and `not`"),
    **dict.fromkeys("·⋅∙⊙∘⊗", "value by value, write *; for a matrix product, @"),
    **dict.fromkeys("≤≥≠", "comparisons are written <=, >= and !="),
    "√": "write sqrt(…)",
    "⊤": "write t.T",
    ";": "separate arguments with commas, and layers with →",
    "/": "comments start with #",
    "…": "write the layers out, or repeat them with ^n",
    "\0": "this looks like UTF-16: save the file as UTF-8",
    **dict.fromkeys(
        ["net", "block", "let", "default"],
        "a file holds one bare chain or definitions: start the chain with `net Name =`",
    ),
    "from": "imports come first in a file",
}


def explain(error: UnexpectedInput, source: Source, text: str) -> Fault:
    """A parser's error in the language's own words.

    `text` is the normalised source, in which `error` occurred.
    """
    at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    start = len(text.rstrip()) if at_end else error.pos_in_stream or 0
    expected = getattr(error, "expected", None) or getattr(error, "allowed", None) or ()
    piece = None if at_end else _PIECE.match(text, start)
    span = Span(source, start, piece.end()) if piece else Span(source, start - 1, start)
    found = piece.group() if piece else ""

    if fault := _shorthand(source, text, start):
        return fault
    unclosed = _open_brackets(source, text[:start])
    if found in (")", "]") and not unclosed:
        return Fault("brackets", f"this `{span.text}` closes nothing", span)
    if unclosed and _ends_bracket(found, text[unclosed[-1].start]):
        opening = text[unclosed[-1].start]
        return Fault(
            "brackets",
            f"this `{unclosed[-1].text}` is never closed",
            unclosed[-1],
            related=[(span, f"expected `{_CLOSERS[opening]}` by here")],
        )
    if found not in _ADVICE and "_ARROW" in expected and re.match(r"[\w(\[]", found):
        if _follows_chain(text, start):
            message = "a chain that follows a definition needs a name"
            return Fault("syntax", message, span, help="start it with `net Name =`")
        if not unclosed:
            return missing_arrow(span, text)
        return Fault("syntax", f"a `,` or `→` is missing before `{span.brief}`", span)
    if found == "," and not unclosed:
        return Fault("syntax", "layers are joined by `→`, not by a comma", span)

    wanted = [words for token, words in _WORDS_FOR.items() if token in expected]
    if "NUMBER" in expected:
        wanted = wanted[:1]
    described = _describe(span) if piece else "the end of the text"
    message = f"expected {listed(wanted[:3], 'or')}, found {described}"
    help = _ADVICE.get(found) or (_ADVICE["/"] if found == "//" else None)
    return Fault(
        "syntax",
        message if wanted else f"{described} cannot stand here",
        span,
        help=help,
    )


def _describe(span: Span) -> str:
    text = span.text
    if len(text) == 1 and not text.isprintable():
        return f"the character U+{ord(text):04X} {unicodedata.name(text, '')}".rstrip()
    return f"`{span.brief}`"


def _ends_bracket(found: str, opening: str) -> bool:
    """Whether `found` can only come after the bracket has been closed."""
    if found in (")", "]"):
        return found != _CLOSERS[opening]
    return found in ("", "net", "block", "let", "default", "where", "expect")


def _open_brackets(source: Source, text: str) -> list[Span]:
    unclosed: list[Span] = []
    for match in re.finditer(r""""[^"\n]*"|'[^'\n]*'|[()\[\]]""", text):
        if match.group() in _CLOSERS:
            unclosed.append(Span(source, *match.span()))
        elif match.group() in (")", "]") and unclosed:
            unclosed.pop()
    return unclosed


def _follows_chain(text: str, start: int) -> bool:
    """Whether a new line starts with an input shape, as a second net would."""
    starts_line = not text[:start].rpartition("\n")[2].strip()
    is_input = re.compile(r"\d+ *[×x]").match(text, start)
    before = text[:start].split()
    return bool(
        starts_line and is_input and before and before[0] in ("let", "block", "default")
    )


def _shorthand(source: Source, text: str, start: int) -> Fault | None:
    """Notations from papers that run numbers and letters together: 128C3, 3xHxW."""
    digits = re.search(r"(?<![\w.])\d[\dx×]*$", text[max(start - 40, 0) : start])
    letters = re.compile(r"[^\W\d]\w*").match(text, start)
    if not (digits and letters):
        return None
    span = Span(source, start - len(digits.group()), letters.end())
    word = digits.group() + letters.group()
    if conv := re.fullmatch(r"(\d+)C(\d+)", word, re.IGNORECASE):
        help = f"write Conv({conv[1]}, {conv[2]}), or CNN({conv[1]}, {conv[2]}) with a ReLU"
    elif dense := re.fullmatch(r"(\d+)(FC|N)", word, re.IGNORECASE):
        help = f"write FC({dense[1]}), or Linear({dense[1]}) without a ReLU"
    elif letters.group()[0] in "xX":
        help = (
            "give each size as a number, as in 3×224×224; with parameters, write 3×H×W"
        )
    else:
        help = "put an operator between a number and a name, as in 2 * c, or 2 × Block"
    return Fault(
        "shorthand",
        f"`{span.brief}` is not a number, a shape or a layer",
        span,
        help=help,
    )
