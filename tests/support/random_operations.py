"""Draw one operator or function of equations, with what it means for one sample in NumPy."""

import operator
from math import erf

import numpy as np
import torch

from support.random_terms import PLAIN, Unsteady, require

_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": np.maximum,
    "min": np.minimum,
}
_TESTS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": np.logical_and,
    "or": np.logical_or,
}
_SMOOTH = {
    "exp": np.exp,
    "log": lambda t: np.log(away_from_zero(t)),
    "sqrt": lambda t: np.sqrt(away_from_zero(t)),
    "rsqrt": lambda t: away_from_zero(t) ** -0.5,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(erf),
    "tanh": np.tanh,
    "sigmoid": lambda t: 1 / (1 + np.exp(-t)),
    "relu": lambda t: t.clip(0),
}
_STEPPED = {
    "-": np.negative,
    "abs": np.abs,
    "not ": np.logical_not,
    "int": lambda t: t.astype(int),
    "floor": lambda t: np.floor(t).astype(t.dtype),
    "round": np.round,
}
_REDUCTIONS = {
    "sum": np.sum,
    "max": np.max,
    "min": np.min,
    "mean": np.mean,
    "var": np.var,
    "norm": lambda t, **how: np.sqrt(np.sum(t * t, **how)),
    "logsumexp": lambda t, **how: np.log(np.sum(np.exp(t), **how)),
}


def number(t):
    """Booleans count as 0 and 1."""
    return np.asarray(t) * 1


def floats(t):
    return np.asarray(t, float)


def away_from_zero(t):
    if np.abs(t).min() < 0.1:
        raise Unsteady
    return t


def require_exact(*terms):
    if not all(each.is_exact for each in terms):
        raise Unsteady


def lined_up(terms, values):
    """The values, ready for NumPy to broadcast."""
    for vector in (v for v in values if v.ndim == 1 and v.size > 1):
        columns = (v for t, v in zip(terms, values) if not t.is_map)
        require(all(v.shape != (vector.size, 1) for v in columns))
    ones = (1,) * max((t.rank - 1 for t in terms if t.is_map), default=0)
    return [v.reshape(v.shape + ones) if v.ndim == 1 else v for v in values]


def shared_layout(terms):
    rank = max(each.rank for each in terms)
    layouts = {each.layout for each in terms if each.rank == rank} - {PLAIN}
    return layouts.pop() if len(layouts) == 1 else PLAIN


def broadcasting(d, shape):
    """A shape that is likely to broadcast with this one."""
    if shape and d.chance(0.2):
        return (d.pick(shape[0], shape[-1]),)
    shape = shape[d.pick(0, 0, 0, 1, 2, len(shape)) :]
    sizes = [1 if d.chance(0.2) else d.size() if n == 1 else d.nearly(n) for n in shape]
    return (d.size(),) * d.chance(0.1) + tuple(sizes)


def elementwise(d, template, sides, function, exact=True):
    """`sides` are terms and numbers."""
    terms = [each for each in sides if hasattr(each, "rule")]

    def rule(*values):
        given = iter(lined_up(terms, values))
        return function(*(next(given) if s in terms else s for s in sides))

    texts = [s if s in terms else d.written(s) for s in sides]
    return d.term(template.format(*texts), terms, rule, shared_layout(terms), exact)


def side(d, x):
    if d.chance(0.35):
        return d.pick(2, 3, -2, 1, 0.5, -1.5, 2.0)
    return d.tensor(broadcasting(d, x.shape))


def binary(d, x):
    symbol = d.pick(*_ARITHMETIC, *_ARITHMETIC, *_TESTS, "+", "*")
    other = side(d, x)
    sides = d.pick((x, other), (other, x))
    is_number = not hasattr(other, "rule")
    if symbol in ("and", "or") and is_number:
        flag = d.pick(True, False)
        require_exact(x)
        template = f"({{}} {symbol} {str(flag).lower()})"
        # A flag on the left that settles the matter gives that flag, as it does without tensors.
        if flag == (symbol == "and") and d.chance(0.5):
            template = f"({str(flag).lower()} {symbol} {{}})"
        return elementwise(d, template, [x], lambda t: _TESTS[symbol](t, flag))
    if symbol in (*_TESTS, "//", "%"):
        require_exact(x, x if is_number else other)

    def function(a, b):
        a, b = number(a), number(b)
        if symbol in ("/", "//", "%"):
            away_from_zero(b)
        if symbol == "^" and not (sides[1] is other and other in (1, 2, 3)):
            # Only a power that is written as a whole number keeps integers.
            a = away_from_zero(floats(a))
            if not is_number and a.min() < 0:
                require_exact(x, other)
        return (_ARITHMETIC | _TESTS)[symbol](a, b)

    template = f"({{}} {symbol} {{}})"
    if symbol in ("max", "min"):
        template = symbol + "({}, {})"
    return elementwise(d, template, sides, function, symbol not in ("/", "^"))


