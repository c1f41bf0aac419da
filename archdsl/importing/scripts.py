"""Run a user's file for its definitions, and stop it if it goes on to do a script's work."""

import ast
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from archdsl.diagnostics import UsageError
from archdsl.importing import foreign
from archdsl.runtime.tracing import frames

_READS, _TRAINS = "reads its command line", "trains"
_PARSERS = {"argparse", "optparse", "click", "typer", "fire", "absl", "docopt", "tyro"}
_CURE = (
    'Move that, and all that needs it, under `if __name__ == "__main__":`. '
    "Keep the model's class above it, and give its arguments as in 'model.py:Net(3, classes=2)'."
)


class _Interruption(BaseException):
    """Passes a script's `except Exception`."""


def _script_error(place: str, deed: str, line: str) -> UsageError:
    lines = [f"{place} {deed} when it is imported:", line, _CURE]
    return UsageError("\n".join(filter(None, lines)))


def _stack() -> list[FrameType]:
    """The frames of the call stack, from the innermost one outside this file."""
    found = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in found if frame.f_globals is not globals()]


def _is_users(frame: FrameType) -> bool:
    return frames.is_users(frame.f_code.co_filename)


def _script_is_reading() -> bool:
    """A library that looks at the command line for its own ends does not count."""
    stack = _stack()
    package = str(stack[0].f_globals.get("__name__")).partition(".")[0]
    caller = next(
        each for each in stack if _is_users(each) or each.f_code.co_name == "<module>"
    )
    return _is_users(stack[0]) or (package in _PARSERS and _is_users(caller))


class _CommandLine(list[str]):
    """Holds only the program's name, and reports whoever looks for more."""

    def __init__(self, name: str, on_read: Callable[[], None]) -> None:
        super().__init__([name])
        self._on_read = on_read

    def __getitem__(self, at: Any) -> Any:
        if at != 0:
            self._on_read()
        return super().__getitem__(at)

    def __iter__(self) -> Iterator[str]:
        self._on_read()
        return super().__iter__()

    def __len__(self) -> int:
        self._on_read()
        return super().__len__()

    def __contains__(self, item: object) -> bool:
        self._on_read()
        return super().__contains__(item)


@contextmanager
def guarded(place: str, what: str) -> Iterator[None]:
    """Whatever ends the user's code within it becomes a `UsageError` with the user's line."""
    stops: list[UsageError] = []
    outside = len(_stack()) - 1

    def stop(deed: str) -> NoReturn:
        own = [each for each in _stack()[:-outside] if _is_users(each)]
        # The line to move is the one at the top level of a file.
        own.sort(key=lambda each: each.f_code.co_name != "<module>")
        lines = (frames.line_text(x.f_code.co_filename, x.f_lineno) for x in own)
        stops.append(_script_error(place, deed, next(lines, "")))
        raise _Interruption

    def on_read() -> None:
        if sys.argv is arguments and _script_is_reading():
            stop(_READS)

    def on_training(*_: object, **__: object) -> NoReturn:
        stop(_TRAINS)

    arguments = _CommandLine(place, on_read)
    try:
        with (
            mock.patch.object(sys, "argv", arguments),
            mock.patch.object(torch.autograd, "backward", on_training),
            register_optimizer_step_pre_hook(on_training),
        ):
            yield
    except UsageError:
        raise
    except (Exception, SystemExit, _Interruption) as error:
        if not stops:
            raise UsageError(_failure(error, place, what)) from error
    # A bare `except:` may have swallowed the stop.
    if stops:
        raise stops[0]


def _failure(error: BaseException, place: str, what: str) -> str:
    reason, line = f"{type(error).__name__}: {error}", frames.failing_line(error)
    if isinstance(error, SystemExit):
        return str(_script_error(place, "exits", line))
    if isinstance(error, SyntaxError) and frames.is_users(error.filename or ""):
        reason = f"{type(error).__name__}: {error.msg}"
        line = frames.line_text(error.filename or place, error.lineno or 1)
    advice = ""
    if isinstance(error, ImportError):
        reason = reason.replace(f" ({error.path})", "")
        if framework := foreign.framework_of(error.name or ""):
            advice = f"It uses {framework}, and only PyTorch models can be imported."
    return "\n".join(filter(None, [f"{what} failed with {reason}", line, advice]))


def imported(place: str) -> ModuleType:
    """Imports the user's code. `place` is a module's name or a .py file. Call it within `guarded`."""
    if not place.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return import_module(place)
    path = Path(place).expanduser()
    if not path.is_file():
        raise UsageError(f"there is no file {place}")
    linecache.checkcache(str(path))
    tree = ast.parse(path.read_bytes(), str(path))
    # Before it trains, a script would fetch its data, which takes long or fails.
    if statement := _training_in(tree):
        line = frames.line_text(str(path), statement.lineno)
        raise _script_error(place, _TRAINS, line)
    real = path.resolve()
    levels = (x.level for x in ast.walk(tree) if isinstance(x, ast.ImportFrom))
    top = _top_package(real, level := max(levels, default=0))
    # Its absolute imports may be from its own folder, the current one, or the one above its package.
    sys.path[:0] = map(str, [real.parent, Path.cwd()][level > 0 :] + [top.parent])
    if level:
        sys.path.append(str(real.parent))
        parts = real.relative_to(top).with_suffix("").parts
        inner = [part for part in parts if part != "__init__"]
        return import_module(".".join([_package(top), *inner]))
    module = ModuleType(name := _free_name(real))
    module.__file__, sys.modules[name] = str(real), module
    exec(compile(tree, str(path), "exec"), vars(module))  # noqa: S102
    return module


def _top_package(file: Path, level: int) -> Path:
    """The outermost package that holds a file.

    As with `python -m`, the folders below the current one are packages even without an __init__.py.
    """
    count = max(level, 1)
    if level and file.is_relative_to(here := Path.cwd().resolve()):
        count = max(count, len(file.relative_to(here).parts) - 1)
    top = file.parents[min(count, len(file.parents)) - 1]
    while top != top.parent and (top.parent / "__init__.py").is_file():
        top = top.parent
    return top


def _free_name(path: Path) -> str:
    """A module name for a file: its own, unless Python would import something else by that."""

    def is_taken(name: str) -> bool:
        if name in sys.modules:
            return str(path) not in getattr(sys.modules[name], "__path__", ())
        spec = find_spec(name)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return bool(places) and str(path) not in places

    name = path.name.removesuffix(".py").replace(".", "_")
    while not name or is_taken(name):
        name += "_"
    return name


def _package(folder: Path) -> str:
    name, init = _free_name(folder), folder / "__init__.py"
    if name not in sys.modules:
        spec = init.is_file() and spec_from_file_location(name, init)
        spec = spec or ModuleSpec(name, None)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(sys.modules[name])
    return name


def _training_in(tree: ast.Module) -> ast.stmt | None:
    """The first statement that comes to a `backward()` under no condition, also through a function."""
    functions = {x.name: x for x in tree.body if isinstance(x, ast.FunctionDef)}
    waits = ast.If | ast.IfExp | ast.Match | ast.FunctionDef | ast.ClassDef | ast.Lambda

    def trains(node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Attribute(attr="backward")):
                return True
            case ast.Call(func=ast.Name(id=name)) if name in functions:
                if any(map(trains, functions.pop(name).body)):
                    return True
        children = () if isinstance(node, waits) else ast.iter_child_nodes(node)
        return any(map(trains, children))

    return next(filter(trains, tree.body), None)
