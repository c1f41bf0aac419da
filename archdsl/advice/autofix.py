"""The edits that `check --fix` makes unasked, because they cannot change what a spec means.

The number of checks does not depend on the number of faults: all edits are made together,
and those that the result does not bear out are withdrawn.
"""

from bisect import bisect_left
from collections.abc import Iterator

from archdsl.advice.editing import Revision, edited, faulted_range
from archdsl.advice.padding import padding_edits
from archdsl.analysis.checker import Checked, check_file
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.diagnostics import Edit, Premise, Source, Span, UsageError
from archdsl.layers import Tensor
from archdsl.symbols import known
from archdsl.wiring.circuit import LayerStep, all_instances, all_steps

# Fixing one slip can uncover the next, as a missing arrow hides a misspelt name after it.
_MOST_ROUNDS = 12


def fixed(target: Target, overrides: Overrides) -> Source:
    """The spec with every safe edit."""
    checked = check_file(target, overrides)
    return edited(target.source, safe_edits(checked, target, overrides))


def safe_edits(checked: Checked, target: Target, overrides: Overrides) -> list[Edit]:
    """The edits that can be made without asking. `checked` is the result for `target` as it stands."""
    withdrawn: set[Edit] = set()
    try:
        for _ in range(_MOST_ROUNDS):
            trial = _Trial(checked, target, overrides, withdrawn)
            if not (unproved := set(trial.unproved())):
                return [*trial.revision.edits, *trial.padding()]
            withdrawn |= unproved
    except UsageError:
        pass
    return []


class _Trial:
    """A spec with every fix that claims to be certain, and those that they uncover."""

    def __init__(
        self,
        checked: Checked,
        target: Target,
        overrides: Overrides,
        withdrawn: set[Edit],
    ) -> None:
        self._checked, self._target, self._overrides = checked, target, overrides
        self._premises: dict[Edit, Premise | None] = {}
        self.revision = Revision(target.source, [])
        for _ in range(_MOST_ROUNDS):
            proposed = {
                edit: premise
                for edit, premise in self._proposed()
                if edit not in withdrawn and edit not in self._premises
            }
            if not proposed:
                break
            self._premises |= proposed
            self.revision = Revision(target.source, self._premises)
            self._target = target._replace(source=self.revision.source)
            self._checked = check_file(self._target, overrides, checked.memos)

    def _is_ours(self, span: Span) -> bool:
        return span.source == self.revision.source

    def _proposed(self) -> Iterator[tuple[Edit, Premise | None]]:
        original = self.revision.original_span
        for error in self._checked.errors:
            for _, edits, certain, premise in error.fixes:
                if certain and self._is_ours(error.span):
                    premise = premise and premise._replace(span=original(premise.span))
                    for span, text in edits:
                        yield Edit(original(span), text), premise

    def unproved(self) -> Iterator[Edit]:
        """The edits that leave an error at their own place, or whose premise does not hold."""
        if not self._premises:
            return
        errors = [each for each in self._checked.errors if each.code != "expect"]
        doubted = bytearray(len(self.revision.source.text) + 1)
        for error in errors:
            if self._is_ours(error.span):
                faulted = faulted_range(error)
                doubted[max(faulted.start, 0) : faulted.stop] = b"\1" * len(faulted)
        inputs = sorted(self._layer_inputs(), key=lambda pair: pair[0])
        starts = [start for start, _ in inputs]
        for edit, premise in self._premises.items():
            if any(doubted[offset] for offset in self._surroundings(edit)):
                yield edit
            elif premise:
                first, last = (bisect_left(starts, at) for at in premise.span[1:])
                found = [getattr(x, premise.quantity) for _, x in inputs[first:last]]
                # Text that no layer comes from, such as a `default`, has no input to contradict it.
                if (not found and errors) or not all(
                    known(value) and value == premise.value for value in found
                ):
                    yield edit

    def _surroundings(self, edit: Edit) -> range:
        """An edit's text; for an insertion, from the end of the word that it follows."""
        place, text = self.revision.places[edit], self.revision.source.text
        start = place.start
        if not edit.span.text:
            start = max(start - 1, 0)
            while start and text[start].isspace():
                start -= 1
        return range(start, max(place.stop, start + 1))

    def _layer_inputs(self) -> Iterator[tuple[int, Tensor]]:
        """The input of every layer, by where its name and each of its arguments were written."""
        for instance in all_instances(each.circuit for each in self._checked.reports):
            for step in all_steps(instance.steps):
                if isinstance(step, LayerStep) and step.inputs and not step.implied:
                    arguments = step.call.effective().values()
                    spans = [step.call.name, *(given.span for given in arguments)]
                    for span in filter(self._is_ours, spans):
                        yield self.revision.original_span(span).start, step.x

    def padding(self) -> list[Edit]:
        edits = padding_edits(self._checked, self._target, self._overrides)
        return [Edit(self.revision.original_span(span), text) for span, text in edits]
