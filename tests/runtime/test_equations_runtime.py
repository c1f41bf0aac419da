"""Nets with equations give the plain model's answer in all that runs them."""

import copy
import json
import pickle

import pytest
import safetensors.torch
import torch
from support.equation_nets import NETS, OTHER_SIZES, built, fresh_inputs
from support.exported import onnx_session
from support.kernels import force
from torch import nn

import archdsl
from archdsl.analysis import runs
from archdsl.diagnostics import UsageError
from archdsl.runtime import building
from archdsl.runtime.examples import results
from archdsl.runtime.exporting import export_onnx
from archdsl.runtime.modules import FormulaLayer
from archdsl.runtime.tuning.choices import Choices
from archdsl.runtime.tuning.cpu import slicing
from archdsl.training.prepared import PreparedNet, image_for

UNLOADED = "net N = [1, 8, 8] → Linear(10) → y: Id → (y if y > least else 0) where least = Buffer([10])"


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    force(monkeypatch, "oneDNN")


def assert_same(found, expected, tolerance=1e-4):
    torch.testing.assert_close(
        results(found),
        results(expected),
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
    )


def assert_same_on_other_inputs(fast, plain, name):
    for batch in (1, 2, 5):
        inputs = fresh_inputs(NETS[name], batch)
        assert_same(fast(*inputs), plain(*inputs))
    if name in OTHER_SIZES:
        x = torch.randn(2, *OTHER_SIZES[name])
        assert_same(fast(x), plain(x))


@pytest.mark.parametrize("name", NETS)
def test_optimize_is_right_on_other_inputs_in_slices_and_as_a_pickle(name, monkeypatch):
    force(monkeypatch, "Winograd", "oneDNN")
    monkeypatch.setattr(slicing, "_LARGEST_BYTES", 100)
    plain = built(NETS[name])
    fast = archdsl.optimize(plain, batch=5)
    assert_same_on_other_inputs(fast, plain, name)
    assert_same_on_other_inputs(*pickle.loads(pickle.dumps((fast, plain))), name)


@pytest.mark.parametrize("name", ["held_residual", "views", "windows", "normalised"])
def test_openvino_is_right_on_other_inputs(name, monkeypatch):
    force(monkeypatch, "OpenVINO", "oneDNN")
    plain = built(NETS[name])
    fast = archdsl.optimize(plain, batch=2)
    assert fast.tuning.engine == "OpenVINO"
    assert_same_on_other_inputs(fast, plain, name)


def test_openvino_gives_the_models_dtype(monkeypatch):
    force(monkeypatch, "OpenVINO")
    fast = archdsl.optimize(built("[4] → Linear(2)").bfloat16())
    assert fast(torch.ones(1, 4).bfloat16()).dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("name", "reason"),
    [("mixture", "experts"), ("picking", "ties"), ("masked", "ties")],
)
def test_openvino_gets_no_net_that_makes_choices(name, reason, monkeypatch):
    force(monkeypatch, "OpenVINO")
    tuning = archdsl.optimize(built(NETS[name])).tuning
    assert tuning.engine == "PyTorch"
    assert reason in tuning.left_out[0]


def test_a_computed_weight_becomes_the_layers_own(monkeypatch):
    force(monkeypatch, "Winograd")
    plain = built(NETS["standardised"])
    fast = archdsl.optimize(plain)
    formulas = {each.text for each in fast.modules() if type(each) is FormulaLayer}
    assert (fast.tuning.layers["Winograd"], formulas) == (2, {"F.relu(x0)"})
    assert not any(isinstance(each, nn.BatchNorm2d) for each in fast.modules())


def test_constants_are_a_snapshot_that_no_caller_can_change():
    plain, x = built(NETS["stored"]), torch.randn(1, 4)
    fast, expected = archdsl.optimize(plain), copy.deepcopy(plain)(x)
    for tensor in (*plain.state_dict().values(), *results(fast(x))):
        tensor.add_(1)
    assert_same(fast(x), expected)


