"""Save a model's weights under its publisher's names, for the transformers library to load."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from archdsl import files
from archdsl.analysis.checker import check_file, the_report
from archdsl.analysis.locate import Target, locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.published import Published
from archdsl.analysis.published.finding import from_config
from archdsl.graph import Graph
from archdsl.resources import MODEL_CONFIG
from archdsl.runtime import examples
from archdsl.runtime.building import origin_of
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.fitting import aliases
from archdsl.runtime.weights.maps import read_map

_WEIGHTS = "model.safetensors"
_HEADS = ("lm_head.", "classifier.")


def save_weights(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    like: str | os.PathLike[str] | None = None,
) -> None:
    """Write `model.safetensors` and `config.json` into a new or empty folder, as the publisher would.

    `like` names the published model, if `model` was not loaded by its name. The net may differ from
    that only in its number of classes.
    """
    origin, path = origin_of(model), Path(folder).expanduser()
    target = locate(like) if like else origin and origin.spec
    if not (origin and target and target.published):
        raise WeightsError(
            "this needs a model from archdsl.load, and the published one that it follows, "
            'as in like="hf:owner/name"'
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise WeightsError(f"{path} is not empty; give a new folder")
    published = _describing(target.published, origin.graph)
    family, state = published.family, model.state_dict(keep_vars=True)
    once = {
        name: state[name].detach()
        for name, tied in aliases(state).items()
        if name == tied[0]
    }
    # A class without a head holds its layers directly.
    is_bare = family.architecture(published.config).lower() == f"{family.name}model"
    tensors = {
        name
        if is_bare or name.startswith(_HEADS)
        else family.prefix + name: x.cpu().contiguous()
        for name, x in read_map(family.map).untranslate(once).items()
    }
    dtype = str(examples.placement(model)[1]).removeprefix("torch.")
    config = {**published.config, "dtype": dtype, "torch_dtype": dtype}
    with files.replacing(path) as scratch:
        scratch.mkdir()
        safetensors.torch.save_file(tensors, scratch / _WEIGHTS, {"format": "pt"})
        (scratch / MODEL_CONFIG).write_text(
            json.dumps(config, indent=2) + "\n", "utf-8"
        )


def _describing(published: Published, graph: Graph) -> Published:
    """`published` with the config that stands for this graph."""
    family, config = published.family, dict(published.config)
    part = family.in_part.get(family.architecture(config))
    if family.section:
        config = {"model_type": f"{family.name}_text", **config[family.section]}
    usual = part["saved_as"] if part else family.architecture(published.config)
    classes = next(iter(graph.outputs.values())).shape[-1]
    for architecture in dict.fromkeys([usual, *family.heads]):
        changed: dict[str, Any] = config | {"architectures": [architecture]}
        if "num_labels" in family.heads.get(architecture, {}).values() and (
            len(config.get("id2label", ())) != classes
        ):
            names = [f"LABEL_{number}" for number in range(classes)]
            changed.pop("num_labels", None)
            changed["id2label"] = dict(enumerate(names))
            changed["label2id"] = {name: number for number, name in enumerate(names)}
        found = from_config(json.dumps(changed), published.spec.name)
        target = Target(found.spec)
        if _layers(the_report(check_file(target, Overrides()), target).flat) == _layers(
            graph
        ):
            return found
    raise WeightsError(
        f"the net differs from {published.spec.name} in more than its classes, so that config would "
        "not describe it; change a copy of the config, and load that"
    )


def _layers(graph: Graph) -> list[object]:
    """What does not depend on the input's length."""
    return [
        (node.module, node.layer.arguments(), node.weights, node.tied_to)
        for node in graph
        if node.module and not node.equation or node.weights
    ]
