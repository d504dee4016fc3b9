"""One BLAS thread for our own fits.

Their matrices are small, so more threads gain little. On a busy machine they lose a great deal: in
each of thousands of calls, one thread spins until the system lets the others run.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

_LOCK = threading.Lock()
_LIMIT = ExitStack()
_fits_under_way = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Also a decorator. The limit holds for the whole process, so the last fit to end lifts it."""
    global _fits_under_way
    with _LOCK:
        if not _fits_under_way:
            _LIMIT.enter_context(threadpool_limits(1, user_api="blas"))
        _fits_under_way += 1
    try:
        yield
    finally:
        with _LOCK:
            _fits_under_way -= 1
            if not _fits_under_way:
                _LIMIT.close()
