"""Each way of running a layer or a net, whether or not it would be chosen on this machine."""

import copy
import logging
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import force
from support.oracle import inputs_for, perturb
from torch import nn

import archdsl
from archdsl.runtime.building import origin_of
from archdsl.runtime.examples import relative_error, results
from archdsl.runtime.tuning import choices, rewrites
from archdsl.runtime.tuning.cpu import (
    engine,
    native,
    onednn,
    paired,
    sharing,
    slicing,
    trainable,
    winograd,
)
from archdsl.runtime.tuning.fused import Fused
from archdsl.runtime.tuning.program import program_of
from archdsl.runtime.tuning.runner import as_module

widths = st.sampled_from([16, 32, 80, 144])
sizes = st.integers(3, 30)


def fused(layer, activation, name):
    module = Fused(layer).requires_grad_(False)
    module.activation, module.activation_name = activation, name
    return module


@settings(max_examples=40)
@given(
    st.integers(1, 5), widths, widths, sizes, sizes, st.integers(0, 1), st.booleans()
)
def test_winograd_gives_the_convolution_and_its_gradients(
    batch, channels, filters, height, width, padding, bias
):
    plain = nn.Conv2d(channels, filters, 3, padding=padding, bias=bias)
    fast = copy.deepcopy(plain)
    fast.__class__ = trainable.WinogradConv2d
    x = torch.randn(batch, channels, height, width, requires_grad=True)
    outputs = [conv(x) for conv in (fast, plain)]
    assert "Winograd" in outputs[0].grad_fn.name()
    gradient = torch.randn_like(outputs[1])
    found, expected = (
        [y.detach(), *torch.autograd.grad(y, [x, *conv.parameters()], gradient)]
        for y, conv in zip(outputs, (fast, plain))
    )
    assert max(map(relative_error, found, expected)) < 3e-5


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_winograd_divides_its_work_among_any_number_of_threads(threads, monkeypatch):
    monkeypatch.setattr(winograd, "compiling", SimpleNamespace(threads=lambda: threads))
    for size, filters in [(4, 16), (9, 320), (45, 64)]:
        x, weight = (
            torch.randn(1, 32, size, size),
            torch.randn(filters, 32, 3, 3, requires_grad=True),
        )
        y = F.conv2d(x, weight, padding=1)
        found, has_outliers = winograd.convolve(
            x,
            weight,
            winograd.winograd_weights(weight.detach()),
            torch.zeros(filters),
            1,
        )
        assert not has_outliers
        assert relative_error(found, y.detach()) < 3e-5
        assert (
            relative_error(
                winograd.weight_gradient(x, found),
                torch.autograd.grad(y, weight, found)[0],
            )
            < 3e-5
        )


