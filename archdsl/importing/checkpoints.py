"""The map through which a model's own checkpoints load into its spec."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from archdsl.repeats import shared_length
from archdsl.runtime.examples import storage_of
from archdsl.runtime.weights.imported_config import effective
from archdsl.runtime.weights.patterns import compiled

Rule = dict[str, Any]
_COUNTER = "num_batches_tracked"


def constants_in(
    state: Mapping[str, Tensor], model: nn.Module, original: nn.Module
) -> dict[str, Tensor]:
    """The tensors of a spec that checkpoints lack. `model` is the stand-in for `original`."""
    names = {storage_of(each): name for name, each in _entries(model).items()}
    # The transformers library leaves some tables out of its files.
    unsaved = getattr(original, "_keys_to_ignore_on_save", None) or ()
    tables, constants = original.state_dict(keep_vars=True), {}
    for key, each in state.items():
        if (name := names.get(storage_of(each))) is None:
            constants[key] = each
        elif name in unsaved and tables[name].shape == each.shape:
            constants[key] = tables[name].detach()
    return constants


def _entries(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: each
        for name, each in model.state_dict().items()
        if isinstance(each, Tensor)
    }


def map_for(state: Mapping[str, Tensor], model: nn.Module) -> dict[str, Any] | None:
    """The map from the model's checkpoints to the spec; None if none is needed.

    `state` has views of the model's tensors, by their keys in the spec. None if it has nothing to say.
    """
    keys: dict[int, list[str]] = defaultdict(list)
    for key, each in state.items():
        keys[storage_of(each)].append(key)
    entries, rules = _entries(model), dict[str, Rule | None]()
    for name, tensor in entries.items():
        own = sorted(
            keys[storage_of(tensor)],
            key=lambda key: (state[key].storage_offset(), key != name),
        )
        rules[name] = _rule(tensor, {key: state[key] for key in own}) if own else None
    for name in model.state_dict():
        mean = rules.get(name.replace(_COUNTER, "running_mean"))
        if name.endswith(_COUNTER) and mean and mean["to"].endswith("running_mean"):
            rules[name] = {"to": mean["to"].replace("running_mean", _COUNTER)}
        rules.setdefault(name, None)
    patterns = _generalised(rules)
    content = {
        "imported_config": _config(model),
        "aliases": _aliases(model),
        "ignore": [pattern for pattern, rule in patterns.items() if rule is None],
        "tensors": {
            pattern: rule["to"] if rule.keys() == {"to"} else rule
            for pattern, rule in patterns.items()
            if rule
        },
    }
    return {name: value for name, value in content.items() if value} or None


def _config(model: nn.Module) -> str | None:
    """A model of the transformers library carries what its `config.json` has."""
    settings = getattr(getattr(model, "config", None), "to_diff_dict", None)
    return json.dumps(effective(settings()), indent=2) if settings else None


def _aliases(model: nn.Module) -> dict[str, str]:
    """The transformers library saves some tensors under the names of its older releases."""
    library = sys.modules.get("transformers.core_model_loading")
    revert = getattr(library, "revert_weight_conversion", None)
    if not (revert and hasattr(model, "save_pretrained") and _config(model)):
        return {}
    blanks = {
        name: x.new_empty(x.shape, device="meta") for name, x in _entries(model).items()
    }
    names = {id(x): name for name, x in blanks.items()}
    # A tensor that it cuts or joins comes back as another object, and has no alias.
    saved = {
        old: names[id(x)]
        for old, x in revert(model, dict(blanks)).items()
        if id(x) in names
    }
    rules = {
        old: {"to": name} for old, name in (saved | {x: x for x in blanks}).items()
    }
    return {old: rule["to"] for old, rule in _generalised(rules).items() if rule}


def _rule(tensor: Tensor, views: Mapping[str, Tensor]) -> Rule:
    first, view = next(iter(views.items()))
    is_split = view.numel() < tensor.numel()
    rule: Rule = {"split": list(views)} if is_split else {"to": first}
    if (
        tensor.dim() == view.dim() == 2
        and view.stride() != tensor.stride()
        and view.stride() == tensor.stride()[::-1]
    ):
        rule["transpose"] = True
    elif not is_split and view.shape != tensor.shape:
        rule["reshape"] = True
    return rule


def _targets(rule: Rule | None) -> list[str]:
    return [] if rule is None else rule.get("split") or [rule["to"]]


def _with_targets(rule: Rule | None, targets: list[str]) -> Rule | None:
    return rule and rule | (
        {"split": targets} if "split" in rule else {"to": targets[0]}
    )


def _generalised(rules: Mapping[str, Rule | None]) -> dict[str, Rule | None]:
    """The fewest patterns that give these rules. A name that keeps itself needs none."""
    patterns: dict[str, Rule | None] = {}
    covered = {name for name, rule in rules.items() if rule == {"to": name}}
    for name, rule in rules.items():
        for pattern, general in () if name in covered else _candidates(name, rule):
            matches = {
                other: m for other in rules if (m := compiled(pattern).fullmatch(other))
            }
            if all(
                _filled(general, match) == rules[other]
                for other, match in matches.items()
            ):
                patterns[pattern] = general
                covered.update(matches)
                break
    return patterns


def _candidates(name: str, rule: Rule | None) -> Iterator[tuple[str, Rule | None]]:
    """Patterns for a name, from the widest to the name itself. A wildcard stands for what all sides have."""
    sides = [each.split(".") for each in (name, *_targets(rule))]
    end = min(
        shared_length(each[::-1] for each in sides),
        *(len(each) - 1 for each in sides),
    )
    for cut in reversed(range(end + 1 if rule else min(end, 1) + 1)):
        stems = [each[: len(each) - cut] for each in sides]
        digits = [list(filter(str.isdigit, each)) for each in stems]
        for count in reversed(range(shared_length(digits) + 1)):
            pattern, *targets = (_starred(each, count, cut) for each in stems)
            yield pattern, _with_targets(rule, targets)


def _starred(parts: list[str], numbers: int, cut: int) -> str:
    """A name with a `*` for so many of its first numbers, and a wildcard for the parts that were cut off."""
    chosen = [at for at, part in enumerate(parts) if part.isdigit()][:numbers]
    starred = ["*" if at in chosen else part for at, part in enumerate(parts)]
    return ".".join(starred + ["*" * min(cut, 2)] * bool(cut))


def _filled(rule: Rule | None, match: re.Match[str]) -> Rule | None:
    targets = [
        re.sub(r"\*+", "{}", each).format(*match.groups()) for each in _targets(rule)
    ]
    return _with_targets(rule, targets)
