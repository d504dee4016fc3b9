"""A ceiling on memory, for parsers whose appetite a file can set."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ONE_AT_A_TIME = threading.Lock()
_USAGE = Path("/proc/self/statm")


@contextmanager
def capped(extra_bytes: int) -> Iterator[None]:
    """On Linux, growing by more than this raises MemoryError, and does not get us killed."""
    if sys.platform != "linux" or not _USAGE.exists():
        yield
        return
    import resource

    with _ONE_AT_A_TIME:
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        cap = int(_USAGE.read_text().split()[0]) * resource.getpagesize() + extra_bytes
        is_tighter = soft == resource.RLIM_INFINITY or cap < soft
        resource.setrlimit(resource.RLIMIT_AS, (cap if is_tighter else soft, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
