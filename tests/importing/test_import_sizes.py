"""At another size, an imported spec gives the model's answer or raises."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from support.importing import Custom, chain_of, conv
from torch import nn
from torchvision.transforms.functional import center_crop

import archdsl


class Refused(Exception):
    """The spec's `Within` does not take a size."""


def assert_agree_at(model, text, *shapes):
    loaded = archdsl.load(text=text, weights=model.state_dict()).eval()
    for shape in shapes:
        x = torch.randn(1, *shape)
        try:
            y = loaded(x)
        except AssertionError as error:
            raise Refused from error
        torch.testing.assert_close(y, model.eval()(x))


@pytest.mark.parametrize(
    ("function", "chain"),
    [
        (nn.Upsample(size=18), "Up(size=18)"),
        (nn.Upsample(size=(9, 5), mode="bilinear"), 'Up(size=[9, 5], mode="bilinear")'),
        (nn.Upsample(scale_factor=2), "Up(2)"),
        (lambda x: F.interpolate(x, [2 * n for n in x.shape[2:]]), "Up(2)"),
        (lambda x: x[:, :, 1:-1, 1:-1], "Crop(margin=1)"),
        (lambda x: x[..., 2:-2], "Crop(margin=[0, 2])"),
        (
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            "AP(3, s=2, p=1, count_include_pad=false)",
        ),
        (nn.AvgPool2d(2, ceil_mode=True), "AP(2, ceil=true)"),
        (nn.AvgPool2d(9), "AP(9)"),
        (nn.AdaptiveAvgPool2d(9), "AdaptiveAP(9)"),
        (lambda x: F.avg_pool2d(x, x.shape[2:]).flatten(1), "GAP"),
        (lambda x: F.max_pool2d(x, x.shape[2:]), "AdaptiveMP(1)"),
        (
            lambda x: x.flatten(2).mean(2),
            'Rearrange("c h w → c (h w)") → mean(axis=-1)',
        ),
    ],
)
def test_fixed_and_computed_sizes_keep_their_meaning(function, chain):
    model = Custom(lambda m, x: function(m.a(x)), a=conv())
    text = archdsl.from_module(model, (4, 9, 9))
    assert chain_of(text) == f"4×9×9 → a: Conv(4, 3, p=1) → {chain}"
    assert_agree_at(model, text, (4, 12, 12), (4, 19, 22))


@pytest.mark.parametrize("index", [0, 2, 4, -1, -2, -5])
def test_an_index_counts_from_the_end_that_the_model_counts_from(index):
    model = Custom(lambda m, x: m.a(x)[:, index], a=nn.Linear(3, 3))
    text = archdsl.from_module(model, "Seq(5, 3)")
    assert f"Select({index})" in text
    assert_agree_at(model, text, (8, 3))


def test_resizing_to_another_tensor_keeps_the_modules_names():
    def forward(m, x):
        skip = m.stem(x)
        deep = F.interpolate(m.down(skip), skip.shape[2:])
        return F.interpolate(
            m.head(torch.cat([deep, skip], 1)), x.shape[2:], mode="bilinear"
        )

    stem, down = (nn.Sequential(conv(), nn.MaxPool2d(2), conv()) for _ in range(2))
    model = Custom(forward, stem=stem, down=down, head=conv(8, 2))
    text = archdsl.from_module(model, (4, 8, 8))
    assert text.count("like=") == 2
    assert_agree_at(model, text, (4, 13, 18))


def test_resizing_inside_a_block_that_repeats():
    def pooled(m, x):
        return F.interpolate(m.a(F.max_pool2d(x, 2)), x.shape[2:]) + m.b(x)

    layers = nn.Sequential(*(Custom(pooled, a=conv(), b=conv()) for _ in range(3)))
    model = Custom(lambda m, x: m.layers(x), layers=layers)
    assert_agree_at(model, archdsl.from_module(model, (4, 8, 8)), (4, 13, 18))