def choice(d, x):
    condition = d.tensor(broadcasting(d, x.shape), d.pick(*"bbbif"))
    sides = d.pick(
        (x, condition, side(d, x)),
        (side(d, x), condition, x),
        (side(d, x), x, side(d, x)),
    )
    require_exact(sides[1])

    def function(a, condition, b):
        return np.where(condition, a, b)

    return elementwise(d, "({} if {} else {})", sides, function)


def added(d, x):
    terms = [x, d.tensor(x.shape), d.tensor(x.shape)]
    if len({each.layout for each in terms}) > 1:
        raise Unsteady
    return elementwise(d, "sum([{}, {}, {}])", terms, lambda *t: sum(map(number, t)))


def unary(d, x):
    name = d.pick(*_SMOOTH, *_STEPPED, "clamp")
    if name == "clamp":
        low, high = d.pick((-1, 1), (0, 2.5), (-0.5, 1))
        return elementwise(d, "clamp({}, {}, {})", [x, low, high], _clamp)
    if name in _SMOOTH:
        x = d.as_values(x)
        return elementwise(
            d, name + "({})", [x], lambda t: _SMOOTH[name](floats(t)), False
        )
    if name not in ("-", "abs"):
        require_exact(x)
    return elementwise(d, f"({name}({{}}))", [x], lambda t: _STEPPED[name](number(t)))


def _clamp(t, low, high):
    return np.minimum(np.maximum(number(t), low), high)


def axes_of(d, x):
    """One axis or several, with their text."""
    if d.chance(0.6):
        return (axis := d.axis(x.rank)), str(axis)
    axes = [d.axis(x.rank) for _ in range(d.pick(1, 2, 2, 3))]
    return tuple(axes), str(axes)


def axis_of(d, x):
    """An axis, with the argument that gives it if it needs one."""
    if d.chance(0.3):
        return x.feature_axis, ""
    return (axis := d.axis(x.rank)), f", axis={axis}"


def reduction(d, x):
    name, keep = d.pick(*_REDUCTIONS, "argmax"), d.chance(0.4)
    axis, written = axes_of(d, x)
    is_whole = name in ("sum", "max", "min", "argmax")
    if name == "argmax":
        require_exact(x)

    def rule(t):
        axes = sorted(np.lib.array_utils.normalize_axis_tuple(axis, t.ndim))
        t = number(t) if is_whole else floats(t)
        if name != "argmax":
            return _REDUCTIONS[name](t, axis=axis, keepdims=keep)
        t = np.moveaxis(t, axes, range(len(axes)))
        places = t.reshape(-1, *t.shape[len(axes) :]).argmax(0)
        return np.expand_dims(places, axes) if keep else places

    text = f"{name}({x}, axis={written}{', keep=true' * keep})"
    return d.term(text, [x], rule, x.layout if keep else PLAIN, is_whole)


def along_axis(d, x):
    name = d.pick("cumsum", "flip", "roll", "softmax", "split", "topk")
    axis, named = axis_of(d, x)
    size = x.shape[axis] if -x.rank <= axis < x.rank else 2
    count, piece = d.random.randint(1, size + 1), ""
    arguments = ""
    if name in ("flip", "roll") and d.chance(0.3):
        axis, written = axes_of(d, x)
        named = f", axis={written}"
    if name == "roll":
        count = d.pick(1, -1, 2, 7)
        arguments = f", {d.written(count)}"
        if isinstance(axis, tuple) and d.chance(0.5):
            count = d.sizes(len(axis))
            arguments = f", {list(count)}"
    elif name == "split":
        cut = d.random.randint(1, max(size - 1, 1))
        count = d.pick(count, 2, [cut, d.nearly(max(size - cut, 1))])
        at = d.random.randrange(count if isinstance(count, int) else 2)
        arguments, piece = f", {count}", f"[{at}]"
    elif name == "topk":
        at = d.pick(0, 1)
        arguments, piece = f", {d.written(count)}", f"[{at}]"
    elif name == "softmax":
        x = d.as_values(x)

    def rule(t):
        np.lib.array_utils.normalize_axis_tuple(axis, t.ndim)
        match name:
            case "cumsum":
                return number(t).cumsum(axis)
            case "flip":
                return np.flip(t, axis)
            case "roll":
                return np.roll(t, count, axis)
            case "softmax":
                return np.exp(floats(t)) / np.exp(floats(t)).sum(axis, keepdims=True)
            case "split" if isinstance(count, int):
                return np.split(t, count, axis)[at]
            case "split":
                require(sum(count) == t.shape[axis])
                return np.split(t, count[:1], axis)[at]
        best = torch.tensor(number(t).copy()).topk(count, axis)[at].numpy()
        if at and (np.diff(np.sort(number(t), axis), axis=axis) < 0.01).any():
            raise Unsteady
        return best

    text = f"{name}({x}{arguments}{named}){piece}"
    return d.term(text, [x], rule, x.layout, name != "softmax")


