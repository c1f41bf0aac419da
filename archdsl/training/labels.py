"""Say which of a net's outputs stands for which class of the data."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed
from archdsl.training.data import Data
from archdsl.training.folders import composed

_IMAGENET_CLASSES = 1000


def given(option: str, data: Data) -> list[str]:
    """The names that `--classes` stands for: the data's own, sorted; a file's lines; or a list."""
    return data.classes if option == "sorted" else listed_in(option)


def listed_in(option: str) -> list[str]:
    if "," in option and not os.path.isfile(option):  # noqa: PTH113
        names = option.split(",")
    else:
        try:
            names = Path(option).expanduser().read_text("utf-8-sig").splitlines()
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the classes in {option}: {error}") from None
    return [name.strip() for name in names if name.strip()]


def for_scoring(labels: Sequence[str] | None, data: Data, weights: str) -> list[str]:
    """A name for each output: the data's name for its class, or else its label."""
    if labels is None:
        if not _has_one_order(data):
            raise UsageError(
                f"found no record of which class each output of {weights} stands for; list them with "
                f"--classes, or give --classes sorted for {listed(abridged(data.classes, 4))}"
            )
        return data.classes
    outputs = _outputs(labels, data.classes)
    if not outputs and len(labels) == len(data.classes) and _is_imagenet(data):
        return data.classes
    return [outputs.get(number, label) for number, label in enumerate(labels)]


def for_training(labels: Sequence[str] | None, data: Data) -> list[str]:
    """The data's classes. Where a head of their number is kept, each that it knows keeps its output."""
    if labels is None or len(labels) != len(data.classes):
        return data.classes
    outputs = _outputs(labels, data.classes)
    others = iter(sorted(set(data.classes) - set(outputs.values())))
    return [outputs.get(number) or next(others) for number in range(len(labels))]


def _outputs(labels: Sequence[str], classes: Sequence[str]) -> dict[int, str]:
    """The class for each output whose label, and no other, names it. A closer spelling comes first."""
    outputs: dict[int, str] = {}
    for spellings in (_exact, _loose, _synonyms):
        numbers: dict[str, list[int]] = {}
        for number, label in enumerate(labels):
            for spelling in spellings(label):
                numbers.setdefault(spelling, []).append(number)
        matched = set(outputs.values())
        for name in (each for each in classes if each not in matched):
            found = sorted(
                {n for each in spellings(name) for n in numbers.get(each, [])}
            )
            if len(found) > 1:
                raise UsageError(
                    f"the class {name} could be output {listed(found, 'or')}; "
                    "give each output a name of its own with --classes"
                )
            if found:
                outputs.setdefault(found[0], name)
    return outputs


def _exact(name: str) -> list[str]:
    return [composed(name)]


def _loose(name: str) -> list[str]:
    return [" ".join(composed(name).casefold().replace("_", " ").split())]


def _synonyms(name: str) -> list[str]:
    """A label of ImageNet reads "tench, Tinca tinca"."""
    return [spelling for each in name.split(", ") for spelling in _loose(each)]


def _has_one_order(data: Data) -> bool:
    """Whether any program would number the classes alike. Folders 0 to 10 sort as 0, 1, 10, 2."""
    numbered = all(
        name.isdecimal() and int(name) == number
        for number, name in enumerate(data.classes)
    )
    return not data.is_folder or numbered or _is_imagenet(data)


def _is_imagenet(data: Data) -> bool:
    return len(data.classes) == _IMAGENET_CLASSES and all(
        re.fullmatch(r"n\d{8}", name) for name in data.classes
    )
