"""How a layer is written in PyTorch, as data. The code generator prints it."""

from typing import Any

from archdsl.layers.arguments import Init
from archdsl.symbols import Sym, same

_OMITTED = object()


class Module:
    """A constructor call, such as `Module("nn.Linear", 784, 10, bias=False)`.

    The target is a class, its dotted path (which spares importing torch to check a spec),
    or the name of a class in `archdsl.helpers`.
    """

    def __init__(
        self, target: str | type | Sym, /, *arguments: Any, **keywords: Any
    ) -> None:
        if isinstance(target, type):
            if "<locals>" in target.__qualname__ or "." in target.__qualname__:
                raise TypeError(
                    f"generated source cannot import {target.__qualname__}; define it at the top level"
                )
            target = f"{target.__module__}.{target.__name__}"
        self.target = target
        self.arguments = arguments
        self.keywords = _given(keywords)
        self.init: Init | None = None

    def starting(self, init: Init | None) -> "Module":
        self.init = init
        return self


class Formula:
    """An expression for `forward`: `{0}`, `{1}`… are the input tensors, `{name}` a value.

    `{device}`, `{dtype}` and `{training}` are the model's own, unless a value has that name.
    """

    def __init__(self, template: str, /, **values: Any) -> None:
        self.template = template
        self.values = values

    @classmethod
    def call(
        cls, function: str, arguments: str = "{0}", /, **keywords: Any
    ) -> "Formula":
        given = _given(keywords)
        written = filter(None, [arguments, *(f"{name}={{{name}}}" for name in given)])
        return cls(f"{function}({', '.join(written)})", **given)


def _given(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not _OMITTED}


def unless(default: Any, value: Any) -> Any:
    """A keyword's value, left out of the call when it is PyTorch's default."""
    return _OMITTED if same(value, default) else value


def compact(sizes: tuple[Any, ...]) -> Any:
    """One value in place of a tuple of equal ones."""
    return sizes[0] if all(same(size, sizes[0]) for size in sizes) else sizes
