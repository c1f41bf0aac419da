"""Find the images that some weights were trained on among those that they are scored on."""

from collections.abc import Sequence

from archdsl.analysis.runs import Run, Seen
from archdsl.training.data import Data, Sample
from archdsl.training.images import Images


def seen_by(weights: str, data: Data) -> Seen:
    seen, run = Seen.by(weights), Run.behind(weights)
    if run and run.held_out is None and run.data == data.name and not data.is_folder:
        # An older run lists nothing of a data set known by name, but its seed tells.
        trained = data.split(run.settings.seed)[0]
        return Seen({*seen.files, *(each.digest() for each in trained)})
    return seen


def including(seen: Seen, samples: Sequence[Sample], images: Images) -> Seen:
    return Seen(
        {*seen.files, *(each.digest() for each in samples)},
        {*seen.pixels, *images.digests()},
    )


def count(seen: Seen, samples: Sequence[Sample], images: Images) -> int:
    return sum(
        pixels in seen.pixels or sample.digest() in seen.files
        for sample, pixels in zip(samples, images.digests())
    )
