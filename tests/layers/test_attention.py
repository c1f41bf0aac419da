"""The options of Attention, and the functions attend, rope and scan, against their references."""

import random
from itertools import product

import pytest
import torch
import transformers
from support.oracle import assert_ruff_clean, checked_model, perturb
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import archdsl
from archdsl.helpers import attention, rotary, scan
from archdsl.layers import Layout, Misfit, Tensor
from archdsl.layers.functions.sequences import Attend, Rope, Scan
from archdsl.runtime.weights.attention_config import RotarySetting, WindowSetting
from archdsl.runtime.weights.config import Loaded

SHORT, LONG = [1.0, 1.1, 1.3, 2.0], [1.0, 2.0, 5.0, 9.0]
SCALINGS = {
    "rope_factor=4": {"rope_type": "linear", "factor": 4.0},
    'rope_scaling="llama3", rope_factor=8, rope_length=32': {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
    'rope_scaling="yarn", rope_factor=4, rope_length=32': {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 32,
    },
    'rope_scaling="yarn", rope_factor=4, rope_length=32, rope_ramp=[2, 4], '
    "rope_truncate=false, rope_gain=1.5": {
        "rope_type": "yarn",
        "factor": 4.0,
        "beta_slow": 2.0,
        "beta_fast": 4.0,
        "truncate": False,
        "attention_factor": 1.5,
        "original_max_position_embeddings": 32,
    },
    f'rope_scaling="longrope", rope_factor=16, rope_length=8, rope_short={SHORT}, rope_long={LONG}': {
        "rope_type": "longrope",
        "factor": 16.0,
        "short_factor": SHORT,
        "long_factor": LONG,
        "original_max_position_embeddings": 8,
    },
}


def config_of(family, rope=(), **settings):
    parameters = {"rope_type": "default", "rope_theta": 100.0, **dict(rope)}
    return transformers.AutoConfig.for_model(
        family,
        **{
            "vocab_size": 8,
            "hidden_size": 16,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "max_position_embeddings": 128,
            "initializer_range": 0.4,
            "rope_parameters": parameters,
            "attn_implementation": "eager",
            "pad_token_id": None,
            "bos_token_id": None,
            "eos_token_id": None,
            **settings,
        },
    )


@pytest.mark.parametrize(
    ("family", "settings", "arguments"),
    [
        ("mistral", {"sliding_window": 3}, "bias=false, window=3"),
        ("qwen2", {}, 'bias="qkv"'),
        ("qwen3", {}, "bias=false, qk_norm=true"),
        (
            "gemma2",
            {"sliding_window": 4, "attn_logit_softcapping": 2.0},
            "bias=false, window=4, softcap=2, scale=256^-0.5",
        ),
        (
            "gemma3_text",
            {
                "sliding_window": 4,
                "rope_parameters": {
                    kind: {"rope_type": "default", "rope_theta": 100.0}
                    for kind in ("sliding_attention", "full_attention")
                },
            },
            "bias=false, window=4, scale=256^-0.5, qk_norm=true, norm_offset=1",
        ),
        (
            "glm",
            {"rope": {"partial_rotary_factor": 0.5}},
            'bias="qkv", rope_features=4, rope_interleaved=true',
        ),
        *(("llama", {"rope": v}, f"bias=false, {k}") for k, v in SCALINGS.items()),
    ],
)
def test_attention_is_that_of_transformers(family, settings, arguments):
    theirs = perturb(transformers.AutoModel.from_config(config_of(family, **settings)))
    layer, calls = theirs.eval().layers[0].self_attn, []
    layer.register_forward_hook(
        lambda _, __, named, y: calls.append((named["hidden_states"], y[0])),
        with_kwargs=True,
    )
    text = f"Seq(12, 16) → a: Attention(4, head_dim=8, kv_heads=2, causal=true, rope=100, {arguments})"
    ours = checked_model(text)
    ours.a.load_state_dict(layer.state_dict())
    assert_ruff_clean(archdsl.emit(text=text))
    for length in (3, 12):
        theirs(torch.randint(8, (2, length)))
        x, expected = calls.pop()
        torch.testing.assert_close(ours(x), expected, atol=1e-4, rtol=1e-4)


def conflicts(setting, config, chain):
    graph = archdsl.check(text=f"Seq(12, 8) → {chain}").flat
    origins = {
        node.key(name): f"layers.{number}.{name}"
        for number, node in enumerate(graph)
        for name in node.weights
    }
    return list(setting.conflicts(config, Loaded(graph, origins)))


@pytest.mark.parametrize("arguments", SCALINGS)
def test_a_config_says_which_rotary_options_to_set(arguments):
    setting = RotarySetting(check="rotary", keys=["rope_parameters"])
    config = config_of("llama", SCALINGS[arguments]).to_dict()
    (advice,) = conflicts(setting, config, "Attention(1, rope=100)")
    advised = advice.partition("set Attention(")[2].partition(") for")[0]
    for options in (arguments, advised):
        assert not conflicts(setting, config, f"Attention(1, rope=100, {options})")
    assert conflicts(setting, {}, f"Attention(1, rope=100, {arguments})")
    config["rope_parameters"]["rope_type"] = "dynamic"
    assert "no layer" in conflicts(setting, config, "Attention(1, rope=100)")[0]


def test_a_config_says_which_layers_have_a_window():
    setting = WindowSetting(check="window", keys=["sliding_window"])
    config = {
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    assert not conflicts(setting, config, "Attention(1, window=4) → Attention(1)")
    (advice,) = conflicts(setting, config, "Attention(1, window=4)^2")
    assert advice.endswith("set Attention(window=none) for attn2")


def by_definition(q, k, v, mask=True, bias=0, causal=False, scale=None, cap=None):
    if min(q.dim(), k.dim()) > 3 and 1 < k.size(-3) < q.size(-3):
        k, v = (t.repeat_interleave(q.size(-3) // t.size(-3), -3) for t in (k, v))
    scores = q @ k.mT * (scale or q.size(-1) ** -0.5)
    scores = (cap * (scores / cap).tanh() if cap else scores) + bias
    allowed = torch.ones_like(scores) * mask != 0
    allowed = allowed.tril() if causal else allowed
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize("mask", [None, [5], [5, 5]])
@pytest.mark.parametrize("bias", [None, [2, 5, 5], [5]])
def test_masks_windows_and_biases_combine(mask, bias):
    torch.manual_seed(0)
    shapes = {"mask": mask, "score_bias": bias}
    sides = {name: torch.randn(3, *shape) for name, shape in shapes.items() if shape}
    if mask:
        sides["mask"] = sides["mask"].relu()
    x = torch.randn(3, 5, 8, requires_grad=True)
    away = (torch.arange(5)[:, None] - torch.arange(5)).abs()
    for causal, window, cap in product([False, True], [None, 2], [None, 0.5]):
        inputs = "".join(f", {name}={shapes[name]}" for name in sides)
        options = f"causal={causal}, window={window}, softcap={cap}".lower()
        options += "".join(f", {name}={name}" for name in sides)
        model = archdsl.load(
            text=f"Inputs(x=Seq(5, 8){inputs}) → a: Attention(2, {options})"
        )
        a, four = model.a, {name: aligned(t, 4) for name, t in sides.items()}
        heads = by_definition(
            *(a.split_heads(each(x)) for each in (a.q_proj, a.k_proj, a.v_proj)),
            mask=four.get("mask", 1) * (away < (window or 5)),
            bias=four.get("score_bias", 0),
            causal=causal,
            cap=cap,
        )
        y = model(x, **sides)
        torch.testing.assert_close(y, a.o_proj(heads.transpose(1, 2).flatten(2)))
        assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ('rope=100, rope_scaling="dynamic"', '"longrope", not "dynamic"'),
        ('rope=100, rope_scaling="yarn"', "needs `rope_length`"),
        ("rope=100, rope_length=8", 'no use with rope_scaling="linear"'),
        ("rope_factor=2", "no use without `rope`"),
        ("rope=100, rope_features=6", "a head has 4 features"),
        ('bias="qz"', 'as in "qkv"'),
        ("score_bias=x", "heads×queries×keys is 2×5×5"),
        ("mask=x", "one value for each position"),
    ],
)
def test_attention_refuses(arguments, said):
    report = archdsl.check(text=f"Inputs(x=Seq(5, 8)) → Attention(2, {arguments})")
    assert [said in error.message for error in report.errors] == [True]


def test_init_leaves_the_norms_of_attention_neutral():
    text = "Seq(5, 8) → a: Attention(2, qk_norm=true, norm_offset={}, init=xavier)"
    assert archdsl.load(text=text.format(0)).a.q_norm.weight.tolist() == [1] * 4
    assert archdsl.load(text=text.format(1)).a.k_norm.weight.tolist() == [0] * 4


def test_rms_norm_with_an_offset_is_gemmas():
    theirs = perturb(transformers.models.gemma.modeling_gemma.GemmaRMSNorm(8))
    ours = checked_model("Seq(5, 8) → n: RMSNorm(eps=1e-6, offset=1)")
    ours.n.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 5, 8)
    torch.testing.assert_close(ours(x), theirs(x))


def aligned(t, dims):
    return t.reshape(len(t), *[1] * (dims - t.dim()), *t.shape[1:])


def computed(function, *tensors, **named):
    """What a function's formula gives, after holding its rules to that."""

    def described(t):
        return Tensor((1,)).reshaped(t.shape[1:], Layout.PLAIN)

    types = [*map(described, tensors)], {k: described(t) for k, t in named.items()}
    function.check(*types[0], **types[1])
    formula, inputs = (
        function.formula(*types[0], **types[1]),
        (*tensors, *named.values()),
    )
    text = formula.template.format(
        *(f"inputs[{n}]" for n in range(len(inputs))), training=False, **formula.values
    )
    y = eval(text, vars(attention) | vars(rotary) | vars(scan) | {"inputs": inputs})
    assert y.shape[1:] == function.output(*types[0], **types[1]).shape
    return y


@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ((), ()),
        ((4,), (4,)),
        ((4,), (2,)),
        ((4,), ()),
        ((1,), (3,)),
        ((), (3,)),
        ((3, 4), (3, 2)),
        ((3, 4), (4,)),
        ((2, 1, 2), (3, 1)),
    ],
)
def test_attend_is_its_definition_on_the_fused_kernel(queries, keys):
    torch.manual_seed(0)
    draw = random.Random(0)
    q, k, v = (torch.randn(2, *each, 5, 8) for each in (queries, keys, keys))
    dims = max(q.dim(), k.dim())
    scores = (*computed(Attend(), q, k, v).shape[1:-1], 5)
    for causal, *used in product([False, True], repeat=3):
        named = {
            name: torch.randn(
                2,
                *(draw.choice([n, n, 1]) for n in scores[draw.randint(0, dims - 1) :]),
            ).relu()
            for name, is_used in zip(("mask", "bias"), used)
            if is_used
        }
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            y = computed(
                Attend(causal=causal, scale=0.3, dropout=0.5), q, k, v, **named
            )
        expected = by_definition(
            *(aligned(t, dims) for t in (q, k, v)),
            **{name: aligned(t, dims) for name, t in named.items()},
            causal=causal,
            scale=0.3,
        )
        torch.testing.assert_close(y, expected)


