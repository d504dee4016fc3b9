"""An executor on a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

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
