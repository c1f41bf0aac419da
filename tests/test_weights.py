import copy
import os

import pytest
import safetensors.torch
import torch
from support.oracle import perturb

import archdsl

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
