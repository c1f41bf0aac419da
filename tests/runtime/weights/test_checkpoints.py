"""Checkpoints as training scripts save them, and as failed downloads leave them."""

import argparse
import collections
import datetime
import io
import json
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.oracle import perturb

import archdsl

NET = "[4] → body: (FC(4) → BN) → head: Linear(2)"


def weights(text=NET):
    return perturb(archdsl.load(text=text)).state_dict()


def behind(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_loads(source, state, **options):
    model = archdsl.load(text=NET)
    report = archdsl.load_weights(model, source, **options)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    return report


class Settings(dict):
    """A mapping with attributes, as configuration libraries make them."""


def everything_else():
    model = archdsl.load(text=NET)
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimiser.step()
    settings = Settings(lr=1, depth=2)
    settings.frozen = True
    return {
        "optimizer": optimiser.state_dict(),
        "args": argparse.Namespace(lr=1, data=Path("images")),
        "best": np.float64(0.5),
        "loss": torch.tensor(0.1),
        "counts": {np.int64(3): 1, Path("a"): 2},
        "random": (np.random.get_state(), torch.get_rng_state()),
        "history": [{"loss": torch.tensor(1.0)}] * 3,
        "recent": collections.deque([1, 2], maxlen=5),
        "meters": collections.defaultdict(list, loss=[1]),
        "settings": settings,
        "date": datetime.date(2020, 1, 1),
        "schedule": torch.optim.lr_scheduler.StepLR(optimiser, 1),
    }


FORMS = {
    "another key": lambda state: {"net": state, "epoch": 3},
    "nested keys": lambda state: {"nets": {"student": state}},
    "a list": lambda state: [state, 3],
    "plain values among the tensors": lambda state: {**state, "mask_values": [0, 1]},
    "a prefix": lambda state: {"state_dict": behind("net.model.", state)},
    "a compiled part": lambda state: {
        f"module.{name}".replace("body.", "body._orig_mod."): tensor
        for name, tensor in state.items()
    },
    "a mapping of its own class": lambda state: Settings(params=state),
    "objects": lambda state: {"weights": state, **everything_else()},
    "a discriminator": lambda state: {"D": weights("[2] → Linear(1)"), "G": state},
}


def torch_reads_the_old_format():
    file = io.BytesIO()
    torch.save({}, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    try:
        return torch.load(file) == {}
    except pickle.UnpicklingError:
        return False


OLD_FORMAT = pytest.mark.skipif(
    not torch_reads_the_old_format(), reason="this PyTorch refuses the old format"
)


@pytest.mark.skipif(torch_reads_the_old_format(), reason="this PyTorch reads it")
def test_the_old_format_is_named_where_pytorch_refuses_it(tmp_path):
    torch.save(weights(), tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(archdsl.WeightsError, match="before PyTorch 1.6"):
        archdsl.load(text=NET, weights=tmp_path / "a.pt")


@pytest.mark.parametrize("as_zip", [True, pytest.param(False, marks=OLD_FORMAT)])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, as_zip, tmp_path):
    state, path = weights(), tmp_path / "last.ckpt"
    torch.save(FORMS[form](state), path, _use_new_zipfile_serialization=as_zip)
    assert_loads(path, state)


@pytest.mark.parametrize("as_zip", [True, pytest.param(False, marks=OLD_FORMAT)])
def test_an_object_beside_the_weights_is_never_called(as_zip, tmp_path):
    class Trap:
        def __reduce__(self):
            return subprocess.call, (["touch", str(tmp_path / "ran")],)

    state, path = weights(), tmp_path / "a.pt"
    checkpoint = {"model": state, "args": Trap()}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=as_zip)
    allowed = set(torch.serialization.get_safe_globals())
    assert_loads(path, state)
    assert not (tmp_path / "ran").exists()
    left = set(torch.serialization.get_safe_globals()) - allowed
    assert "subprocess" not in str(left)


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: {"model": net, "n": 1}])
def test_a_whole_pickled_model_is_named_as_such(wrap, tmp_path):
    torch.save(wrap(torch.nn.Linear(2, 2)), tmp_path / "a.pt")
    with pytest.raises(archdsl.WeightsError, match=r"whole .*model.state_dict\(\)"):
        archdsl.load(text=NET, weights=tmp_path / "a.pt")


def test_the_content_decides_the_format_and_not_the_name(tmp_path):
    state = weights()
    safetensors.torch.save_file(state, tmp_path / "a.bin")
    torch.save(state, tmp_path / "a.safetensors")
    for path in tmp_path.glob("a.*"):
        assert_loads(path, state)


def test_of_several_state_dicts_that_fit_the_user_chooses():
    plain, averaged = weights(), weights()
    checkpoint = {"net": plain, "ema": averaged}
    with pytest.raises(archdsl.WeightsError, match="'net' and 'ema'.*key="):
        archdsl.load(text=NET, weights=checkpoint)
    assert assert_loads(checkpoint, averaged, key="ema").key == "ema"
    assert_loads({**plain, "ema": averaged}, plain, key="")
    with pytest.raises(archdsl.WeightsError, match="no tensors under 'best'.*ema.head"):
        assert_loads(checkpoint, plain, key="best")


def test_the_usual_key_is_taken_and_the_others_are_named():
    plain = weights()
    with pytest.warns(UserWarning, match="from 'state_dict'.*choose: state_dict_ema"):
        assert_loads({"state_dict_ema": weights(), "state_dict": plain}, plain)


def test_one_of_several_prefixes_is_chosen_by_key_or_skip():
    plain, averaged = weights(), weights()
    checkpoint = {"state_dict": behind("model.", plain) | behind("ema.", averaged)}
    with pytest.raises(archdsl.WeightsError, match="key="):
        archdsl.load(text=NET, weights=checkpoint)
    assert_loads(checkpoint, averaged, key="ema")
    assert_loads(checkpoint, plain, key="state_dict.model")
    assert_loads(checkpoint, plain, skip="ema")


@pytest.mark.parametrize("name", ["a.pt", "model.safetensors", "a.index.json"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
        (b"", "empty"),
    ],
)
def test_what_a_failed_download_leaves_is_named(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(archdsl.WeightsError, match=f"{name}: it is .*{words}"):
        archdsl.load(text=NET, weights=tmp_path / name)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        pytest.param(
            lambda *both: torch.save(*both, _use_new_zipfile_serialization=False),
            marks=OLD_FORMAT,
        ),
    ],
)
def test_a_file_cut_off_anywhere_is_named_as_such(save, tmp_path):
    model, path = archdsl.load(text=NET), tmp_path / "a.bin"
    save(weights(), path)
    whole = path.read_bytes()
    for length in [*range(10, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(archdsl.WeightsError, match="cut off"):
            archdsl.load_weights(model, path)


def test_a_missing_shard_is_named(tmp_path):
    state = weights()
    files = {name: f"{name.partition('.')[0]}.safetensors" for name in state}
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        part = {name: state[name] for name in state if files[name] == file}
        safetensors.torch.save_file(part, tmp_path / file)
    assert_loads(tmp_path, state)
    (tmp_path / "head.safetensors").unlink()
    with pytest.raises(archdsl.WeightsError, match="no file .*head.safetensors"):
        assert_loads(tmp_path, state)
