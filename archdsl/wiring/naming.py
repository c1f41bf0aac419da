"""Name the steps of a definition. The names are `state_dict` keys, so they must never change."""

import keyword
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from archdsl.diagnostics import Fault
from archdsl.evaluate import plan
from archdsl.layers import Layer
from archdsl.symbols import Sym, assume, known, opaque, variables_of
from archdsl.wiring.circuit import Again, Branch, Cycle, Group, Step, all_steps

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
    """`MBConv` gives mb_conv1, and `Stage2` gives stage2_1."""
    stem = (
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name)
        .lower()
        .strip("_")
    )
    stem = stem if stem.isidentifier() else "block"
    return f"{stem}_" if stem[-1].isdigit() else stem


def assign_names(steps: list[Step], labels: Collection[str]) -> None:
    """Number each step. `labels` holds all that the definition writes, left out or not."""
    taken = {
        *labels,
        "bfloat16",
        *(step.label.name for step in all_steps(steps) if step.label),
    }
    _Namer(taken, None).name(steps, {})


class _Namer:
    """Names the steps of one module. In generated code a count may be an expression."""

    def __init__(self, taken: set[str], parent: Group | None) -> None:
        self._taken, self._parent = taken, parent
        self._in_sequence = parent is not None and parent.sequential

    def name(self, steps: list[Step], counts: Counts) -> Counts:
        for step in steps:
            step.parent = self._parent
            if isinstance(step, Branch):
                counts = self._branch(step, counts)
            elif isinstance(step, Cycle):
                counts = self._cycle(step, counts)
            elif isinstance(step, Again):
                _Namer(self._taken, None).name(step.steps, {})
            else:
                self._number(step, counts)
                if isinstance(step, Group):
                    _Namer(self._taken, step).name(step.steps, {})
        return counts

    def _number(self, step: Step, counts: Counts) -> None:
        if step.stem is None:
            return
        if self._in_sequence:
            step.number = counts.get("", 0)
            counts[""] = step.number + 1
        elif not step.label:
            step.number = counts[step.stem] = self._free(
                step.stem, counts.get(step.stem, 0) + 1
            )

    def _free(self, stem: str, number: Any) -> Any:
        if not known(number):
            clash = any(
                re.fullmatch(rf"{re.escape(stem)}\d+", name) for name in self._taken
            )
            return opaque(number) if clash else number
        while f"{stem}{number}" in self._taken:
            number += 1
        return number

    def _branch(self, step: Branch, counts: Counts) -> Counts:
        # Counts after an `if` are sums with this term, which is 1 if its condition held.
        # It has no expression, so a name that depends on it makes the condition be decided.
        held = Sym(None, (step.condition,))
        held.key = "held", step.condition.key
        if_true, if_false = (
            self.name(
                arm.steps,
                {stem: assume(count, held, value) for stem, count in counts.items()},
            )
            for arm, value in zip(step.arms, (1, 0))
        )
        return {
            stem: if_false.get(stem, 0)
            + held * (if_true.get(stem, 0) - if_false.get(stem, 0))
            for stem in if_true | if_false
        }

    def _cycle(self, step: Cycle, counts: Counts) -> Counts:
        each = _Namer(set(), self._parent).name(step.steps, {})
        inside, after = dict(counts), dict(counts)
        changing = variables_of(step.target) | {step.index}
        for stem, added in each.items():
            before = counts.get(stem, 0)
            inside[stem], after[stem] = (
                before + step.index * added,
                before + step.length * added,
            )
            if variables_of(added) & changing:
                inside[stem] = after[stem] = opaque(before, added, step.index)
        self.name(step.steps, inside)
        return after
