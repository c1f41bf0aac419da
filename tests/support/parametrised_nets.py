"""Random specs whose parameters reach every kind of argument, with other values to build them for."""

from support.random_nets import PRELUDE, Names, RandomNet, literal

# Whole and fractional values are mixed, so that a default is often of another type.
VALUES = {
    "w": [2, 4, 6, 4.0],
    "n": [0, 1, 2, 3],
    "on": [True, False],
    "widths": [(), (4,), (2, 4), (4, 6, 2)],
    "ratio": [1, 1, 2, 0.5, 1.0, 1.5],
    "k": [1, 2, 3, 3],
    "s": [1, 1, 2],
    "e": [-1, 0, 1, 2],
    "side": [8, 9, 12],
    "kernel": [1, 3, (1, 3), (3, 1)],
    "scales": [(1, 2), (2, 1), (1.5, 1), (0.5, 1.0)],
}
DERIVED = {
    "h": (["2 * w", "w", "round(w * ratio)", "w + n", "4 * 2^e", "w / 2"], [2, 4]),
    "m": (["n + 1", "h // 4", "len(widths)", "1 if on else 0"], [0, 1, 2]),
    "wide": (["h > 4", "not on", "k == 1"], [True, False]),
    "sizes": (["[w, h]", "[2 * v for v in widths]", "[h] * m"], [(2,), (4, 2)]),
}
SIZES = [
    "w",
    "h",
    "h",
    "even(w * ratio)",
    "round(3 * ratio)",
    "ceil(w * ratio)",
    "int(4 * ratio) // 2 * 2",
    "4 * ratio",
    "4 * ratio // 2",
    "w / 2",
    "(w + 1) // 2",
    "4 * 2^e",
    "2^n",
    "max(w, h) % 5 + 1",
    "(w if wide else 2)",
    "sum(widths) + 2",
]
COUNTS = ["n", "m", "len(widths)", "(n // 2)", "ceil(ratio)", "(2 * ratio)"]
FLAGS = ["on", "wide", "n > 1", "s != 1", "4 * ratio // 4 < 1", "(on and k > 1)"]

BLOCKS = """
block Filter(c, k = 1, s = 1) = Conv(c, k, s=s, p=half)
block Window(k = [1, 3]) = MP(k, s=1, p=half) → Conv(cin, k, p=same)
block Widen(by = 1.5) = Linear(round(cin * by))
block Double(by = 2, c = cin * by) = Linear(c)
block Grow(by = 2) = Up(by)
block Unit(c, s = 1, act = Id) =
  Res(body: (Conv(c, 3, s=s, p=1) → act → BN), shortcut=Conv(c, 1, s=s) if s != 1 or cin != c)
"""


class ParametrisedNet(RandomNet):
    def __init__(self, random):
        super().__init__(random)
        self.rank = self.pick([1, 2, 2, 2])

    def overrides(self):
        """Other values for a few of the parameters."""
        every = VALUES | {name: values for name, (_, values) in DERIVED.items()}
        names = self.random.sample(sorted(every), self.pick([1, 2, 4, 6]))
        return {name: self.pick(every[name]) for name in names}

    def text(self):
        definitions = [self.block() for _ in range(self.random.randrange(2))]
        defaults = {name: literal(self.pick(each)) for name, each in VALUES.items()}
        defaults |= {name: self.pick(each) for name, (each, _) in DERIVED.items()}
        parameters = ", ".join(f"{name} = {text}" for name, text in defaults.items())
        features = self.pick(["2", "w", "h"])
        shape = {
            "map": f"[{', '.join([features, 'side', self.pick(['side', '8'])][: 1 + self.rank])}]",
            "vector": f"[{features}]",
            "tokens": f"Seq({self.pick(['side', 'k + 2'])}, {features})",
        }[self.family]
        names = Names(SIZES, COUNTS, FLAGS, ["widths", "sizes", "range(1, m)"], [], [])
        head = self.pick(["Id", "Linear(w)", "Flatten → Linear(2)", "head: FC(h)^m"])
        body = f"{shape} → {self.chain(names, 2)} → {head}"
        return "\n".join(
            [PRELUDE, BLOCKS, *definitions, f"net Random({parameters}) = {body}"]
        )

    def layer(self, names):
        in_net = "w" in names.sizes
        if not in_net or self.chance(0.3):
            return super().layer(names)
        size, flag = self.size(names), self.pick(names.flags)
        kernel = self.pick(["k", "k", "kernel", "2 * n + 1", "3", "[k, 1]"])
        stride = self.pick(["s", "s", "1", f"(2 if {flag} else 1)"])
        padding = self.pick(["0", "n", "k // 2", "half", "same"])
        scale = self.pick(["ratio", "ratio", "s", "1 / s", "2^e", "1.5"])
        count = self.pick(names.counts)
        anywhere = [
            f"Affine({scale}, {self.pick(['e', 'floor(ratio)', 'ratio // 1', '-ratio'])})",
            f"Widen({self.pick(['', scale])})",
            f"Double({self.pick(['', scale, f'c={size}'])})",
            f"Slice({self.pick(['0, w // 2', 'e', 'n', '0, -s'])})",
            f"LeakyReLU({scale})",
            f"[Linear(2 * 2^{self.pick(['i', '(1 - i)', '(i + e)'])}) for i in range({count})]",
        ]
        special = {
            "map": [
                f"Conv({size}, k={kernel}, s={stride}, p={padding}, d={self.pick(['1', 's'])})",
                f"ConvT({size}, k={kernel}, s={stride}, p={padding})",
                f"{self.pick(['MP', 'AP'])}({kernel}, {stride}, p={padding}, ceil={flag})",
                f"Up({self.pick([scale, 'scales'])})",
                self.pick([f"Up(size={kernel})", "Crop(margin=n)"]),
                "[Up(v) for v in scales]",
                f"Grow({self.pick(['', scale])})",
                f"{self.pick(['Pad', 'Crop', 'AdaptiveAP'])}({kernel})",
                f"Filter({size}{self.pick(['', f', {kernel}', f', s={stride}'])})",
                f"Window({self.pick(['', kernel])})",
                f"Unit({size}, {stride}{self.pick(['', ', act=Tanh'])})",
            ],
            "vector": [
                f"Linear({size}, bias={flag})",
                "(Linear(2 * w) → Reshape([w, _]) → GAP)",
            ],
            "tokens": [
                f"Attention(s, causal={flag})",
                f"LSTM({size}, layers=s, bidirectional={flag})",
                "PosEmbed",
                "(Transpose → Linear(k) → Transpose)",
            ],
        }[self.family]
        return self.pick(anywhere + 2 * special)
