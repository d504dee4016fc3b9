"""A kernel for one report. It loads its libraries while this process loads papermill."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jupyter_client.manager import KernelManager

NAME = "analysis-utils"
_ARGUMENTS = [
    # Shutting a kernel down interrupts it, which it would now and then log as an error.
    "--IPKernelApp.log_level=CRITICAL",
    "--HistoryManager.hist_file=:memory:",
    # Every notebook needs these. They get no name, so a notebook must still import what it uses.
    "--IPKernelApp.exec_lines=__import__('statsmodels.formula.api'); __import__('seaborn');",
]


@contextmanager
def started(modules: Path) -> Iterator[KernelManager]:
    """`modules` is a further folder to import from: JupyterLab finds those beside a notebook."""
    path = f"--IPKernelApp.exec_lines=__import__('sys').path.append({str(modules.absolute())!a})"
    # Talk to the kernel through files: no open port, and none for two reports to race for.
    is_posix = os.name == "posix"
    with tempfile.TemporaryDirectory(dir="/tmp" if is_posix else None) as folder:  # a short path
        sockets = {"transport": "ipc", "ip": f"{folder}/kernel"} if is_posix else {}
        client = "jupyter_client.asynchronous.AsyncKernelClient"  # as papermill needs it
        manager = KernelManager(kernel_name=NAME, client_class=client, **sockets)
        try:
            manager.start_kernel(extra_arguments=[*_ARGUMENTS, path])
            yield manager
        finally:
            if manager.has_kernel:
                manager.shutdown_kernel(now=True)  # it holds nothing, and tidying takes a second
