"""Draw a product or a rearrangement, with what it means for one sample in NumPy."""

from math import prod

import numpy as np
import torch

from support.random_operations import broadcasting, floats
from support.random_terms import require


def transposed(d, x):
    return d.term(f"{x}.T", [x], lambda t: np.swapaxes(t, -1, -2))


def matmul(d, x):
    leading = d.pick((), broadcasting(d, x.shape[:-2]))
    if d.chance(0.5):
        inner = d.nearly(x.shape[-1] if x.rank else 1)
        terms = [x, d.tensor(d.pick((inner,), *[(*leading, inner, d.size())] * 2))]
    else:
        inner = d.nearly(x.shape[-2:][0] if x.rank else 1)
        terms = [d.tensor(d.pick((inner,), *[(*leading, d.size(), inner)] * 2)), x]
    return d.term("({} @ {})".format(*terms), terms, lambda a, b: floats(a) @ floats(b))


_WORDS = ["b", "t", "batch", "head", "lambda", "é", "h2", "x", "self", "in", "B", "T"]


def einsum(d, x):
    words = d.random.sample(_WORDS, 9)
    sizes = dict(zip(words, x.shape + d.sizes(3)))
    sides, terms = [words[: x.rank + d.chance(0.03)]], [x]
    if x.rank > 1 and x.shape[-1] == x.shape[-2] and d.chance(0.3):
        sides[0][-1] = sides[0][-2]
    hidden = d.random.randint(0, x.rank) if d.chance(0.25) else None
    if hidden is not None:
        sides[0][:hidden] = ["..."]
    for _ in range(d.pick(0, 1, 1, 1, 2)):
        names = d.random.sample(list(sizes)[hidden:], d.pick(0, 1, 2, 2, 3))
        shape = tuple(d.nearly(sizes[name]) for name in names)
        if hidden is not None and d.chance(0.5):
            names, shape = ["...", *names], broadcasting(d, x.shape[:hidden]) + shape
        sides.append(names)
        terms.append(d.tensor(shape))
    named = list(dict.fromkeys(name for names in sides for name in names))
    output = d.random.sample(named, d.random.randint(0, len(named)))
    output += [d.pick(*words)] * d.chance(0.03)

    def pattern(spell, space):
        left = ",".join(space.join(map(spell, names)) for names in sides)
        return f"{left}->{space.join(map(spell, output))}"

    letters = dict(zip(words, "abcdefghi")) | {"...": "..."}

    def rule(*values):
        tensors = (torch.tensor(floats(each).copy()) for each in values)
        return torch.einsum(pattern(letters.get, ""), *tensors).numpy()

    text = f'einsum("{pattern(str, " ")}", {", ".join(map(str, terms))})'
    return d.term(text, terms, rule)


def rearrange(d, x):
    words = iter(d.random.sample(_WORDS[:9], 9) + [f"a{n}" for n in range(12)])
    before, given = [], {}
    for size in x.shape + (2,) * d.chance(0.03):
        group = [] if size == 1 and d.chance(0.4) else [next(words)]
        if group and d.chance(0.35):
            factor = d.nearly(d.pick(*(n for n in range(1, size + 1) if size % n == 0)))
            given[name := next(words)] = factor
            group.insert(d.pick(0, 1), name)
        before.append(group)
    old = [name for group in before for name in group]
    new = d.random.sample(old, len(old))[d.chance(0.03) :]
    if d.chance(0.25):
        given[name := next(words)] = d.size()
        new.insert(d.random.randint(0, len(new)), name)
    after = []
    for name in new:
        if after and d.chance(0.35):
            after[-1].append(name)
        else:
            after += [[]] * d.chance(0.1) + [[name]]

    def rule(t):
        require(t.ndim == len(before) and set(old) <= set(new))
        sizes = dict(given)
        for group, size in zip(before, t.shape):
            rest = size // prod(given.get(name, 1) for name in group)
            sizes |= {name: rest for name in group if name not in given}
            require(prod(sizes[name] for name in group) == size)
        names = old + [name for name in new if name not in old]
        t = t.reshape([sizes[name] if name in old else 1 for name in names])
        t = np.broadcast_to(t, [sizes[name] for name in names])
        t = t.transpose([names.index(name) for name in new])
        return t.reshape([prod(sizes[name] for name in group) for group in after])

    has_dots = before and len(before) == x.rank and d.chance(0.25)
    dots = d.pick(*before) if has_dots else []

    def spelled(groups):
        shown = [["..." if [n] == dots and n in new else n for n in g] for g in groups]
        return " ".join(
            group[0] if len(group) == 1 else f"({' '.join(group)})" for group in shown
        )

    sizes = "".join(f", {name}={d.written(size)}" for name, size in given.items())
    text = f'({x} → Rearrange("{spelled(before)} → {spelled(after)}"{sizes}))'
    return d.term(text, [x], rule)
