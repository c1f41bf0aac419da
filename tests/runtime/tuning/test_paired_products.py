"""The kernels for matrix products and attention, whether or not this machine would choose them."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracle import perturb
from torch import nn

from archdsl.runtime.examples import relative_error
from archdsl.runtime.tuning.cpu import paired
from archdsl.runtime.tuning.cpu.attention import attention
from archdsl.runtime.tuning.fused import Fused, Preactivated


def product(weight, x):
    return paired.Matrix(weight, None).times(x, paired.Rows.of(x))


def assert_as_accurate_as_a_plain_product(weight, x):
    """Each output against the size of its own terms, so that no large one can hide an error."""
    exact, terms = (
        x.double() @ weight.double().T,
        x.double().abs() @ weight.double().abs().T,
    )
    assert ((product(weight, x) - exact).abs() <= 3e-6 * terms).all()


@settings(max_examples=60)
@given(st.integers(1, 300), st.integers(1, 700), st.integers(1, 130), st.integers(1, 3))
def test_a_product_of_any_size_on_any_threads(rows, depth, outputs, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paired, "compiling", SimpleNamespace(threads=lambda: threads))
        assert_as_accurate_as_a_plain_product(
            torch.randn(outputs, depth), torch.randn(rows, depth)
        )


def test_ordinary_rows_are_paired():
    weight, x = torch.randn(32, 96), torch.randn(8, 96).relu()
    matrix = paired.Matrix(weight, None)
    # Only a paired product subtracts the columns' sums of pairs.
    matrix._held[1][:, 1] += 1
    assert (matrix.times(x, paired.Rows.of(x)) < x @ weight.T - 0.1).all()


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e3, 1e6, 1e20])
@pytest.mark.parametrize("features", [1, 5, 48, 96])
def test_values_of_very_different_sizes_keep_their_digits(scale, features):
    weight, x = torch.randn(70, 192), torch.randn(20, 192)
    uneven, blocks = torch.ones(192), weight.clone()
    uneven[:features], blocks[:40, :features] = scale, 0
    for each in (weight, blocks, torch.eye(192), weight / uneven.clamp(1e-12, 1e12)):
        assert_as_accurate_as_a_plain_product(each, x * uneven)
    assert_as_accurate_as_a_plain_product(
        weight * uneven[:70, None], x * uneven[:20, None] ** 0.5
    )


@pytest.mark.parametrize("value", [0, torch.inf, torch.nan])
def test_an_unusual_row_leaves_the_others_alone(value):
    weight, x = torch.randn(40, 100), torch.randn(12, 100)
    x[3], weight[7] = 0, 0
    x[3, 20] = value
    torch.testing.assert_close(
        product(weight, x), x @ weight.T, atol=1e-4, rtol=0, equal_nan=True
    )


@settings(max_examples=60)
@given(st.integers(1, 3), st.sampled_from([1, 3, 20, 64]), st.booleans(), st.data())
def test_any_convolution_is_a_product(rank, channels, is_channels_last, data):
    def numbers(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * rank))

    window = numbers(1, 3), numbers(1, 3), numbers(0, 2), numbers(1, 2)
    plain = Fused(getattr(nn, f"Conv{rank}d")(channels, 35, *window))
    if not any(plain.layer.padding):
        plain = Preactivated(
            perturb(getattr(nn, f"BatchNorm{rank}d")(channels)).eval(), plain
        )
    x = torch.randn(2, channels + 2, *numbers(5, 9))
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x)[
        :, 1:-1
    ]
    plain.requires_grad_(False)
    residual = torch.randn_like(plain(x))
    assert relative_error(paired.Paired(plain)(x, residual), plain(x, residual)) < 5e-6


@pytest.mark.parametrize(
    ("name", "activation"),
    [("gelu", nn.GELU()), ("gelu_tanh", nn.GELU("tanh")), ("silu", nn.SiLU())],
)
def test_smooth_activations_are_pytorchs(name, activation):
    x = torch.cat(
        [torch.linspace(-12, 12, 2001), torch.tensor([-1e9, -100, 100, 1e9])]
    )[:, None]
    found = paired.Matrix(torch.ones(1, 1), None, activation=name).times(
        x, paired.Rows.of(x)
    )
    torch.testing.assert_close(
        found.double(), activation(x.double()), atol=3e-7, rtol=1e-6
    )


@settings(max_examples=60)
@given(
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from([1, 8, 20, 64]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["none", "causal", "keys", "pairs", "bias"]),
)
def test_attention_is_pytorchs(queries, keys, features, shared, masking):
    q = torch.randn(2, queries, 4, features).transpose(1, 2)
    k, v = torch.randn(2, 2, shared, keys, features)
    masks = {
        "keys": torch.rand(2, 1, 1, keys) > 0.5,
        "pairs": torch.rand(queries, keys) > 0.9,
        "bias": 30 * torch.randn(4, queries, keys),
    }
    options = {
        "attn_mask": masks.get(masking),
        "is_causal": masking == "causal",
        "enable_gqa": True,
    }
    expected = F.scaled_dot_product_attention(q, k, v, **options)
    torch.testing.assert_close(
        attention(q, k, v, **options), expected, atol=2e-5, rtol=0
    )


def test_a_masked_key_has_no_share_at_all():
    q, k, v = torch.randn(3, 1, 1, 9, 4)
    huge = v.clone()
    huge[..., -1, :] = 3e38
    first, second = (
        attention(q, k, each, is_causal=True)[..., :-1, :] for each in (v, huge)
    )
    assert torch.equal(first, second)
