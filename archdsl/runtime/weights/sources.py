"""Read named tensors from a file or from the Hugging Face hub. No file is allowed to run code."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class WeightsError(UsageError):
    """The weights cannot be read, or do not fit. The model has not been changed."""


def read_file(path: Path) -> dict[str, Tensor]:
    if path.is_dir():
        path = next(
            (path / name for name in _CHECKPOINTS if (path / name).exists()),
            path / _CHECKPOINTS[0],
        )
    try:
        if path.name.endswith(".index.json"):
            return {
                name: tensor
                for shard in _shards(path)
                for name, tensor in read_file(path.with_name(shard)).items()
            }
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return tensors_of(
            torch.load(path, map_location="cpu", weights_only=True), str(path)
        )
    except FileNotFoundError:
        raise WeightsError(
            f'there is no file {path}; a model on the hub is written "hf:owner/name"'
        ) from None
    except pickle.UnpicklingError as error:
        message = f"{path} holds more than tensors, so it could run code; save model.state_dict() instead"
        raise WeightsError(message) from error
    except (
        OSError,
        EOFError,
        KeyError,
        IndexError,
        RuntimeError,
        safetensors.SafetensorError,
        json.JSONDecodeError,
    ) as error:
        raise WeightsError(f"cannot read {path} as a checkpoint: {error}") from error


def _shards(index: Path) -> list[str]:
    if index.suffix != ".json":
        return []
    return sorted(
        {
            Path(name).name
            for name in json.loads(index.read_bytes())["weight_map"].values()
        }
    )


def hub_file(name: str, file: str) -> Path | None:
    """`name` is `owner/model`, or `owner/model@revision`. None if the file is not to be had."""
    from huggingface_hub import errors, hf_hub_download

    repo, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repo, file, revision=revision or None))
    except errors.EntryNotFoundError:
        return None
    # A broken transfer raises the errors of whichever HTTP library the hub's client uses.
    except Exception as error:
        raise WeightsError(f"cannot get {file} from hf:{name}: {error}") from error


def read_hub(name: str) -> dict[str, Tensor]:
    for file in _CHECKPOINTS:
        path = hub_file(name, file)
        if path and all(hub_file(name, shard) for shard in _shards(path)):
            return read_file(path)
    raise WeightsError(
        f"cannot get weights from hf:{name}: the hub is out of reach, "
        f"or the model has no {listed(_CHECKPOINTS, 'or')}"
    )


def tensors_of(saved: Any, name: str) -> dict[str, Tensor]:
    """A `state_dict`, given bare or inside a training checkpoint."""
    if isinstance(saved, Mapping):
        if all(isinstance(value, Tensor) for value in saved.values()):
            return {str(key): value for key, value in saved.items()}
        wrappers = [key for key in _WRAPPERS if isinstance(saved.get(key), Mapping)]
        if len(wrappers) == 1:
            return tensors_of(saved[wrappers[0]], name)
    found = (
        f"the keys {', '.join(map(str, list(saved)[:8]))}"
        if isinstance(saved, Mapping)
        else f"a {type(saved).__name__}"
    )
    raise WeightsError(
        f"{name} is not a state_dict, a mapping from names to tensors: it has {found}"
    )
