"""Blocks from tokens of 8 features to the same, with and without a view of later positions."""

QKV = "q = x → Linear(8), k = x → Linear(8), v = x → Linear(8), i = arange(x.shape[0])"
HEADS = """q = x → Linear(8) → Rearrange("t (h d) → h t d", h=2),
  k = x → Linear(4) → Rearrange("t d → 1 t d")"""
PLACES = "i = arange(x.shape[0])"
JOIN = 'Rearrange("h t d → t (h d)")'


def conv(layers):
    return f"ChannelsFirst → {layers} → ChannelsLast"


CAUSAL = {
    "mlp": "LN → FC(16) → DO → GLU → RMSNorm → Scale(0.5) → Shuffle(2) → L2Norm → BN",
    "attention": "Attention(2, causal=true)",
    "grouped rotary attention": "Attention(4, kv_heads=2, causal=true, rope=100, qk_norm=true)",
    "windowed attention": "Attention(2, causal=true, window=3, softcap=2)",
    "partial rotary": """Attention(1, causal=true, rope=10, rope_features=4, rope_interleaved=true,
        rope_scaling="yarn", rope_factor=2, rope_length=8)""",
    "alibi": """Attention(2, causal=true, window=4, score_bias=(i[none] - i[:, none]) / 2)
        where i = arange(x.shape[0])""",
    "a mask from the input": "Attention(2, causal=true, mask=x[:, 0] > -1)",
    "a written mask": "Attention(2, mask=i[:, none] >= i[none]) where i = arange(x.shape[0])",
    "a masked context": """Attention(2, context=other, mask=i[:, none] > i[none])
        where i = arange(x.shape[0]), other = x → Linear(4)""",
    "a fixed context": "Attention(2, context=slots) where slots = Param([11, 8], normal(1))",
    "attend": f"attend(rope(q, 100), rope(k, 100), k, causal=true) → {JOIN} where {HEADS}",
    "attend with a bias": f"""attend(q, k, k, bias=(i[none] > i[:, none]) * -1e9) → {JOIN}
        where {HEADS}, {PLACES}""",
    "written attention": f"softmax(q @ k.T if i[:, none] >= i[none] else -inf) @ v where {QKV}",
    "a mask added to scores": f"softmax(q @ k.T + (1 - (i[none] <= i[:, none])) * -1e9) @ v where {QKV}",
    "retention": f"""einsum("t s, s d → t d", q @ k.T * decay, v)
        where {QKV}, back = i[:, none] - i[none], decay = 0.9^max(back, 0) * (back >= 0)""",
    "a learned triangle": """(w * (i[:, none] >= i[none])) @ x
        where w = Param([11, 11], normal(0.3)), i = arange(11)""",
    "a sum over a band": """sum(x[none] * x[:, none] * near[..., none], axis=1)
        where i = arange(x.shape[0]), back = i[:, none] - i[none], near = (back >= 0) and (back < 3)""",
    "linear attention": f"""einsum("t d, t d e → t e", q, cumsum(k[..., none] * v[:, none], axis=0))
        / (i[:, none] + 1) where {QKV}""",
    "scan": "scan(sigmoid(x → Linear(8)), x) + scan(rate, x) where rate = Param([8], 0.5)",
    "the delta rule": f"""(q[:, none] @ matrix_scan(keep, k[..., none] * v[:, none]))[:, 0] / (i[:, none] + 1)
        + matrix_scan(turn, x[..., none])[..., 0]
        where {QKV}, keep = (arange(8)[:, none] == arange(8)[none]) - 0.1 * k[..., none] * k[:, none],
              turn = Param([1, 8, 8], normal(0.2))""",
    "lstm": "LSTM(8, layers=2)",
    "masked gru": "GRU(8, mask=x[:, 0] > 0)",
    "rnn": "RNN(8)",
    "positions": "PosEmbed(16) → Sinusoid",
    "causal convolution": conv("Conv(8, 3, d=2, p=causal) → Conv(8, 2, g=4, p=causal)"),
    "repeated edge": conv('Conv(8, 3, p=causal, pad_mode="replicate")'),
    "padding and a pool": conv("Pad([[2, 0]]) → AP(3, 1)"),
    "chomp": conv("Conv(8, 3, p=2) → h: ReLU → h[:, :-2]"),
    "token shift": "x + concat(first, x[:-1], axis=0) where first = Param([1, 8], 1)",
    "a prefix": "ClassToken → h: Attention(2, causal=true, rope=10) → h[1:]",
    "each": "Each(Reshape(2×4) → Conv(2, 3, p=1) → Flatten)",
    "reshapes": "Reshape([_, 2, 4]) → Softmax(axis=1) → Reshape(Seq(_, 8)) → Transpose → Transpose",
    "mixture": "MoE(FC(4) → Linear(8), 3, 2)",
    "axes": """stack(a, flip(b), axis=1) → Rearrange("t n d → t (n d)")
        where (a, b) = split(x - mean(x, axis=-1, keep=true), 2)""",
}

