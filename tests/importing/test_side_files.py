"""The weights map and the constants that come with an imported spec."""

import copy
import json
import pickle
import tomllib
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import transformers
from support.exported import onnx_session
from torch import nn

import archdsl
from archdsl import UsageError, WeightsError


class Net(nn.Module):
    """Its two constants have one shape, as have the two layers that a spec names otherwise."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.randn(20), persistent=False)
        self.register_buffer("shift", torch.randn(20), persistent=False)
        self._first = nn.Linear(20, 20)
        self._second = nn.Linear(20, 20, bias=False)

    def forward(self, x):
        return self._second(self._first(x * self.gain + self.shift).tanh())


@pytest.fixture(scope="module")
def imported():
    torch.manual_seed(0)
    model = Net()
    return model, archdsl.from_module(model, (20,))


@pytest.fixture
def saved(imported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, spec = imported
    spec.save("net.arch")
    torch.save(model.state_dict(), "own.pt")
    return model


def agree(a, b, shape=(20,)):
    x = torch.randn(3, *shape)
    torch.testing.assert_close(a(x), b(x))


def test_the_models_own_checkpoint_loads_from_files_and_from_memory(saved, imported):
    agree(archdsl.load("net.arch", weights="own.pt"), saved)
    agree(archdsl.load("net.arch", weights=saved), saved)
    agree(archdsl.load(text=imported[1], weights=saved.state_dict()), saved)
    copied = pickle.loads(pickle.dumps(copy.deepcopy(archdsl.load("net.arch"))))
    assert archdsl.load_weights(copied, "own.pt").matched_by == "the spec's own map"
    agree(copied, saved)
    assert archdsl.fmt(text := Path("net.arch").read_text()) == text


def test_a_state_dict_of_the_loaded_model_loads_by_name(saved):
    first, second = archdsl.load("net.arch"), archdsl.load("net.arch")
    assert archdsl.load_weights(second, first.state_dict()).matched_by == "name"
    agree(first, second)


def test_constants_fill_their_buffers_without_weights_in_any_dtype(saved):
    model = archdsl.load("net.arch", dtype=torch.bfloat16)
    assert torch.equal(model.gain, saved.gain.bfloat16())
    assert archdsl.load("net.arch", device="meta").gain.is_meta


def test_a_map_keeps_its_rules_and_their_order_in_the_file(tmp_path):
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=32).eval()
    spec = archdsl.from_module(model, (3, 32, 32))
    path, map_file = spec.save(tmp_path / "vit.arch")
    rules = tomllib.loads(map_file.read_text())["tensors"]
    assert list(rules.items()) == list(spec.map["tensors"].items())
    safetensors.torch.save_file(model.state_dict(), tmp_path / "own")
    agree(archdsl.load(path, weights=tmp_path / "own"), model, (3, 32, 32))


@pytest.mark.parametrize("name", ["a.arch", "a.map.toml", "a.constants.safetensors"])
def test_nothing_is_overwritten(imported, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=f"{name} exists"):
        imported[1].save(tmp_path / "a.arch")
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(name, "mine")]


def test_a_lost_or_damaged_file_of_constants_is_named(saved, run):
    Path("net.constants.safetensors").write_bytes(b"cut")
    with pytest.raises(UsageError, match=r"cannot read .*net\.constants\.safetensors"):
        archdsl.load("net.arch")
    Path("net.constants.safetensors").unlink()
    with pytest.raises(RuntimeError, match=r"load net\.constants\.safetensors"):
        archdsl.load("net.arch")(torch.zeros(1, 20))
    with pytest.raises(WeightsError, match=r"net\.constants\.safetensors is missing"):
        archdsl.load("net.arch", weights="own.pt")
    assert "net.constants.safetensors is missing" in run("bench", "net.arch").stderr


def test_onnx_has_the_constants(saved, run):
    run("build", "net.arch", "--emit", "onnx", "-o", "net.onnx", "--weights", "own.pt")
    session, x = onnx_session("net.onnx"), torch.randn(2, 20)
    [y] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.tensor(y), saved(x))


def test_a_model_of_transformers_loads_under_the_names_that_it_saves(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=2, image_size=32, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    path = archdsl.from_module(model, (3, 32, 32)).save(tmp_path / "net.arch")[0]
    model.save_pretrained(tmp_path)
    names = safetensors.torch.load_file(tmp_path / "model.safetensors").keys()
    assert names != model.state_dict().keys()
    for weights in (tmp_path, model.state_dict(), model):
        agree(
            archdsl.load(path, weights=weights), lambda x: model(x).logits, (3, 32, 32)
        )


@pytest.mark.filterwarnings("error:Loaded")
def test_config_json_is_compared_with_the_imported_models(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    tokens = {"vocab_size": 20, "pad_token_id": 0, "eos_token_id": 1}
    config = transformers.Phi3Config(num_hidden_layers=1, **sizes, **tokens)
    model = transformers.Phi3ForCausalLM(config).eval()
    path = archdsl.from_module(model, "Ids(6)").save(tmp_path / "net.arch")[0]
    model.save_pretrained(tmp_path)
    net, file = archdsl.load(path), tmp_path / "config.json"
    written = json.loads(file.read_text())

    def load(**changes):
        file.write_text(json.dumps(written | changes))
        return archdsl.load_weights(net, tmp_path)

    assert load(attention_dropout=0.3, eos_token_id=2).config_checked
    with pytest.raises(WeightsError, match='hidden_act is "gelu", but .* "silu"'):
        load(hidden_act="gelu")
    with pytest.warns(UserWarning, match="lacks novelty"):
        assert not load(novelty=True).config_checked
    del written["rope_parameters"]
    assert load(rope_theta=10000.0).config_checked
    with pytest.raises(WeightsError, match=r"rope_theta is 500\.0"):
        load(rope_theta=500.0)


def test_a_table_that_transformers_does_not_save_is_a_constant():
    model = Net()
    model.shift = nn.Parameter(model.shift, requires_grad=False)
    model._keys_to_ignore_on_save = {"shift"}
    weights = {name: x for name, x in model.state_dict().items() if name != "shift"}
    agree(archdsl.load(text=archdsl.from_module(model, 20), weights=weights), model)


def test_a_constant_never_excuses_a_missing_weight(tmp_path):
    text = "[4] → Linear(4, bias=false)"
    path = by_hand(tmp_path, text, text, constants={"fc1.weight": torch.ones(4, 4)})
    with pytest.raises(WeightsError, match="missing"):
        archdsl.load(path, weights={})


def test_generated_source_says_how_to_fill_its_constants(saved):
    names = {"safetensors": safetensors, "path": "net.constants.safetensors"}
    exec(archdsl.emit("net.arch"), names)  # noqa: S102
    model = names["model"] = names["Net"]()
    *_, sentence, line = model.__doc__.strip().splitlines()
    assert names["path"] in sentence
    exec(line.strip(), names)  # noqa: S102
    assert torch.equal(model.gain, saved.gain)


def by_hand(tmp_path, text, edited, map=None, constants=None):
    """The path of a spec that was saved as `text` and then edited."""
    spec = archdsl.ImportedSpec(text)
    spec.map, spec.constants = map, constants or {}
    path = spec.save(tmp_path / "net.arch")[0]
    path.write_text(edited)
    return path


def test_a_map_follows_layers_that_an_edit_renumbers(tmp_path):
    path = by_hand(
        tmp_path,
        "[4] → Add(Linear(4, bias=false) → Tanh, Linear(4, bias=false) → Sigmoid)",
        "[4] → Add(Linear(4, bias=false) → Sigmoid, Linear(4, bias=false) → Tanh)",
        {"tensors": {"a": "fc1.weight", "b": "fc2.weight"}},
    )
    a, b = torch.randn(2, 4, 4)
    model = archdsl.load(path, weights={"a": a, "b": b})
    agree(model, lambda x: (x @ a.T).tanh() + (x @ b.T).sigmoid(), (4,))
    agree(archdsl.load(path, weights=model.state_dict()), model, (4,))


def test_an_edit_that_leaves_a_map_in_doubt_loads_nothing(tmp_path):
    path = by_hand(
        tmp_path,
        "[4] → Linear(4, bias=false) → Tanh",
        "[4] → Linear(4, bias=false) → Linear(4, bias=false) → Tanh",
        {"tensors": {"a": "fc1.weight"}},
    )
    with pytest.raises(WeightsError, match="ambiguous"):
        archdsl.load(path, weights={"a": torch.randn(4, 4)})


def test_constants_follow_buffers_that_an_edit_renumbers(tmp_path):
    block = "block Scale = x * gain where gain = Buffer([4])\n"
    text = block + "net N = [4] → Add(Scale → Tanh, Scale → Sigmoid)"
    edited = block + "net N = [4] → Add(Scale → Sigmoid, Scale → Tanh)"
    keys, (a, b) = archdsl.load(text=text).state_dict(), torch.randn(2, 4)
    path = by_hand(tmp_path, text, edited, constants=dict(zip(keys, (a, b))))
    agree(archdsl.load(path), lambda x: (x * a).tanh() + (x * b).sigmoid(), (4,))


def test_constants_whose_places_are_in_doubt_stay_blank(tmp_path):
    text = "block Scale = x * gain where gain = Buffer([4])\nnet N = [4] → Scale"
    constants = dict.fromkeys(archdsl.load(text=text).state_dict(), torch.randn(4))
    path = by_hand(tmp_path, text, text + " → Scale", constants=constants)
    assert all(x.isnan().all() for x in archdsl.load(path).buffers())


def test_a_run_keeps_working_without_the_spec(tmp_path, run):
    text = "net N = 1×8×8 → (x * gain) → Linear(10) where gain = Buffer([8, 8])"
    gain = torch.rand(8, 8)
    by_hand(tmp_path, text, text, constants={"gain": gain})
    result = run("train", "net.arch", "--data", "digits", "--epochs", 1, "--out", "run")
    assert result.exit_code == 0, result.stderr
    for path in tmp_path.glob("net.*"):
        path.unlink()
    # Its own spec is what a run resumes from if it was stopped in its first epoch.
    for spec in ("run", "run/spec/net.arch"):
        assert torch.equal(archdsl.load(spec).gain, gain)


def test_a_checkpoint_that_fits_in_two_ways_is_not_guessed(tmp_path):
    text, weight = "[4] → Linear(4, bias=false)", torch.randn(4, 4)
    rules = {"tensors": {"fc1.weight": {"to": "fc1.weight", "transpose": True}}}
    model = archdsl.load(by_hand(tmp_path, text, text, rules))
    with pytest.raises(WeightsError, match=r"net\.map\.toml.*map=\{\}"):
        archdsl.load_weights(model, {"fc1.weight": weight})
    for map, wanted in [({}, weight), (tmp_path / "net.map.toml", weight.T)]:
        archdsl.load_weights(model, {"fc1.weight": weight}, map=map)
        assert torch.equal(model.fc1.weight, wanted)


def test_two_names_may_share_a_target_if_their_tensors_are_equal():
    model, weight = archdsl.load(text="[4] → Linear(4, bias=false)"), torch.randn(4, 4)
    rules = {"tensors": {"a": "fc1.weight", "b": "fc1.weight"}}
    archdsl.load_weights(model, {"a": weight, "b": weight.clone()}, map=rules)
    assert torch.equal(model.fc1.weight, weight)
    with pytest.raises(WeightsError, match="two tensors"):
        archdsl.load_weights(model, {"a": weight, "b": -weight}, map=rules)
