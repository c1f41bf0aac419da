"""Random equations, valid and invalid, and the comparison of each with NumPy on one sample at a time."""

import os
from contextlib import suppress
from random import Random

import numpy as np
import torch
import torch.nn.functional as F

import archdsl
from archdsl.layers import DType
from archdsl.runtime.building import build
from support.random_operations import (
    added,
    along_axis,
    binary,
    broadcasting,
    choice,
    elementwise,
    floats,
    gather,
    index,
    joined,
    lined_up,
    one_hot,
    places,
    reduction,
    require_exact,
    shared_layout,
    sized,
    unary,
)
from support.random_products import einsum, matmul, rearrange, transposed
from support.random_terms import (
    MAP,
    PLAIN,
    TOKENS,
    Draft,
    Invalid,
    Term,
    Unsteady,
    require,
    where,
)

EXAMPLES = int(os.environ.get("ARCHDSL_RANDOM_EQUATIONS", "1000"))

_REFUSALS = {
    *("shape-mismatch", "not-divisible", "too-small", "layout"),
    *("index", "type", "value", "ambiguous"),
}
"""Any other code means that the text was refused for its form, and so tested nothing."""


def attend(d, q):
    *leading, length, features = (1, 1, *q.shape)[-max(q.rank, 2) :]
    keys = d.pick(length, d.size())
    shared = list(d.pick(leading, leading, broadcasting(d, tuple(leading))))
    if shared and shared[-1] % 2 == 0 and d.chance(0.4):
        shared[-1] //= 2
    k = d.tensor((*shared, keys, d.nearly(features)))
    v = d.tensor((*shared, d.nearly(keys), d.size()))
    named = {
        name: d.tensor(broadcasting(d, (*leading, length, keys)), kind)
        for name, kind in (("mask", d.pick(*"bbi")), ("bias", "f"))
        if d.chance(0.4)
    }
    require_exact(named.get("mask", q))
    causal, scale = d.chance(0.3), d.pick(None, None, 0.5)
    group = leading[-1] // shared[-1] if leading and shared else 1

    def rule(q, k, v, *others):
        given = dict(zip(named, others))
        require(min(q.ndim, k.ndim, v.ndim) > 1)
        if group > 1:
            k, v = (t.repeat(group, -3) if t.shape[-3] > 1 else t for t in (k, v))
        scores = floats(q) @ floats(k).mT * (scale or q.shape[-1] ** -0.5)
        scores = scores + np.broadcast_to(given.get("bias", 0), scores.shape)
        seen = np.broadcast_to(given.get("mask", 1) != 0, scores.shape)
        if causal:
            require(q.shape[-2] == k.shape[-2])
            seen = np.tril(seen)
        weights = np.exp(scores) * seen
        return weights / weights.sum(-1, keepdims=True).clip(1e-300) @ floats(v)

    options = "".join(f", {name}={term}" for name, term in named.items())
    options += ", causal=true" * causal + f", scale={scale}" * bool(scale)
    layout = TOKENS if q.layout == TOKENS and q.rank >= k.rank else PLAIN
    terms = [q, k, v, *named.values()]
    return d.term(f"attend({q}, {k}, {v}{options})", terms, rule, layout, False)


def rope(d, x):
    interleaved = d.chance(0.4)

    def rule(t):
        require(t.ndim > 1 and t.shape[-1] % 2 == 0)
        half = t.shape[-1] // 2
        real = np.s_[..., ::2] if interleaved else np.s_[..., :half]
        imaginary = np.s_[..., 1::2] if interleaved else np.s_[..., half:]
        angles = np.outer(range(t.shape[-2]), 100 ** -(np.arange(half) / half))
        turned = (t[real] + 1j * t[imaginary]) * np.exp(1j * angles)
        y = np.empty(t.shape)
        y[real], y[imaginary] = turned.real, turned.imag
        return y

    text = f"rope({x}, 100{', interleaved=true' * interleaved})"
    return d.term(text, [x], rule, x.layout, False)