@pytest.mark.parametrize("value", [40, 300, -9999, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("padding", [0, 1, 2])
def test_winograd_keeps_an_outlier_to_the_outputs_that_depend_on_it(value, padding):
    weight, bias = torch.randn(32, 16, 3, 3) / 12, torch.randn(32) / 10
    transformed = winograd.winograd_weights(weight)
    for row, column in [(0, 0), (3, 4), (4, 6), (5, 5), (6, 3), (12, 9)]:
        x = torch.rand(2, 16, 13, 10)
        x[1, row % 2 :: 15, row, column] = value
        y = F.conv2d(x, weight, bias, padding=padding)
        residual = torch.randn_like(y)
        found, _ = winograd.convolve(
            x, weight, transformed, bias, padding, residual, True
        )
        expected = (y + residual).relu()
        reach = F.conv2d(1.0 * ~(x.abs() <= 1), weight.abs(), padding=padding) > 0
        assert torch.equal(found.isnan(), expected.isnan())
        for part in (reach, ~reach):
            assert relative_error(found[part], expected[part]) < 1e-4


@pytest.mark.parametrize("outlier", [1, 1e6, torch.nan])
@pytest.mark.parametrize("frames", [1, 2, 5])
def test_winograd_takes_volumes(frames, outlier):
    plain = fused(nn.Conv3d(16, 32, 3, padding=1), nn.ReLU(), "relu")
    x, residual = torch.rand(2, 16, frames, 9, 6), torch.randn(2, 32, frames, 9, 6)
    x[0, 3, -1, 4, 2] = outlier
    found, expected = winograd.Winograd(plain)(x, residual), plain(x, residual)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("exact_rows", [0, 30, 37])
def test_streamed_rows_halve_their_weights_only_if_nothing_is_lost(exact_rows):
    linear, x = nn.Linear(48, 37).requires_grad_(False), torch.randn(3, 48)
    linear.weight[:exact_rows] = linear.weight[:exact_rows].bfloat16()
    streamed = native.Streamed(linear, None)
    first, *_, last = (streamed(x) for _ in range(6))
    torch.testing.assert_close(first, linear(x))
    assert torch.equal(first, last)
    assert (streamed._halves is not None) == (exact_rows == 37)


@pytest.mark.parametrize("shape", [(4, 5, 1, 1), (3, 40, 9, 11)])
@pytest.mark.parametrize("offset", [0, 100])
def test_batch_norm_trains_as_pytorchs(shape, offset):
    plain = perturb(nn.BatchNorm2d(shape[1]))
    fast, plain = copy.deepcopy(plain), plain.double()
    fast.__class__ = trainable.OwnBatchNorm2d
    x = (torch.randn(shape) + offset).contiguous(memory_format=torch.channels_last)
    gradient = torch.randn(shape)

    def step(norm, x):
        y = norm(x.requires_grad_())
        assert (y.grad_fn.name() == "BatchNormBackward") == (norm is fast)
        (slope,) = torch.autograd.grad(y, x, gradient.to(y), create_graph=True)
        (y * gradient + slope**2).sum().backward()
        return y, x.grad, norm.weight.grad, norm.bias.grad, *norm.buffers()

    for found, expected in zip(step(fast, x.clone()), step(plain, x.double())):
        torch.testing.assert_close(found, expected.to(found), rtol=2e-3, atol=2e-3)


def test_rms_norm_is_pytorchs():
    norm, x = perturb(nn.RMSNorm(37)), torch.randn(3, 37, 5).mT
    x[0, 0], x[0, 1, 4] = 0, torch.nan
    form = native.form_of(norm)
    assert type(form) is native.OnePassRMSNorm
    torch.testing.assert_close(form(x), norm(x), equal_nan=True)


def test_winograd_finds_no_outliers_in_ordinary_maps(photograph):
    first = nn.Conv2d(3, 16, 3).requires_grad_(False)
    weight = torch.randn(16, 16, 3, 3)
    transformed, strokes = winograd.winograd_weights(weight), torch.zeros(1, 3, 28, 28)
    strokes[..., 4:24, 13:15] = 1
    for image in (photograph, (photograph + 2.2) * 52, strokes):
        x = first(image).relu()
        assert not winograd.convolve(x, weight, transformed, torch.zeros(16), 1)[1]


ACTIVATIONS = [
    (None, "none"),
    (nn.ReLU(), "relu"),
    (nn.ReLU6(), "relu6"),
    (nn.SiLU(), "silu"),
    (nn.GELU(), "gelu"),
    (nn.GELU("tanh"), "gelu_tanh"),
    (nn.Hardswish(), "hardswish"),
    (nn.Tanh(), "tanh"),
]


@pytest.mark.parametrize(("activation", "name"), ACTIVATIONS)
@pytest.mark.parametrize("adds", [False, True])
def test_fused_kernels_add_and_activate(activation, name, adds):
    x = torch.randn(2, 16, 7, 16) * (1 if name == "tanh" else 10)
    for layer in [
        nn.Conv2d(16, 32, 3, padding=1),
        nn.Conv2d(16, 16, 3, 2, groups=16),
        nn.ConvTranspose2d(16, 8, 3, 2, 1, 1),
        nn.Linear(16, 5),
    ]:
        plain = fused(layer, activation, name)
        inputs = [x, torch.randn_like(layer(x))][: 1 + adds]
        before = [each.clone() for each in inputs]
        forms = [onednn.Packed(plain, x.shape)]
        forms += [
            form(plain)
            for form in (winograd.Winograd, paired.Paired)
            if form.suits(plain)
        ]
        assert (
            max(relative_error(form(*inputs), plain(*inputs)) for form in forms) < 3e-5
        )
        assert all(map(torch.equal, inputs, before))


def test_kernels_leave_a_wrong_input_to_pytorch_to_refuse():
    plain = fused(nn.Conv2d(16, 16, 3), None, "none")
    for form in (
        winograd.Winograd(plain),
        paired.Paired(plain),
        onednn.Packed(plain, (1, 16, 8, 8)),
    ):
        for x in (
            torch.randn(1, 32, 8, 8),
            torch.randn(1, 16, 2, 8),
            torch.randn(1, 16, 8, 8).double(),
        ):
            with pytest.raises(RuntimeError):
                form(x)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d((3, 2), (2, 1), ceil_mode=True),
        nn.MaxPool3d((2, 3, 2), (1, 2, 2), (1, 1, 0), ceil_mode=True),
    ],
)
def test_max_pool_is_pytorchs_even_for_nan(pool):
    x = torch.randn(2, 21, *[5] * isinstance(pool, nn.MaxPool3d), 10, 7)
    x[0, 3, 4, 4] = torch.nan
    torch.testing.assert_close(
        native.MaxPool(pool)(x), pool(x), rtol=0, atol=0, equal_nan=True
    )


