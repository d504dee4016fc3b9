"""`advise`: from a run and a question to the advice."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from analysis_utils.errors import InputError
from analysis_utils.runs import Run

if TYPE_CHECKING:
    from analysis_utils.advice.result import Advice
    from analysis_utils.gemm.model import Model

_WORKLOAD = ("sequence_length", "micro_batch", "tensor_parallel", "budget")


def advise(
    run: Run | Model,
    shape: str | Sequence[int] | None = None,
    *,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    device: str | None = None,
    **sizes: Any,
) -> Advice:
    """Faster sizes for a `shape` ("MxNxK"), or for a transformer's `config` (a path or a dict).

    `sizes` override the config under Hugging Face's names, such as `vocab_size`. They may also be
    `gated`, `sequence_length`, `micro_batch`, `tensor_parallel`, and `budget`, the fraction by
    which the parameters may change. Pass a fitted model instead of the run to spare the fit.
    `dtype`, `layout` and `device` say which is meant, where the run has several.
    """
    from analysis_utils import gemm
    from analysis_utils.advice.configuration import advise_config
    from analysis_utils.advice.shape import advise_shape
    from analysis_utils.advice.transformer import KEYS, read_config

    sizes = {name: value for name, value in sizes.items() if value is not None}
    if (shape is None) == (config is None and not sizes):
        raise InputError("Give either a shape, or a model as a config or by its sizes.")
    if not isinstance(run, Run | gemm.Model):
        raise InputError("advise() takes a Run or a Model: call load() on the name or path first.")
    if isinstance(run, Run) and run.kind != "gemm":
        raise InputError(f"{run.name}: is a {run.kind} run, but advice needs GEMM timings.")
    settings = read_config(config)
    workload = {name: sizes.pop(name) for name in _WORKLOAD if name in sizes}
    for name, value in sizes.items():
        aliases = next((keys for keys in [*KEYS.values(), ["gated"]] if name in keys), None)
        if aliases is None:
            raise InputError(f"A model has no size called {name}.")
        settings[next((key for key in aliases if key in settings), name)] = value

    model = gemm.fit(run.table) if isinstance(run, Run) else run
    model = model._in_setup(dtype=dtype, layout=layout, device=device)
    if shape is not None:
        return advise_shape(model, shape)
    return advise_config(model, settings, **workload)
