"""What builds a batch's reports: local processes that stop at once on Ctrl-C, or Dask."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psutil

from analysis_utils.errors import InputError

_CONNECT_SECONDS = 15


@contextmanager
def on_dask(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        cause = "--scheduler needs Dask. In the checkout, run: pip install '.[dask]'"
        raise InputError(cause) from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: no Dask scheduler answers there ({error}).") from None
    with client:
        yield client.get_executor(pure=False)


T = TypeVar("T")


@contextmanager
def local_pool(processes: int) -> Iterator[Executor]:
    """Ctrl-C kills the workers, which breaks the pool. KeyboardInterrupt comes once that is shut.

    Raised at once, it could strike inside the pool's own locks and threads.
    """
    pool = _Pool(processes)
    with _on_ctrl_c(pool.stop), pool:
        yield pool
    if pool.is_stopped:
        raise KeyboardInterrupt


@contextmanager
def _on_ctrl_c(act: Callable[[], None]) -> Iterator[None]:
    """Only where Ctrl-C would raise KeyboardInterrupt: a program's own handler stays."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: act())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Pool(ProcessPoolExecutor):
    def __init__(self, processes: int) -> None:
        # Not forked: a notebook's event loop and Arrow's threads do not survive that.
        super().__init__(processes, multiprocessing.get_context("spawn"), _start_worker)
        self.is_stopped = self._is_submitting = False

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        """This is where workers start, and the pool must not break while one does."""
        self._is_submitting = True
        try:
            if self.is_stopped:
                raise BrokenExecutor("interrupted")
            with _ctrl_c_blocked():
                return super().submit(function, *arguments, **keywords)
        finally:
            self._is_submitting = False
            if self.is_stopped:
                self.stop()

    def stop(self) -> None:
        """Kill each worker with its kernel: now, or as soon as `submit` is done."""
        self.is_stopped = True
        for pid in [] if self._is_submitting else list(self._processes or ()):
            _kill_with_kernel(pid)


def _kill_with_kernel(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        for process in (*worker.children(recursive=True), worker):  # it may be this very process
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Ctrl-C reaches every process of the terminal, but for those that start under this."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker() -> None:
    # The processes fill the cores already, and their kernels inherit this.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A parent that is killed outright has no chance to stop its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        _kill_with_kernel(os.getpid())