def prepared(text):
    model = perturb(archdsl.load(text=text)).eval().requires_grad_(False)
    inputs = inputs_for(archdsl.check(text=text), batch=3)
    return (
        program_of(copy.deepcopy(model), origin_of(model)),
        inputs,
        results(model(*inputs)),
    )


@pytest.mark.parametrize(
    "chain",
    [
        "Conv(8, 3, s=2, p=1, g=2) → BN → ReLU6 → LRN(3, alpha=0.5) → MP(3, s=2, p=1, ceil=true) → Softmax",
        "ConvT(4, 3, s=2, p=1, op=1) → LeakyReLU(0.2) → AP(3, s=2, p=1) → AdaptiveAP(3) → FC(5)",
        "Mul(Id, GAP → Linear(4) → Hardsigmoid) → LN → Concat(Id, SiLU, Hardswish)",
        "Concat(GMP, GSP, Tokens → GSP)",
        "Shuffle(2) → GN(2) → Mish → PixelShuffle(2)",
        "Pad(1, mode='reflect') → Up(2, mode='linear') → Crop(7)",
        "Tokens → RMSNorm → Attention(2, kv_heads=1, rope=100)",
        "Tokens → LSTM(3, bidirectional=true) → GRU(2, last=true)",
        "AP(3, s=2, p=1, count_include_pad=false)",
        "Res(ChannelsLast → Linear(4) → Scale(2) → ChannelsFirst)",
        "Conv(4, 4, s=3, p=same) → Conv(4, 2, d=3, g=2, p=same) → Conv(2, 1, s=3, p=same)",
        "Tokens → ClassToken → PosEmbed → Attention(2, causal=true) → Transpose → Select(-1)",
        "Outputs(a=AdaptiveAP(1) → Sigmoid, b=Concat(Tanh, GELU, GELU(approx='tanh'), axis='width'))",
    ],
)
def test_openvino_gives_the_same_results(chain):
    text = f"[4, 10, 9] → {chain}"
    model, report = perturb(archdsl.load(text=text)).eval(), archdsl.check(text=text)
    examples = inputs_for(report, batch=3)
    run = engine.Engine(model, report.flat, examples, torch.float32)
    inputs = tuple(map(torch.randn_like, examples))
    assert (
        max(map(relative_error, results(run(inputs)), results(model(*inputs)))) < 1e-4
    )


@pytest.mark.parametrize(
    "text", ["Ids(4) → (x + 1) → Embed(9, 4)", "[4] → Add(Id, Noise)"]
)
def test_openvino_is_left_out_where_one_run_cannot_vouch_for_it(text):
    fast = archdsl.optimize(archdsl.load(text=text))
    assert "Left out: the OpenVINO engine" in str(fast.tuning)


def test_openvino_takes_token_ids_but_none_out_of_range(monkeypatch):
    force(monkeypatch, "OpenVINO")
    plain = archdsl.load(text="Ids(3) → Embed(900, 4) → Linear(2)")
    fast, ids = archdsl.optimize(plain), torch.tensor([[0, 899, 5]])
    assert fast.shortcut.first.engine.takes((ids,))
    torch.testing.assert_close(fast(ids), plain(ids))
    for wrong in (ids + 1, ids - 1):
        with pytest.raises(IndexError):
            fast(wrong)


def test_openvino_is_used_without_its_telemetry(python):
    script = """if True:
        import sys, archdsl
        archdsl.optimize(archdsl.load(text="[4] -> Linear(2)"))
        assert "openvino" in sys.modules
        print([name for name in sys.modules if name.startswith("openvino_telemetry")])"""
    assert python("-c", script).strip() == "[]"


