"""Predict for files and folders of any size, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from archdsl import files
from archdsl.diagnostics import UsageError
from archdsl.runtime.progress import progress_bar
from archdsl.training import decoding, examples, folders, masks
from archdsl.training.predicting import Predictor
from archdsl.training.prepared import output_of

Answer = dict[str, Any]

_BATCH = 8
_ROWS_AT_ONCE = 256
_MACS_WORTH_TUNING = 1e12


class Answering:
    """A trained net's answers for files.

    `complain` is told of each file that cannot be read. Masks go under `folder`.
    """

    def __init__(
        self,
        predictor: Predictor,
        top: int,
        folder: Path,
        complain: Callable[[str], None],
    ) -> None:
        self._predictor, self._top, self._folder, self._complain = (
            predictor,
            top,
            folder,
            complain,
        )

    def to(self, paths: Sequence[Path]) -> Iterator[Answer]:
        if self._predictor.recipe.preprocessing:
            yield from self._images(
                [each for path in paths for each in self._under(path)]
            )
            return
        for path in paths:
            arrays = sorted(path.rglob("*.np[yz]")) if path.is_dir() else [path]
            for each in arrays:
                try:
                    yield from self._rows(each)
                except UsageError as error:
                    self._complain(
                        f"{each}: {error}"
                        if str(each) not in str(error)
                        else str(error)
                    )
            if not arrays:
                self._complain(f"{path} has no .npz or .npy file, which this run takes")

    def _under(self, path: Path) -> list[tuple[Path, Path]]:
        """Each image, with its name among the results."""
        if not path.is_dir():
            return [(path, Path(path.name))]
        try:
            found = folders.read(path).all_images()
        except OSError as error:
            raise UsageError(
                f"cannot read {error.filename}: {error.strerror}"
            ) from None
        if not found:
            self._complain(f"{path} has no images")
        return [(each, each.relative_to(path)) for each in found]

    def _tune_for(self, samples: int, batch: int) -> None:
        if samples * (self._predictor.report.macs or 0) >= _MACS_WORTH_TUNING:
            self._predictor.optimize(min(batch, samples))

    def _read(self, path: Path) -> Tensor | UsageError:
        try:
            return self._predictor.pixels(path)
        except UsageError as error:
            return error

    def _images(self, found: list[tuple[Path, Path]]) -> Iterator[Answer]:
        writes = self._predictor.task == "class of each position"
        targets = self._vacant([name for _, name in found], ".png") if writes else []
        self._tune_for(len(found), _BATCH)
        progress = progress_bar(total=len(found), desc="Predicting", unit="image")
        with ThreadPoolExecutor(torch.get_num_threads()) as pool, progress:
            for start in range(0, len(found), _BATCH):
                numbers, read = range(start, min(start + _BATCH, len(found))), {}
                for number, result in zip(
                    numbers, pool.map(self._read, (found[n][0] for n in numbers))
                ):
                    if isinstance(result, UsageError):
                        self._complain(str(result))
                    else:
                        read[number] = result
                outputs = (
                    self._predictor.on_raw(torch.stack(list(read.values())))
                    if read
                    else ()
                )
                for number, output in zip(read, outputs):
                    path = found[number][0]
                    answer = (
                        self._mask(path, output, targets[number])
                        if writes
                        else self._answer(output)
                    )
                    yield {"file": str(path), **answer}
                progress.update(len(numbers))

    def _vacant(self, names: list[Path], suffix: str) -> list[Path]:
        """Where each result goes. Names that would clash keep their own suffix too."""
        targets = [self._folder / name.with_suffix(suffix) for name in names]
        if len(set(targets)) < len(targets):
            targets = [self._folder / f"{name}{suffix}" for name in names]
        if len(set(targets)) < len(targets):
            raise UsageError(
                "several of these files have one name; predict for each folder with its own --out"
            )
        if taken := next((each for each in targets if each.exists()), None):
            raise UsageError(f"{taken} exists; give another --out")
        return targets

    def _mask(self, image: Path, shares: Tensor, target: Path) -> Answer:
        """The predicted mask, at the image's own size. The probabilities are scaled, and never the labels."""
        best = torch.full(size := decoding.size(image), -1.0)
        values = torch.zeros(size, dtype=torch.int32)
        for name, plane in zip(self._predictor.classes, shares.unbind(-1)):
            scaled = F.interpolate(plane[None, None], size, mode="bilinear")[0, 0]
            values[scaled > best] = masks.value_of(name)
            best = best.maximum(scaled)
        masks.write(target, values.numpy(), self._predictor.recipe.palette)
        return {"mask": str(target)}

    def _answer(self, output: Tensor) -> Answer:
        predictor = self._predictor
        if predictor.task == "numbers":
            return {"value": output.squeeze().tolist()}
        shares, numbers = output.view(-1, output.size(-1))[-1].topk(
            min(self._top, output.size(-1))
        )
        top = [
            {
                "class": predictor.classes[number] if predictor.classes else number,
                "probability": share,
            }
            for number, share in zip(numbers.tolist(), shares.tolist())
        ]
        return {**top[0], "top": top}

    def _rows(self, path: Path) -> Iterator[Answer]:
        predictor, arrays = self._predictor, examples.read_arrays(path)
        names = [x.name for x in predictor.report.flat.inputs]
        if (inputs := examples.input_arrays(arrays, names)) is None:
            raise examples.missing_inputs(path, arrays, names)
        if [x.shape for x in inputs] == predictor.report.inputs:
            inputs = [x[None] for x in inputs]
        count = len(inputs[0])
        batch = _BATCH if (predictor.report.macs or 0) > 1e8 else _ROWS_AT_ONCE
        self._tune_for(count, batch)
        starts = progress_bar(range(0, count, batch), "Predicting", unit_scale=batch)
        outputs = (
            y
            for start in starts
            for y in predictor(*(x[start : start + batch] for x in inputs))
        )
        if predictor.task != "class of each position":
            yield from (
                {"file": str(path), "row": row, **self._answer(y)}
                for row, y in enumerate(outputs)
            )
            return
        (target,) = self._vacant([Path(path.name)], ".npy")
        are_numbers = all(name.isdecimal() for name in predictor.classes)
        labels = np.array(
            list(map(int, predictor.classes)) if are_numbers else predictor.classes
        )
        shape = count, *output_of(predictor.report).tensor.spatial
        with files.replacing(target) as scratch:
            result = np.lib.format.open_memmap(scratch, "w+", labels.dtype, shape)
            for row, y in enumerate(outputs):
                result[row] = labels[y.argmax(-1)]
            result.flush()
        yield {"file": str(path), "mask": str(target)}
