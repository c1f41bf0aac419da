"""Damage real specs at random, to look for a text that the compiler does not survive."""

import json
import re
from pathlib import Path

from archdsl.advice.review import review
from archdsl.analysis.locate import Target
from archdsl.analysis.memory import Load
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.table import table
from archdsl.diagnostics import Source
from archdsl.diagnostics.codes import all_codes
from archdsl.evaluate.functions import BUILT_INS
from archdsl.layers import registry
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.lower import generate
from archdsl.resources import SPECS
from support.random_equations import RandomEquation
from support.random_nets import RandomNet

FILES = [*SPECS.glob("*.arch"), *Path(__file__).parents[1].glob("cases/*/*.arch")]
SEEDS = [re.sub("#.*", "", path.read_text("utf-8")) for path in sorted(FILES)]
SEEDS += [text for code in all_codes().values() for text in (code.wrong, code.right)]
NAMES = sorted(
    [
        *registry.NAMES,
        *BUILT_INS,
        *FUNCTIONS,
        "cin",
        "x",
        "a.b",
        "like",
        "mask",
        "tie",
        "init",
        "when",
        "axis",
        "keep",
        "weight",
        "bias",
    ]
)
VALUES = [
    "0",
    "1",
    "-1",
    "2",
    "3",
    "0.5",
    "1e-320",
    "1e18",
    "2^62",
    "[]",
    "[1]",
    "[[1, 2]]",
    '"a"',
    "[1, 2, 3]",
    "2×2",
    "none",
    "true",
    "x.shape",
    "x.shape[0]",
    "[x, x]",
    "(x > 0)",
    "arange(3)",
    "Param([2], 0)",
]
SYMBOLS = [
    *"→()[],:=^*×+-/%.{}²\"'\n",
    " if ",
    " else ",
    " for i in ",
    " where ",
    " not ",
    "==",
    "net N = ",
    "block ",
    "let ",
    *(
        "@",
        "<",
        " and ",
        " or ",
        "...",
        "::",
        ".T",
        ".shape",
        "[none]",
        "[0]",
        "[:, 1:]",
    ),
]
PATTERN_PIECES = [
    *"()(),,  →'\\\n\r\t\0{}_…#²٣",
    *("...", "->", "()", " 1 ", " 0 ", " 2 ", "9" * 30, "{0}", " a ", " t ", " ﬁ "),
    *(" class ", " None ", " self ", " pattern ", " sizes ", " torch ", " cls "),
]


def _with_damaged_pattern(random, text):
    patterns = list(re.finditer('"[^"\n]*(?:→|->)[^"\n]*"', text))
    if not patterns:
        return text
    start, end = random.choice(patterns).span()
    pieces = re.findall(r"\w+|.", text[start + 1 : end - 1])
    piece, at = random.choice(PATTERN_PIECES), random.randrange(len(pieces))
    if pieces[at].isalnum() and random.random() < 0.5:
        # An axis gets another name throughout, so the pattern may stay valid.
        rest = re.sub(rf"\b{pieces[at]}\b", lambda _: piece, text[start:])
        return text[:start] + rest
    pieces[at : at + random.randrange(2)] = [piece]
    return text[: start + 1] + "".join(pieces) + text[end - 1 :]


def mutated(random):
    kind = random.random()
    if kind < 0.35:
        text = RandomEquation(random).spec()
    else:
        text = RandomNet(random).text() if kind < 0.5 else random.choice(SEEDS)
    if (
        random.random() < 0.5
        and (damaged := _with_damaged_pattern(random, text)) != text
    ):
        return damaged
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        at = random.randrange(len(tokens))
        words = [
            position for position, token in enumerate(tokens) if token[:1].isalnum()
        ]
        match random.randrange(8):
            case 0:
                tokens[at] = ""
            case 1:
                tokens.insert(at, random.choice(SYMBOLS))
            case 2:
                start = random.randrange(len(tokens))
                tokens[at:at] = tokens[start : start + random.randrange(12)]
            case 3 | 4:
                tokens[random.choice(words)] = random.choice(NAMES)
            case 5:
                tokens[random.choice(words)] = tokens[random.choice(words)]
            case _:
                tokens[random.choice(words)] = random.choice(VALUES)
    return "".join(tokens)


def survives(text):
    """Whether a text gives errors that can be shown, or else a table and source that compiles."""
    checked = review(Target(Source("fuzz.arch", text)), Overrides())
    json.dumps([each.to_json() for each in checked.diagnostics])
    for report in checked.reports[:2]:
        json.dumps(report.to_json(batch=2))
        if report.ok:
            table(report, verbose=True, load=Load(2))
            table(report)
            compile(generate(report).source, "net.py", "exec")
    return all(str(each) for each in checked.diagnostics)
