"""The terms of a random equation: each has its text in a spec, and a NumPy rule for one sample."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np

MAP, TOKENS, PLAIN = "map", "tokens", "plain"
SIZES = (1, 2, 2, 3, 3, 4, 4, 6)
_LARGEST = 200
_MOST_VALUES = 3_000


class Invalid(Exception):
    """The equation has no meaning, so the checker must refuse it."""


class Unsteady(Exception):
    """Rounding could decide the result, or it is too large to compare."""


def require(condition):
    if not condition:
        raise Invalid


@dataclass(eq=False)
class Term:
    text: str
    operands: tuple = ()
    rule: object = None
    """None for an input."""
    layout: str = PLAIN
    is_exact: bool = True
    """Whether float32 gives the very same values, so that they may be compared or rounded."""
    first: object = None
    """Its value for the sample that the equation is drawn with."""
    entry: str = ""
    """What it needs in a `where`."""
    block: str = ""
    weights: dict = field(default_factory=dict)

    @property
    def shape(self):
        return self.first.shape

    @property
    def rank(self):
        return self.first.ndim

    @property
    def kind(self):
        return self.first.dtype.kind

    @property
    def is_map(self):
        return self.layout == MAP and self.rank > 1

    @property
    def feature_axis(self):
        return 0 if self.is_map else -1

    def __str__(self):
        return self.text

    def parts(self, found=None, given=()):
        """This term and all that it is made of, each after its operands."""
        found = {} if found is None else found
        if self not in found:
            for operand in () if self in given else self.operands:
                operand.parts(found, given)
            found[self] = None
        return list(found)

    def value(self, sample):
        """`sample` has a value for each input, and keeps those of other terms."""
        if self not in sample:
            sample[self] = self.apply([each.value(sample) for each in self.operands])
        return sample[self]

    def apply(self, values):
        try:
            with np.errstate(all="ignore"):
                y = np.asarray(self.rule(*values))
        except (ValueError, IndexError, RuntimeError) as error:
            raise Invalid from error
        require(y.size)
        if y.size > _MOST_VALUES or y.ndim > 6 or not np.abs(y).max() <= _LARGEST:
            raise Unsteady
        if y.dtype.kind == "f" and self.is_exact and (y * 256 % 1).any():
            raise Unsteady
        return y


class Draft:
    """The names, numbers and inputs of one spec."""

    def __init__(self, random):
        self.random = random
        self.arrays = np.random.default_rng(random.getrandbits(32))
        self.numbers = count(1)
        self.parameters = {}
        self.pool = []
        self.refused = None
        """The last term that had no meaning."""

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def size(self):
        return self.random.choice(SIZES)

    def sizes(self, rank):
        return tuple(self.size() for _ in range(rank))

    def nearly(self, size):
        return self.size() if self.chance(0.06) else size

    def axis(self, rank):
        if not rank or self.chance(0.05):
            return self.pick(rank, -rank - 1)
        return self.random.randrange(-rank, rank)

    def written(self, number):
        """A number, or a parameter of the net, which generated code cannot take for granted."""
        if self.chance(0.15):
            self.parameters[name := self.name("n")] = number
            return name
        return f"({number})" if number < 0 else str(number)

    def values(self, shape, kind="f"):
        if kind == "i":
            return self.arrays.integers(0, 4, shape)
        return np.asarray(self.arrays.integers(-8, 9, shape) / 4)

    def term(self, text, operands, rule, layout=PLAIN, exact=True, **more):
        exact = exact and all(each.is_exact for each in operands)
        term = Term(text, tuple(operands), rule, layout, exact, **more)
        try:
            term.first = term.apply([each.first for each in operands])
        except Invalid:
            self.refused = term
            raise
        if not term.entry and self.chance(0.25):
            term.text = self.name("t")
            term.entry = f"{term.text} = {text}"
        if term.rank < 2:
            term.layout = PLAIN
        self.pool.append(term)
        return term

    def input(self, shape, kind):
        layout = PLAIN if kind == "i" or len(shape) < 2 else self.pick(MAP, TOKENS)
        term = Term(self.name("in"), layout=layout, first=self.values(shape, kind))
        self.pool.append(term)
        return term

    def stored(self, shape):
        name, values = self.name("w"), self.values(shape)
        entry = f"{name} = {self.pick('Param', 'Param', 'Buffer')}({list(shape)}, 0)"
        return self.term(name, [], lambda: values, entry=entry, weights={name: values})

    def constant(self, shape, kind):
        if len(shape) == 1 and self.chance(0.7):
            start = self.pick(0, 0, 1, -2)
            stop = self.written(start + shape[0])
            text = f"arange({start}, {stop})" if start else f"arange({stop})"
            return self.term(text, [], lambda: np.arange(start, start + shape[0]))
        values = self.values(shape, kind)
        return self.term(f"({values.tolist()} * arange(1, 2))", [], lambda: values)

    def text(self, result, inputs, shapes):
        """A net whose output `y` is `result`."""
        parts = result.parts()
        declared = ", ".join(f"{x}={_declared(x, shapes[x])}" for x in inputs)
        unused = "".join(f", also_{x}={x}" for x in inputs if x not in parts)
        head = ", ".join(f"{name} = {n}" for name, n in self.parameters.items())
        return (
            "".join(each.block for each in parts)
            + f"net N({head}) = Inputs({declared})\n"
            + f"  → Outputs(y={result}{unused}){where(parts)}\n"
        )


def where(parts):
    entries = ",\n    ".join(each.entry for each in parts if each.entry)
    return entries and f"\n  where {entries}"


def _declared(x, shape):
    sizes = ", ".join(map(str, shape))
    if x.kind == "i":
        return f"Ids({sizes})"
    return f"Seq({sizes})" if x.layout == TOKENS else f"[{sizes}]"