LEAKING = {
    "attention": ("Attention(2)", "Attention(2)"),
    "a window both ways": ("Attention(2, window=2)", "Attention(2, w"),
    "a mask off by one": (
        "Attention(2, mask=i[:, none] + 1 >= i[none]) where i = arange(x.shape[0])",
        "Attention(2, mask",
    ),
    "a mask that is cut off by one": (
        "Attention(2, mask=i[1:][:, none] >= i[:-1][none]) where i = arange(x.shape[0] + 1)",
        "Attention(2, mask",
    ),
    "the wrong triangle": (
        f"softmax(q @ k.T if i[:, none] <= i[none] else -inf) @ v where {QKV}",
        "softmax",
    ),
    "a mask that is scaled back down": (
        f"softmax((q @ k.T + (i[none] > i[:, none]) * -1e4) / 1e4) @ v where {QKV}",
        "softmax",
    ),
    "a mask of zeros": (
        f"softmax(q @ k.T * (i[:, none] >= i[none])) @ v where {QKV}",
        "softmax",
    ),
    "a mask after the softmax": (
        f"(softmax(q @ k.T) * (i[:, none] >= i[none])) @ v where {QKV}",
        "softmax",
    ),
    "a softmax over queries": (
        f"softmax(q @ k.T if i[:, none] >= i[none] else -inf, axis=0) @ v where {QKV}",
        "softmax",
    ),
    "one later key": (
        f"(q @ k.T * (i[none] - i[:, none] == 3)) @ v where {QKV}",
        "(q @ k.T",
    ),
    "a mask that is lost": (
        f"(q @ k.T * (i[:, none] >= i[none]) + 1) @ v where {QKV}",
        "(q @ k.T",
    ),
    "same padding": (conv("Conv(8, 3, p=same) → ReLU → Conv(8, 1)"), "Conv(8, 3"),
    "padding at the end": (conv("Pad([[0, 2]]) → Conv(8, 3)"), "Conv(8, 3"),
    "a shift the wrong way": ("concat(x[1:], x[:1] * 0, axis=0)", "concat"),
    "a group norm": ("GN(2)", "GN"),
    "a mean": ("x - mean(x, axis=0)", "mean"),
    "both directions": ("LSTM(4, bidirectional=true)", "LSTM"),
    "mixing tokens": ("Transpose → Linear(11) → Transpose", "Linear(11)"),
    "a flip": ("flip(x, axis=0)", "flip"),
    "a scrambling reshape": ("Reshape(8×11) → ChannelsLast", "Reshape"),
    "the last position": ("x + x[-1]", "x[-1]"),
}


def net_of(blocks, length, draw=None):
    """With `draw`, the blocks are joined at random."""
    joins = ["{}", "Res({})", "Mul({}, Sigmoid)", "Concat({}, Id) → Linear(8)"]
    definitions = (f"block B{n} = {body}\n" for n, body in enumerate(blocks))
    calls = (
        (draw.choice(joins) if draw else "{}").format(f"(B{n} → Reshape(Seq(_, 8)))")
        for n in range(len(blocks))
    )
    chain = " → ".join(calls)
    return f"{''.join(definitions)}net N = Seq({length}, 8) → {chain}\n expect causal"
