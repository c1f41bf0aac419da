"""The source of `archdsl.helpers`, read as text so that torch is not imported."""

import ast
import re
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "helpers"
_FREE_NAME = re.compile(r"(?<![\w.\"'])[A-Za-z_]\w*")


@cache
def _definitions() -> dict[str, tuple[str, frozenset[str]]]:
    """The text of each helper and the names that it mentions, in an order that Python accepts."""
    found = {}
    for path in sorted(_FOLDER.glob("*.py")):
        text = path.read_text("utf-8")
        lines = text.splitlines()
        for node in ast.parse(text).body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Assign):
                name = (
                    ast.unparse(node.targets[0])
                    if isinstance(node, ast.Assign)
                    else node.name
                )
                source = "\n".join(lines[node.lineno - 1 : node.end_lineno])
                found[name] = (
                    source,
                    frozenset(
                        inner.id
                        for inner in ast.walk(node)
                        if isinstance(inner, ast.Name)
                    ),
                )
    return found


@cache
def names() -> frozenset[str]:
    return frozenset(_definitions())


def needed_by(code: str) -> dict[str, str]:
    """The text of every helper that the code uses, directly or through another."""
    definitions = _definitions()
    needed = list(names().intersection(_FREE_NAME.findall(code)))
    for name in needed:
        needed.extend(
            other
            for other in definitions[name][1]
            if other in definitions and other not in needed
        )
    return {name: source for name, (source, _) in definitions.items() if name in needed}
