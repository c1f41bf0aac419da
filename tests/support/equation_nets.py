"""Small nets that between them use each kind of equation, for tests of all that runs a net."""

import torch

import archdsl
from support.oracle import inputs_for, perturb

NETS = {
    "standardised": """
        block WS(c, k, p) = x → Conv(c, k, p=p, weight=(w - mean(w, axis=[1, 2, 3], keep=true))
                                    * rsqrt(var(w, axis=[1, 2, 3], keep=true) + 1e-5) / 12)
          where w = Param([c, cin, k, k], normal(1))
        net N = 16×8×8 → WS(16, 3, 1) → BN → ReLU → Res(WS(16, 3, same)) → ReLU → WS(4, 2, same)""",
    "held_residual": """
        net N = 16×6×6 → a: Add(Conv(16, 3, p=1), table) → ReLU → Add(Conv(16, 3, p=1), table)
          → b: Id → (a * b) → Rearrange("c h w → (h w) c") → Linear(8) → BN → ReLU
          where table = Param([16, 6, 6], normal(1))""",
    "each": """
        net N = [3, 16, 8, 8] → Each(Res(Conv(16, 3, p=1) → BN) → ReLU → MP(2) → Tokens → Attention(2) → GAP)
          → Each(Linear(8) → ReLU) → GAP""",
    "views": """
        net N = 16×6×6 → y: Conv(16, 3, p=1) → Outputs(
          first=y[:8] → ReLU, whole=y, again=y, turned=y.T → Map(16, 6, 6) → CNN(16, 3),
          rows=y → Rearrange("c (h p) w → (h w) (p c)", p=2) → FC(4),
          rolled=roll(flip(y, axis=1), 2, axis=2))""",
    "windows": """
        block Windows(w) = attend(q, k, v, bias=table[back + w - 1], mask=back >= 0)
          → Rearrange("n t d → (n t) d") → Linear(cin)
          where (q, k, v) = split(x → Linear(3 * cin) → Rearrange("(n t) d → n t d", t=w), 3, axis=-1),
                i = arange(w), back = i[:, none] - i[none, :], table = Param([2 * w - 1], normal(1))
        net N = Seq(8, 4) → Windows(4) → LN""",
    "positions": """
        net N = Seq(8, 4) → y: Linear(4) → (y + sin(arange(x.shape[0])[:, none] * 301.7)) → FC(4)""",
    "mixture": """
        block Expert(n) = (a * silu(b) + shift) → Linear(cin)
          where (a, b) = split(x → Linear(2 * n), 2), shift = Param([n], 1)
        net N = Seq(4, 8) → Linear(8) → Res(MoE(Expert(4), 6, 2)) → FC(4)""",
    "scan": """
        net N = Seq(7, 4) → scan(sigmoid(x → Linear(4)), rope(x, 100)) → y: Id → cumsum(y, axis=0) → FC(4)""",
    "delta rule": """
        from "parts" import eye
        net N = Seq(7, 4) → k: L2Norm
          → matrix_scan(eye(4) - k[..., none] * k[:, none], k[..., none] * x[:, none])
          → Rearrange("t a b → t (a b)") → FC(4)""",
    "spectral": """
        net N = 4×6×8 → y: Conv(4, 1)
          → irfft(rfft(y, axis=[1, 2])[:, :, :3] * w, x.shape[2], axis=[1, 2]) → CNN(4, 1)
          where w = Param([4, 1, 3, 2], normal(1))""",
    "picking": """
        net N = Seq(6, 4) → y: Linear(4) → Outputs(
          best=y[places] * values[:, none], places=places, sorted=gather(y, places[:, none], axis=0),
          peak=one_hot(argmax(y, axis=1), 4) → Linear(2), kept=y if y > 0 else y[::-1])
          where (values, places) = topk(y[:, 0], 3, axis=0)""",
    "stored": """
        net N = [4] → Outputs(mean=(x @ basis) → Linear(2), spread=exp(log_std),
                              drawn=basis → Linear(3) → ReLU)
          where basis = Buffer([4, 4]), log_std = Param([2], -0.5)""",
    "modulated": """
        net N = Inputs(image=4×6×6, style=[3])
          → Conv(4, 3, p=1, weight=w * (style → Linear(4))[none, :, none, none]) → BN → ReLU
          where w = Param([4, 4, 3, 3], normal(0.2))""",
    "masked": """
        net N = Inputs(ids=Ids(5), mask=Ids(5)) → y: Embed(10, 4)
          → (attend(y, y, y, mask=mask[none, :]) + table[ids % 3] * mask[:, none]) → Linear(3)
          where table = Param([3, 4], normal(1))""",
    "normalised": """
        net N = 16×4×4 → y: Conv(16, 1) → (y * g / (mean(g, axis=0, keep=true) + 1e-6)) → CNN(16, 3, p=1)
          where g = norm(y, axis=[1, 2], keep=true)""",
}
OTHER_SIZES = {
    "standardised": (16, 5, 9),
    "each": (2, 16, 6, 10),
    "windows": (12, 4),
    "positions": (5, 4),
    "mixture": (1, 8),
    "scan": (10, 4),
    "delta rule": (10, 4),
    "spectral": (4, 5, 11),
    "picking": (9, 4),
}


def built(text):
    """The net in evaluation mode, with values in every weight and buffer."""
    model = archdsl.load(text=text).eval()
    for buffer in model.buffers():
        if buffer.isnan().all():
            buffer.normal_()
    return perturb(model)


def fresh_inputs(text, batch, dtype=torch.float32):
    """Others than those with which archdsl traces and checks a net."""
    drawn = inputs_for(archdsl.check(text=text), batch + 7, dtype=dtype)
    return [x[7:] for x in drawn]
