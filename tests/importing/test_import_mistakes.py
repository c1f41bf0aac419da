"""The classic mistakes are named with their layer, line, sizes and cure."""

import pytest
import torch
import torch.nn.functional as F
from support.importing import Custom, conv
from torch import nn

import archdsl


def complaint(model, input):
    try:
        spec = archdsl.from_module(model, input)
    except archdsl.ImportRefused as refused:
        return str(refused)
    return "\n".join([*spec.faults, *spec.warnings])


@pytest.mark.parametrize(
    ("forward", "layer", "input", "words"),
    [
        (
            lambda m, x: m.a(x)[0][:, -1],
            nn.LSTM(4, 8),
            "Seq(6, 4)",
            ["LSTM at a", "batch×6×4", "batch_first=True"],
        ),
        (
            lambda m, x: m.a(x, x, x)[0],
            nn.MultiheadAttention(4, 2),
            "Seq(6, 4)",
            ["MultiheadAttention at a", "batch_first=True"],
        ),
        (
            lambda m, x: m.a(x),
            nn.TransformerEncoderLayer(4, 2, 8),
            "Seq(6, 4)",
            ["a.self_attn", "batch_first=True"],
        ),
        (
            lambda m, x: m.a(x)[0],
            nn.GRU(4, 8),
            [4],
            ["GRU at a", "batch×4", "unsqueeze"],
        ),
        (
            lambda m, x: m.a(x),
            nn.Softmax(dim=0),
            [4],
            ["Softmax at a", "batch", "dim=1"],
        ),
        (lambda m, x: x - x.mean(0), None, [4], ["dim=0", "batch"]),
        (lambda m, x: x / x.sum(1), None, [2], ["batch×2", "keepdim=True"]),
        (
            lambda m, x: m.a(x.view(-1, 16)),
            nn.Linear(16, 2),
            [4, 4, 4],
            ["changes the batch", "(4·batch)×2", "x.size(0)"],
        ),
        (
            lambda m, x: m.a(x.view(6, x.size(0), -1))[0][-1],
            nn.LSTM(4, 8),
            "Seq(6, 4)",
            ["cuts across the samples", "transpose(0, 1)"],
        ),
        (
            lambda m, x: m.a(x.view(-1, 400)),
            nn.Linear(400, 2),
            [4, 8, 8],
            ["400", "4×8×8", "256", "flatten(1)"],
        ),
        (
            lambda m, x: m.a(F.adaptive_avg_pool2d(x, 1).squeeze()),
            nn.Linear(4, 2),
            [4, 8, 8],
            ["squeeze", "batch"],
        ),
        (
            lambda m, x: m.a[0](x),
            [nn.Linear(4, 4)],
            [4],
            ["self.a", "nn.ModuleList", "4×4"],
        ),
        (lambda m, x: m.a["one"](x), {"one": nn.Linear(4, 4)}, [4], ["nn.ModuleDict"]),
        (lambda m, x: nn.Linear(4, 2)(x), None, [4], ["never trains", "__init__"]),
        (
            lambda m, x: x * m.a,
            torch.rand(4, requires_grad=True),
            [4],
            ["nn.Parameter"],
        ),
        (lambda m, x: F.dropout(x, 0.2), None, [4], ["training=self.training"]),
        (
            lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
            None,
            "Seq(6, 4)",
            ["stays on", "self.training"],
        ),
        (
            lambda m, x: m.a(x),
            nn.BatchNorm2d(4),
            [4],
            ["BatchNorm2d at a", "batch×4", "BatchNorm1d"],
        ),
        (
            lambda m, x: m.a(x),
            nn.BatchNorm1d(4),
            [4, 8, 8],
            ["batch×4×8×8", "BatchNorm2d"],
        ),
        (
            lambda m, x: m.a(x),
            nn.Conv2d(1, 4, 3),
            [8, 8],
            ["Conv2d at a", "unsqueeze(1)"],
        ),
        (
            lambda m, x: m.a(x),
            nn.Sequential(nn.Embedding(26, 64), nn.Conv1d(64, 32, 3)),
            "Ids(100)",
            ["Conv1d at a.1", "64", "100", "transpose(1, 2)"],
        ),
        (
            lambda m, x: m.a(x),
            nn.Sequential(nn.Embedding(26, 64), nn.Conv1d(100, 32, 3)),
            "Ids(100)",
            ["slides along the 64 features", "transpose(1, 2)"],
        ),
        (
            lambda m, x: m.a(x),
            nn.Conv2d(3, 4, 3),
            [8, 8, 3],
            ["8×8×3", "permute(0, 3, 1, 2)"],
        ),
        (
            lambda m, x: m.a(x),
            nn.BatchNorm1d(4),
            "Seq(6, 4)",
            ["6×4", "transpose(1, 2)"],
        ),
        (
            lambda m, x: m.a(x),
            nn.LayerNorm(4),
            [4, 8, 8],
            ["4×8×8", "permute(0, 2, 3, 1)"],
        ),
        (
            lambda m, x: m.a(x),
            nn.Linear(32, 2),
            [32, 1, 1],
            ["Linear at a", "32×1×1", "nn.Flatten"],
        ),
        (
            lambda m, x: m.a(x),
            nn.Linear(784, 2),
            [1, 28, 28],
            ["1×28×28", "nn.Flatten"],
        ),
        (lambda m, x: m.a(x.flatten(1)), nn.Linear(400, 2), [4, 8, 8], ["400", "256"]),
        (lambda m, x: m.a(x) + x, conv(4, 6), [4, 8, 8], ["6×8×8", "4×8×8"]),
    ],
)
def test_a_mistake_is_named(forward, layer, input, words):
    said = complaint(Custom(forward, a=layer), input)
    assert [word for word in words if word not in said] == [], said
    assert f"{__file__}:{forward.__code__.co_firstlineno}: " in said
    assert "site-packages" not in said


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(4, 4)
        self.fc2 = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc1(x)


def test_a_layer_that_is_never_called():
    said = complaint(Forgetful(), [4])
    assert "Linear at fc2 is never called, so its 10 parameters never train" in said
    assert "self.fc2 = nn.Linear(4, 2)" in said


def test_a_size_fault_comes_before_a_gap_in_the_language():
    model = Custom(lambda m, x: m.a(x.atan().flatten(1)), a=nn.Linear(400, 2))
    said = complaint(model, [4, 8, 8])
    assert said.index("built for 400 features") < said.index("`atan`")


def test_a_line_in_a_library_is_never_shown():
    import timm

    model = timm.create_model("vit_tiny_patch16_224", depth=1)
    said = complaint(model, (3, 64, 64))
    assert "PatchEmbed at patch_embed" in said
    assert ".py" not in said