def joined(d, x):
    name = d.pick("stack", "concat")
    axis = d.axis(x.rank + (name == "stack"))
    terms = [x]
    for _ in range(d.pick(1, 1, 2)):
        shape = [d.nearly(size) for size in x.shape]
        if name == "concat" and -x.rank <= axis < x.rank:
            shape[axis] = d.size()
        terms.insert(d.pick(0, 1), d.tensor(tuple(shape)))
    layout = shared_layout(terms) if name == "concat" else PLAIN
    join = np.stack if name == "stack" else np.concatenate
    listed = d.pick("{}", "[{}]").format(", ".join(map(str, terms)))
    text = f"{name}({listed}, axis={axis})"
    return d.term(text, terms, lambda *values: join(values, axis), layout)


def places(d, shape, size, negative=True):
    """A tensor that is likely to hold places on an axis of this size."""
    if d.chance(0.04):
        return d.tensor(shape, d.pick("f", "b"))
    if len(shape) == 1 and d.chance(0.3):
        t, shift = d.constant(shape, "i"), d.pick(0, 0, -1, -3, 1)
        return elementwise(d, "({} + {})", [t, shift], operator.add)
    t, start = d.tensor(shape, "i"), d.pick(0, 0, size * negative)
    template = f"({{}} % {size} - {start})"
    return elementwise(d, template, [t], lambda t: t % size - start)


def gather(d, x):
    axis, named = axis_of(d, x)
    shape = [1 if d.chance(0.15) else d.nearly(size) for size in x.shape]
    size = 1
    if -x.rank <= axis < x.rank:
        size, shape[axis] = x.shape[axis], d.size()
    index = places(d, tuple(shape[d.chance(0.05) :]), size)

    def rule(t, index):
        return np.take_along_axis(t, index, axis)

    return d.term(f"gather({x}, {index}{named})", [x, index], rule, x.layout)


def one_hot(d, x):
    count = d.size()
    if x.kind == "i":
        x = elementwise(d, f"({{}} % {count})", [x], lambda t: t % count)
    elif d.chance(0.9):
        raise Unsteady

    def rule(t):
        require(t.dtype.kind == "i")
        return np.eye(count, dtype=int)[t]

    return d.term(f"one_hot({x}, {d.written(count)})", [x], rule)


def index(d, x):
    sizes, shared = list(x.shape), d.sizes(d.pick(0, 1, 1, 2))
    count = d.random.randint(0, x.rank) + d.chance(0.04)
    dots = d.random.randint(0, count) if d.chance(0.3) or not count else None
    if dots is not None:
        del sizes[dots : dots + max(x.rank - count, 0)]
    items, arrays = [], []
    for size in [*sizes, 2][:count]:
        match d.pick("all", "range", "range", "place", "array", "array"):
            case "all":
                items.append((":", slice(None)))
            case "range":
                ends = [
                    d.pick(None, d.random.randint(-size - 1, size + 1)) for _ in "ab"
                ]
                parts = [*ends, d.pick(None, None, None, 2, -1, -2, 3)]
                texts = ("" if part is None else d.written(part) for part in parts)
                items.append((":".join(texts).removesuffix(":"), slice(*parts)))
            case "place":
                at = d.axis(size)
                items.append((d.written(at), at))
            case "array":
                shape = [d.pick(1, n, d.nearly(n)) for n in shared[d.pick(0, 0, 1) :]]
                arrays.append(places(d, tuple(shape), size))
                items.append((str(arrays[-1]), "array"))
    if dots is not None:
        items.insert(dots, ("...", ...))
    while d.chance(0.25):
        items.insert(d.random.randint(0, len(items)), ("none", None))

    def rule(t, *values):
        require(all(each.dtype.kind == "i" for each in values))
        given = iter(values)
        return t[tuple(next(given) if item == "array" else item for _, item in items)]

    keeps_axes = all(item is ... or isinstance(item, slice) for _, item in items)
    text = f"{x}[{', '.join(text for text, _ in items)}]"
    return d.term(text, [x, *arrays], rule, x.layout if keeps_axes else PLAIN)


def sized(d, x):
    """A size that is read from the tensor."""
    if not x.rank:
        raise Unsteady
    at = d.random.randrange(-x.rank, x.rank)
    size = f"{x}.shape[{at}]"
    text, rule, layout = d.pick(
        (f"({x} * {size})", lambda t: t * t.shape[at], x.layout),
        (f"{x}[: {size} // 2 + 1]", lambda t: t[: t.shape[at] // 2 + 1], x.layout),
        (f"{x}[1 - {size} :]", lambda t: t[1 - t.shape[at] :], x.layout),
        (f"{x}[{size} - 1]", lambda t: t[t.shape[at] - 1], PLAIN),
        (
            f"({x}[..., none] + arange({size})[none])",
            lambda t: t[..., None] + np.arange(t.shape[at])[None],
            PLAIN,
        ),
    )
    if x.text.count(":") and not x.entry:
        # Its labels cannot be written twice.
        raise Unsteady
    return d.term(text, [x], rule, layout)