def test_a_net_with_only_params_cannot_be_moved():
    fast = archdsl.optimize(built("net N = [4] → (x * w) where w = Param([4], 2)"))
    with pytest.raises(UsageError, match="move the original"):
        fast.double()


def test_noise_on_a_param_is_drawn_at_each_call():
    text = "net N = [4] → (x + (w → Noise)) where w = Param([4], 0)"
    fast, x = archdsl.optimize(built(text)), torch.zeros(1, 4)
    assert not torch.equal(fast(x), fast(x))


def test_a_replaced_layer_on_a_constant_runs_at_each_call():
    plain = built("net N = [4] → (x + (w → act: ReLU)) where w = Param([4], 0)")
    plain.act = nn.Tanh()
    assert nn.Tanh in map(type, archdsl.optimize(plain).modules())


def test_a_net_that_reads_sizes_is_fast_at_any_batch(monkeypatch):
    plain, x = built(NETS["positions"]), torch.randn(3, 8, 4)
    fast = archdsl.optimize(plain)
    monkeypatch.setattr(fast.program, "forward", None)
    assert_same(fast(x), plain(x))


def test_positions_stay_float32_in_a_16_bit_model():
    text = "net N = [64] → y: Linear(64) → (sin(arange(64) * 301.7 + (y > 99)) + y)"
    fast = archdsl.optimize(built(text), dtype=torch.bfloat16)
    assert fast.tuning.error < 0.02


@pytest.mark.parametrize("training", [False, True])
def test_kernels_are_timed_on_the_batch_that_each_makes(training, monkeypatch):
    jobs, forced = [], Choices.fastest
    monkeypatch.setattr(
        Choices, "fastest", lambda *a, **k: jobs.append(a[1]) or forced(*a, **k)
    )
    archdsl.optimize(built("[3, 4, 8, 8] → Each(Conv(4, 3))"), 2, training=training)
    assert (6, 4, 8, 8) in jobs[0]


def test_slices_count_what_each_folds_into_the_batch(monkeypatch):
    monkeypatch.setattr(slicing, "_LARGEST_BYTES", 2 * 3 * 8 * 4)
    fast = archdsl.optimize(built("[3, 4] → Each(Linear(8) → Linear(1))"), batch=6)
    (part,) = (
        m for m in fast.shortcut.first.layers.modules() if type(m) is slicing.Sliced
    )
    assert part.samples == 2


def optimized_after(equation):
    text = f"block Unit = x / norm(x, axis=0)\nnet N = [4] → ({equation}) → FC(4)"
    return archdsl.optimize(built(text))


@pytest.mark.parametrize(
    "equation",
    [
        "x / norm(x, axis=0)",
        "x * log(abs(x))",
        "x * (x * x)^-1",
        "sqrt(abs(x) - (x == 0))",
        "(abs(x) - (x == 0))^0.5",
        "1 % x",
        "0 * exp(100 - min(abs(1e9 * x), 100))",
        "x → MoE(Unit, 2, 1)",
    ],
)
def test_nan_from_an_equation_is_never_hidden(equation):
    assert optimized_after(equation)(torch.zeros(1, 4)).isnan().all()


@pytest.mark.parametrize(
    "equation",
    [
        "x / (norm(x, axis=0) + 1e-6)",
        "x / max(norm(x, axis=0), 1e-6)",
        "x * rsqrt(mean(x^2, axis=0) + 1e-6) + sqrt(abs(x))",
    ],
)
def test_an_equation_that_cannot_make_nan_costs_no_kernel(equation):
    assert optimized_after(equation).tuning.left_out == []


def test_a_net_that_needs_positive_inputs_is_still_compared():
    text = "net N = Seq(8, 8) → (x @ (log(x) → Linear(4, weight=w))) where w = Param([4, 8], 1)"
    plain = built(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(plain), "forward", lambda _, x: x.log() @ x[..., :4])
        with pytest.raises(UsageError, match="is off by"):
            archdsl.optimize(plain)


