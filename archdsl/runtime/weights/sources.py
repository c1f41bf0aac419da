"""Find a checkpoint on disk or on the Hugging Face hub, and the state dicts inside it."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from archdsl.analysis.published import hub
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed
from archdsl.resources import HUB_PREFIX, MODEL_CONFIG
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.formats import read_saved, unreadable

Weights = str | os.PathLike[str] | Mapping[str, Any] | nn.Module
Config = Mapping[str, Any]

_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Checkpoint(NamedTuple):
    state_dicts: dict[str, dict[str, Tensor]]
    """Each group of named tensors, by the keys that lead to it, joined with dots."""
    config: Callable[[], Config | None]
    """Reads the `config.json` that belongs to it. On the hub that takes a request, so it waits."""


def read(source: Weights) -> Checkpoint:
    if isinstance(source, nn.Module):
        # The models of the transformers library carry theirs.
        settings = getattr(unwrapped(source), "config", None)
        config = getattr(settings, "to_dict", lambda: None)
        return Checkpoint(_state_dicts(source.state_dict(), "the source"), config)
    if not isinstance(source, str | os.PathLike):
        return Checkpoint(_state_dicts(source, "the source"), lambda: None)
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        name = source.removeprefix(HUB_PREFIX)
        path, find = _from_hub(name), partial(hub_file, name)
    else:
        path = _in_folder(Path(source).expanduser())
        find = partial(_beside, path)
    return Checkpoint(
        _state_dicts(_read_file(path), str(path)),
        lambda: _read_json(found) if (found := find(MODEL_CONFIG)) else None,
    )


def unwrapped(source: nn.Module) -> nn.Module:
    """The module inside, so that running it neither compiles nor waits for other processes."""
    if isinstance(source, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(source.module)
    compiled = dict(source.named_children()).get("_orig_mod")
    return source if compiled is None else unwrapped(compiled)


def _in_folder(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _CHECKPOINTS:
        if (path / name).exists():
            return path / name
    raise WeightsError(
        f"there is no file {listed(_CHECKPOINTS, 'or')} in {path}; give the checkpoint's own path"
    )


def _beside(path: Path, name: str) -> Path | None:
    return other if (other := path.with_name(name)).is_file() else None


def _read_file(path: Path) -> Any:
    try:
        if not (shards := _shards(path)):
            return read_saved(path)
        parts = [read_saved(path.with_name(shard)) for shard in shards]
        return {name: tensor for part in parts for name, tensor in part.items()}
    except FileNotFoundError as error:
        raise WeightsError(
            f'there is no file {error.filename}; a model on the hub is written "hf:owner/name"'
        ) from None
    except OSError as error:
        raise WeightsError(f"cannot read {error.filename}: {error.strerror}") from None


def _read_json(path: Path) -> Config:
    content = path.read_bytes()
    try:
        found = json.loads(content)
    except ValueError as error:
        raise unreadable(path, content, f"it is cut off or not JSON: {error}") from None
    if not isinstance(found, dict):
        raise unreadable(path, content, "it is not a JSON object")
    return found


def _shards(index: Path) -> list[str]:
    if not index.name.endswith(".index.json"):
        return []
    files = _read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise WeightsError(f"cannot read {index}: it has no weight_map")
    return sorted({Path(str(name)).name for name in files.values()})


def hub_file(name: str, file: str) -> Path | None:
    try:
        return hub.download(name, file)
    except UsageError as error:
        raise WeightsError(str(error)) from error.__cause__


def _from_hub(name: str) -> Path:
    for file in _CHECKPOINTS:
        path = hub_file(name, file)
        if path and all(hub_file(name, shard) for shard in _shards(path)):
            return path
    raise WeightsError(
        f"cannot get weights from hf:{name}: the hub is out of reach, "
        f"or the model has no {listed(_CHECKPOINTS, 'or')}"
    )


def _state_dicts(saved: Any, name: str) -> dict[str, dict[str, Tensor]]:
    """Plain values, groups of scores and an optimiser's state are passed over."""
    found = {}
    waiting, seen = [("", saved)], {id(saved)}
    for path, holder in waiting:
        if isinstance(holder, Mapping) and "param_groups" not in holder:
            items = list(holder.items())
            tensors = {str(k): v for k, v in items if isinstance(v, Tensor)}
            if any(tensor.dim() for tensor in tensors.values()):
                found[path] = tensors
        else:
            items = list(enumerate(holder)) if isinstance(holder, list | tuple) else []
        for key, value in items:
            if isinstance(value, Mapping | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                waiting.append((f"{path}.{key}" if path else str(key), value))
    if found:
        return found
    if isinstance(saved, Mapping) and all(
        isinstance(v, Tensor) for v in saved.values()
    ):
        # That of a net without weights.
        return {"": dict(saved)}
    raise WeightsError(
        f"{name} is not a state_dict, a mapping from names to tensors, and holds none. "
        "A whole pickled model is not opened, since it could run code; save model.state_dict() instead"
    )
