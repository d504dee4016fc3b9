"""Which rank a file belongs to, where its content does not say. The files' order never counts."""

import re
from collections.abc import Sequence
from pathlib import Path

_NAMED = re.compile(r"(?:rank|worker)[-_=. ]?(\d{1,6})(?!\d)", re.IGNORECASE)
_SPARSEST = 16
"""Some record one rank of each node. Numbers that lie further apart are process ids or times."""


def named_rank(path: Path) -> int | None:
    """As in rank3.json, or rank_3/trace.json."""
    found = _NAMED.search(path.name) or _NAMED.search(path.parent.name)
    return int(found[1]) if found else None


def ranks_in_names(paths: Sequence[Path]) -> list[int] | None:
    """A different rank for each file, or None if the names give none."""
    named = [rank for path in paths if (rank := named_rank(path)) is not None]
    if len(set(named)) == len(paths):
        return named
    if named:  # such as the local ranks of two hosts
        return None
    fields = [[int(n) for n in re.findall(r"\d{1,18}", path.name)] for path in paths]
    if len(set(map(len, fields))) > 1:
        return None
    possible = {
        numbers
        for numbers in zip(*fields, strict=True)
        if len(set(numbers)) == len(paths) and max(numbers) < _SPARSEST * len(paths)
    }
    return list(possible.pop()) if len(possible) == 1 else None
