"""Use trained weights: prepare inputs exactly as training did, and read the outputs in the labels' terms."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from archdsl.advice.review import review_one
from archdsl.analysis.locate import locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.runs import Normalisation
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed
from archdsl.runtime.building import build, usable_device
from archdsl.runtime.tuning import optimize
from archdsl.training import choosing, decoding, images, prepared
from archdsl.training.examples import as_tensor
from archdsl.training.prepared import PreparedNet
from archdsl.training.provenance import Provenance, starting_weights
from archdsl.training.tasks import Regression


class Predictor:
    """A run, or a spec with published `weights`, together with its labels and its preprocessing.

    `task` is "class", "class of each position", "numbers" or "next token". `classes` names the
    outputs, and `model` is the plain net.
    """

    def __init__(
        self,
        spec: str | os.PathLike[str] | Report,
        weights: str | os.PathLike[str] | None = None,
        *,
        device: torch.device | str | int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """`mean`, `std` and `classes` are for weights that do not record them."""
        report = (
            spec if isinstance(spec, Report) else review_one(locate(spec), Overrides())
        )
        report.sound_circuit()
        assert report.target
        source = os.fspath(weights) if weights else report.target.weights
        if source is None:
            raise UsageError(
                "a spec has no weights to predict with; give them, or a run's folder in its place"
            )
        if (mean is None) != (std is None):
            raise UsageError("give both mean and std, or neither")
        provenance = Provenance(source)
        given = Normalisation(mean=list(mean), std=list(std)) if mean and std else None
        names = list(classes) if classes else provenance.labels
        if names and not provenance.recipe:
            report = prepared.with_classes(report.target, report.overrides, len(names))[
                0
            ]
        self.report, self.weights = report, source
        self.recipe = provenance.recipe_for(report, names, given)
        self.task, self.classes = self.recipe.task, self.recipe.classes
        self.model: nn.Module = build(report, device, None).eval()
        if restarted := starting_weights(self.model, source).restarted:
            raise UsageError(
                f"{source} has no {restarted[0]} for this net; train it first"
            )
        self._device = usable_device(device)
        self._net = PreparedNet(self.model, report, self.recipe).to(self._device).eval()

    def optimize(self, batch: int = 1) -> "Predictor":
        """From now on, calls run on `archdsl.optimize`'s form of the model. Returns itself."""
        self._net.net = optimize(self.model, batch)
        return self

    def prepare(self, *inputs: Any) -> Any:
        """The batch that `model` takes; a tuple of them if it has several inputs.

        An image is a path, a PIL image or an array of bytes with its channels last; give one or a
        list. For a run on arrays, give a batch for each input.
        """
        ready = self._net.inputs(*self._raw(inputs))
        return tuple(ready) if ready[1:] else ready[0]

    @torch.no_grad()
    def __call__(self, *inputs: Any) -> Tensor:
        """For each sample: its numbers, or else a probability for each class along the last axis."""
        return self.on_raw(*self._raw(inputs))

    @torch.no_grad()
    def on_raw(self, *raw: Tensor) -> Tensor:
        output: Tensor = self._net(*(x.to(self._device) for x in raw)).float().cpu()
        y = prepared.output_of(self.report).tensor
        if self.task == "numbers":
            return Regression(self.recipe).numbers(output).view(len(output), *y.shape)
        positions = () if self.task == "class" else y.spatial
        return output.softmax(-1).reshape(len(output), *positions, -1)

    def pixels(self, image: Any) -> Tensor:
        """One image at the net's input, from 0 to 255."""
        given = self.recipe.preprocessing
        assert given
        if isinstance(image, str | os.PathLike):
            image = Path(image).expanduser()
        elif not isinstance(image, Image.Image):
            image = np.asarray(image)
            if (
                image.dtype != np.uint8
                or image.shape[2:] not in ((), (3,), (4,))
                or image.ndim < 2
            ):
                raise UsageError(
                    f"an image must be bytes of [height, width] or [height, width, 3], "
                    f"not {image.dtype} {list(image.shape)}"
                )
        if isinstance(image, Path) and given.white is not None:
            # Training saw no such image, so it has no white for it.
            found = decoding.peak(image)
            if found and found[0] not in given.white:
                raise UsageError(
                    f"cannot read the image {image}: it has over 8 bits, and the training images did not"
                )
        return torch.from_numpy(
            images.pixels(image, given.image, given).astype(np.float32)
        )

    def _raw(self, inputs: tuple[Any, ...]) -> list[Tensor]:
        values = self.report.flat.inputs
        if len(inputs) != len(values):
            raise UsageError(
                f"{self.report.name} takes {listed(x.name for x in values)}"
            )
        if self.recipe.preprocessing:
            given = inputs[0] if isinstance(inputs[0], list | tuple) else inputs
            return [torch.stack(list(map(self.pixels, given))).to(self._device)]
        raw = (
            choosing.fitted(as_tensor(x), value, self.report)
            for x, value in zip(inputs, values)
        )
        return [x.to(self._device) for x in raw]
