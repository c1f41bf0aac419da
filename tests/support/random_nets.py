"""Random specs that use every form of the language. Most of them are valid."""

import os
from math import prod
from typing import NamedTuple

from archdsl.symbols import known

EXAMPLES = int(os.environ.get("ARCHDSL_RANDOM_NETS", "150"))

NET_PARAMETERS = {
    "w": [2, 4, 6],
    "n": [0, 1, 2, 3],
    "on": [True, False],
    "widths": [(4,), (2, 4), (4, 6, 2)],
    "ratio": [0.5, 1.0, 2.0],
}

PRELUDE = """
let even(v) = max(2, 2 * half_of) where half_of = round(v / 2)
block Deep(c, depth) = Linear(c) → (Res(Deep(2 * c, depth - 1) → Linear(c)) → Tanh) if depth > 0
block Join(other) = Concat(Id, other)
block Stages(c) = one: Linear(c) → two: (Tanh → inner: Linear(2 * c)) → three: Linear(3)
block Wrap(part, times = 1) = part^times
"""


class Names(NamedTuple):
    """What an expression may mention."""

    sizes: list
    counts: list
    flags: list
    lists: list
    layers: list
    labels: list | None


def is_small(report):
    return (
        all(error.code != "limit" for error in report.errors)
        and len(report.layers) < 400
        and (report.params or 0) < 1e6
        and all(prod(node.shape) < 1e5 for node in report.layers if known(node.shape))
    )


def literal(value):
    if isinstance(value, tuple):
        return str(list(value))
    return str(value).lower()


