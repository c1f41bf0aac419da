"""One pass over some examples, for all that is needed to choose a task and to scale its numbers."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from archdsl.analysis.runs import Normalisation
from archdsl.diagnostics import UsageError
from archdsl.layers import Shape
from archdsl.runtime.progress import progress_bar
from archdsl.training.data import digest
from archdsl.training.examples import Examples, batches

_MOST_LABELS = 1 << 18


class Moments:
    """The running mean and deviation of each column of the rows that it is given."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.squares = torch.zeros((), dtype=torch.float64)
        """`squares` sums the squared distances from the mean."""

    def add(self, rows: Tensor) -> None:
        other = Moments()
        variance, other.mean = torch.var_mean(rows.double(), 0, correction=0)
        other.count, other.squares = len(rows), len(rows) * variance
        self.merge(other)

    def merge(self, other: "Moments") -> None:
        # Chan's update, which loses nothing when the mean is large beside the deviation.
        gap, count = other.mean - self.mean, self.count + other.count
        self.squares = (
            self.squares + other.squares + gap**2 * self.count * other.count / count
        )
        self.mean, self.count = self.mean + gap * other.count / count, count

    def normalisation(self) -> Normalisation:
        """A constant column is only shifted."""
        std = (self.squares / self.count).sqrt()
        varies = std > 1e-12 * self.mean.abs()
        return Normalisation(mean=self.mean.tolist(), std=std.where(varies, 1).tolist())


class LabelFacts(NamedTuple):
    shape: Shape
    is_float: bool
    values: list[int] | None
    """Those that occur, in order. None if some are fractions, or there are too many."""

    @staticmethod
    def of_all(parts: Iterable["LabelFacts | None"]) -> "LabelFacts | None":
        if not (found := [each for each in parts if each]):
            return None
        if len(shapes := {each.shape for each in found}) > 1:
            raise UsageError(
                f"the labels have several shapes: {sorted(map(list, shapes))}"
            )
        values = sorted({x for each in found for x in each.values or ()})
        are_few = all(each.values for each in found) and len(values) <= _MOST_LABELS
        return found[0]._replace(values=values if are_few else None)


class Survey:
    def __init__(self, examples: Examples, name: str) -> None:
        self.digests: list[str] = []
        self.labels: LabelFacts | None = None
        self.label_digests: list[str] = []
        for inputs, target in progress_bar(batches(examples), "Reading", unit="batch"):
            for x in (*inputs, target):
                if (
                    x is not None
                    and not (is_finite := x.isfinite().reshape(len(x), -1).all(1)).all()
                ):
                    row = len(self.digests) + int(is_finite.byte().argmin())
                    raise UsageError(
                        f"sample {row} of {name} has NaN or infinity; fill it in or leave it out"
                    )
            self.digests += (
                digest(b"".join(map(_bytes, each))) for each in zip(*inputs)
            )
            if target is not None:
                self.label_digests.append(digest(_bytes(target)))
                self.labels = LabelFacts.of_all([self.labels, _facts(target)])


def _bytes(x: Tensor) -> bytes:
    return x.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def _facts(target: Tensor) -> LabelFacts:
    is_whole = not target.is_floating_point() or bool((target == target.round()).all())
    values = target.long().unique().tolist() if is_whole else None
    return LabelFacts(tuple(target.shape[1:]), target.is_floating_point(), values)
