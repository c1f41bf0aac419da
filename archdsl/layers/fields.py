"""A layer's arguments, declared as annotated fields.

Importing pydantic and making a model of each layer would take half of a cold check, and the
validators are archdsl's own. So only plug-ins, whose fields may have any type, use it: see `plugin.py`.
"""

from collections.abc import Callable
from copy import copy
from inspect import get_annotations
from typing import (
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
)

from archdsl.diagnostics.words import listed

REQUIRED: Any = ...
"""The default of a field that has none."""


class BadArgument(ValueError):
    """`wanted` finishes the sentence "this must be …", and is None if the argument is missing.

    With no `name` it is a whole sentence about the call.
    """

    def __init__(self, name: str, wanted: str | None) -> None:
        super().__init__(name, wanted)
        self.name, self.wanted = name, wanted


class Validator(NamedTuple):
    """Within `Annotated`, a function that gives the value to keep, or raises `ValueError`."""

    validate: Callable[[Any], Any] = lambda value: value
    is_shown: bool = True
    """Whether tables show the argument."""

    def __get_pydantic_core_schema__(self, *_: object) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(self.validate)


class Field(NamedTuple):
    default: Any
    validator: Validator
    choices: tuple[Any, ...]
    """The values of a `Literal`."""

    @classmethod
    def of(cls, annotation: Any, default: Any) -> "Field":
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        notes = getattr(annotation, "__metadata__", ())
        own = (each for each in notes if isinstance(each, Validator))
        return cls(default, next(own, Validator()), choices)

    @property
    def is_required(self) -> bool:
        return self.default is REQUIRED

    def checked(self, value: Any) -> Any:
        if self.choices and not (type(value) is str and value in self.choices):
            raise ValueError(listed([f'"{each}"' for each in self.choices], "or"))
        return self.validator.validate(value)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class HasFields:
    """An immutable value whose attributes are its fields, and nothing else."""

    argument_fields: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.argument_fields = {
            name: field
            for base in reversed(cls.__bases__)
            for name, field in getattr(base, "argument_fields", {}).items()
        } | {
            name: Field.of(annotation, vars(cls).get(name, REQUIRED))
            for name, annotation in get_annotations(cls).items()
            if cast("object", get_origin(annotation)) is not ClassVar
        }

    def __init__(self, /, **given: Any) -> None:
        """Raises `BadArgument` for the first field that is wrong or missing."""
        values = vars(self)
        for name, field in self.argument_fields.items():
            if name not in given and field.is_required:
                raise BadArgument(name, None)
            try:
                values[name] = (
                    field.checked(given.pop(name)) if name in given else field.default
                )
            except ValueError as error:
                raise BadArgument(name, str(error)) from None
        if given:
            raise BadArgument(next(iter(given)), "left out")

    def with_arguments(self, **changes: Any) -> Self:
        """A copy with other values, which are not validated."""
        twin = copy(self)
        vars(twin).update(changes)
        return twin

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("equal calls share one layer, so it cannot be changed")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        values = (f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(values)})"
