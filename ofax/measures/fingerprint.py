"""Tells whether a user's function has been edited.

The fingerprint covers its bytecode, its defaults and bound arguments, and the plain values and the
helpers of its own module that it reads. Comments, layout and the file's other functions play no
part. Nor do other modules, or files that it opens.
"""

import functools
import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

_PLAIN = (str, bytes, int, float, complex, type(None), re.Pattern)


def fingerprint(function: Callable[..., Any]) -> str:
    """It starts with Python's version, because another version compiles to other bytecode."""
    inner = function.func if isinstance(function, functools.partial) else function
    description = repr(_Describer(getattr(inner, "__module__", None)).describe(function))
    digest = hashlib.sha256(description.encode()).hexdigest()[:16]
    return f"{sys.version_info.major}.{sys.version_info.minor}/{digest}"


def differ(first: str, second: str) -> bool:
    """Fingerprints from different versions of Python say nothing."""
    same_python = first.partition("/")[0] == second.partition("/")[0]
    return same_python and first != second


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


class _Describer:
    def __init__(self, module: str | None) -> None:
        self._module = module
        self._within: set[int] = set()

    def describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if id(value) in self._within:
            return "itself"
        self._within.add(id(value))
        try:
            return self._parts(value)
        finally:
            self._within.remove(id(value))

    def _parts(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, dict):
            return [(self.describe(key), self.describe(item)) for key, item in value.items()]
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.describe(value.co_consts)
        if getattr(value, "__module__", None) != self._module:
            return getattr(value, "__qualname__", type(value).__qualname__)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            members = vars(value).items()
            return self.describe({k: v for k, v in members if callable(v) or k[:2] != "__"})
        return self.describe([type(value), getattr(value, "__dict__", None)])

    def _function(self, function: FunctionType) -> Any:
        names = {name for code in _code_objects(function.__code__) for name in code.co_names}
        read = {
            name: function.__globals__[name] for name in sorted(names & {*function.__globals__})
        }
        enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = [function.__defaults__, function.__kwdefaults__]
        return self.describe([function.__code__, defaults, enclosed, read])
