"""How well logits classify."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics.functional import classification as metrics

from archdsl.diagnostics import UsageError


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
class Scores:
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
    def is_no_better_than_guessing(self) -> bool:
        return bool(self.confusion.trace() <= self.confusion.sum(1).max())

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
