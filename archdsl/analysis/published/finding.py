"""Find a published model's `config.json`, and write the spec that it stands for."""

import json
from pathlib import Path
from typing import NamedTuple

from archdsl.analysis.published import hub
from archdsl.analysis.published.families import Family, family_of
from archdsl.analysis.published.keys import Config
from archdsl.diagnostics import Source, UsageError
from archdsl.evaluate.files import SUFFIX, read
from archdsl.resources import HUB_PREFIX, MODEL_CONFIG, SPECS, bundled_nets
from archdsl.syntax import parse, tree

_LARGEST_CONFIG = 16 << 20


class Published(NamedTuple):
    config: Config
    family: Family
    weights: str | None
    """Its name on the hub, or its folder. None if only the config was given."""
    spec: Source

    @property
    def left_out(self) -> str | None:
        """What the model has beyond the net."""
        part = self.family.in_part.get(self.family.architecture(self.config))
        return part["without"] if part else None


def find(name: str) -> Published:
    """A published model's config, and the spec that stands for it.

    `name` is `hf:owner/model`, a folder or a config's file.
    """
    path, weights = Path(name).expanduser(), name
    if name.startswith(HUB_PREFIX):
        model = name.removeprefix(HUB_PREFIX)
        found = hub.cached(model, MODEL_CONFIG) or hub.download(model, MODEL_CONFIG)
        if found is None:
            raise UsageError(
                f"cannot get {name}: the hub is out of reach, or it has no {MODEL_CONFIG}"
            )
        return from_config(_content(found), name, weights)
    if path.is_dir():
        return from_config(_content(path / MODEL_CONFIG), name, str(path.absolute()))
    return from_config(_content(path), name)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_LARGEST_CONFIG + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def from_config(
    content: bytes | str, name: str, weights: str | None = None
) -> Published:
    if len(content) > _LARGEST_CONFIG:
        raise UsageError(
            f"{name} is over {_LARGEST_CONFIG >> 20} MiB, which no {MODEL_CONFIG} is"
        )
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"cannot read {name}: it is cut off or not JSON: {error}"
        ) from None
    try:
        if not isinstance(config, dict):
            raise UsageError("it is not a JSON object")
        family = family_of(config)
        text = _spec(family, *family.arguments(config))
    except UsageError as error:
        raise UsageError(f"cannot use {name}: {error}") from None
    return Published(config, family, weights, Source(name, text))


def _spec(family: Family, arguments: dict[str, str], length: int | None) -> str:
    """The bundled file with its one net, whose defaults are these arguments. It imports nothing."""
    file = parse(read(bundled_nets()[family.net]))
    text = file.source.text
    nets = [each for each in file.definitions if each.keyword == "net"]
    (net,) = (each for each in nets if each.name.text == family.net)
    blocks = text[: nets[0].span.start].rstrip()
    for statement in file.imports:
        blocks = blocks.replace(f"from {statement.span.text}\n\n", "")
        names = [name.text for name in statement.names]
        other = parse(read(SPECS / f"{statement.module.text}{SUFFIX}"))
        blocks += "".join(
            f"\n\n{x.span.text}" for x in other.definitions if x.name.text in names
        )
    parameters = (
        f"\n  {each.name.text} = {arguments[each.name.text]}"
        if each.name.text in arguments
        else f"\n  {each.span.text}"
        for each in net.parameters or ()
    )
    assert isinstance(net.body, tree.ChainExpr)
    start = net.body.items[0].span
    body = f"Ids(length={length})" if length is not None else start.text
    body += text[start.end : net.body.span.end]
    return f"{blocks}\n\nnet {family.name}({','.join(parameters)}\n) =\n  {body}\n"
