"""Find the file, and the net in it, that a user names."""

import os
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from archdsl.analysis.overrides import Overrides
from archdsl.diagnostics import Source, UsageError
from archdsl.diagnostics.words import listed, near_spellings
from archdsl.evaluate.files import SUFFIX, read
from archdsl.resources import HUB_PREFIX, MODEL_CONFIG, RUN_RECORD, bundled_nets

if TYPE_CHECKING:
    from archdsl.analysis.published import Published


class Target(NamedTuple):
    source: Source
    net: str | None = None
    """None stands for every net in the file."""
    run: Path | None = None
    """The training run that it is from."""
    saved: Overrides = Overrides()
    """The overrides that it was trained with."""
    published: "Published | None" = None

    @property
    def weights(self) -> str | None:
        """The weights that a run or a published model brings."""
        if self.run:
            return str(self.run)
        return self.published.weights if self.published else None

    def text(self) -> str:
        """The spec's text, after a comment with what a run has overridden."""
        given = {**self.saved.parameters, "input": self.saved.input}
        settings = (
            f"{name} = {getattr(value, 'text', value)}"
            for name, value in given.items()
            if value is not None
        )
        comments = (f"# Trained with {' '.join(each.split())}\n" for each in settings)
        return "".join(comments) + self.source.text.removeprefix("\ufeff")


@cache
def _by_lower_name() -> dict[str, Path]:
    return {name.lower(): path for name, path in bundled_nets().items()}


def locate(spec: str | os.PathLike[str]) -> Target:
    """The file and net that a user's word stands for.

    `spec` is a path, `path:Net`, a run's folder, a published model, or a bundled net or file's name.
    """
    text = os.fspath(spec)
    if _is_published(text):
        from archdsl.analysis.published import find

        model = find(text)
        return Target(model.spec, published=model)
    if _exists(text):
        return Target(read(Path(text).expanduser()))
    if is_run(text):
        return _in_run(Path(text).expanduser())
    place, _, net = text.rpartition(":")
    if place and _exists(place):
        return Target(read(Path(place).expanduser()), net)
    by_name = _by_lower_name()
    if text.lower() in by_name:
        return Target(read(by_name[text.lower()]), text)
    by_file = {path.stem: path for path in by_name.values()}
    if (stem := (place or text).lower()) in by_file:
        return Target(read(by_file[stem]), net if place else None)
    raise UsageError(_not_found(text))


def is_run(folder: str | os.PathLike[str]) -> bool:
    return _exists(f"{os.fspath(folder)}{os.sep}{RUN_RECORD}")


def _is_published(text: str) -> bool:
    if _exists(text):
        return text.lower().endswith(".json")
    # A bundled net's name has always meant that net, whatever folders there are.
    is_taken = is_run(text) or text.lower() in _by_lower_name()
    return text.startswith(HUB_PREFIX) or (
        _exists(f"{text}{os.sep}{MODEL_CONFIG}") and not is_taken
    )


def _in_run(folder: Path) -> Target:
    # Its models take a while to define, which no other check should wait for.
    from archdsl.analysis import runs

    net = runs.Run.read(folder).net
    source = read(folder / runs.SPECS / Path(net.file).name)
    return Target(source, net.name, folder, net.overrides())


def _exists(text: str) -> bool:
    path = os.path.expanduser(text)  # noqa: PTH111
    # Unlike Path's, these functions take any text, however long, without raising.
    return os.path.exists(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112


def _not_found(text: str) -> str:
    if re.search(r"→|->|\n", text):
        return "this looks like the text of a spec, not its name: pass it with -e, or in Python as text="
    if os.path.isdir(text):  # noqa: PTH112
        return f"{text} is a folder, not a spec"
    if _exists(text + SUFFIX):
        return f"there is no file {text}; did you mean {text}{SUFFIX}?"
    if text.endswith(SUFFIX) or os.sep in text:
        return f"there is no file {text}"
    near = near_spellings(text, bundled_nets())
    advice = (
        f"did you mean {listed(near, 'or')}?"
        if near
        else "`archdsl list` shows the bundled nets"
    )
    return f"there is no file or bundled net {text!r}; {advice}"