def test_a_net_may_look_things_up_by_its_inputs():
    for text in (
        "[4] → one_hot(int(x), 3) → Linear(2)",
        "Ids(6) → (one_hot(x, 3) + (x → Embed(99, 3)))",
    ):
        assert archdsl.optimize(built(text), batch=4).tuning.error < 1e-5


@pytest.mark.parametrize("name", NETS)
def test_the_training_form_has_the_same_gradients(name, monkeypatch):
    force(monkeypatch, "WinogradConv2d", "ConvolvingLinear")
    plain, inputs = built(NETS[name]).train(), fresh_inputs(NETS[name], 3)

    def gradients(model):
        loss = sum(y.sin().mean() for y in results(model(*inputs)))
        return torch.autograd.grad(loss, list(plain.parameters()))

    assert_same(gradients(archdsl.optimize(plain, training=True)), gradients(plain))


@pytest.mark.parametrize("name", NETS)
def test_other_dtypes_autocast_and_the_meta_device(name):
    text, plain = NETS[name], built(NETS[name])
    inputs = fresh_inputs(text, 2)
    expected = results(plain(*inputs))
    for dtype in (torch.float64, torch.bfloat16):
        model = copy.deepcopy(plain).to(dtype)
        found = results(model(*fresh_inputs(text, 2, dtype)))
        wanted = [y.to(dtype) if y.is_floating_point() else y for y in expected]
        assert_same(found, wanted, 1e-4 if dtype is torch.float64 else 0.1)
    fast = archdsl.optimize(plain)
    with torch.autocast("cpu"):
        for found, wanted in zip(results(fast(*inputs)), results(plain(*inputs))):
            assert_same(found.float(), wanted.float(), 0.1)
    # A mixture has no values there to choose its experts by.
    if name != "mixture":
        found = results(plain.to("meta")(*(x.to("meta") for x in inputs)))
        assert [y.shape for y in found] == [y.shape for y in expected]


@pytest.mark.parametrize("name", ["mixture", "windows"])
def test_torch_compile_takes_the_whole_graph(name):
    plain, inputs = built(NETS[name]), fresh_inputs(NETS[name], 2)
    compiled = torch.compile(plain, backend="eager", fullgraph=True)
    assert_same(compiled(*inputs), plain(*inputs))


def test_onnx_is_right_for_other_inputs_and_batches(tmp_path):
    text = """
        block Expert = Linear(4) → y: Id → (y * norm(y, axis=0))
        net N = Seq(5, 4) → y: Each(Linear(4)) → Outputs(
          mixed=y → MoE(Expert, 4, 1), scanned=scan(sigmoid(y), y), best=y[places] * values[:, none],
          gathered=gather(y, places[:, none], axis=0), attended=attend(y, y, y, bias=bias, mask=y @ y.T > 0))
          where (values, places) = topk(y[:, 0] + arange(5) / 99, 2, axis=0), bias = Buffer([5, 5])"""
    plain, path = built(text), tmp_path / "net.onnx"
    export_onnx(plain, archdsl.check(text=text).flat, path)
    session = onnx_session(path)
    # Equal tokens leave all experts but one without any.
    for x in (torch.randn(1, 5, 4), torch.randn(7, 5, 4), torch.ones(2, 5, 4)):
        found = session.run(None, {"input": x.numpy()})
        assert_same(list(map(torch.from_numpy, found)), plain(x))


@pytest.mark.parametrize(
    "command",
    [
        ["build", "--emit", "onnx", "-o", "out"],
        ["bench"],
        ["bench", "--training"],
        ["train", "--data", "digits", "--out", "out"],
    ],
    ids=" ".join,
)
def test_commands_refuse_a_buffer_without_values(command, run, tmp_path):
    (tmp_path / "net.arch").write_text(UNLOADED, "utf-8")
    result = run(command[0], "net.arch", *command[1:])
    assert result.exit_code != 0
    assert "the buffer least has no values" in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_buffer_in_an_expert_needs_values_until_they_are_loaded(tmp_path):
    text = "block E = x * b where b = Buffer([4])\nnet N = [4] → moe: MoE(E, 2, 1)"
    model, source, x = archdsl.load(text=text), built(text), torch.randn(3, 4)
    trainable = archdsl.optimize(model, training=True)
    with pytest.raises(UsageError, match=r"moe\.experts\.0\.b has no values"):
        archdsl.optimize(model)
    with pytest.raises(RuntimeError, match="has no values"):
        trainable(x)
    safetensors.torch.save_model(source, path := str(tmp_path / "w.safetensors"))
    archdsl.load_weights(model, path)
    assert_same([archdsl.optimize(model)(x), trainable(x)], [source(x)] * 2)


