import copy
import os

import pytest
import safetensors.torch
import torch
from support.oracle import perturb
from torch import nn

import archdsl
from archdsl.runtime.deferring import DeferredDraws

SMALL = "net Small(classes = 3) = 2×8×8 → Conv(4, 3) → BN → ReLU → fc: Linear(classes)"


@pytest.fixture
def trained():
    return perturb(archdsl.load(text=SMALL)).state_dict()


def saved(state, path):
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(
        state, path
    )
    return path


def test_each_kind_of_source(trained, tmp_path):
    for source in [
        trained,
        saved(trained, tmp_path / "a.safetensors"),
        str(saved(trained, tmp_path / "a.pt")),
        saved({"epoch": 3, "state_dict": trained}, tmp_path / "b.pth"),
    ]:
        torch.testing.assert_close(
            archdsl.load(text=SMALL, weights=source).state_dict(), trained
        )


def test_a_checkpoint_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(archdsl.WeightsError, match="could run code"):
        archdsl.load(text=SMALL, weights=saved({"a": Trap()}, tmp_path / "a.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_cut_off_or_missing_file_is_a_clear_error(trained, tmp_path, name):
    with pytest.raises(archdsl.WeightsError, match="there is no file"):
        archdsl.load(text=SMALL, weights=tmp_path / name)
    path = saved(trained, tmp_path / name)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(archdsl.WeightsError, match="cannot read"):
        archdsl.load(text=SMALL, weights=path)


def test_every_misfit_is_listed_and_the_model_is_unchanged(trained):
    model = archdsl.load(text=SMALL)
    before = copy.deepcopy(model.state_dict())
    del trained["bn1.bias"]
    trained |= {"head.weight": torch.ones(2), "conv1.bias": torch.ones(5)}
    with pytest.raises(archdsl.WeightsError) as raised:
        archdsl.load_weights(model, trained)
    assert all(
        name in str(raised.value) for name in ("bn1.bias", "head.weight", "conv1.bias")
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_wrappers_prefixes_and_old_checkpoints(trained):
    wrapped = {
        f"module.{name}": tensor
        for name, tensor in trained.items()
        if "num_batches" not in name
    }
    report = archdsl.load_weights(archdsl.load(text=SMALL), wrapped)
    assert (len(report.loaded), report.skipped) == (8, ["bn1.num_batches_tracked"])


def test_skip_leaves_out_only_what_it_names(trained):
    model = archdsl.load(text=SMALL)
    head = model.fc.weight.clone()
    report = archdsl.load_weights(
        model, trained | {"aux.weight": torch.ones(1)}, skip=["fc", "aux.*"]
    )
    assert report.skipped == ["fc.weight", "fc.bias", "aux.weight"]
    assert torch.equal(model.fc.weight, head)
    assert torch.equal(model.conv1.weight, trained["conv1.weight"])
    with pytest.raises(archdsl.WeightsError, match="'head'"):
        archdsl.load_weights(model, trained, skip="head")


def test_an_override_starts_a_new_head_and_says_so(trained):
    with pytest.warns(UserWarning, match="Started anew: fc.weight and fc.bias"):
        model = archdsl.load(text=SMALL, classes=7, weights=trained)
    assert torch.equal(model.conv1.weight, trained["conv1.weight"])
    with pytest.raises(
        archdsl.WeightsError, match="conv1.bias: 5 in the checkpoint, 4 in the model"
    ):
        archdsl.load(
            text=SMALL, classes=7, weights=trained | {"conv1.bias": torch.ones(5)}
        )


def test_a_tied_weight_may_be_stored_once_but_not_twice_differently():
    model = archdsl.load(
        text="Ids(3) → e: Embed(5, 2) → fc: Linear(5, bias=false, tie=e)"
    )
    archdsl.load_weights(model, {"e.weight": torch.ones(5, 2)})
    assert model.fc.weight.sum() == 10
    with pytest.raises(archdsl.WeightsError, match="tied in the model"):
        archdsl.load_weights(
            model, {"e.weight": torch.ones(5, 2), "fc.weight": torch.zeros(5, 2)}
        )


def test_a_map_renames_transposes_splits_reshapes_and_ignores(tmp_path):
    (tmp_path / "map.toml").write_text(
        """ignore = ["steps"]
        [tensors]
        "both.*" = { split = ["a.*", "b.*"], transpose = true }
        "last.*" = { to = "c.*", reshape = true }"""
    )
    model = archdsl.load(
        text="[2] → a: Linear(2) → Tanh → b: Linear(3) → Tanh → c: Linear(1, bias=false)"
    )
    both = torch.randn(2, 5)
    checkpoint = {
        "both.weight": both,
        "both.bias": torch.arange(5.0),
        "last.weight": torch.ones(3, 1, 1),
        "steps": torch.ones(()),
    }
    assert archdsl.load_weights(
        model, checkpoint, map=tmp_path / "map.toml"
    ).ignored == ["steps"]
    assert torch.equal(model.a.weight, both.T[:2])
    assert model.b.bias.tolist() == [2, 3, 4]


def test_a_transpose_is_never_inferred():
    with pytest.raises(
        archdsl.WeightsError, match="2×3 in the checkpoint, 3×2 in the model"
    ):
        archdsl.load(
            text="[2] → Linear(3, bias=false)", weights={"fc1.weight": torch.ones(2, 3)}
        )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("nowhere.toml", "bundled are"),
        ({"rename": {}}, "rename"),
        ({"tensors": {"a": {"transpose": True}}}, "`to` or `split`"),
    ],
)
def test_a_faulty_map_is_a_clear_error(trained, given, words):
    with pytest.raises(archdsl.WeightsError, match=words):
        archdsl.load_weights(archdsl.load(text=SMALL), trained, map=given)


class Reordered(nn.Module):
    """Runs its equal branches in the other order, and has queries, keys and values in one layer."""

    def __init__(self, classes=3):
        super().__init__()
        self.up, self.gate, self.down = (
            nn.Linear(4, 6),
            nn.Linear(4, 6),
            nn.Linear(6, 4),
        )
        self.qkv, self.mix, self.last = (
            nn.Linear(4, 12),
            nn.Linear(4, 4),
            nn.Linear(4, classes),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.down(self.up(x) * self.gate(x).relu()))[:, None].chunk(
            3, -1
        )
        return self.last(
            self.mix(nn.functional.scaled_dot_product_attention(q, k, v)[:, 0])
        )


GATED = """net N(classes = 3) = Seq(5, 4) → Mul(Linear(6) → ReLU, Linear(6)) → Linear(4)
    → Attention(1) → head: Linear(classes)"""


def test_a_live_module_is_matched_by_running_it():
    source, model, x = Reordered(), archdsl.load(text=GATED), torch.randn(2, 5, 4)
    report = archdsl.load_weights(model, source)
    assert (report.matched_by, source.training) == ("execution order", True)
    assert report.error < 1e-5
    torch.testing.assert_close(model(x), source(x))


def test_a_live_module_with_another_head():
    source = Reordered()
    with pytest.warns(UserWarning, match="head.weight"):
        model = archdsl.load(text=GATED, classes=7, weights=source)
    assert torch.equal(model.fc1.weight, source.gate.weight)
    model = archdsl.load(text=GATED)
    archdsl.load_weights(model, Reordered(classes=9), skip=["head", "last"])


def test_a_live_module_that_computes_something_else_is_refused():
    model = archdsl.load(text=GATED.replace("ReLU", "Tanh"))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(archdsl.WeightsError, match="outputs differ"):
        archdsl.load_weights(model, Reordered())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_live_module_with_a_layer_to_spare_is_refused():
    source = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))
    with pytest.raises(archdsl.WeightsError, match="not in the model"):
        archdsl.load(text="[2] → Linear(3)", weights=source)