def test_computed_padding_becomes_same():
    def padded(m, x):
        height, width = (2 - (n - 1) % 2 for n in x.shape[2:])
        return m.a(
            F.pad(
                x, [width // 2, width - width // 2, height // 2, height - height // 2]
            )
        )

    layers = nn.Sequential(*(Custom(padded, a=nn.Conv2d(4, 4, 3, 2)) for _ in range(3)))
    model = Custom(lambda m, x: m.layers(x), layers=layers)
    text = archdsl.from_module(model, (4, 12, 12))
    assert "Pad" not in text
    assert_agree_at(model, text, (4, 16, 17), (4, 10, 27))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :, 2:6, 2:6],
        lambda x: x[:, :, :8, :8],
        lambda x: x[..., : x.size(3) // 2],
        lambda x: F.interpolate(x, [n // 2 for n in x.shape[2:]]),
        lambda x: F.adaptive_avg_pool2d(x, x.size(2) // 2),
        lambda x: F.pad(x, [0, x.size(3) % 2]),
        lambda x: F.pad(x, [0, math.ceil(x.size(3) / 5) * 5 - x.size(3)]),
        lambda x: F.pad(x, [0, torch.tensor([x.size(2) - 1]) // 2]),
        lambda x: x / x.size(2) ** 0.5,
        lambda x: x + torch.arange(x.size(3)) / x.shape[-1],
        lambda x: x.flatten(2).tanh().view(-1, 4, *x.shape[2:]),
        lambda x: torch.cat([x, x.new_ones(x.size(0), 1, *x.shape[2:])], 1),
    ],
)
def test_sizes_that_are_computed_stay_expressions(function):
    model = Custom(lambda m, x: function(m.a(x)), a=conv())
    text = archdsl.from_module(model, (4, 8, 8))
    assert_agree_at(model, text, (4, 8, 8), (4, 13, 21), (4, 40, 9))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu() if x.size(2) % 2 else x,
        lambda x: x.relu() if x.size(2) > 8 else x,
        lambda x: x / int(x.size(2)),
        lambda x: sum(x[:, :, row] for row in range(x.size(2))),
        lambda x: center_crop(x, 6),
    ],
)
@pytest.mark.parametrize("size", [8, 9])
def test_a_spec_never_answers_differently_at_another_size(function, size):
    model = Custom(lambda m, x: function(m.a(x)), a=conv())
    text = archdsl.from_module(model, (4, size, size))
    assert_agree_at(model, text, (4, size, size))
    for other in (7, 8, 9, 12, 21):
        with contextlib.suppress(Refused):
            assert_agree_at(model, text, (4, other, other))


def test_a_branch_far_from_the_given_size_bounds_the_spec():
    model = Custom(
        lambda m, x: m.a(x).relu() if x.size(1) > 1000 else m.a(x), a=nn.Linear(2, 2)
    )
    text = archdsl.from_module(model, "Seq(8, 2)")
    assert_agree_at(model, text, (1, 2), (1000, 2))
    with pytest.raises(Refused):
        assert_agree_at(model, text, (1001, 2))
    assert not archdsl.check(text=text, input="Seq(1001, 2)").ok


def test_a_length_that_is_tested_in_a_tensor_bounds_the_spec():
    def forward(m, x):
        places = torch.arange(x.size(1))
        return m.a(x) * (places / 2 if places.max() + 1 > 500 else places)[:, None]

    text = archdsl.from_module(Custom(forward, a=nn.Linear(2, 2)), "Seq(8, 2)")
    assert [archdsl.check(text=text, input=f"Seq({n}, 2)").ok for n in (500, 501)] == [
        True,
        False,
    ]


def test_a_unet_takes_the_odd_sizes_that_the_model_takes():
    def grow(m, x, skip):
        x = m.up(x)
        x = F.pad(x, [0, skip.size(3) - x.size(3), 0, skip.size(2) - x.size(2)])
        return m.a(torch.cat([skip, x], 1))

    def forward(m, x):
        skip = m.stem(x)
        return m.grow(F.max_pool2d(skip, 2), skip)

    up = Custom(grow, up=nn.ConvTranspose2d(4, 4, 2, 2), a=conv(8, 2))
    model = Custom(forward, stem=conv(), grow=up)
    text = archdsl.from_module(model, (4, 8, 8))
    assert text.map is None
    assert_agree_at(model, text, (4, 12, 10), (4, 9, 15))


def test_a_view_with_fixed_sizes_means_that_the_model_takes_one_size():
    model = Custom(lambda m, x: m.a(x.view(-1, 4, 8, 8)), a=conv())
    assert (
        chain_of(archdsl.from_module(model, (4, 8, 8))) == "4×8×8 → a: Conv(4, 3, p=1)"
    )
