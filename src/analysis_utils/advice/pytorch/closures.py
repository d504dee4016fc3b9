"""What a function holds of a model: in its closure, its defaults, or the globals that it names.

`copy.deepcopy` shares functions, so a copy of a wrapped `forward` would run the real module.
"""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_LIBRARIES = {"torch", "transformers", "numpy", *sys.stdlib_module_names}
"""No global of theirs is the user's model."""
_MOST_SEARCHED = 2_000


def leads_to_a_model(value: Any) -> bool:
    """Nearest first, and not far. `isolation` catches what this search misses."""
    waiting, seen = deque([value]), {id(value)}
    while waiting:
        if isinstance(value := waiting.popleft(), nn.Module | nn.Parameter):
            return True
        for part in _held_by(value):
            if id(part) not in seen and len(seen) < _MOST_SEARCHED:
                seen.add(id(part))
                waiting.append(part)
    return False


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        return list(_variables(value).values())
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return list(parts) if len(value) < _MOST_SEARCHED else []
    if isinstance(value, type | ModuleType):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _variables(function: Any) -> dict[tuple[str, Any], Any]:
    """By where each is stored, and its number or name there."""
    found: dict[tuple[str, Any], Any] = {}
    for number, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # it has not been set
            found["cell", number] = cell.cell_contents
    found |= {("default", n): value for n, value in enumerate(function.__defaults__ or ())}
    found |= {("keyword", n): value for n, value in (function.__kwdefaults__ or {}).items()}
    known = function.__globals__
    if str(known.get("__name__")).partition(".")[0] not in _LIBRARIES:
        found |= {("global", n): known[n] for n in _names(function.__code__) if n in known}
    return found


def _names(code: CodeType) -> list[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


class FunctionCopy:
    """It is made in two steps, since a function and its module may hold each other."""

    def __init__(self, function: Any) -> None:
        self.held = {at: x for at, x in _variables(function).items() if leads_to_a_model(x)}
        cells = [
            CellType() if ("cell", number) in self.held else cell
            for number, cell in enumerate(function.__closure__ or ())
        ]
        needs_globals = any(where == "global" for where, _ in self.held)
        known = dict(function.__globals__) if needs_globals else function.__globals__
        self.function: Any = FunctionType(
            function.__code__, known, None, function.__defaults__, tuple(cells)
        )
        self.function.__kwdefaults__ = dict(function.__kwdefaults__ or {})
        update_wrapper(self.function, function)

    def fill(self, copied: Callable[[Any], Any]) -> None:
        function = self.function
        defaults = list(function.__defaults__ or ())
        stores = {"default": defaults, "keyword": function.__kwdefaults__}
        stores["global"] = function.__globals__
        for (where, key), value in self.held.items():
            if where == "cell":
                function.__closure__[key].cell_contents = copied(value)
            else:
                stores[where][key] = copied(value)
        function.__defaults__ = tuple(defaults)
