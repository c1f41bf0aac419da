"""Name the steps of a definition. The names are `state_dict` keys, so they must never change."""

import keyword
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from archdsl.diagnostics import Fault
from archdsl.evaluate import plan
from archdsl.layers import Layer
from archdsl.symbols import known, opaque
from archdsl.wiring.circuit import Step

MODULE_ATTRIBUTES = frozenset(
    """T_destination add_module apply bfloat16 buffers call_super_init children compile cpu
    cuda double dump_patches eval extra_repr float forward get_buffer get_extra_state
    get_parameter get_submodule half ipu load_state_dict modules mtia named_buffers
    named_children named_modules named_parameters parameters register_backward_hook
    register_buffer register_forward_hook register_forward_pre_hook
    register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook
    requires_grad_ set_extra_state set_submodule share_memory state_dict to to_empty train
    training type xpu zero_grad""".split()  # noqa: SIM905
)
SEQUENTIAL_ATTRIBUTES = frozenset(["append", "extend", "insert", "pop"])

Counts = dict[str, Any]


def check_label(label: plan.Label, in_sequence: bool) -> None:
    name = label.name
    if keyword.iskeyword(name) or name.startswith("_"):
        owner = "Python"
    elif name in MODULE_ATTRIBUTES or (in_sequence and name in SEQUENTIAL_ATTRIBUTES):
        owner = "nn.Module" if name in MODULE_ATTRIBUTES else "nn.Sequential"
    else:
        return
    raise Fault(
        "label",
        f"`{name}` cannot be a label, because {owner} reserves it",
        label.span,
        help="choose another name",
    )


def layer_stem(layer: type[Layer]) -> str:
    return layer.stem or layer.__name__.lower()


@lru_cache(maxsize=1024)
def block_stem(name: str) -> str:
    """The stem of a block's automatic name: `MBConv` gives mb_conv1, and `Stage2` gives stage2_1."""
    stem = (
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name)
        .lower()
        .strip("_")
    )
    stem = stem if stem.isidentifier() else "block"
    return f"{stem}_" if stem[-1].isdigit() else stem


class Numbering:
    """Numbers the steps of one module in turn. In generated code a count may be an expression."""

    def __init__(self, reserved: Collection[str], in_sequence: bool = False) -> None:
        self._reserved, self._in_sequence = reserved, in_sequence
        self.counts: Counts = {}

    def name(self, step: Step) -> str:
        return step.named(self.number(step), self._in_sequence)

    def number(self, step: Step) -> Any:
        """The step's place in a `Sequential`, or else its count among its kind; None if it takes neither."""
        counts = self.counts
        if step.stem is None or (step.label and not self._in_sequence):
            return None
        if self._in_sequence:
            place = counts.get("", 0)
            counts[""] = place + 1
            return place
        counts[step.stem] = self._free(step.stem, counts.get(step.stem, 0) + 1)
        return counts[step.stem]

    def _free(self, stem: str, number: Any) -> Any:
        if not known(number):
            clash = any(
                re.fullmatch(rf"{re.escape(stem)}\d+", name) for name in self._reserved
            )
            return opaque(number) if clash else number
        while f"{stem}{number}" in self._reserved:
            number += 1
        return number
