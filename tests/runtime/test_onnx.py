"""ONNX export. ARCHDSL_ONNX_ALL=1 runs one net of every bundled family, which takes minutes."""

import os

import onnx
import pytest
import safetensors.torch
import torch
from support.exported import onnx_session
from support.oracle import inputs_for, perturb

import archdsl
from archdsl.resources import bundled_nets
from archdsl.runtime.examples import relative_error, results
from archdsl.runtime.exporting import export_onnx

# Smaller than written, with the same layers.
SMALLER = {
    "vgg11": {"input": "3x32x32"},
    "unet": {"input": "3x32x32", "width": 8},
    "yolo": {"input": "3x64x64", "w": 8},
    "gpt2": {"input": "8", "depth": 2, "vocab": 99},
    "smollm2_135m": {"input": "8", "depth": 2, "vocab": 99},
    "bert_base": {
        "input": "Inputs(ids=[8], mask=[8], segments=[8])",
        "depth": 2,
        "vocab": 99,
    },
    "c3d": {"input": "3x16x32x32"},
    "vit_b_16": {"input": "3x32x32"},
    "mixer_b_16": {"depth": 2},
}
FIRST_OF_EACH = list(
    {path: net for net, path in reversed(bundled_nets().items())}.values()
)
NETS = (
    FIRST_OF_EACH
    if os.environ.get("ARCHDSL_ONNX_ALL")
    else ["lenet5", "unet", "crnn", "bert_base", "smollm2_135m"]
)


@pytest.mark.parametrize("net", NETS)
def test_onnx_runtime_gives_the_models_outputs_at_another_batch_size(net, run):
    overrides = SMALLER.get(net, {})
    model, report = (
        perturb(archdsl.load(net, **overrides)).eval(),
        archdsl.check(net, **overrides),
    )
    safetensors.torch.save_model(model, "weights.safetensors")
    options = [
        each
        for name, value in overrides.items()
        for each in (
            ("--input", value) if name == "input" else ("--set", f"{name}={value}")
        )
    ]
    result = run(
        "build",
        net,
        *options,
        "--emit",
        "onnx",
        "-o",
        "net.onnx",
        "--weights",
        "weights.safetensors",
    )
    assert result.exit_code == 0, result.stderr

    onnx.checker.check_model("net.onnx", full_check=True)
    inputs = inputs_for(report, batch=3)
    feed = {source.name: x.numpy() for source, x in zip(report.flat.inputs, inputs)}
    found = onnx_session("net.onnx").run(
        [name or "output" for name in report.flat.outputs], feed
    )
    with torch.no_grad():
        errors = [
            relative_error(torch.from_numpy(y), each)
            for y, each in zip(found, results(model(*inputs)))
        ]
    # The VAE's image comes from noise.
    assert max(errors[1:] if net == "vae" else errors) <= 1e-4


def test_it_says_when_the_weights_are_random(run):
    assert (
        "weights are random"
        in run(
            "build", "-e", "[2] → Linear(2)", "--emit", "onnx", "-o", "net.onnx"
        ).stderr
    )
    assert "add -o" in run("build", "lenet5", "--emit", "onnx").stderr


def exported(text, path, inputs=None):
    """The names in a net's ONNX file, once it has proved valid and to compute the net."""
    report, model = archdsl.check(text=text), perturb(archdsl.load(text=text))
    export_onnx(model, report.flat, path)
    onnx.checker.check_model(path, full_check=True)
    session = onnx_session(path)
    names = [
        [each.name for each in values]
        for values in (session.get_inputs(), session.get_outputs())
    ]
    inputs = inputs or inputs_for(report, batch=3)
    found = session.run(None, {name: x.numpy() for name, x in zip(names[0], inputs)})
    with torch.no_grad():
        expected = results(model(*inputs))
    torch.testing.assert_close(list(map(torch.from_numpy, found)), expected)
    return " → ".join(map(" ".join, names))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (
            "2×7×7 → GAP → FC(2) → Outputs(mean=Linear(2), relu=Tanh, linear=Abs, val_0=Exp)",
            "input → mean relu linear val_0",
        ),
        (
            "Inputs(linear=[2], p_fc1_weight=[2], relu=[2]) → FC(2) → Add(Id, p_fc1_weight, relu)",
            "linear p_fc1_weight relu → output",
        ),
        (
            "[2] → Linear(2) → Outputs(a=Id, b=Id, a_alias_1=DO, node_linear=Tanh)",
            "input → a b a_alias_1 node_linear",
        ),
        (
            "Inputs(a=[2], b=[2]) → Outputs(a=b, a_out=Id, b=Add(a, b), c=b)",
            "a b → a_out2 a_out b_out c",
        ),
        ("Inputs(output=[2]) → Tanh", "output → output_out"),
        ("[2] → Id", "input → output"),
        ("[2] → Outputs(input=Tanh, x=Abs)", "input → input_out x"),
        (
            "Inputs(self=[2], batch=[2], größe=[2]) → Outputs(class=Add(Id, batch), 出力=größe)",
            "self batch größe → class 出力",
        ),
    ],
)
def test_any_names_give_a_valid_file(text, names, tmp_path):
    assert exported(text, tmp_path / "net.onnx") == names


@pytest.mark.parametrize("options", ["", ", causal=true", ", kv_heads=1"])
def test_queries_whose_keys_are_all_masked(options, tmp_path):
    text = f"Inputs(x=Seq(3, 4), m=Ids(3)) → Attention(2, mask=m{options})"
    mask = torch.tensor([[0, 0, 0], [0, 1, 1], [1, 1, 0]])
    exported(text, tmp_path / "net.onnx", (torch.randn(3, 3, 4), mask))
