"""`advise`, `design` and `pad`: from a run or a GPU, and a question, to the advice."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis_utils.errors import InputError
from analysis_utils.privacy import redact
from analysis_utils.runs import Run

if TYPE_CHECKING:
    from analysis_utils.advice.budget import Designs
    from analysis_utils.advice.configs.software import Software
    from analysis_utils.advice.padding import Padding
    from analysis_utils.advice.result import Advice
    from analysis_utils.gemm.model.fitted_model import Model
    from analysis_utils.gemm.model.profiles import Profile
    from analysis_utils.gemm.sizing.prices import Prices


def advise(
    run: Run | Model | Any = None,
    shape: str | Sequence[int] | Any = None,
    *,
    gpu: str | os.PathLike[str] | Profile | None = None,
    training: bool = False,
    contiguous: str | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    dtype: Any = None,
    layout: str | None = None,
    device: str | None = None,
    hidden_size: int | None = None,
    num_attention_heads: int | None = None,
    num_key_value_heads: int | None = None,
    head_dim: int | None = None,
    intermediate_size: int | None = None,
    moe_intermediate_size: int | None = None,
    vocab_size: int | None = None,
    num_hidden_layers: int | None = None,
    gated: bool | None = None,
    sequence_length: int | None = None,
    micro_batch: int | None = None,
    tensor_parallel: int | None = None,
    budget: float | None = None,
    attention: str | None = None,
    recompute: bool = False,
    decode: int | None = None,
    compiled: bool | None = None,
    shards: int | None = None,
    weights: Any = None,
    fused_loss: bool = False,
    model: Any = None,
    inputs: tuple[Any, ...] | Mapping[str, Any] | Any = None,
    run_for_real: bool = False,
) -> Advice:
    """Propose faster sizes for one shape, for a transformer's config, or for any PyTorch model.

    Parameters
    ----------
    run : Run or Model, optional
        GEMM timings, or a trace, whose GPU's profile is then used. Pass a fitted model to
        spare the fit. A PyTorch model may stand here too, with its inputs after it.
    shape : str or sequence of int, optional
        "MxNxK" or "BATCHxMxNxK", where K is the reduction dimension.
    gpu : str or path, optional
        In place of a run: one of ``gemm.profiles()``, or a saved model.
    training : bool, optional
        For a model, whether to add both backward products of each GEMM.
    contiguous : str, optional
        For a shape, the contiguous size of A, B and C. By default the run's, or "kkn".
    config : path or dict, optional
        A Hugging Face config.json.
    dtype, layout, device : str, optional
        Which is meant, where there are several. A bundled GPU's default is bfloat16.
    hidden_size, num_attention_heads, num_key_value_heads, head_dim : int, optional
        These describe a model without a config, or override it.
    intermediate_size, moe_intermediate_size, vocab_size, num_hidden_layers : int, optional
        So do these.
    gated : bool, optional
        Whether the MLP has a gate. By default, the model's family decides.
    sequence_length, micro_batch : int, optional
        By default, those that the run covers best; for a GPU, 2,048 and 4.
    tensor_parallel : int, optional
        1 by default.
    budget : float, optional
        The fraction by which the parameters may change: 0.05 by default.
    attention : {"fused", "eager"}, optional
        For a config on a GPU: one fused kernel (the default), or two products and a softmax.
    recompute : bool, optional
        In training, whether each layer's forward pass runs again in the backward pass.
    decode : int, optional
        Time one new token for each sequence, against a cache of this length.
    compiled : bool, optional
        Whether the model runs under torch.compile, which pads many matmuls by itself. A model
        shows that. For a config, both gains are given by default.
    shards : int, optional
        The GPUs over which FSDP splits the weights, the gradients and the optimizer's state.
    weights : {"float32", "bfloat16"}, optional
        The type in which the weights and the optimizer's state are kept. By default a model's
        own; for a config, float32 in training, under autocast.
    fused_loss : bool, optional
        Whether the loss is computed in pieces, so that the logits are never built in full.
    model : torch.nn.Module, optional
        In place of a config: the model itself. It is left as it is, and needs no GPU.
    inputs : tuple or dict, optional
        With a model: the arguments of one forward pass, by position or by keyword.
    run_for_real : bool, optional
        If the model cannot be followed on the meta device, allow a real pass on the CPU even where
        that may take minutes.

    Returns
    -------
    Advice
        With ``findings``, ``candidates`` (best first) and ``summary``.

    Examples
    --------
    >>> au.advise(shape="8192x50257x768", gpu="h200").candidates[0]["n"] % 8
    0
    """
    if hasattr(run, "named_modules"):  # advise(model, inputs, gpu=...), as `pad` is called
        if model is not None or (shape is not None and inputs is not None):
            raise InputError("Give the model and its inputs once: by position, or by keyword.")
        model, inputs, run, shape = run, inputs if shape is None else shape, None, None
    dtype = None if dtype is None else str(dtype).removeprefix("torch.")
    sizes = _given(
        hidden_size=hidden_size,
        num_attention_heads=num_attention_heads,
        num_key_value_heads=num_key_value_heads,
        head_dim=head_dim,
        intermediate_size=intermediate_size,
        moe_intermediate_size=moe_intermediate_size,
        vocab_size=vocab_size,
        num_hidden_layers=num_hidden_layers,
        gated=gated,
    )
    workload = _given(sequence_length=sequence_length, micro_batch=micro_batch, budget=budget)
    workload |= _given(attention=attention, recompute=recompute or None, decode=decode)
    of_a_config = sizes | workload | _given(config=config, tensor_parallel=tensor_parallel)
    is_a_module = model is not None or inputs is not None
    if (shape is not None) + bool(of_a_config) + is_a_module != 1:
        raise InputError(
            "Give either a shape, a config (or a model's sizes), or a model with its inputs. Only "
            "a config takes options such as the tensor parallelism or the sequence length."
        )
    if shape is not None and training:
        raise InputError(
            "--training is for a model. For a backward product, add --contiguous knn (the input's "
            "gradient) or mnn (the weights')."
        )
    if shape is None and contiguous:
        raise InputError("contiguous is for a shape: a model's GEMMs have their own layouts.")
    if compiled is None and shape is None and isinstance(run, Run) and run.kind == "trace":
        compiled = run.context["trace"].get("is_compiled")
    software, how = _software(compiled, shards, weights, fused_loss)
    if shape is not None and how:
        raise InputError(f"{min(how)} is for a config or a model, and not for one shape.")
    setup = _given(dtype=dtype, layout=layout, device=device, contiguous=contiguous)
    if shape is not None:
        from analysis_utils.advice.shape import advise_shape

        prices, provenance = prices_from(run, gpu, setup)
        advice = advise_shape(prices, shape, contiguous)
    elif is_a_module:
        from analysis_utils.advice.module import advise_module

        prices, provenance = prices_from(run, gpu, setup)
        advice = advise_module(prices, model, inputs, bool(training), software, dtype, run_for_real)
    else:
        prices, provenance = prices_from(run, gpu, setup)
        options = workload | _given(tensor_parallel=tensor_parallel, dtype=dtype)
        advice = _for_a_config(prices, config, sizes, bool(training), software, options)
    if run is not None and getattr(run, "kind", "gemm") == "gemm":  # a sweep, or its model
        from analysis_utils.advice.run_prices import doubts_about

        advice.add(gaps=doubts_about(run, prices))
    subject = advice.subject
    if isinstance(config, str | os.PathLike):
        file = Path(redact(str(Path(config).absolute())))
        is_usual = file.name == "config.json"  # then its folder names the model
        subject += f" ({Path(*file.parts[-2:]) if is_usual else file.name})"
    asked = _given(shape=shape, training=training or None) | setup
    asked |= sizes | workload | how | _given(tensor_parallel=tensor_parallel)
    files = run.files if isinstance(run, Run) else {}
    name = redact(f"{subject}, from {prices.name}")
    advice.run, advice.options = replace(advice.run, name=name, files=files), asked
    advice.provenance = provenance
    return advice


def _for_a_config(
    prices: Prices,
    config: Any,
    sizes: dict[str, Any],
    training: bool,
    software: Software,
    options: dict[str, Any],
) -> Advice:
    from analysis_utils.advice.config import advise_config
    from analysis_utils.advice.configs.read import NotModelled, overridden, read_config
    from analysis_utils.advice.configs.unread import as_it_is_run
    from analysis_utils.advice.unknown_family import understood

    content = as_it_is_run(overridden(read_config(config), sizes), options.get("dtype"))
    workload = {name: options[name] for name in options.keys() - {"tensor_parallel", "dtype"}}
    try:
        found, content = understood(content, sizes, options.get("tensor_parallel"))
    except NotModelled as refusal:
        from analysis_utils.advice.module import advise_by_transformers

        return advise_by_transformers(prices, content, refusal, training, software, options)
    return advise_config(prices, found, content, software, training=training, **workload)


def design(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    gpu: str | os.PathLike[str] | Profile,
    parameters: float | str | None = None,
    training: bool = False,
    sequence_length: int | None = None,
    micro_batch: int | None = None,
    tensor_parallel: int | None = None,
    recompute: bool = False,
    compiled: bool | None = None,
    shards: int | None = None,
    weights: Any = None,
    fused_loss: bool = False,
) -> Designs:
    """Find the fastest transformers with a number of parameters. Their quality is not predicted.

    Parameters
    ----------
    config : path or dict, optional
        A Hugging Face config.json, whose depth, width, heads and MLP vary. By default a Llama.
    gpu : str
        One of ``gemm.profiles()``.
    parameters : float or str, optional
        The budget, as in 1e9 or "1B". By default, the config's own.
    training, sequence_length, micro_batch, tensor_parallel, recompute : optional
        As for `advise`.
    compiled, shards, weights, fused_loss : optional
        As for `advise`. The times are for eager mode unless `compiled` is true.

    Returns
    -------
    Designs
        With ``designs`` (a DataFrame, fastest first), ``config()``, ``findings`` and ``summary``.

    Examples
    --------
    >>> au.design("config.json", gpu="h100", parameters=1e9, training=True).designs.head()
    """
    from analysis_utils.advice.budget import Designs, budget_of
    from analysis_utils.advice.compiled import prices_for
    from analysis_utils.advice.configs.read import as_written, read_config
    from analysis_utils.advice.configs.workload import best_covered
    from analysis_utils.advice.unknown_family import understood

    if config is None and parameters is None:
        raise InputError("Give a config, a number of parameters, or both.")
    if recompute and not training:
        raise InputError("Recomputing activations is a part of training: add --training.")
    software, asked = _software(compiled, shards, weights, fused_loss)
    prices = prices_for(prices_from(None, gpu, {})[0], compiled)
    if not prices.bandwidth:
        raise InputError("design needs a bundled GPU, since it times whole steps: give --gpu h100.")
    written = None if config is None else as_written(config)
    if written:  # a new model is trained before it is quantized
        written.pop("quantization_config", None)
    content = {"model_type": "llama"} if written is None else read_config(written)
    read, content = understood(content, {}, tensor_parallel)
    how = {"training": bool(training), "recompute": bool(recompute), "decode": None}
    workload = best_covered(read, prices, sequence_length, micro_batch, **how, software=software)
    budget = read.model.parameters if parameters is None else budget_of(parameters)
    found = Designs(workload, content, budget, written)
    found.options = _given(parameters=round(budget), **workload.settings) | asked
    return found


def _software(
    compiled: Any, shards: Any, weights: Any, fused_loss: Any
) -> tuple[Software, dict[str, Any]]:
    """Also returns those of these options that were given."""
    from analysis_utils.advice.configs.software import Software

    weights = None if weights is None else str(weights).removeprefix("torch.")
    given = _given(compiled=compiled, shards=shards, weights=weights, fused_loss=fused_loss or None)
    return Software(**given), given


def pad(
    model: Any,
    inputs: tuple[Any, ...] | Mapping[str, Any],
    *,
    gpu: str | os.PathLike[str] | Profile | None = None,
    training: bool = False,
    run_for_real: bool = False,
) -> Padding:
    """Make a PyTorch model's linear layers pad their misaligned sizes inside each call.

    No parameter changes, so each layer computes the same function, and checkpoints and optimizers
    stay valid. A layer is padded only where that is faster, with its copies counted.

    Parameters
    ----------
    model : torch.nn.Module
        After an error it is unchanged.
    inputs : tuple or dict
        The arguments of one forward pass, by position or by keyword. Their sizes decide what gains.
    gpu : str, optional
        One of ``gemm.profiles()``, to predict the gains of a model that is on no GPU. Otherwise
        each distinct layer is timed on the model's own device.
    training : bool, optional
        Whether to count the backward pass in the gains. The padded model can be trained either way.
    run_for_real : bool, optional
        Allow work on the CPU that may take minutes.

    Returns
    -------
    Padding
        With ``changes`` (``module, size, instead``), the sizes that were ``left`` and why,
        ``findings``, and ``undo()``.

    Examples
    --------
    >>> padding = au.pad(model, inputs=(ids,), gpu="h100", training=True)
    >>> padding.undo()
    """
    from analysis_utils.advice.padding import pad_module

    prices = None if gpu is None else prices_from(None, gpu, {})[0]
    return pad_module(prices, model, inputs, bool(training), run_for_real)


def prices_from(run: Any, gpu: Any, setup: dict[str, str]) -> tuple[Prices, str]:
    """The source of times, and a sentence about it. A GPU's never loads the statistics stack."""
    if (run is None) == (gpu is None):
        raise InputError("Give either a run, or a GPU such as --gpu h100.")
    if isinstance(run, Run) and run.kind == "trace":
        from analysis_utils.trace.results import TraceResults

        if (gpu := TraceResults(run, {}).profile) is None:
            raise InputError(f"{run.name}: is a trace of no bundled GPU. Give --gpu in its place.")
    if gpu is not None:
        from analysis_utils.gemm.model import profiles
        from analysis_utils.gemm.sizing.prices import ProfilePrices

        found = gpu if isinstance(gpu, profiles.Profile) else profiles.profile(gpu)
        provenance = f"The profile is fitted to {found.measured}. Source: {found.source}."
        return ProfilePrices(found, setup), provenance

    from analysis_utils.advice.run_prices import RunPrices
    from analysis_utils.gemm.model.fitted_model import Model, fit

    if isinstance(run, Model):
        return RunPrices(run.internals, run.conditions, setup), ""
    if not isinstance(run, Run):
        raise InputError("advise() takes a Run or a Model: call load() on the name or path first.")
    if run.kind != "gemm":
        raise InputError(f"{run.name}: is a {run.kind} run, but advice needs GEMM timings.")
    return prices_from(fit(run.table), None, setup)[0], f"The timings are those of {run.name}."


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}
