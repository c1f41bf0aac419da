"""Find the arrows that a spec lacks. The parser stops at the first; its fix adds them all."""

import re
from collections.abc import Iterator

from archdsl.diagnostics import Edit, Fault, Fix, Span

_PIECE = re.compile(r""""[^"\n]*"|'[^'\n]*'|\w+|\S""")
_BEFORE_A_CHAIN = ("net", "block", "let")
_BEFORE_A_LIST = ("where", "default", "expect", "import")
_JOINING_WORD = re.compile(r"if|else|for|in|or|and|not|from|[xX]([\d_].*)?")


def missing_arrow(before: Span, text: str) -> Fault:
    """The error for two layers with nothing between them. `text` is the normalised source."""
    gaps = [gap for gap in _gaps(text) if gap >= before.start]
    certain = before.start in gaps
    edits = tuple(
        Edit(Span(before.source, gap, gap), "→ ")
        for gap in (gaps if certain else [before.start])
    )
    return Fault(
        "missing-arrow",
        f"a `→` is missing before `{before.brief}`",
        before,
        help="join layers with → or ->",
        fixes=[Fix("add each missing →" if edits[1:] else "add the →", edits, certain)],
    )


def _gaps(text: str) -> Iterator[int]:
    """Where one item follows another, and only an arrow could stand between them.

    In brackets and in a `where`, a comma could. A shape may be the start of another net.
    """
    depth, in_chain, item_end = 0, True, None
    for match in _PIECE.finditer(text):
        piece = match.group()
        is_word = piece[-1].isalnum() or piece[-1] == "_"
        if depth == 0 and piece in _BEFORE_A_CHAIN + _BEFORE_A_LIST:
            in_chain, is_word = piece in _BEFORE_A_CHAIN, False
        is_word = is_word and not _JOINING_WORD.fullmatch(piece)
        if depth == 0 and in_chain and item_end is not None:
            opens_line = piece == "(" and re.search(
                "[\r\n]", text[item_end : match.start()]
            )
            if opens_line or (is_word and piece[0].isalpha()):
                yield match.start()
        depth += (piece in ("(", "[")) - (piece in (")", "]"))
        item_end = match.end() if is_word or piece in (")", "]") else None
