"""Work out the task from a net and its labels, and give the net its examples in that task's terms."""

from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from archdsl.analysis.causality import Leak, Timeline
from archdsl.analysis.report import Report
from archdsl.analysis.runs import Recipe, TaskName
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Value
from archdsl.layers import DType, Shape
from archdsl.runtime.examples import ids_taken
from archdsl.training import masks
from archdsl.training.examples import Arrays, Corpus, Examples, Minibatch
from archdsl.training.prepared import output_of
from archdsl.training.survey import LabelFacts
from archdsl.training.tasks import IGNORED

_VOID = 255


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def class_values(labels: LabelFacts) -> list[int]:
    """The labels that are classes.

    Negative ones, and 255 beside small indices, mark a position as unlabelled.
    """
    values = labels.values or []
    if not _squeezed(labels.shape):
        return values
    rest = [each for each in values if each >= 0 and each != _VOID]
    is_void = len(rest) > 1 and 1 in rest and max(rest) < _VOID - 1
    return [each for each in values if each >= 0 and not (each == _VOID and is_void)]


def _class_names(values: list[int], corpus: Corpus) -> list[str]:
    return [corpus.words[x] if corpus.words else masks.name_of(x) for x in values]


def outputs_wanted(labels: LabelFacts | None) -> int | None:
    """What a net's `classes` parameter should be."""
    if labels is None:
        return None
    if labels.is_float and not (
        labels.values == [0, 1] and not _squeezed(labels.shape)
    ):
        return prod(labels.shape) if len(labels.shape) < 2 else None
    return len(class_values(labels)) or None


def choose(
    report: Report, labels: LabelFacts | None, corpus: Corpus
) -> tuple[TaskName, list[str]]:
    """The task, and its classes in the outputs' order."""
    y = output_of(report).tensor
    if labels is None:
        _require_language_model(report, corpus.name)
        return "next token", []
    shape, values = _squeezed(labels.shape), class_values(labels)
    count = y.features if _squeezed(y.spatial) == shape else prod(y.shape)
    could_be_classes = _squeezed(y.spatial) == shape or (
        not shape and count == max(y.shape)
    )
    is_binary = (
        count == 1 and len(values) == 2 and not (labels.is_float and values != [0, 1])
    )
    are_numbers = (
        labels.is_float
        and _squeezed(y.shape) == shape
        and not (is_binary and could_be_classes)
    )
    advice = (
        f"For classes, end it in Linear({len(values)})"
        if values and not shape
        else "It must give the labels' shape"
    )
    if are_numbers and labels.values == [0, 1]:
        advice = "Zeros and ones could be one-hot classes or several answers; store classes as numbers"
    elif are_numbers:
        return "numbers", []
    elif could_be_classes and len(values) > 1:
        if not is_binary and values[0] >= 0 and values[-1] < count and not corpus.words:
            values = list(range(count))
        if is_binary or len(values) == count:
            names = _class_names(values, corpus)
            return "class of each position" if shape else "class", names
        advice = f"It must give {len(values)} scores" + " at each position" * bool(
            shape
        )
    kind = "numbers" if labels.is_float else "integers"
    seen = (
        f", with the values {listed(abridged(list(map(masks.name_of, values)), 6))}"
        * bool(values)
    )
    raise UsageError(
        f"the task is unclear: {report.name} gives {list(y.shape)} for a sample, and its label in "
        f"{corpus.name} is {list(labels.shape)} {kind}{seen}. {advice}"
        + "; for regression, store the labels as floats"
        * (not labels.is_float and not corpus.words)
    )


def _require_language_model(report: Report, data: str) -> None:
    (x, *others), y = report.flat.inputs, output_of(report).tensor
    if (
        others
        or x.tensor.dtype is not DType.INTEGER
        or y.spatial != x.shape
        or len(x.shape) != 1
    ):
        raise UsageError(
            f"{data} has no labels, so the task would be the next token. But {report.name} takes "
            f"{listed(each.tensor.describe() for each in report.flat.inputs)} and gives {y}, "
            "not a score for each token after each id. Give the labels as `y`"
        )
    try:
        Timeline(report.flat, [x])
    except Leak as leak:
        raise UsageError(
            f"{report.name} could read the next token instead of predicting it: {leak}"
        ) from None