def test_only_the_weights_that_a_checkpoint_lacks_are_drawn():
    text = "net N(classes = 2) = [64] → FC(64) → Linear(classes, init=normal(3))"
    checkpoint = archdsl.load(text=text).state_dict()
    with pytest.warns(UserWarning, match="Started anew"):
        model = archdsl.load(text=text, weights=checkpoint, classes=100)
    assert torch.equal(model.fc1.weight, checkpoint["fc1.weight"])
    assert model.fc2.weight.std().item() == pytest.approx(3, rel=0.1)
    assert not model.fc2.bias.any()


def test_loading_a_whole_checkpoint_draws_nothing():
    checkpoint, state = archdsl.load("lenet5").state_dict(), torch.get_rng_state()
    archdsl.load("lenet5", weights=checkpoint)
    assert torch.equal(state, torch.get_rng_state())


def test_a_constructor_that_reads_its_random_weights_sees_them():
    with DeferredDraws():
        weight = torch.nn.Parameter(torch.zeros(100))
        torch.nn.init.uniform_(weight, 1, 2)
        doubled = 2 * weight.data
    assert doubled.min() >= 2


def test_a_model_with_weights_starts_in_evaluation_mode(trained):
    assert not any(
        m.training for m in archdsl.load(text=SMALL, weights=trained).modules()
    )
    model = archdsl.load(text=SMALL)
    archdsl.load_weights(model, trained)
    assert model.training


