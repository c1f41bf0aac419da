"""The built-ins that take layers or labels: merges, `Inputs`, `Outputs`, `Reuse`, `Each` and the like."""

from collections.abc import Callable
from typing import Any

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import calls, plan, values
from archdsl.evaluate.calls import Given
from archdsl.evaluate.plan import Argument
from archdsl.layers import merge
from archdsl.symbols import EarlierFault
from archdsl.syntax import tree

AsPart = Callable[[Any, Span], plan.Part]


def call_merge(
    callee: plan.LayerCall, given: Given, node: tree.CallExpr, as_part: AsPart
) -> plan.Part:
    if callee.entry.layer is merge.Res:
        return _residual(callee, given, as_part)
    call = calls.call_layer(callee, given._replace(positional=[]))
    name = callee.entry.name
    match given.positional:
        case [Argument((_, _, *_) as items, span, _)] if all(
            map(values.is_tensor, items)
        ):
            given = given._replace(positional=[Argument(item, span) for item in items])
    for branch in given.positional:
        if values.is_list(branch.value) and not (
            type(branch.value) is tuple and len(branch.value) == 1
        ):
            message = f"a list in {name} could be one branch or several"
            help = f"for a branch each write *{branch.span.brief}; for one branch, [{branch.span.brief}]"
            raise Fault("ambiguous", message, branch.span, help=help)
    optional = [argument.span for argument in node.arguments if _lacks_else(argument)]
    optional += [
        branch.span
        for branch in given.positional
        if isinstance(branch.value, plan.Nothing)
    ]
    if optional:
        message = (
            f"without an `else`, this branch of {name} could be dropped or become Id"
        )
        help = "write `else Id`, or choose the branches with *[A for … if …]"
        raise Fault("ambiguous", message, optional[0], help=help)
    branches = tuple(as_part(branch.value, branch.span) for branch in given.positional)
    most = getattr(callee.entry.layer, "most_branches", None)
    if len(branches) < 2 or len(branches) > (most or len(branches)):
        raise too_few_branches(
            call, len(branches), branches[0].span.brief if branches else "A"
        )
    return plan.MergeCall(given.span, branches, call)


def too_few_branches(call: plan.LayerCall, count: int = 0, first: str = "A") -> Fault:
    name = call.entry.name
    if call.entry.layer is merge.Res:
        return Fault("branches", "Res needs a body", call.name, help="write Res(A → B)")
    wanted = "two branches" + (
        "" if getattr(call.entry.layer, "most_branches", None) else " or more"
    )
    help = (
        f"the current tensor is the branch Id: {name}(Id, {first})"
        if count < 2
        else None
    )
    return Fault(
        "branches", f"{name} needs {wanted}, but has {count}", call.name, help=help
    )


def _lacks_else(node: tree.SyntaxNode | None) -> bool:
    match node:
        case tree.LabelExpr(item=inner) | tree.GroupExpr(inner=inner):
            return _lacks_else(inner)
        case tree.ConditionalExpr(if_false=otherwise):
            return otherwise is None or _lacks_else(otherwise)
    return False


def _residual(callee: plan.LayerCall, given: Given, as_part: AsPart) -> plan.Part:
    body, *extra = given.positional
    if extra and not isinstance(extra[0].value, plan.Labelled):
        message = (
            "the second argument of Res could continue its body or be its shortcut"
        )
        help = f"join it to the body with →, or write shortcut={extra[0].span.brief}"
        raise Fault("ambiguous", message, extra[0].span, help=help)
    own = ("body", "shortcut", "when")
    bound = calls.bind(
        "Res", given, own[:2], [*own, *calls.argument_names(callee.entry)]
    )
    rest = [(word, argument) for word, argument in given.named if word.text not in own]
    shortcut = bound.get("shortcut", Argument(plan.Nothing(callee.name), callee.name))
    when = bound.get("when", Argument(True, callee.name))
    return plan.MergeCall(
        given.span,
        (as_part(body.value, body.span), as_part(shortcut.value, shortcut.span)),
        calls.call_layer(callee, Given([], rest, given.span)),
        values.flag(when.value, "`when`", when.span),
    )


