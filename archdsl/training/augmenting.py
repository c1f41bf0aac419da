"""Random crops and flips, the same for an image and its mask."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from archdsl.analysis.report import Report
from archdsl.analysis.runs import Recipe
from archdsl.diagnostics import UsageError
from archdsl.training.examples import Examples, Minibatch

_LEAST_AREA = 0.5


def require_suitable(report: Report, recipe: Recipe) -> None:
    x, *others = (each.tensor for each in report.flat.inputs)
    if others or not (recipe.preprocessing or (x.is_map and x.rank == 2)):
        raise UsageError(
            f"--augment crops and flips images, but {report.name} takes {x.describe()}"
        )
    if not recipe.classes:
        raise UsageError(
            "--augment could change the numbers that an image stands for; augment in a Dataset of your own"
        )


@dataclass(frozen=True)
class Augmented:
    examples: Examples
    has_masks: bool

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: Tensor) -> Minibatch:
        (images,), target = self.examples.batch(indices)
        assert target is not None
        height, width = size = images.shape[2:]
        shapes = 0.75 * width / height, width / height / 0.75
        change = v2.Compose(
            [
                v2.RandomResizedCrop(size, (_LEAST_AREA, 1), shapes),
                v2.RandomHorizontalFlip(),
            ]
        )
        if not self.has_masks:
            return Minibatch([torch.stack([change(x) for x in images])], target)
        # torchvision takes the nearest cell of a mask, so that no label is blended.
        pairs = (
            change(tv_tensors.Image(x), tv_tensors.Mask(y.view(size)))
            for x, y in zip(images, target)
        )
        images, masks = map(torch.stack, zip(*pairs))
        return Minibatch([images], masks.flatten(1))