class RandomNet:
    def __init__(self, random):
        self.random = random
        self.pick = random.choice
        self.serial = 0
        self.blocks = []
        self.family = self.pick(["map", "map", "map", "vector", "tokens"])
        self.rank = self.pick([1, 2, 2, 2, 3])

    def chance(self, probability):
        return self.random.randrange(100) < 100 * probability

    def fresh(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def settings(self):
        return {name: self.pick(values) for name, values in NET_PARAMETERS.items()}

    def text(self):
        definitions = [self.block() for _ in range(self.random.randrange(3))]
        parameters = ", ".join(
            f"{name} = {literal(value)}" for name, value in self.settings().items()
        )
        names = Names(
            ["w", "even(w * ratio)", "widths[0]"],
            ["n", "len(widths)"],
            ["on", "n > 1"],
            ["widths"],
            [],
            [],
        )
        shape = {
            "map": [
                self.pick([2, 4]),
                *(self.pick([5, 8, 9, 12]) for _ in range(self.rank)),
            ],
            "vector": [self.pick([2, 4])],
            "tokens": f"Seq({self.pick([3, 5])}, 4)",
        }[self.family]
        body = self.chain(names, 3)
        if self.chance(0.4):
            body += " → " + self.pick(
                [
                    "Linear(w)",
                    "head: (DO → FC(w) → Linear(3))",
                    "Outputs(a=Linear(2), b=Id)",
                ]
            )
        return "\n".join(
            [PRELUDE, *definitions, f"net Random({parameters}) = {shape} → {body}"]
        )

    def block(self):
        name = self.fresh("Block")
        names = Names(
            ["c", "cin", "2 * cin", "mid"],
            ["k"],
            ["f", "k == 1", "cin != c"],
            ["[c, mid]"],
            ["act"],
            [],
        )
        body = self.chain(names, 2)
        local = " where mid = c + 2 * k" if "mid" in body else ""
        self.blocks.append(name)
        return f"block {name}(c, k = 1, f = false, act = ReLU) = {body}{local}"

    def size(self, names):
        return self.pick([*names.sizes, "2", "4", "4"])

    def chain(self, names, depth):
        return " → ".join(
            self.item(names, depth) for _ in range(self.pick([1, 1, 2, 2, 3]))
        )

    def item(self, names, depth):
        text = (
            self.form(names, depth - 1)
            if depth > 0 and self.chance(0.6)
            else self.layer(names)
        )
        if names.labels is not None and self.chance(0.25):
            label = self.pick(
                [
                    self.fresh("tag"),
                    self.fresh("tag"),
                    self.fresh("conv"),
                    self.fresh("fc"),
                ]
            )
            names.labels.append(label)
            return (
                f"{label}: ({text})"
                if text.startswith("(") and self.chance(0.2)
                else f"{label}: {text}"
            )
        return text

    def form(self, names, depth):
        unlabelled = names._replace(labels=None)
        hidden = names._replace(
            labels=None if names.labels is None else list(names.labels)
        )
        count = self.pick([*names.counts, "2", "3", "0", "7"])
        flag = self.pick(names.flags)
        when = self.pick(["", f", when={flag}"])

        def loop():
            name, index = self.fresh("v"), self.fresh("i")
            items = self.pick([*names.lists, "[2, 4]", "[4, 2, 6, 4, 2]"])
            inner = unlabelled._replace(sizes=[*names.sizes, name, name])
            if self.chance(0.5):
                only = self.pick(["", "", f" if {name} > 2"])
                return f"[{self.chain(inner, depth)} for {name} in {items}{only}]"
            inner = inner._replace(
                flags=[*names.flags, f"{index} == 0"], counts=[*names.counts, index]
            )
            return f"[{self.chain(inner, depth)} for {index}, {name} in enumerate({items})]"

        def call():
            extra = self.pick(
                [
                    "",
                    f", {count}",
                    f", f={flag}",
                    ", act=Tanh",
                    ", act=Id",
                    ", act=LeakyReLU(0.1)",
                ]
            )
            return f"{self.pick(self.blocks)}({self.size(names)}{extra})"

        def backbone():
            label = self.fresh("body")
            first, second = self.random.sample(
                [".one", ".two", ".two.inner", ".three", ""], 2
            )
            return f"({label}: Stages({self.size(names)}) → Concat({label}{first}, {label}{second}))"

        def shared():
            label, size = self.fresh("shared"), self.size(names)
            again = self.pick(["{}", "Res({})", f"again{self.serial}: (Tanh → {{}})"])
            first = f"{label}: ({self.chain(unlabelled, depth)} → Linear({size}))"
            return (
                f"(Linear({size}) → {first} → Tanh → {again.format(f'Reuse({label})')})"
            )

        def concat():
            first = self.pick(["Id", self.keeping(names)])
            return f"Concat({first}, {self.keeping(names)} → {self.keeping(names)})"

        forms = [
            lambda: f"({self.chain(names, depth)})",
            lambda: f"({self.chain(unlabelled, depth)} → Id)^{count}",
            lambda: f"({self.chain(hidden, depth)}) if {flag}",
            lambda: (
                f"({self.chain(hidden, depth)}) if {flag} else ({self.chain(unlabelled, depth)})"
            ),
            concat,
            lambda: f"Res({self.activation(names)} → {self.neutral()}{when})",
            lambda: (
                f"{self.pick(['Add', 'Mul', 'Concat'])}({self.chain(names, depth)} → Id, Id)"
            ),
            lambda: f"Wrap({self.keeping(names)}, {count})",
            loop,
            loop,
        ]
        if self.blocks:
            forms += [call, call, call, lambda: f"{call()}^{count}"]
        if names.labels:
            label = self.pick(names.labels)
            forms += [
                lambda: f"Concat(Id, {label})",
                lambda: f"Join({label})",
                lambda: f"(Join({label}) → Id)^{count}",
            ]
        if self.family != "map":
            forms += [
                lambda: f"Deep({self.size(names)}, {self.pick([*names.counts, '2'])})"
            ]
            forms += [backbone, shared] if names.labels is not None else []
        return self.pick(forms)()

    def activation(self, names):
        return self.pick(
            [
                *names.layers,
                *names.layers,
                "ReLU",
                "Tanh",
                "GELU",
                "Abs",
                "PReLU",
                "Softmax",
            ]
        )

    def neutral(self):
        return self.pick(
            [
                "BN",
                "BN",
                "LN",
                "RMSNorm",
                "DO",
                "Scale(0.5)",
                "Affine(2, 1)",
                "Id",
                "GN(1)",
            ]
        )

    def keeping(self, names):
        """A layer that changes only the number of features."""
        if self.family == "map":
            kernel = self.pick(["1", "3, p=1", "3, p=half", "2, p=same"])
            return f"{self.pick(['Conv', 'CNN'])}({self.size(names)}, {kernel})"
        return f"{self.pick(['Linear', 'FC'])}({self.size(names)})"

    def layer(self, names):
        size, small = self.size(names), lambda: self.pick([1, 1, 2, 3])
        padding, groups = self.pick([0, 0, 1, "same", "half"]), self.pick([1, 1, 2])
        ceil = self.pick([*names.flags, "false"])
        special = {
            "map": lambda: [
                f"Conv({size}, {small()}, s={small()}, p={padding}, d={small()}, g={groups})",
                f"ConvT({size}, {small()}, s={small()}, p={self.pick([0, 1, 'same'])})",
                f"{self.pick(['MP', 'AP'])}({small()}, {small()}, p={padding}, ceil={ceil})",
                f"AdaptiveAP({size})",
                f"Conv({size}, {small()}, s={small()}, p=causal, d={small()})",
                self.pick(
                    [
                        "Up(2)",
                        "Pad(1)",
                        "Crop(4)",
                        "LRN",
                        "ChannelDropout(0.1)",
                        "PReLU(per_feature=true)",
                        "L2Norm",
                        "GLU",
                        "Shuffle(2)",
                        "InstanceNorm",
                        "Flatten",
                        "GAP",
                    ]
                ),
                "(ChannelsLast → LN → Linear(4) → ChannelsFirst)",
            ],
            "vector": lambda: [f"Slice(0, {size})", "Shuffle(2)", "Reshape([_])"],
            "tokens": lambda: [
                "Attention(2)",
                f"Attention(2, head_dim=2 * ({size}), window={size}, rope=9, qk_norm={ceil}, causal={ceil})",
                f"RNN({size}, layers=2, dropout=0.1)",
                "PosEmbed",
                "ClassToken",
                f"GRU({size})",
                "Transpose",
                "Sinusoid",
                "Select(0)",
            ],
        }[self.family]
        roll = self.random.randrange(10)
        if roll < 4:
            return self.keeping(names)
        if roll < 6:
            return self.neutral()
        return self.activation(names) if roll < 8 else self.pick(special())
