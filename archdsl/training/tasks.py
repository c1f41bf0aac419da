"""What is learned: each task's loss, and how its results are added up into scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl.analysis.runs import Recipe
from archdsl.diagnostics.words import abridged, listed
from archdsl.training.scores import (
    MaskScores,
    NumberScores,
    Scored,
    Scores,
    TokenScores,
)
from archdsl.training.survey import Moments

IGNORED = -100


class Task(ABC):
    """Outputs are as `PreparedNet` gives them: [batch, positions, classes], or [batch, numbers]."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """The sum over the samples, of the mean over each one's positions."""
        target = target.reshape(len(output), -1)
        scores = output[:, : target.size(1)].flatten(0, 1)
        total = F.cross_entropy(
            scores, target.flatten(), reduction="sum", ignore_index=IGNORED
        )
        return total if target.size(1) == 1 else total / target.size(1)

    @abstractmethod
    def tally(self, tally: Any, output: Tensor, target: Tensor) -> Any:
        """What `scores` needs of the batches so far. Before the first, `tally` is None."""

    @abstractmethod
    def scores(self, tallies: Sequence[Any]) -> Scored:
        """The scores, from one tally for each process."""

    @abstractmethod
    def __str__(self) -> str: ...

    def _classes(self) -> str:
        return f"{len(self.recipe.classes)} classes ({listed(abridged(self.recipe.classes, 4))})"


class Classification(Task):
    def tally(self, tally: Any, output: Tensor, target: Tensor) -> Any:
        tally = tally or []
        tally.append((output[:, 0], target.flatten()))
        return tally

    def scores(self, tallies: Sequence[Any]) -> Scores:
        logits, labels = map(
            torch.cat, zip(*(batch for each in tallies for batch in each))
        )
        return Scores(logits, labels, self.recipe.classes)

    def __str__(self) -> str:
        return f"classification into {self._classes()}"


class Segmentation(Task):
    def tally(self, tally: Any, output: Tensor, target: Tensor) -> Any:
        count, is_labelled = len(self.recipe.classes), target != IGNORED
        pairs = (target * count + output.argmax(-1))[is_labelled]
        confusion = pairs.bincount(minlength=count**2).view(count, count)
        return (
            (len(output), confusion)
            if tally is None
            else (tally[0] + len(output), tally[1] + confusion)
        )

    def scores(self, tallies: Sequence[Any]) -> MaskScores:
        samples, confusions = zip(*tallies)
        return MaskScores(
            sum(samples), torch.stack(confusions).sum(0), self.recipe.classes
        )

    def __str__(self) -> str:
        return f"a class for each position, of {self._classes()}"


class Regression(Task):
    def _mean_and_std(self, like: Tensor) -> tuple[Tensor | int, Tensor | int]:
        return self.recipe.targets.tensors(like) if self.recipe.targets else (0, 1)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        mean, std = self._mean_and_std(target)
        scaled = ((target - mean) / std).to(torch.float32)
        return F.mse_loss(output.float(), scaled, reduction="sum") / output.size(1)

    def numbers(self, output: Tensor) -> Tensor:
        """The net's output in the labels' own units."""
        output = output.double()
        mean, std = self._mean_and_std(output)
        return output * std + mean

    def tally(self, tally: Any, output: Tensor, target: Tensor) -> Any:
        moments, squared, absolute = tally or (Moments(), 0, 0)
        errors = self.numbers(output) - target
        moments.add(target)
        return moments, squared + errors.square().sum(0), absolute + errors.abs().sum(0)

    def scores(self, tallies: Sequence[Any]) -> NumberScores:
        parts, squared, absolute = zip(*tallies)
        whole = Moments()
        for each in parts:
            whole.merge(each)
        return NumberScores(
            whole.count,
            whole.squares,
            torch.stack(squared).sum(0),
            torch.stack(absolute).sum(0),
        )

    def __str__(self) -> str:
        return "regression" + ", with the targets scaled" * bool(self.recipe.targets)


class NextToken(Task):
    def tally(self, tally: Any, output: Tensor, target: Tensor) -> Any:
        hits = (output[:, : target.size(1)].argmax(-1) == target).double().mean(1).sum()
        own = torch.tensor(
            [len(output), self.loss(output, target), hits], dtype=torch.float64
        )
        return own if tally is None else tally + own

    def scores(self, tallies: Sequence[Any]) -> TokenScores:
        samples, loss, hits = torch.stack(list(tallies)).sum(0).tolist()
        return TokenScores(int(samples), loss / samples, hits / samples)

    def __str__(self) -> str:
        return "predicting the next token"


def task_of(recipe: Recipe) -> Task:
    kinds = {
        "class": Classification,
        "class of each position": Segmentation,
        "numbers": Regression,
        "next token": NextToken,
    }
    task: Task = kinds[recipe.task](recipe)  # type: ignore[abstract]
    return task