def scan(d, x):
    terms = d.random.sample([x, d.tensor(broadcasting(d, x.shape))], 2)

    def rule(*values):
        a, b = np.broadcast_arrays(*map(floats, lined_up(terms, values)))
        require(a.ndim)
        states = [0]
        for step in range(len(a)):
            states.append(a[step] * states[-1] + b[step])
        return np.stack(states[1:])

    text = "scan({}, {})".format(*terms)
    return d.term(text, terms, rule, shared_layout(terms), False)


def matrix_scan(d, x):
    leading = [d.pick(size, size, 1) for size in x.shape[:-2]]
    a = d.tensor([*leading, *x.shape[-2:-1] * 2])

    def rule(a, b):
        require(a.ndim == b.ndim >= 3 and a.shape[-2:] == (b.shape[-2],) * 2)
        leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(floats(t), leading + t.shape[-2:]) for t in (a, b))
        states = [np.zeros_like(b[0])]
        for step in range(len(a)):
            states.append(a[step] @ states[-1] + b[step])
        return np.stack(states[1:])

    return d.term(f"matrix_scan({a}, {x})", [a, x], rule, PLAIN, False)


def fourier(d, x):
    axes, n = d.pick([0], [-1], [1], [0, -1], [-1, 0]), d.pick(None, 3, 4, 9)

    def rule(t):
        require(all(-t.ndim <= axis < t.ndim for axis in axes))
        require(len({axis % t.ndim for axis in axes}) == len(axes))
        spectrum = np.fft.rfftn(floats(t), axes=axes)
        if n is None:
            return np.stack([spectrum.real, spectrum.imag], -1)
        return np.fft.irfftn(spectrum, [t.shape[a] for a in axes[:-1]] + [n], axes)

    text = f"rfft({x}, axis={axes})"
    return d.term(
        f"irfft({text}, {n}, axis={axes})" if n else text, [x], rule, PLAIN, False
    )


