"""How well a net has done its task."""

import math
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics.functional import classification as metrics

from archdsl.diagnostics import UsageError


class Scored(ABC):
    samples: int
    """Needed by the default `to_json` and `summary`."""

    @property
    @abstractmethod
    def headline(self) -> dict[str, float]:
        """What the history keeps of each epoch, the most telling first."""

    @property
    def baseline(self) -> str | None:
        """The way of guessing that it does no better than, if there is one."""
        return None

    def to_json(self) -> dict[str, Any]:
        return {"samples": self.samples, **self.headline}

    def table(self) -> list[list[str]]:
        """A table with its heading; or no rows at all."""
        return []

    def summary(self) -> str:
        text = described(self.headline)
        return f"{text[0].upper()}{text[1:]}, on {self.samples:,} samples"


TITLES = {
    "accuracy": "Accuracy",
    "miou": "Mean IoU",
    "r2": "R²",
    "mae": "MAE",
    "perplexity": "Perplexity",
}


def described(figures: dict[str, float]) -> str:
    forms = {
        "accuracy": "accuracy {:.2%}",
        "miou": "mean IoU {:.4f}",
        "perplexity": "perplexity {:,.3f}",
    }
    return ", ".join(
        forms.get(key, TITLES[key] + " {:.4g}").format(x) for key, x in figures.items()
    )


def _cell(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.4f}"


class ClassScore(NamedTuple):
    """A ratio with nothing to divide by is None."""

    name: str
    tp: int
    fp: int
    fn: int
    tn: int
    precision: float | None
    recall: float | None
    ap: float | None


@dataclass(frozen=True)
class Scores(Scored):
    logits: Tensor
    labels: Tensor
    classes: list[str]

    def __post_init__(self) -> None:
        if not self.logits.isfinite().all():
            raise UsageError(
                "the net's outputs are not all finite, so they cannot be scored"
            )

    @cached_property
    def _probabilities(self) -> Tensor:
        # In float32, confident predictions would all round to 1 and tie.
        return self.logits.double().softmax(1)

    @cached_property
    def confusion(self) -> Tensor:
        """A row for each true class."""
        return metrics.multiclass_confusion_matrix(
            self.logits.argmax(1), self.labels, len(self.classes)
        )

    @cached_property
    def per_class(self) -> list[ClassScore]:
        counts = metrics.multiclass_stat_scores(
            self.logits.argmax(1), self.labels, len(self.classes), average=None
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No positive samples")
            aps = metrics.multiclass_average_precision(
                self._probabilities, self.labels, len(self.classes), average=None
            )
        return [
            ClassScore(
                name,
                tp,
                fp,
                fn,
                tn,
                precision=tp / (tp + fp) if tp + fp else None,
                recall=tp / samples if samples else None,
                ap=ap if samples else None,
            )
            for name, (tp, fp, tn, fn, samples), ap in zip(
                self.classes, counts.tolist(), aps.tolist()
            )
        ]

    @property
    def accuracy(self) -> float:
        return int(self.confusion.trace()) / len(self.labels)

    @property
    def headline(self) -> dict[str, float]:
        return {"accuracy": self.accuracy}

    @property
    def baseline(self) -> str | None:
        return _one_class(self.confusion)

    def table(self) -> list[list[str]]:
        rows = (
            [name, *(f"{count:,}" for count in (tp, fp, fn, tn)), *map(_cell, ratios)]
            for name, tp, fp, fn, tn, *ratios in self.per_class
        )
        return [["Class", "TP", "FP", "FN", "TN", "Precision", "Recall", "AP"], *rows]

    def summary(self) -> str:
        form = "Accuracy {accuracy:.2%}, top-5 {top5:.2%}, mAP {map:.2%}, on {samples:,} samples"
        return form.format(**self.to_json())

    def curve(self, label: int) -> tuple[Tensor, Tensor]:
        """One class's recall and precision at each threshold."""
        precision, recall, _ = metrics.binary_precision_recall_curve(
            self._probabilities[:, label], self.labels == label
        )
        return recall, precision

    def to_json(self) -> dict[str, Any]:
        count = len(self.classes)
        top5 = metrics.multiclass_accuracy(
            self._probabilities, self.labels, count, "micro", top_k=min(5, count)
        )
        return {
            "samples": len(self.labels),
            "accuracy": self.accuracy,
            "top5": top5.item(),
            "map": fmean(each.ap for each in self.per_class if each.ap is not None),
            "classes": [each._asdict() for each in self.per_class],
        }


def _one_class(confusion: Tensor) -> str | None:
    return (
        "always giving one class"
        if confusion.trace() <= confusion.sum(1).max()
        else None
    )


@dataclass(frozen=True)
class MaskScores(Scored):
    samples: int
    confusion: Tensor
    """Of positions, with a row for each true class."""
    classes: list[str]

    @cached_property
    def ious(self) -> list[float | None]:
        """Each class's intersection over union. None for a class that neither the labels nor the net has."""
        shared = self.confusion.diagonal()
        unions = self.confusion.sum(0) + self.confusion.sum(1) - shared
        return [a / b if b else None for a, b in zip(shared.tolist(), unions.tolist())]

    @property
    def headline(self) -> dict[str, float]:
        accuracy = int(self.confusion.trace()) / max(int(self.confusion.sum()), 1)
        return {
            "miou": fmean([x for x in self.ious if x is not None] or [0]),
            "accuracy": accuracy,
        }

    @property
    def baseline(self) -> str | None:
        return _one_class(self.confusion)

    def to_json(self) -> dict[str, Any]:
        rows = zip(self.classes, self.confusion.sum(1).tolist(), self.ious)
        classes = [dict(zip(("name", "positions", "iou"), row)) for row in rows]
        return {**super().to_json(), "classes": classes}

    def table(self) -> list[list[str]]:
        rows = (
            [x["name"], f"{x['positions']:,}", _cell(x["iou"])]
            for x in self.to_json()["classes"]
        )
        return [["Class", "Positions", "IoU"], *rows]


@dataclass(frozen=True)
class NumberScores(Scored):
    """Each tensor has a sum over the samples for each of a label's numbers."""

    samples: int
    spread: Tensor
    """Of the squared distances from the labels' mean."""
    squared_errors: Tensor
    absolute_errors: Tensor

    @property
    def headline(self) -> dict[str, float]:
        """R² is the mean over the numbers that vary."""
        explained = (1 - self.squared_errors / self.spread)[self.spread > 0].tolist()
        return {
            "r2": fmean(explained or [0]),
            "mae": float(self.absolute_errors.mean()) / self.samples,
        }

    @property
    def baseline(self) -> str | None:
        return "always giving the mean" if self.headline["r2"] <= 0 else None


@dataclass(frozen=True)
class TokenScores(Scored):
    samples: int
    loss: float
    accuracy: float

    @property
    def headline(self) -> dict[str, float]:
        return {"perplexity": math.exp(min(self.loss, 700)), "accuracy": self.accuracy}
