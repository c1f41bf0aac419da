"""The base class of users' own layers, which `archdsl.Layer` names."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from archdsl.layers import base
from archdsl.layers.fields import REQUIRED, BadArgument, Field


class PluginLayer(BaseModel, base.Layer):
    """A layer whose fields pydantic validates, so that they may have any type and constraint."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, defer_build=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.argument_fields = {
            name: Field.of(
                field.rebuild_annotation(),
                REQUIRED if field.is_required() else field.default,
            )
            for name, field in cls.model_fields.items()
        }

    def __init__(self, /, **given: Any) -> None:
        try:
            super().__init__(**given)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            words = first["msg"].removeprefix("Value error, ")
            wanted = words.removeprefix("Input should be ").replace("'", '"')
            if not first["loc"]:
                raise BadArgument("", words) from None
            name = str(first["loc"][0])
            raise BadArgument(
                name, None if first["type"] == "missing" else wanted
            ) from None


Layer = PluginLayer