def _named_only(name: str, given: Given, example: str) -> dict[str, Argument]:
    if given.positional or not given.named:
        span = given.positional[0].span if given.positional else given.span
        raise Fault(
            "call",
            f"each argument of {name} needs a name",
            span,
            help=f"write {name}({example})",
        )
    return calls.bind(name, given, (), [word.text for word, _ in given.named])


def inputs(given: Given) -> plan.Inputs:
    _named_only("Inputs", given, "left=1×28×28, right=1×28×28")
    claims = []
    for word, argument in given.named:
        claim = values.claim(argument.value, argument.span)
        if claim is None:
            raise values.wrong_type(
                f"the input `{word.text}`", "a shape", argument.value, argument.span
            )
        claims.append((plan.Label(*word), claim))
    return plan.Inputs(given.span, tuple(claims))


def outputs(given: Given, as_part: AsPart) -> plan.Outputs:
    bound = _named_only("Outputs", given, "box=Linear(4), scores=Linear(10)")
    branches = tuple(
        as_part(argument.value, argument.span) for argument in bound.values()
    )
    return plan.Outputs(given.span, branches, tuple(bound))


def reuse(given: Given) -> plan.Reuse:
    argument = calls.bind("Reuse", given, ["label"], ["label"]).get(
        "label", Argument(None, given.span)
    )
    if not isinstance(argument.value, plan.Ref):
        help = "label the layers first, `tower: (A → B)`, then write Reuse(tower)"
        raise values.wrong_type(
            "the argument of Reuse", "a label", argument.value, argument.span, help
        )
    return plan.Reuse(given.span, argument.value)


def _layers(
    name: str, argument: Argument | None, given: Given, as_part: AsPart
) -> plan.Part:
    """The layers that `Each` or `MoE` runs."""
    if argument is None:
        raise Fault("call", f"{name} needs the layers that it runs", given.span)
    if values.is_tensor(argument.value):
        help = f"give it its input from the left: t → {name}(…)"
        raise values.wrong_type(
            f"what {name} runs", "layers", argument.value, argument.span, help
        )
    return as_part(argument.value, argument.span)


def each(given: Given, as_part: AsPart) -> plan.Each:
    bound = calls.bind("Each", given, ["layers"], ["layers"])
    return plan.Each(given.span, _layers("Each", bound.get("layers"), given, as_part))


def mixture(callee: plan.LayerCall, given: Given, as_part: AsPart) -> plan.Part:
    named = {word.text: argument for word, argument in given.named}
    expert, positional = named.get("expert"), given.positional
    if expert is None and not positional:
        return calls.call_layer(callee, given)
    if expert is None:
        expert, *positional = positional
    rest = [each for each in given.named if each[0].text != "expert"]
    part = _layers("MoE", expert, given, as_part)
    if part.uses_labels or any(isinstance(each, plan.Labelled) for each in part.walk()):
        raise Fault(
            "label",
            "an expert sees only its own positions, so it cannot have or use a label",
            expert.span,
            help="to name its layers, make it a block",
        )
    call = calls.call_layer(callee, Given(positional, rest, given.span))
    return plan.Mixture(given.span, part, call)


def rounds_of(part: plan.Part | None) -> list[plan.Part] | None:
    """The rounds of a repeat or a `for`; None for anything else."""
    values.require_decided(part)
    match part:
        case plan.Repeat():
            return [part.part] * int(part.count)
        case plan.Chain(listed=True):
            return list(part.parts)
        case plan.Chain(parts=[only]):
            return rounds_of(only)
        case plan.Broken():
            raise EarlierFault
    return None


def rounds(given: Given) -> tuple[plan.Ref, ...]:
    bound = calls.bind("rounds", given, ["label"], ["label"])
    ref, span, _ = bound.get("label", Argument(None, given.span))
    is_label = isinstance(ref, plan.Ref) and not ref.path
    found = rounds_of(ref.label.item) if is_label else None
    if found is None:
        help = "write `stack: Unit^4` in this definition, and then rounds(stack)"
        wanted = "the label of a repeat or a `for`"
        raise values.wrong_type("the argument of rounds", wanted, ref, span, help)
    ref.label.by_rounds = True
    return tuple(
        plan.Ref(given.span, ref.label, (str(at),)) for at in range(len(found))
    )