@pytest.mark.parametrize(
    ("function", "shapes", "said"),
    [
        (Attend(), [(5,), (5, 8), (5, 8)], "positions and features"),
        (Attend(), [(5, 4), (5, 8), (5, 8)], "as many features"),
        (Attend(), [(5, 8), (4, 8), (5, 8)], "as many positions"),
        (Attend(), [(4, 5, 8), (3, 5, 8), (3, 5, 8)], "4 heads of queries"),
        (Attend(), [(2, 4, 5, 8), (3, 4, 5, 8), (5, 8)], "do not broadcast"),
        (Attend(causal=True), [(4, 8), (5, 8), (5, 8)], "as many queries"),
        (Rope(base=100), [(5, 7)], "2 halves"),
        (Scan(), [(5, 3), (4, 3)], "must be equal or 1"),
        (Scan(), [(5, 1), (5,)], "a column with a vector"),
    ],
)
def test_functions_refuse(function, shapes, said):
    with pytest.raises(Misfit, match=said):
        computed(function, *(torch.zeros(1, *shape) for shape in shapes))


@pytest.mark.parametrize("arguments", SCALINGS)
@pytest.mark.parametrize("features", [8, 16])
def test_rope_has_the_rates_of_transformers(arguments, features):
    parameters = SCALINGS[arguments] | {"partial_rotary_factor": 8 / features}
    config = config_of("llama", parameters, head_dim=features)
    rates, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=40)
    text = f"Seq(5, 8) → Attention(1, rope=100, rope_features=8, {arguments})"
    options = archdsl.check(text=text).layers[0].layer.rotary._asdict()
    x, angles = torch.randn(2, 40, features), torch.arange(40)[:, None] * rates
    turned = torch.complex(x[..., :4], x[..., 4:8]) * gain * (1j * angles).exp()
    torch.testing.assert_close(
        computed(Rope(**options), x),
        torch.cat([turned.real, turned.imag, x[..., 8:]], -1),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("length", [1, 2, 7, 300])
@pytest.mark.parametrize("shape", [(), (3,), (0, 1, 3), (0, 2, 3)])
def test_scan_is_its_recurrence(length, shape):
    a = torch.randn(2, *(n or length for n in shape), dtype=torch.float64)
    a = torch.where(a.abs() < 0.2, 0, a.clamp(-1.01, 1.01)).requires_grad_()
    b = torch.randn(2, length, 2, 3, dtype=torch.float64, requires_grad=True)
    full, states = aligned(a, 4).expand_as(b), [0]
    for t in range(length):
        states.append(full[:, t] * states[-1] + b[:, t])
    expected, y = torch.stack(states[1:], 1), computed(Scan(), a, b)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(scan.scan_in_pairs(full, b), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), (a, b)) for each in (y, expected))
    )


def test_a_growing_scan_stays_zero_until_it_is_fed():
    a, b = torch.full((1, 1000), 4.0), torch.zeros(1, 1000)
    b[0, -2] = 1
    for function in (scan.scan, scan.scan_in_pairs):
        assert function(a, b)[0].tolist() == [0] * 998 + [1, 4]


class Mixer(torch.nn.Module):
    def forward(self, x):
        h = scan.scan(x.tanh()[..., :1], x)
        q = rotary.rotate_start(rotary.rotate_interleaved, h, rotary.rotary_rates(h, 9))
        k = q[:, :, :2]
        y = attention.attend(q, k, k, mask=x[..., :1].mT > 1, bias=x[..., :1].mT)
        return y, attention.attend(*[h[:, :, 0, 0]] * 3, is_causal=True)


def test_the_functions_export_to_onnx():
    pytest.importorskip("onnxruntime")
    x, model = torch.randn(3, 37, 4, 3, 2), Mixer().eval()
    program = torch.onnx.export(model, (x[:2],), dynamic_shapes=({0: "batch"},))
    assert len(program.model.graph) < 400
    torch.testing.assert_close(tuple(program(x)), model(x), atol=1e-4, rtol=1e-4)
