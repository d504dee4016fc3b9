"""What launchers and loggers put in front of a line: a rank, a host, a time, a level."""

import re
from functools import cache

_SIZES = r"(?:batch|[A-Za-z])(?:, ?[A-Za-z]){2,3}\]"  # [M, N, K] is a column's name
_PIECES = [
    rf"\[(?!{_SIZES})[^\]\n]{{1,80}}\](?:<std(?:out|err)>)?:?",  # torchrun, mpirun, most loggers
    r"\([^)\n]{0,60}pid=[^)\n]{1,40}\)",  # Ray
    r"(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?:?",
    r"(?:DEBUG|INFO|WARNING)(?::[\w.]{1,40}:|:|\b)",
    r"\d{1,6}:(?= |$)",  # srun's task number
]
_HOST = r"[\w.-]{1,40}:(?= ++\S)"  # pdsh's


def strip(text: str, hosts: bool = True) -> str:
    """The text with the prefix of each line removed."""
    return _prefix(hosts).sub("", text)


@cache
def _prefix(hosts: bool) -> re.Pattern[str]:
    piece = "|".join(_PIECES + ([_HOST] if hosts else []))
    return re.compile(rf"(?m)^(?: {{0,9}}(?:{piece})(?: [-|](?= ))?){{1,8}}+ ?")
