"""Samples that are tensors already: the arrays of an `.npz` file, or the items of a user's `Dataset`."""

import pkgutil
import re
import runpy
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed

FACTORY = re.compile(r"(.+):([^\W\d][\w.]*)")
_LABELS = ("y", "label", "labels", "target")
_TRAINING, _VALIDATION = ("", "_train"), ("_val", "_valid", "_validation", "_test")
_BYTES_AT_ONCE = 1 << 25


class Minibatch(NamedTuple):
    inputs: list[Tensor]
    target: Tensor | None

    def to(self, device: torch.device) -> "Minibatch":
        def moved(x: Tensor) -> Tensor:
            # Apple's GPU has no float64.
            return (
                x.float() if device.type == "mps" and x.is_floating_point() else x
            ).to(device)

        return Minibatch(
            list(map(moved, self.inputs)),
            None if self.target is None else moved(self.target),
        )


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Tensor) -> Minibatch: ...


def batches(examples: Examples) -> Iterator[Minibatch]:
    """All of them in order, a modest amount of memory at a time."""
    inputs, target = examples.batch(torch.zeros(1, dtype=torch.long))
    size = sum(x.nbytes for x in inputs) + (0 if target is None else target.nbytes)
    at_once = min(_BYTES_AT_ONCE // max(size, 1) + 1, 4096)
    return map(examples.batch, torch.arange(len(examples)).split(at_once))


@dataclass(frozen=True)
class Corpus:
    """Data other than a folder of classes, with its inputs in the order of a net's."""

    name: str
    training: Examples
    validation: Examples | None = None
    words: Sequence[str] = field(default=())
    """If its labels are text, the one that each number stands for."""
    is_repeatable: bool = True
    """Whether a sample is the same each time that it is read."""


@dataclass(frozen=True)
class Arrays:
    inputs: Sequence[NDArray[Any]]
    target: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.inputs[0])

    def batch(self, indices: Tensor) -> Minibatch:
        rows = indices.numpy()
        target = None if self.target is None else as_tensor(self.target[rows])
        return Minibatch([as_tensor(x[rows]) for x in self.inputs], target)


def as_tensor(values: Any) -> Tensor:
    """An array as a tensor, with a dtype that PyTorch can compute in, and in this machine's byte order."""
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"an input must hold numbers, not {array.dtype}")
    is_usual = array.dtype in (np.uint8, np.float32, np.bool_)
    wide = np.float64 if array.dtype.kind == "f" else np.int64
    return torch.from_numpy(
        np.require(array, array.dtype if is_usual else wide, ["C", "W", "E"])
    )


@dataclass(frozen=True)
class Subset:
    whole: Examples
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Tensor) -> Minibatch:
        return self.whole.batch(self.rows[indices])


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of a file, mapped from disk, so they may be larger than memory. A pickle is never opened."""
    try:
        if path.suffix.lower() == ".npy":
            return {"x": np.load(path, mmap_mode="r")}
        with zipfile.ZipFile(path) as archive:
            names = (name for name in archive.namelist() if name.endswith(".npy"))
            return {name.removesuffix(".npy"): _mapped(archive, name) for name in names}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"cannot read {path} as arrays of numbers or text: {error}"
        ) from None


def _mapped(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(name) as member, tempfile.TemporaryFile() as file:
        is_first_version = np.lib.format.read_magic(member) == (1, 0)
        header = (
            np.lib.format.read_array_header_1_0
            if is_first_version
            else np.lib.format.read_array_header_2_0
        )
        shape, is_fortran, dtype = header(member)
        if dtype.hasobject:
            raise ValueError(
                f"{name} holds Python objects; give its rows one length and one dtype"
            )
        if not all(shape):
            return np.empty(shape, dtype)
        shutil.copyfileobj(member, file)
        file.flush()
        return np.memmap(
            file, dtype, "r", shape=shape, order="F" if is_fortran else "C"
        )


def input_arrays(
    arrays: Mapping[str, NDArray[Any]], inputs: Sequence[str], suffix: str = ""
) -> list[NDArray[Any]] | None:
    """The arrays for a net's inputs. An only input may be called `x`."""
    spellings = [inputs] if inputs[1:] else [["x"], ["X"], inputs]
    names = next(
        (x for x in spellings if all(name + suffix in arrays for name in x)), None
    )
    return None if names is None else [arrays[name + suffix] for name in names]


