"""Make the model that a name such as `model.py:Net(3, classes=2)` or `timm:resnet18` stands for."""

import ast
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed, near_spellings
from archdsl.importing import foreign, scripts

# Both a path and the arguments may hold colons.
_NAMED = re.compile(r"(.+?):([^\W\d][\w.]*)\s*(\(.*)?", re.DOTALL)
_NOT_LITERAL = (
    "For other arguments, add a function that makes the model, and name that."
)
_MOST_NAMES = 12


class Found(NamedTuple):
    model: nn.Module
    name: str
    input: Any
    """As it was given, or else the model's own."""


class _Call(NamedTuple):
    """An argument is a literal, or another call, such as of a class of settings."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]


def find(text: str, input: Any = None, meta: bool = False) -> Found:
    """The model that the user's text names.

    With `meta` the parameters get no memory, while buffers keep their values.
    """
    named = _NAMED.fullmatch(text)
    place, name, arguments = named.groups() if named else (text.rstrip(":"), "", None)
    if not name or os.path.exists(place):  # noqa: PTH110
        foreign.refuse_file(Path(place))
    if not (name or place.endswith(".py")):
        raise UsageError(
            f"write the model as file.py:name, module:name or timm:name, not {text!r}"
        )
    call = None if arguments is None else _parsed(name, arguments)
    if name and input is None and place != "timm":
        raise UsageError("give the model's input, as in --input 3x224x224")
    with _meta_parameters() if meta else nullcontext():
        if place == "timm" and (found := _from_timm(name, call, input)):
            return found
        with scripts.guarded(place, f"importing {place}"):
            module = scripts.imported(place)
        with scripts.guarded(place, f"making {name}"):
            call = call and _with_objects(call, module, place)
            model = _made(_member(module, place, name), place, name, call)
    if input is None:
        raise UsageError("give the model's input, as in --input 3x224x224")
    return Found(model, name.rpartition(".")[2], input)


def _parsed(name: str, arguments: str) -> _Call:
    try:
        call = ast.parse(f"f{arguments}", mode="eval").body
    except (SyntaxError, ValueError):
        call = None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise UsageError(
            f"cannot read the arguments of {name}{arguments}; write them as in '{name}(3, classes=2)'"
        )
    return _call(name, call)


def _call(name: str, call: ast.Call) -> _Call:
    kwargs = {x.arg or "": _argument(x.value if x.arg else x) for x in call.keywords}
    return _Call(name, list(map(_argument, call.args)), kwargs)


def _argument(node: ast.AST) -> Any:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
        return _call(ast.unparse(node.func), node)
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise UsageError(
            f"{ast.unparse(node)} is not a Python literal, such as 3, [2, 2] or a string in quotes.\n"
            + _NOT_LITERAL
        ) from None


def _with_objects(call: _Call, module: ModuleType, place: str) -> _Call:
    """The call with those among its arguments made, from names that the module has."""

    def made(argument: Any) -> Any:
        if not isinstance(argument, _Call):
            return argument
        name, args, kwargs = _with_objects(argument, module, place)
        return _member(module, place, name)(*args, **kwargs)

    kwargs = {key: made(each) for key, each in call.kwargs.items()}
    return _Call(call.name, list(map(made, call.args)), kwargs)


def _from_timm(name: str, call: _Call | None, input: Any) -> Found | None:
    """A model of timm. None for a name in the package itself, such as `models.resnet18`."""
    if not find_spec("timm"):
        raise UsageError("this needs timm: pip install timm")

    import timm

    if not timm.is_model(name):
        if hasattr(timm, name.partition(".")[0]):
            return None
        near = near_spellings(name, timm.list_models())
        advice = f"; did you mean {listed(near, 'or')}?" if near else ""
        raise UsageError(f"timm has no model {name}{advice}")
    with scripts.guarded("timm", f"making {name}"):
        call = call and _with_objects(call, timm, "timm")
        model: Any = _made(partial(timm.create_model, name), "timm", name, call)
    if input is None:
        channels, *size = model.pretrained_cfg["input_size"]
        given = call.kwargs if call else {}
        size = given.get("img_size") or size
        sizes = [size] * 2 if isinstance(size, int) else size
        input = (given.get("in_chans", channels), *sizes)
    return Found(model, name.partition(".")[0], input)


def _member(module: ModuleType, place: str, name: str) -> Any:
    found, owner = module, place
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(_choices(found, owner, part))
        found, owner = getattr(found, part), part
    return found


def _choices(holder: object, place: str, name: str) -> str:
    names = vars(holder) if isinstance(holder, ModuleType) else {}
    models = [x for x, each in names.items() if x[0] != "_" and _is_model(each, names)]
    near = near_spellings(name, models)
    start = f"{place} has no {name}" if name else f"name the model, as in {place}:NAME"
    if not models:
        return start
    models = near + [each for each in models if each not in near]
    return f"{start}; its models are {listed(abridged(models, _MOST_NAMES))}"


def _is_model(found: object, names: dict[str, Any]) -> bool:
    """A model, a class of the module's own package, or a function that comes to such a class."""
    package = names["__name__"].partition(".")[0]
    if isinstance(found, nn.Module):
        return True
    if str(getattr(found, "__module__", "")).partition(".")[0] != package:
        return False
    return _makes_model(found, set())


def _makes_model(found: Any, seen: set[object]) -> bool:
    if not inspect.isfunction(found):
        return found is nn or isinstance(found, type) and issubclass(found, nn.Module)
    if (found := inspect.unwrap(found)) in seen or not inspect.isfunction(found):
        return False
    seen.add(found)
    used = (found.__globals__.get(name) for name in found.__code__.co_names)
    return any(_makes_model(each, seen) for each in used)


def _made(found: Any, place: str, name: str, call: _Call | None) -> nn.Module:
    foreign.refuse_framework(found, name)
    if isinstance(found, nn.Module) and call is not None:
        raise UsageError(f"{name} is a model already, so write it without brackets")
    if callable(found) and not isinstance(found, nn.Module):
        call = call or _Call(name, [], {})
        _require_arguments(found, place, call)
        found = found(*call.args, **call.kwargs)
    return foreign.require_module(found, name)


def _require_arguments(maker: Callable[..., Any], place: str, call: _Call) -> None:
    name = call.name
    try:
        signature = inspect.signature(maker)
    except ValueError:
        return
    try:
        given = signature.bind_partial(*call.args, **call.kwargs).arguments
    except TypeError as error:
        takes = listed(signature.parameters) or "no arguments"
        raise UsageError(f"{name} takes {takes}: {error}") from None
    missing = [
        each.name
        for each in signature.parameters.values()
        if each.default is each.empty
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and each.name not in given
    ]
    if missing:
        example = [
            *map(repr, call.args),
            *(f"{key}={value!r}" for key, value in call.kwargs.items()),
            *(f"{key}=…" for key in missing),
        ]
        whole = f"{place}:{name}({', '.join(example)})"
        raise UsageError(
            f"{name} needs {listed(missing)}. Give Python literals, as in {whole!r}.\n{_NOT_LITERAL}"
        )


@contextmanager
def _meta_parameters() -> Iterator[None]:
    """Each parameter is replaced as it is registered, which is before most are filled."""
    twins = WeakIdKeyDictionary()

    def on_meta(owner: nn.Module, name: str, real: nn.Parameter) -> Any:
        if real.is_meta or nn.parameter.is_lazy(real):
            return None
        # One that is registered twice is tied.
        return twins.setdefault(
            real, nn.Parameter(real.detach().to("meta"), real.requires_grad)
        )

    with register_module_parameter_registration_hook(on_meta):
        yield
