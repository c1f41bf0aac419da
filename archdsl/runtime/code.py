"""Run generated source as a module that pickling, tracebacks and the compiler can all find."""

import hashlib
import linecache
import sys
import threading
import weakref
from types import ModuleType
from typing import Any, SupportsIndex

from torch import nn

from archdsl.runtime.misfitting import ORIGIN, explain_failures

_LOCK = threading.RLock()
_RUNNING: "weakref.WeakValueDictionary[str, Code]" = weakref.WeakValueDictionary()


class Code:
    """A running copy of some source. It is unregistered once no model holds it."""

    def __init__(self, source: str) -> None:
        self.source = source
        name = f"archdsl_net_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
        self.module = ModuleType(name)
        self.module.__file__ = file = f"<archdsl>/{name}.py"
        # Without a modification time, linecache keeps the entry when it checks its files.
        linecache.cache[file] = (
            len(source),
            None,
            source.splitlines(keepends=True),
            file,
        )
        sys.modules[name] = self.module
        weakref.finalize(self, _unregister, self.module)
        exec(compile(source, file, "exec"), vars(self.module))  # noqa: S102
        for cls in vars(self.module).values():
            if isinstance(cls, type) and cls.__module__ == name:
                _pickle_with_source(cls, source)

    def instantiate(self, class_name: str) -> nn.Module:
        explain_failures(cls := getattr(self.module, class_name))
        model: nn.Module = cls()
        for part in model.modules():
            if type(part).__module__ == self.module.__name__:
                vars(part)["_archdsl_code"] = self
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return run, (self.source,)


def run(source: str) -> Code:
    with _LOCK:
        code = _RUNNING.get(source)
        if code is None:
            code = _RUNNING[source] = Code(source)
        return code


def _unregister(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]
        linecache.cache.pop(str(module.__file__), None)


def _blank(code: Code, class_name: str, is_whole_net: bool) -> object:
    cls = getattr(code.module, class_name)
    if is_whole_net:
        explain_failures(cls)
    return object.__new__(cls)


def _pickle_with_source(cls: type, source: str) -> None:
    """Another process cannot import the class, so each pickle carries its source."""

    def reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
        if type(self).__module__ != cls.__module__:
            return object.__reduce_ex__(self, protocol)
        return (
            _blank,
            (run(source), type(self).__name__, ORIGIN in vars(self)),
            self.__getstate__(),
        )

    cls.__reduce_ex__ = reduce  # type: ignore[method-assign, assignment]
