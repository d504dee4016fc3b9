"""What needs PyTorch, which is optional.

For `analysis-utils measure`, `plan` says what to time, `device` times one matmul, and `measure`
writes the table. For a model, `capture` records the calls of its `stand_in`. `layers` gives a
linear layer a forward pass that calls `padded_linear`, and `layer_timing` times that.
"""

from importlib import import_module
from types import ModuleType

from analysis_utils.errors import InputError


def with_pytorch(module: str, purpose: str) -> ModuleType:
    """One of the modules here that import PyTorch."""
    try:
        return import_module(f"{__name__}.{module}")
    except ImportError as error:
        raise InputError(
            f"{purpose} needs PyTorch 2.4 or newer ({error}). Install a build for your GPU, as "
            "with pip install torch."
        ) from None
