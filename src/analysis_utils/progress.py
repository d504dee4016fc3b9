"""Progress bars for the long steps of a large run, such as a folder of sweeps."""

import sys
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def shown(items: Iterable[Item], doing: str, unit: str) -> Iterable[Item]:
    """The items, with a bar on standard error that is wiped when they are done.

    Only a terminal gets it, so no bar ends up in a log, a notebook or a report.
    """
    if sys.stderr is None or not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    listed = list(items)
    return tqdm(listed, doing, unit=unit, leave=False) if len(listed) > 1 else listed
