"""What launchers and loggers put in front of a line: a rank, a host, a time, a level."""

import re

_PIECES = [
    r"\[[^\]\n]{1,80}\](?:<std(?:out|err)>)?:?",  # torchrun, mpirun, most loggers
    r"\([^)\n]{0,60}pid=[^)\n]{1,40}\)",  # Ray
    r"(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?:?",
    r"(?:DEBUG|INFO|WARNING)(?::[\w.]{1,40}:|:|\b)",
    r"\d{1,6}:(?= |$)",  # srun's task number
    r"[\w.-]{1,40}:(?= ++\S)",  # pdsh's host
]
_PREFIX = re.compile(rf"(?m)^(?: {{0,9}}(?:{'|'.join(_PIECES)})(?: [-|](?= ))?){{1,8}}+ ?")


def strip(text: str) -> str:
    """The text with the prefix of each line removed."""
    return _PREFIX.sub("", text)
