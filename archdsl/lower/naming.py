"""Python names for variables, functions and classes. Every name from a spec passes through here."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Callable, Collection

from archdsl.diagnostics.words import numbered
from archdsl.lower import helpers

_IMPORTED = "torch nn F Tensor math partial Any TypeVar Callable Sequence"
_CALLED = "abs enumerate float getattr int len max min range reversed round sum super tuple zip TypeError"
_RESERVED = frozenset(
    [*keyword.kwlist, *f"{_IMPORTED} {_CALLED} self __debug__ l O I".split()]
)


def identifier(wanted: str, taken: Callable[[str], bool]) -> str:
    """A free name for a variable or a function, as near as may be to the wanted one."""
    base = wanted.lstrip("_") if wanted.lstrip("_").isidentifier() else "value"
    if base in _RESERVED or base in helpers.sources():
        base += "_"
    if base == "i":
        base = next((letter for letter in "ijk" if not taken(letter)), base)
    return numbered(base, taken)


def class_name(name: str, taken: Collection[str], suffix: str) -> str:
    """A free name in CapWords. `suffix` is added if the plain one is not free."""
    spelled = "".join(char if f"_{char}".isidentifier() else "_" for char in name)
    # An underscore stays between two digits and after a size: 0_5, 30B_A3B.
    words = re.split(r"(?<!\d[BM])(?:(?<!\d)_|_(?!\d))", spelled)
    base = "".join(word[:1].upper() + word[1:] for word in words)
    base = base if base.isidentifier() else f"Net{base}"
    base = unicodedata.normalize("NFKC", base)
    if base in taken or base in _RESERVED or hasattr(builtins, base):
        base += suffix
    return numbered(base, taken.__contains__)


def with_capitals(name: str, family: str) -> str:
    """A net's name as papers spell it: AlexNet, TextCNN, SmolLM2_135M, and VGG16 in the family VGG."""
    if name.islower():
        name = re.sub(r"(?<=[a-z])net(?![a-z])", "Net", name)
        abbreviation = r"(?<=\w{3})(bn|cnn|lm)|(?<=\d)(k|m|b|mf|gf)"
        abbreviation += r"|(?<=\db_)a(?=\d)"
        name = re.sub(f"({abbreviation})(?![a-z])", lambda each: each[0].upper(), name)
    if name.lower().startswith(family.lower()) and len(name) > len(family):
        name = family + name[len(family) :]
    return name