def test_fusing_keeps_the_results_and_the_order():
    program, inputs, expected = prepared(
        "[4, 6, 6] → a: CNN(4, 1) → Add(Conv(4, 1), Conv(4, 1)) → GELU "
        "→ Res(Conv(4, 1)) → Add(a, Id) → Mul(Id, Id)"
    )
    rewrites.fuse(program)
    assert [node.kind for node in program.graph] == [
        "Conv",
        "Conv",
        "Conv",
        "Conv",
        "Add",
        "Mul",
    ]
    assert (
        max(map(relative_error, results(as_module(program)(*inputs)), expected)) < 1e-6
    )


def test_a_dense_block_shares_its_memory_and_its_passes():
    program, inputs, expected = prepared(
        "[4, 6, 5] → a: Concat(Id, BN → ReLU → Conv(3, 1)) → Concat(Id, BN → ReLU → Conv(2, 3, p=1))^2 "
        "→ Outputs(whole=Id, branch=a → Concat(Id, Tanh))"
    )
    rewrites.fuse(program)
    sharing.preactivate(program)
    sharing.append_in_place(program)
    kinds = [type(program.modules[node]).__name__ for node in program.graph]
    assert (kinds.count("Preactivated"), kinds.count("Appending")) == (1, 3)
    assert (
        max(map(relative_error, results(as_module(program)(*inputs)), expected)) < 1e-6
    )


@pytest.mark.parametrize(
    ("norm", "sliced"), [("BN", True), ("BN(track_running_stats=false)", False)]
)
def test_slicing_the_batch_keeps_the_results(norm, sliced, monkeypatch):
    monkeypatch.setattr(slicing, "_LARGEST_BYTES", 2 * 4 * 8 * 64)
    program, inputs, expected = prepared(
        f"[2, 8, 8] → Conv(8, 1) → {norm} → Concat(MP(4), AP(4)) → Linear(3)"
    )
    first, samples = slicing.plan(program, 3, torch.float32)
    assert (len(first), samples) == ((4, 2) if sliced else (0, 3))
    module = as_module(program, first, lambda part: slicing.Sliced(part, samples))
    assert relative_error(module(*inputs), expected[0]) < 1e-6


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Chooses among divisors, of which 1 is right and 0 raises. Returns the choice and the runs so far."""
    monkeypatch.setattr(choices.cache, "folder", lambda: tmp_path)
    runs = []

    def run(divisor):
        runs.append(divisor)
        return torch.tensor([1 / divisor])

    def choose(**divisors):
        chooser = choices.Choices()
        ways = {name: partial(int, each) for name, each in divisors.items()}
        name, _ = chooser.fastest("job", ways, run, 1e-4)
        chooser.save()
        return name, len(runs)

    return choose


def test_a_choice_is_remembered_and_never_falls_on_a_wrong_way(choose, tmp_path):
    assert [choose(plain=1, wrong=2) for _ in range(2)] == [("plain", 2)] * 2
    next(tmp_path.iterdir()).write_text("[damaged")
    assert choose(plain=1, wrong=2) == ("plain", 4)


def test_a_choice_is_made_again_on_another_processor(choose, monkeypatch):
    assert choose(plain=1, wrong=2) == ("plain", 2)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "other"})
    assert choose(plain=1, wrong=2) == ("plain", 4)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    assert choose(plain=1, wrong=2) == ("plain", 6)


def test_a_way_that_raises_is_reported_each_time(choose, caplog):
    assert [choose(plain=1, broken=0)[0] for _ in range(2)] == ["plain"] * 2
    report = (
        "optimize leaves out broken, which raised ZeroDivisionError: division by zero"
    )
    assert caplog.messages == [report] * 2


def test_a_failed_conversion_leaves_logging_as_it_was():
    engine = pytest.importorskip("archdsl.runtime.tuning.cpu.engine")

    class Unconvertible(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    root = logging.getLogger()
    before = root.level, root.filters[:]
    with pytest.raises(Exception, match="eig"):
        engine.converted(Unconvertible(), (torch.eye(3)[None],))
    assert (root.level, root.filters) == before


def test_a_remembered_way_that_cannot_be_made_gives_way():
    def refuse():
        raise NotImplementedError

    def run(_):
        return torch.ones(1)

    ways, remembering = {"plain": int, "quick": int}, choices.Choices()
    remembering._known[choices._digest(("job", list(ways)))] = "quick"
    assert remembering.fastest("job", ways, run, 0)[0] == "quick"
    assert remembering.fastest("job", ways | {"quick": refuse}, run, 0)[0] == "plain"