def missing_inputs(
    path: Path, arrays: Mapping[str, Any], inputs: Sequence[str]
) -> UsageError:
    wanted = listed(inputs) if inputs[1:] else "x"
    return UsageError(
        f"{path} has the arrays {listed(arrays) or 'none'}, but the net needs {wanted}"
    )


def from_npz(path: Path, inputs: Sequence[str]) -> Corpus:
    arrays, parts = read_arrays(path), []
    for suffixes in (_TRAINING, _VALIDATION):
        suffix = next((x for x in suffixes if input_arrays(arrays, inputs, x)), None)
        if suffix is not None:
            labels = (arrays.get(name + suffix) for name in (*_LABELS, "Y"))
            target = next((each for each in labels if each is not None), None)
            parts.append(Arrays(input_arrays(arrays, inputs, suffix) or [], target))
    if not parts:
        raise missing_inputs(path, arrays, inputs)
    for part in parts:
        counts = [
            (*x.shape, 0)[0] for x in (*part.inputs, part.target) if x is not None
        ]
        if len(set(counts)) > 1 or not counts[0]:
            raise UsageError(
                f"the arrays in {path} have {listed(counts)} rows; each needs one for each sample"
            )
    if len({part.target is None for part in parts}) > 1:
        raise UsageError(f"only one of the parts of {path} has labels")
    targets, words = [x.target for x in parts if x.target is not None], []
    if any(each.dtype.kind in "SU" for each in targets):
        known = np.unique(
            np.concatenate([each.astype(str).ravel() for each in targets])
        )
        parts = [
            Arrays(x.inputs, np.searchsorted(known, y.astype(str)))
            for x, y in zip(parts, targets)
        ]
        words = known.tolist()
    return Corpus(str(path.resolve()), parts[0], parts[1] if parts[1:] else None, words)


@dataclass(frozen=True)
class _FromDataset:
    dataset: Any
    inputs: Sequence[str]

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Tensor) -> Minibatch:
        items = [self._flat(self.dataset[number]) for number in indices.tolist()]
        try:
            columns = [as_tensor(each) for each in default_collate(items)]
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"the data set's items must be tensors or numbers of one shape: {error}"
            ) from None
        count = len(self.inputs)
        return Minibatch(columns[:count], columns[count] if columns[count:] else None)

    def _flat(self, item: Any) -> list[Any]:
        """The inputs, and then the label if there is one."""
        if isinstance(item, Mapping):
            labels = [key for key in _LABELS if key in item][:1]
            others = [key for key in item if key not in labels]
            names = others if len(others) == len(self.inputs) == 1 else self.inputs
            values = [item[name] for name in (*names, *labels) if name in item]
            is_whole = len(values) == len(self.inputs) + len(labels)
        else:
            values = list(item) if isinstance(item, tuple | list) else [item]
            if isinstance(values[0], tuple | Mapping):
                values[:1] = self._flat(values[0])
            is_whole = len(values) - len(self.inputs) in (0, 1)
        if not is_whole:
            raise UsageError(
                f"an item of the data set must hold {listed(self.inputs)}, and then its label"
            )
        return values


def from_factory(name: str, inputs: Sequence[str]) -> Corpus:
    """The data that the user's function makes.

    `name` is `module:function` or `file.py:function`. It gives a `Dataset`, or a pair of them.
    """
    place, _, function = name.rpartition(":")
    # As with `python -m`, a module in the current folder is found.
    sys.path.append(
        str(Path(place).parent.resolve() if place.endswith(".py") else Path.cwd())
    )
    try:
        made = (
            runpy.run_path(place)[function]
            if place.endswith(".py")
            else pkgutil.resolve_name(name)
        )
        made = made() if callable(made) else made
    except Exception as error:
        raise UsageError(f"cannot get a data set from {name}: {error!r}") from error
    parts = list(made) if isinstance(made, tuple) else [made]
    if len(parts) not in (1, 2) or not all(
        hasattr(x, "__len__")
        and len(x)
        and not isinstance(x, IterableDataset)
        and hasattr(x, "__getitem__")
        for x in parts
    ):
        raise UsageError(
            f"{name} must give a Dataset that has items by number, or a pair of them"
        )
    training, *others = (_FromDataset(each, inputs) for each in parts)
    return Corpus(name, training, others[0] if others else None, is_repeatable=False)