def windows(corpus: Corpus, report: Report) -> Corpus:
    """One long row of ids without labels is cut into samples, each with the id that follows it."""

    def cut(part: Examples | None) -> Examples | None:
        if not (
            isinstance(part, Arrays)
            and part.target is None
            and part.inputs[0].ndim == 1
        ):
            return part
        (ids, *_), length = part.inputs, prod(report.inputs[0]) + 1
        if len(ids) < length:
            raise UsageError(
                f"{corpus.name} has {len(ids)} ids, and one sample needs {length}"
            )
        return Arrays([ids[: len(ids) // length * length].reshape(-1, length)])

    return replace(
        corpus,
        training=cut(corpus.training) or corpus.training,
        validation=cut(corpus.validation),
    )


def fitted(x: Tensor, value: Value, report: Report) -> Tensor:
    """A batch in the shape of a net's input. Only axes of size 1 are added, or all are joined."""
    given, wanted = tuple(x.shape[1:]), value.shape
    if _squeezed(given) != _squeezed(wanted) and (prod(given),) != wanted:
        advice = (
            "put the channels first"
            if given[-1:] + given[:-1] == wanted
            else "change the data or give --input"
        )
        raise UsageError(
            f"{report.name} takes {list(wanted)} as its {value.name}, but a sample is {list(given)}; {advice}"
        )
    if value.tensor.dtype is DType.INTEGER:
        _require_ids(x, ids_taken(report.flat, value, default=2**62), value.name)
        x = x.long()
    return x.reshape(len(x), *wanted)


def _require_ids(x: Tensor, count: int, name: str) -> None:
    if x.is_floating_point():
        raise UsageError(
            f"the net takes token ids as its {name}, but the data has floats"
        )
    if not 0 <= int(x.min()) <= int(x.max()) < count:
        raise UsageError(
            f"the {name} has ids from {int(x.min())} to {int(x.max())}, but the net takes 0 to {count - 1}"
        )


@dataclass(frozen=True)
class Posed:
    """Examples whose inputs have the net's shapes, and whose targets are what the task's loss takes."""

    examples: Examples
    report: Report
    recipe: Recipe
    values: Tensor
    """The label that each class has in these examples, in rising order."""
    classes: Tensor
    """The output for each of those."""

    @staticmethod
    def of(
        examples: Examples,
        corpus: Corpus,
        labels: LabelFacts | None,
        report: Report,
        recipe: Recipe,
    ) -> "Posed":
        """The examples with the task that a recipe sets.

        Raises `UsageError` if the labels are not those of this recipe.
        """
        if (labels is None) != (recipe.task == "next token"):
            raise UsageError(
                f"{corpus.name} has {'no ' * (labels is None)}labels, but the task is the {recipe.task}"
            )
        values = class_values(labels) if labels and recipe.classes else []
        names = _class_names(values, corpus)
        if (
            recipe.task == "class of each position"
            and str(_VOID) not in recipe.classes
            and str(_VOID) in names
        ):
            values.remove(_VOID)
            names.remove(str(_VOID))
        outputs = {name: number for number, name in enumerate(recipe.classes)}
        if unknown := [name for name in names if name not in outputs]:
            raise UsageError(
                f"the net has no class {listed(abridged(unknown, 8), 'or')}"
            )
        y = output_of(report).tensor
        wanted = {"class": (), "numbers": y.shape}.get(recipe.task, y.spatial)
        if labels and (
            _squeezed(labels.shape) != _squeezed(wanted)
            or (recipe.classes and not values)
        ):
            raise UsageError(
                f"the labels of {corpus.name}, each {list(labels.shape)}, do not suit the {recipe.task}"
            )
        return Posed(
            examples,
            report,
            recipe,
            torch.tensor(values),
            torch.tensor([outputs[x] for x in names]),
        )

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: Tensor) -> Minibatch:
        inputs, target = self.examples.batch(indices)
        if target is None:
            ids, length = inputs[0].flatten(1), self.report.inputs[0][0]
            _require_ids(ids, output_of(self.report).tensor.features, "data")
            target, inputs = (
                ids[:, 1:].long(),
                [ids[:, :length] if ids.size(1) == length + 1 else ids],
            )
        elif self.recipe.classes:
            labels = (
                target.long().flatten(1) if target.dim() > 1 else target.long()[:, None]
            )
            places = torch.searchsorted(self.values, labels.contiguous()).clamp(
                max=len(self.values) - 1
            )
            target = self.classes[places].where(self.values[places] == labels, IGNORED)
        else:
            target = target.reshape(len(target), -1)
        if not self.recipe.preprocessing:
            inputs = [
                fitted(x, value, self.report)
                for x, value in zip(inputs, self.report.flat.inputs)
            ]
        return Minibatch(inputs, target)
