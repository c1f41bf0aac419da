"""Read the labels and the preprocessing that timm and transformers save beside a checkpoint."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from archdsl.analysis.runs import Normalisation, Resizing
from archdsl.diagnostics import UsageError
from archdsl.resources import HUB_PREFIX, MODEL_CONFIG
from archdsl.runtime.weights.sources import hub_file

Config = dict[str, Any]

# Another file in a model's folder, such as finetuned.pt, need not be the one that they describe.
_DESCRIBED = r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?"

# What transformers' image processors take for the keys that a file leaves out.
_VIT = {"size": 224, "square": True, "resample": 2}
_CROPPING = {"do_center_crop": True, "crop_size": 224, "resample": 3}
_PROCESSORS: dict[str, Config] = {
    "ViT": _VIT,
    "Beit": _VIT | {"crop_size": 224, "resample": 3},
    "DeiT": _VIT | _CROPPING | {"size": 256},
    "ConvNext": {"size": 384, "crop_pct": 0.875, "resample": 3},
    "Bit": _CROPPING | {"size": 224},
    "CLIP": _CROPPING | {"size": 224},
    "MobileNetV1": _CROPPING | {"size": 256, "resample": 2},
    "MobileNetV2": _CROPPING | {"size": 256, "resample": 2},
}
_PROCESSOR_OF_MODEL = {
    **{name.lower(): name for name in _PROCESSORS},
    **dict.fromkeys(["swin", "swinv2"], "ViT"),
    **dict.fromkeys(["resnet", "regnet", "convnextv2", "cvt"], "ConvNext"),
}
_CONVNEXT_SQUASHES_FROM = 384


class PublishedFiles:
    """The `config.json` and `preprocessor_config.json` of a hub model or a local one, if it has them."""

    def __init__(self, weights: str) -> None:
        self._weights = weights
        self._model = self._read(MODEL_CONFIG)
        # Early timm models have these keys at the top.
        flat = self._model if {"architecture", "mean"} <= self._model.keys() else {}
        self._timm: Config = self._model.get("pretrained_cfg") or flat
        self._processor = {} if self._timm else self._read("preprocessor_config.json")

    def labels(self) -> list[str] | None:
        with self._understood():
            config = self._timm | self._model
            names = next(
                filter(None, map(config.get, ("id2label", "label_names", "labels"))),
                None,
            )
            if isinstance(names, dict):
                names = [names[str(number)] for number in range(len(names))]
            if names is None and self._timm and config.get("num_classes") == 1000:
                return _imagenet_labels()
            # transformers makes these up for a model that was given none.
            if not names or all(
                re.fullmatch(r"LABEL_\d+", str(each)) for each in names
            ):
                return None
            return [str(each) for each in names]

    def normalisation(self) -> Normalisation | None:
        with self._understood():
            if "mean" in self._timm:
                return Normalisation(mean=self._timm["mean"], std=self._timm["std"])
            config = self._processor
            if not config.get("do_normalize", True):
                config = config | {"image_mean": 0, "image_std": 1}
            if "image_mean" not in config:
                return None
            rescales = config.get("do_rescale", True)
            white = 255 * (config.get("rescale_factor", 1 / 255) if rescales else 1)
            mean, std = (
                [
                    each / white
                    for each in (value if isinstance(value, list) else [value])
                ]
                for value in (config["image_mean"], config["image_std"])
            )
            return Normalisation(mean=mean, std=std)

    def resize(self, height: int, width: int) -> Resizing | None:
        """How the published model's images are resized.

        For an input of another size than the model's own, the same share of an image is kept.
        """
        with self._understood():
            if self._timm:
                return _timm_resize(self._timm, height, width)
            if self._processor and self._processor.get("do_resize", True):
                return _transformers_resize(self._with_defaults(), height, width)
            return None

    def _with_defaults(self) -> Config:
        config = {
            key: each for key, each in self._processor.items() if each is not None
        }
        kind = config.get("image_processor_type") or config.get(
            "feature_extractor_type"
        )
        model = self._model.get(
            "model_type", "convnext" if "crop_pct" in config else "vit"
        )
        kind = kind or _PROCESSOR_OF_MODEL.get(model.replace("_", ""), model)
        family = re.sub(r"(ImageProcessor|FeatureExtractor)\w*", "", str(kind))
        if family not in _PROCESSORS:
            raise ValueError(f"the steps of {kind} are not known")
        return _PROCESSORS[family] | config | {"family": family}

    def _read(self, name: str) -> Config:
        if self._weights.startswith(HUB_PREFIX):
            path = hub_file(self._weights.removeprefix(HUB_PREFIX), name)
        else:
            place = Path(self._weights).expanduser()
            path = (
                place.parent if re.fullmatch(_DESCRIBED, place.name) else place
            ) / name
        if path is None or not path.is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise UsageError(f"cannot read {path}: {error}") from None

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (
            ArithmeticError,
            AttributeError,
            KeyError,
            TypeError,
            ValueError,
        ) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UsageError(
                f"cannot follow the configuration of {self._weights}: {cause}; "
                "to do without it, give a copy of the weights' file alone"
            ) from None


def _imagenet_labels() -> list[str]:
    """timm leaves out the labels of ImageNet-1k, and knows them by their count."""
    from torchvision.models import ResNet18_Weights

    return list(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])


def _timm_resize(config: Config, height: int, width: int) -> Resizing:
    mode = config.get("crop_mode") or "center"
    if mode not in ("center", "squash"):
        raise ValueError(f"the crop_mode {mode!r} is not known")
    kept = config.get("crop_pct") or 0.875
    own, larger = (config.get(key) or [] for key in ("input_size", "test_input_size"))
    if larger[1:] == [height, width] != own[1:]:
        kept = config.get("test_crop_pct") or kept
    return Resizing(
        size=(int(height / kept), int(width / kept)),
        squash=mode == "squash",
        interpolation=config.get("interpolation") or "bicubic",
        margin="round",
    )


def _transformers_resize(config: Config, height: int, width: int) -> Resizing:
    scaled = _sides(config["size"])
    squash = (
        "height" in config["size"]
        if isinstance(config["size"], dict)
        else config.get("square", False)
    )
    if config["family"] == "ConvNext":
        squash = scaled[0] >= _CONVNEXT_SQUASHES_FROM
        kept = 1 if squash else config["crop_pct"]
        size = int(height / kept), int(width / kept)
    else:
        crop = _sides(config["crop_size"]) if config.get("do_center_crop") else scaled
        size = height * scaled[0] // crop[0], width * scaled[1] // crop[1]
    return Resizing.model_validate(
        {
            "size": size,
            "squash": squash,
            "interpolation": Image.Resampling(config["resample"]).name.lower(),
            "margin": "floor",
        }
    )


def _sides(size: int | list[int] | Config) -> tuple[int, int]:
    match size:
        case {"height": height, "width": width} | [height, width]:
            return height, width
        case {"shortest_edge": int(side)} | int(side):
            return side, side
    raise ValueError(f"the size {size} is not known")