def test_the_report_is_true_of_a_skipped_tied_weight():
    model = archdsl.load(text="Ids(3) → e: Embed(5, 2) → fc: Linear(5, tie=e)")
    given = {"e.weight": torch.ones(5, 2), "fc.weight": torch.zeros(5, 2)}
    before = model.e.weight.clone()
    assert not archdsl.load_weights(model, given, skip=["e", "fc"]).loaded
    assert torch.equal(model.e.weight, before)
    with pytest.warns(UserWarning, match="being tied: fc.weight"):
        report = archdsl.load_weights(model, given, skip="fc")
    assert (report.loaded, report.skipped) == (["e.weight", "fc.weight"], ["fc.bias"])
    assert model.fc.weight.sum() == 10


@pytest.mark.parametrize("beside", [0.0, float("nan"), float("inf")])
def test_a_value_that_overflows_the_dtype_is_an_error(trained, beside):
    trained["bn1.running_var"][:2] = torch.tensor([65_504, beside])
    archdsl.load(text=SMALL, weights=trained, dtype=torch.float16)
    trained["bn1.running_var"][0] = 1e5
    archdsl.load(text=SMALL, weights=trained, dtype=torch.bfloat16)
    with pytest.raises(
        archdsl.WeightsError, match="overflow torch.float16.*\n.*running_var"
    ):
        archdsl.load(text=SMALL, weights=trained, dtype=torch.float16)


def test_a_map_takes_a_stacked_tensor_apart():
    model = archdsl.load(
        text="[4] → a: Linear(4, bias=false)^2 → b: Linear(2, bias=false)^2"
    )
    stacked, last = (
        torch.randn(2, 4, 4),
        {"b.0.weight": torch.ones(2, 4), "b.1.weight": torch.ones(2, 2)},
    )
    names = {"tensors": {"stack": {"to": "a.#.weight", "transpose": True}}}
    archdsl.load_weights(model, last | {"stack": stacked}, map=names)
    assert torch.equal(model.a[1].weight, stacked[1].T)
    with pytest.raises(archdsl.WeightsError, match="not in the model .*\n.*a.2.weight"):
        archdsl.load_weights(model, last | {"stack": torch.ones(3, 4, 4)}, map=names)


def test_a_map_that_fits_every_tensor_beats_starting_some_anew(tmp_path, monkeypatch):
    rule = '[tensors]\n"fc.*" = { to = "fc.*", reshape = true }'
    (tmp_path / "pointwise.toml").write_text(rule)
    monkeypatch.setattr("archdsl.runtime.weights.maps._BUNDLED", tmp_path)
    weight = torch.randn(5, 3, 1, 1)
    text = "net N(w = 4) = [3] → fc: Linear(w, bias=false)"
    model = archdsl.load(text=text, w=5, weights={"fc.weight": weight})
    assert torch.equal(model.fc.weight, weight.flatten(1))
