"""GEMM sweeps: `fit` a model to a table of timings, then `predict` and `explain` with it.

With no timings, `profile` predicts for one of the bundled `profiles`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis_utils.gemm.model.fitted_model import Model, fit
    from analysis_utils.gemm.model.profiles import profile, profiles

__all__ = ["Model", "fit", "profile", "profiles"]


def __getattr__(name: str) -> Any:
    # On first use, so that merely reading a log does not load the statistics stack.
    if name in ("profile", "profiles"):
        from analysis_utils.gemm.model import profiles as module

        return getattr(module, name)
    if name in __all__:
        from analysis_utils.gemm.model import fitted_model

        return getattr(fitted_model, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
