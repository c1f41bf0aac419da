"""Pictures of a run's history and scores, as SVG."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from archdsl import files
from archdsl.diagnostics.render import printable
from archdsl.training.scores import TITLES, MaskScores, Scored, Scores

_MOST_CURVES = 10
_MOST_NAMED = 30


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    # Class names stay text: a $ is no formula, and the viewer's fonts draw any script.
    with (
        matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield figure
        with files.replacing(path) as scratch:
            figure.savefig(scratch, bbox_inches="tight")


def draw_history(history: Sequence[Mapping[str, float]], folder: Path) -> None:
    score = next(key for key in history[0] if key in TITLES)
    panels = {
        "Loss": {"loss": "training", "validation_loss": "validation"},
        TITLES[score]: {score: "validation"},
    }
    with _figure(folder / "learning.svg", 9, 3.6) as figure:
        for axes, (title, lines) in zip(figure.subplots(1, 2), panels.items()):
            for key, label in lines.items():
                points = [(each["epoch"], each[key]) for each in history]
                axes.plot(
                    *zip(*points),
                    ".-",
                    color="C0" if label == "training" else "C1",
                    label=label,
                )
            axes.set(title=title, xlabel="Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()


def draw_scores(scores: Scored, folder: Path) -> bool:
    """Draws the scores' charts, and says whether this kind of scores has any."""
    if not isinstance(scores, Scores | MaskScores):
        return False
    names = [printable(name) for name in scores.classes]
    if isinstance(scores, Scores):
        with _figure(folder / "precision-recall.svg", 7, 4.5) as figure:
            _curves(figure, scores, names)
    side = 3 + 0.35 * min(len(names), _MOST_NAMED)
    with _figure(folder / "confusion.svg", side, side) as figure:
        _confusion(figure, scores, names)
    return True


def _curves(figure: Figure, scores: Scores, names: list[str]) -> None:
    ranked = sorted(
        (each.ap, label)
        for label, each in enumerate(scores.per_class)
        if each.ap is not None
    )
    shown, axes = ranked[:_MOST_CURVES], figure.subplots()
    lines = [axes.step(*scores.curve(label), where="post")[0] for _, label in shown]
    title = "Precision and recall" + f" of the {len(shown)} worst classes" * (
        shown != ranked
    )
    axes.set(
        title=title, xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02)
    )
    figure.legend(
        lines,
        [f"{names[label]}: AP {ap:.3f}" for ap, label in shown],
        loc="outside right center",
    )


def _confusion(figure: Figure, scores: Scores | MaskScores, names: list[str]) -> None:
    counts, axes = scores.confusion.numpy(), figure.subplots()
    axes.imshow(counts, cmap="Blues", vmin=0)
    axes.set(title="Confusion matrix", xlabel="Predicted class", ylabel="True class")
    if len(names) > _MOST_NAMED:
        return
    axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 3))
    axes.set_yticks(range(len(names)), names)
    for row, column in np.argwhere(counts):
        colour = "white" if counts[row, column] > counts.max() / 2 else "black"
        axes.text(
            column,
            row,
            counts[row, column],
            ha="center",
            va="center",
            color=colour,
            size="small",
        )
