"""Damage real specs at random, to look for a text that the compiler does not survive."""

import json
import re
from pathlib import Path

from archdsl.advice.review import review
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.table import table
from archdsl.diagnostics import Source
from archdsl.diagnostics.codes import all_codes
from archdsl.evaluate.functions import BUILT_INS
from archdsl.layers import registry
from archdsl.lower import generate
from archdsl.resources import SPECS
from support.random_nets import RandomNet

FILES = [*SPECS.glob("*.arch"), *Path(__file__).parents[1].glob("cases/*/*.arch")]
SEEDS = [re.sub("#.*", "", path.read_text("utf-8")) for path in sorted(FILES)]
SEEDS += [text for code in all_codes().values() for text in (code.wrong, code.right)]
NAMES = sorted(
    [
        *registry.NAMES,
        *BUILT_INS,
        "cin",
        "x",
        "a.b",
        "like",
        "mask",
        "tie",
        "init",
        "when",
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
]


def mutated(random):
    text = RandomNet(random).text() if random.random() < 0.2 else random.choice(SEEDS)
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
            table(report, verbose=True, batch=2)
            table(report)
            compile(generate(report).source, "net.py", "exec")
    return all(str(each) for each in checked.diagnostics)
