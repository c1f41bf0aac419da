"""Put the two methods of a class together."""

from collections.abc import Sequence

from archdsl.lower.constructor import Constructor
from archdsl.lower.drafts import Draft, assignments
from archdsl.lower.forward import Forward
from archdsl.lower.members import Members
from archdsl.symbols import Variable
from archdsl.wiring.circuit import Instance, Step, Wire


def write_class(
    draft: Draft,
    members: Members,
    inputs: list[Wire],
    outputs: list[Wire],
    *,
    instance: Instance | None = None,
    local_names: list[Variable] | None = None,
    opening: Sequence[str] = (),
    modules: list[Step] | None = None,
) -> None:
    """Fill in a draft, all but its parameters. `instance` is its definition, if it has one.

    `opening` holds the statements that `__init__` starts with.
    """
    show, constructor = members.printer, Constructor(members)
    for variable in local_names or ():
        show.declare(variable)
    base = members.call(instance.alias) if instance and instance.alias else None
    if base:
        draft.base = base.draft
        statements = [
            "super().__init__" + base.construct(show).removeprefix(base.draft.mark)
        ]
    else:
        statements = constructor.statements(members.steps) + (
            constructor.ties() if instance else []
        )

    names = list(instance.outputs) if instance and "" not in instance.outputs else None
    inherited = (
        base
        and (base.inputs, base.outputs) == (inputs, outputs)
        and not any(wire.name for wire in inputs)
    )
    if not inherited:
        forward = Forward(members, inputs, modules or [])
        draft.forward = forward.body(outputs, names)
        several = (
            f"tuple[{', '.join(['Tensor'] * len(outputs))}]"
            if outputs[1:]
            else "Tensor"
        )
        draft.returns = "dict[str, Tensor]" if names else several
        draft.forward_parameters = forward.parameters

    stored = [
        f"self.{name} = {show(variable)}" for variable, name in members.stored.items()
    ]
    lines = [
        *opening,
        *assignments(local_names or [], show),
        *stored,
        *statements,
    ]
    draft.body = ["super().__init__()", *lines] if lines and not base else lines
