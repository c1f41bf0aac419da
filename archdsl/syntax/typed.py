"""Read a spec as people type it: ASCII arrows, LaTeX, full-width punctuation.

Every replacement is as long as what it replaces, so offsets in the result are offsets
in the user's text.
"""

import re
from typing import Any

_CHARACTERS: dict[int, Any] = {
    # The full-width forms that a Chinese or Japanese keyboard gives.
    **{0xFF01 + offset: 0x21 + offset for offset in range(0x5E)},
    **str.maketrans("“”„‘’", '"""\'\''),
    **str.maketrans("⟶⇒⟹➔➜➝➞✕✖⨯−ˆ、【】", "→→→→→→→×××-^,[]"),
    **dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\ufe0f"), " "),
}

_WORDS = {
    **dict.fromkeys(["->", "-->", "=>", "–>", "—>"], "→"),
    **dict.fromkeys([r"\to", r"\rightarrow", r"\Rightarrow", r"\longrightarrow"], "→"),
    r"\times": "×",
    "**": "^",
    **dict.fromkeys(["$", r"\left", r"\right", r"\,", r"\;", "\\ ", r"\\"], ""),
    **dict.fromkeys([r"\text", r"\mathrm", r"\operatorname"], ""),
}

_LETTERS = r"[^\W\d]\w*"
_PIECES = re.compile(
    "|".join(
        [
            r"""(?P<string>"[^"\r\n]*"|'[^'\r\n]*')""",
            r"(?P<comment>#[^\r\n]*)",
            r"(?P<word>-->|[-=–—]>|\*\*|\$|\\[A-Za-z]+|\\[,; \\])",
            # Equation editors brace the piece that an exponent sits on: CN{N}^3, {)}^2.
            rf"(?P<braced>(?:(?<!\w){_LETTERS})?\{{{_LETTERS}\}}\w*|\{{[()\[\]]\}})",
            r"(?P<brace>[{}])",
        ]
    )
)


def normalise(text: str) -> str:
    """The text with one spelling of each symbol, and spaces for its comments."""
    return _PIECES.sub(_replacement, text.translate(_CHARACTERS))


def comments(text: str) -> list[tuple[int, int]]:
    """Where each comment starts and ends."""
    return [
        match.span()
        for match in _PIECES.finditer(text.translate(_CHARACTERS))
        if match.lastgroup == "comment"
    ]


def _replacement(match: re.Match[str]) -> str:
    typed = match.group()
    match match.lastgroup:
        case "comment":
            clean = ""
        case "word":
            clean = _WORDS.get(typed, typed)
        case "braced":
            clean = typed.replace("{", "").replace("}", "")
        case "brace":
            clean = "(" if typed == "{" else ")"
        case _:
            clean = typed
    return clean.ljust(len(typed))
