"""Wire a net with variables, as the generator does, and add up what its steps cost."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import sympy
from sympy import Expr

from archdsl.evaluate import plan
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.scope import Scope
from archdsl.formulas.algebra import Algebra, Bound
from archdsl.layers import Shape, Tensor
from archdsl.lower.staged_evaluator import StagedEvaluator
from archdsl.lower.staged_wiring import StagedWirer
from archdsl.lower.staging import Decisions, LoopOrigin, located
from archdsl.lower.steps import IfStep, LoopStep
from archdsl.symbols import Undecided, ValueNeeded
from archdsl.syntax import tree
from archdsl.wiring.circuit import (
    BlockStep,
    Instance,
    LayerStep,
    MixtureStep,
    ReuseStep,
    Step,
)


class _Inlining(Decisions):
    """No `let` stays a function, and no size is left for `forward` to read."""

    def is_fixed(self, origin: Hashable) -> bool:
        return not isinstance(origin, LoopOrigin)


class FormulaEvaluator(StagedEvaluator):
    def __init__(self) -> None:
        super().__init__(_Inlining())

    def comprehension(self, node: tree.ComprehensionExpr, scope: Scope) -> Any:
        """A `for` stays a loop only if its length depends on a variable."""
        try:
            return Evaluator.comprehension(self, node, scope)
        except Undecided:
            return self._loop(node, scope)


class FormulaWirer(StagedWirer):
    def __init__(self, evaluator: FormulaEvaluator) -> None:
        super().__init__(evaluator)
        self.inline = 1

    def _endless(
        self, call: plan.BlockCall, x: Tensor, passed: Any, guards: list[Any]
    ) -> Instance:
        raise ValueNeeded(
            *guards,
            reason="calls its own block a variable number of times",
            span=call.span,
        )


class Tally:
    """The `params` or the `macs` of steps."""

    def __init__(self, algebra: Algebra, quantity: str) -> None:
        self._algebra, self._counts_macs = algebra, quantity == "macs"
        self._blocks: dict[Hashable, Expr] = {}

    def of(self, steps: Iterable[Step], bound: Bound) -> Expr:
        return sympy.Add(*(self._step(step, bound) for step in steps))

    def _step(self, step: Step, bound: Bound) -> Expr:
        with located(step.span):
            match step:
                case LayerStep():
                    return sympy.expand(self._layer(step, bound))
                case BlockStep():
                    key = step.instance, *bound.items()
                    if key not in self._blocks:
                        self._blocks[key] = self.of(step.instance.steps, bound)
                    return self._blocks[key]
                case IfStep():
                    holds = self._algebra.of(step.condition, bound)
                    if holds.is_Integer:
                        return self.of(step.arms[not holds].steps, bound)
                    first, second = (self.of(arm.steps, bound) for arm in step.arms)
                    return sympy.expand(second + holds * (first - second))
                case LoopStep():
                    return self._loop(step, bound)
                case ReuseStep() if not self._counts_macs:
                    return sympy.Integer(0)
            return self.of(step.nested(), bound)

    def _layer(self, step: LayerStep, bound: Bound) -> Expr:
        def product(*sizes: Any) -> Expr:
            return sympy.Mul(*(self._algebra.of(size, bound) for size in sizes))

        layer = step.layer
        if self._counts_macs:
            own = product(step.ask(layer.macs), step.output.tensor.copies)
        else:
            weights: Mapping[str, Shape] = step.ask(layer.weights)
            own = sympy.Add(
                *(
                    product(*shape)
                    for name, shape in weights.items()
                    if not (step.tie and name == "weight")
                )
            )
        if not isinstance(step, MixtureStep):
            return own
        runs = step.layer.top_k, step.x.positions, step.x.copies
        return own + product(
            *runs if self._counts_macs else [step.layer.experts]
        ) * self.of(step.expert, bound)

    def _loop(self, step: LoopStep, bound: Bound) -> Expr:
        def cost(number: Expr) -> Expr:
            return self.of(step.steps, self._algebra.in_round(step, number, bound))

        return self._algebra.total(cost, self._algebra.of(step.counter.length, bound))