def weighted(d, x):
    """A `Linear` or a `Conv`, with a weight of its own or a computed one."""
    x, label, out = d.as_values(x), d.name("l"), d.size()
    if is_conv := d.chance(0.5):
        k, groups = d.pick(1, 2), d.pick(1, 1, 2)
        out *= groups
        channels = max((*x.shape, 1)[0] // groups, 1)
        shape = (out, channels, *[k] * min(max(x.rank - 1, 0), 3))
        call, layout = f"Conv({out}, {k}, groups={groups}", MAP
    else:
        shape = (out, x.first.size if x.is_map else (1, *x.shape)[-1])
        call, layout = f"Linear({out}", TOKENS
    weights, terms = {f"{label}.bias": d.values(out)}, [x]
    if d.chance(0.5):
        terms.append(d.tensor(tuple(map(d.nearly, shape))))
        call += f", weight={terms[1]}"
    else:
        weights[f"{label}.weight"] = d.values(shape)

    def rule(t, weight=None):
        weight = weights[f"{label}.weight"] if weight is None else weight
        require(weight.shape == shape and t.ndim)
        t, weight, bias = (
            torch.tensor(floats(each).copy())
            for each in (t, weight, weights[f"{label}.bias"])
        )
        if not is_conv:
            return F.linear(t.flatten() if x.is_map else t, weight, bias).numpy()
        require(x.layout != TOKENS and 2 <= t.ndim <= 4)
        convolve = (F.conv1d, F.conv2d, F.conv3d)[t.ndim - 2]
        return convolve(t[None], weight, bias, groups=groups)[0].numpy()

    name = d.name("t")
    entry = f"{name} = {x} → {label}: {call})"
    return d.term(name, terms, rule, layout, entry=entry, weights=weights)


def layer(d, x):
    """Layers that must know where the features are."""
    name, x = d.pick("GAP", "LN", "Embed"), d.as_values(x)
    label, weights, layout = d.name("l"), {}, x.layout
    if name == "Embed":
        x = places(d, d.sizes(d.pick(1, 2)), 3, negative=False)
        weights[f"{label}.weight"] = table = d.values((3, 2))
        name, layout = "Embed(3, 2)", TOKENS
    elif name == "LN":
        name, layout = "LN(affine=false, eps=0.5)", MAP if x.is_map else TOKENS

    def rule(t):
        if weights:
            require(t.dtype.kind == "i" and t.min() >= 0)
            return table[t]
        require(t.ndim)
        t, axis = floats(t), x.feature_axis
        if name == "GAP":
            require(x.layout != PLAIN)
            return np.moveaxis(t, axis, 0).reshape(t.shape[axis], -1).mean(1)
        require(t.shape[axis] == x.shape[axis])
        spread = np.sqrt(t.var(axis, keepdims=True) + 0.5)
        return (t - t.mean(axis, keepdims=True)) / spread

    text = d.name("t")
    entry = f"{text} = {x} → {label}: {name}"
    return d.term(text, [x], rule, layout, False, entry=entry, weights=weights)


def nested(d, x):
    """A block of further operations, run on the tensor or on each of its items."""
    is_each = d.chance(0.7)
    if x.rank <= is_each:
        raise Unsteady
    x = d.as_values(x)
    first = x.first[0] if is_each else x.first
    layout = x.layout if first.ndim > 1 else PLAIN
    item = Term("x", layout=layout, is_exact=x.is_exact, first=first)
    outer = d.tensor(broadcasting(d, first.shape))
    given = Term("given", layout=outer.layout, is_exact=outer.is_exact)
    given.first = outer.first
    pool, d.pool, d.depth = d.pool, [item, given], d.depth + 1
    try:
        result = d.grown(item, d.pick(1, 2), may_fail=False)
    finally:
        d.pool, d.depth = pool, d.depth - 1
    parts = result.parts()
    if item not in parts:
        raise Unsteady
    terms = [x, outer] if given in parts else [x]

    def rule(t, other=None):
        if not is_each:
            return result.value({item: t, given: other})
        return np.stack([result.value({item: each, given: other}) for each in t])

    layout = result.layout
    if is_each and result.rank == 1:
        layout = TOKENS
    elif is_each and layout == MAP and not x.is_map:
        layout = PLAIN
    name, text = d.name("B"), d.name("t")
    numbers = [f"{name} = {n}" for name, n in d.parameters.items()]
    head = ", ".join(["given"] * (given in parts) + numbers)
    call = f"{name}({outer if given in parts else ''})"
    return d.term(
        text,
        terms,
        rule,
        layout,
        result.is_exact,
        entry=f"{text} = {x} → {f'Each({call})' if is_each else call}",
        block="".join(each.block for each in parts)
        + f"block {name}({head}) = {result}{where(parts)}\n",
        weights={key: w for each in parts for key, w in each.weights.items()},
    )


_OPERATIONS = (
    *[binary] * 5,
    *[index] * 4,
    *[unary, reduction, along_axis, matmul, einsum, rearrange] * 2,
    *[choice, added, joined, gather, one_hot, sized, transposed],
    *[attend, weighted, nested] * 2,
    *[rope, scan, matrix_scan, fourier, layer],
)


class RandomEquation(Draft):
    def __init__(self, random):
        super().__init__(random)
        self.depth = 0
        start = self.tensor(self.sizes(self.pick(0, 1, 1, 2, 2, 2, 3, 3, 3, 4)))
        self.result = self.grown(start, self.pick(1, 1, 2, 2, 3), may_fail=True)
        self.is_valid = self.result.first is not None
        self.inputs = [each for each in self.result.parts() if each.rule is None]
        self.inputs = self.inputs or [self.input((2,), "f")]

    def grown(self, term, steps, may_fail):
        while steps:
            try:
                term = self.random.choice(_OPERATIONS)(self, term)
                steps -= 1
            except Invalid:
                if may_fail and self.chance(0.6):
                    return self.refused
            except Unsteady:
                continue
        return term

    def tensor(self, shape, kind=None):
        """One of this shape: an earlier term, an input, a weight or a constant."""
        kind = kind or self.pick(*"fffffiib")
        earlier = [t for t in self.pool if (t.shape, t.kind) == (shape, kind)]
        if earlier and self.chance(0.7 if self.depth else 0.3):
            return self.random.choice(earlier)
        if kind == "b":
            t = self.tensor(shape, self.pick("f", "i"))
            if not t.is_exact:
                t = self.stored(shape)
            return elementwise(self, "({} > 0)", [t], lambda t: t > 0)
        if not self.depth and self.chance(0.6):
            if shape and self.chance(0.75):
                return self.input(shape, kind)
            t = self.input((1, *shape), kind)
            return self.term(f"{t}[0]", [t], lambda t: t[0])
        if shape and np.prod(shape) < 25 and self.chance(0.3 if kind == "f" else 0.7):
            return self.constant(shape, kind)
        t = self.stored(shape)
        if kind == "f":
            return t
        return elementwise(self, "int({})", [t], lambda t: t.astype(int))

    def as_values(self, x):
        """Token ids in a layer for floats are taken for a missing `Embed`."""
        if x.kind != "i":
            return x
        return elementwise(self, "({} + 0)", [x], lambda t: t)

    def spec(self, shapes=None):
        shapes = shapes or {x: x.shape for x in self.inputs}
        return self.text(self.result, self.inputs, shapes)

    def samples(self, count, shapes):
        """Random inputs, each with the values of all terms. Some repeat if few can be compared."""
        found = []
        for _ in range(count + 3):
            sample = {x: self.values(shapes[x], x.kind) for x in self.inputs}
            with suppress(Unsteady):
                self.result.value(sample)
                found.append(sample)
            if len(found) == count:
                return found
        if all(shapes[x] == x.shape for x in self.inputs):
            found.append({x: x.first for x in [*self.inputs, self.result]})
        return (found * count)[:count]

    def longer(self):
        """The inputs' shapes, with one size doubled wherever it is not that of features."""
        size = self.pick(2, 3, 4)
        return {
            x: tuple(
                n * 2 if n == size and at != x.feature_axis % x.rank else n
                for at, n in enumerate(x.shape)
            )
            for x in self.inputs
        }


def assert_computes(model, report, equation, samples, dtype):
    def batch(term):
        return torch.from_numpy(np.stack([sample[term] for sample in samples]))

    inputs = [
        batch(x).to(dtype) if x.kind == "f" else batch(x) for x in equation.inputs
    ]
    with torch.no_grad():
        found = model(*inputs)["y"].detach()
    expected, claimed = batch(equation.result), report.flat.outputs["y"].tensor
    assert found.shape == expected.shape == (len(samples), *claimed.shape)
    dtypes = {
        DType.FLOAT: dtype,
        DType.FLOAT32: torch.float32,
        DType.INTEGER: torch.int64,
        DType.BOOLEAN: torch.bool,
    }
    assert found.dtype == dtypes[claimed.dtype]
    kinds = {"i": torch.int64, "b": torch.bool}
    assert kinds.get(equation.result.kind) == (
        None if found.is_floating_point() else found.dtype
    )
    assert claimed.bounds in (None, (expected.min(), expected.max()))
    if dtype is torch.bfloat16:
        return
    error = (found.double() - expected.double()).abs().max()
    assert error <= 1e-3 * (1 + expected.double().abs().max())


def assert_agrees(equation):
    """The checker refuses an invalid equation, and the module of a valid one computes it."""
    text = equation.spec()
    report = archdsl.check(text=text)
    if not equation.is_valid:
        assert report.errors, "accepted"
        assert {each.code for each in report.errors} <= _REFUSALS, report.errors[0]
        return
    assert report.ok, report.errors[0]
    dtype = equation.pick(*[torch.float32] * 6, *[torch.float64] * 3, torch.bfloat16)
    model = build(report, None, None if dtype is torch.float32 else dtype).eval()
    weights = {k: w for t in equation.result.parts() for k, w in t.weights.items()}
    for key, tensor in model.state_dict().items():
        (values,) = (w for name, w in weights.items() if f".{key}".endswith(f".{name}"))
        tensor.copy_(torch.from_numpy(values))

    shapes = {x: x.shape for x in equation.inputs}
    axes = [n for t in equation.result.parts() for n in t.shape if 1 < n <= 6]
    samples = equation.samples(equation.pick(*axes or [2]), shapes)
    assert_computes(model, report, equation, samples, dtype)
    assert_computes(model, report, equation, samples[-1:], dtype)

    if equation.chance(0.3) and (longer := equation.longer()) != shapes:
        with suppress(Invalid):
            if samples := equation.samples(2, longer):
                other = archdsl.check(text=equation.spec(longer))
                assert other.ok, other.errors[0]
                assert_computes(model, other, equation, samples, dtype)


def seeded(seed):
    return RandomEquation(Random(seed))