@pytest.mark.parametrize(
    ("end", "is_undone"),
    [
        ("softmax(y, axis=0)", True),
        ("softmax(y[none], axis=1)[0]", True),
        ('softmax(y, axis=0) → Rearrange("c → c 1")', True),
        ("softmax(y, axis=0)[::-1]", False),
    ],
)
def test_training_takes_the_logits_from_before_a_last_softmax(end, is_undone):
    text = f"[1, 2, 2] → y: Linear(3) → ({end})"
    net, x = built(text), torch.rand(2, 1, 2, 2)
    given = runs.Preprocessing(image=(1, 2, 2), mean=[0], std=[1])
    logits = PreparedNet(
        net, archdsl.check(text=text), runs.Recipe(preprocessing=given)
    )(255 * x)[:, 0]
    assert_same(logits, net.y(x.flatten(1)) if is_undone else net(x))


def test_a_net_with_equations_trains_and_its_run_loads(run, tmp_path):
    (tmp_path / "net.arch").write_text(
        """block Expert = x * silu(x → Linear(cin))
        net N = 1×8×8 → Rearrange("1 h w → h w") → Each(Linear(16, weight=w / norm(w, axis=1, keep=true)))
          → Res(MoE(Expert, 3, 2)) → Flatten → Linear(10) where w = Param([16, 8], normal(1))""",
        "utf-8",
    )
    options = "--data", "digits", "--epochs", 2, "--lr", 0.02, "--out", "out"
    assert run("train", "net.arch", *options).exit_code == 0
    history = json.loads((tmp_path / "out" / runs.HISTORY).read_text())
    assert history[-1]["accuracy"] > 0.8
    saved = safetensors.torch.load_file(tmp_path / "out" / runs.WEIGHTS)
    assert torch.equal(archdsl.load(tmp_path / "out").w, saved["w"])


def test_constants_count_towards_the_memory_that_load_needs(monkeypatch):
    monkeypatch.setattr(building, "_free_memory", lambda *_: 7999)
    text = "[1] → (x * (arange({}) + 1))"
    archdsl.load(text=text.format(999))
    with pytest.raises(building.DeviceError, match="need"):
        archdsl.load(text=text.format(1000))


def test_constants_can_be_written_to_as_ddp_does():
    text = '[3, 4] → (x * (arange(4) → Rearrange("t → h t", h=3)))'
    model = archdsl.load(text=text)
    (table,) = model.buffers()
    table.copy_(table + 1)
    assert model(torch.ones(1, 3, 4)).tolist() == [[[1, 2, 3, 4]] * 3]


def test_a_classifier_must_give_floats():
    with pytest.raises(UsageError, match="gives booleans"):
        image_for(archdsl.check(text="[1, 2, 2] → y: Linear(3) → (y > 0)"), 3)


def test_a_tensor_is_made_after_the_chain_whose_size_it_reads():
    text = """net N = Seq(5, 3) → (t * i[:, none] / i.shape[0])
      where t = x → Linear(4) → ReLU → Linear(4), i = arange(t.shape[0])"""
    model, x = archdsl.load(text=text), torch.randn(2, 7, 3)
    t = model.fc2(model.fc1(x).relu())
    assert_same(model(x), t * torch.arange(7)[:, None] / 7)


def test_torch_compile_takes_more_nets_than_it_would_recompile_one():
    for depth in range(1, 11):
        model, x = (
            archdsl.load(text=f"[2] → FC(2) → {'Tanh → ' * depth}Linear(1)"),
            torch.randn(3, 2),
        )
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), model(x))
