"""Find the model's own code on the stack."""

import inspect
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

import torch

_OURS = (
    str(Path(torch.__file__).parent) + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
)
_INSTALLED = (
    *_OURS,
    "<frozen ",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


def is_users(file: str) -> bool:
    return not (file.startswith(_INSTALLED) or "site-packages" in file)


def _frames(entry: CodeType | None) -> Iterator[FrameType]:
    """The stack's frames, from the innermost up to the call of the model, which `entry` makes."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not entry:
        yield frame
        frame = frame.f_back


def line_text(file: str, line: int) -> str:
    return f"  {file}:{line}: {linecache.getline(file, line).strip()}"


def users_line(entry: CodeType) -> str:
    """The innermost running line that is not a library's; empty if there is none."""
    lines = ((each.f_code.co_filename, each.f_lineno) for each in _frames(entry))
    return next((line_text(*each) for each in lines if is_users(each[0])), "")


def variable_for(tensor: torch.Tensor, entry: CodeType) -> str:
    """What the innermost running function of the model calls a tensor; empty if nothing."""
    for frame in _frames(entry):
        if not frame.f_code.co_filename.startswith(_OURS):
            names = (name for name, each in frame.f_locals.items() if each is tensor)
            return next((name for name in names if name != "x"), "")
    return ""


def models_line() -> tuple[str, int]:
    """The innermost running line of the model, whoever wrote it."""
    lines = ((each.f_code.co_filename, each.f_lineno) for each in _frames(None))
    return next((each for each in lines if not each[0].startswith(_OURS)), ("", 0))


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's own code that an error came through; empty if there is none."""
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return next((line_text(*each) for each in reversed(lines) if is_users(each[0])), "")


def line_that_sets(kind: type[object], attribute: str) -> str:
    """Where a constructor of the user's own first mentions an attribute; empty for a library's."""
    code = getattr(vars(kind).get("__init__"), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return ""
    file, first = code.co_filename, code.co_firstlineno
    lines = enumerate(linecache.getlines(file)[first - 1 :], first)
    mention = re.compile(rf"self\.{re.escape(attribute)}\b")
    return line_text(
        file, next((at for at, text in lines if mention.search(text)), first)
    )
