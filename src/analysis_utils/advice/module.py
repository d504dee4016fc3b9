"""Advice for a PyTorch model: the sizes to change, and where they are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from analysis_utils.advice import padding
from analysis_utils.advice.as_config import architecture, config_advice
from analysis_utils.advice.captured import CapturedModel
from analysis_utils.advice.compiled import Modes
from analysis_utils.advice.configs import unread
from analysis_utils.advice.configs.read import BUILD_IT, other_head, positive
from analysis_utils.advice.configs.software import Software
from analysis_utils.advice.memory import of_module
from analysis_utils.advice.pytorch import with_pytorch
from analysis_utils.advice.result import Advice, keep, source_of_times
from analysis_utils.all_clear import Unjudged, important
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.sizing import gains
from analysis_utils.gemm.sizing import words as size_words
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.runs import Finding
from analysis_utils.wording import count, duration, sentences

_MOST_SIZES = 5


def advise_module(
    prices: Prices,
    module: Any,
    inputs: Any,
    training: bool,
    software: Software,
    dtype: str | None,
    run_for_real: bool = False,
    not_built: Sequence[Unjudged] = (),
    built: of_module.Built | None = None,
) -> Advice:
    """`not_built` are the parts of a config that this module lacks."""
    model = CapturedModel(prices, module, inputs, training, dtype, run_for_real, software.compiled)
    software, modes = replace(software, compiled=model.is_compiled), Modes(model, model.is_compiled)
    module = with_pytorch("capture", "A model").checked(module)
    by_config = config_advice(model, module, training, software)
    redesigns, designs = architecture(by_config, model)
    first, rest = model.sizes[:_MOST_SIZES], model.sizes[_MOST_SIZES:]
    may_pad = prices.bandwidth and len(first) and not model.is_compiled
    plan = padding.predicted_plan(model) if may_pad else None
    changes = [
        modes.worded(_size_finding(model, size, plan), size)
        for size in first.itertuples(index=False)
    ]
    changes += size_words.more_sizes(rest, model.whole)
    changes = _by_saving([*changes, *redesigns], model.shifted_weights())
    float32, saving = _float32(model) if not dtype else ([], 0)
    changes = changes or [keep("Keep these sizes", "No padding is shown to gain.")]
    changes = _by_saving(changes, model.unfused_attention())
    is_first = saving > max(map(_saving, changes))
    work = "training" if training else "a forward pass"
    about = sentences(
        f"The model has {model.captured.parameters:,} parameters.", *model.captured.notes
    )
    fit = of_module.fit(model, module, inputs, training, software, dtype, built, not_built)
    findings = [
        *(float32 + changes if is_first else changes + float32),
        *_already_padded(model),
        *model.about_the_time(is_whole=not important([*not_built, *model.unseen()])),
        *fit.remarks,
        *modes.findings(),
        *size_words.how_to_measure(model.sizes),
        Finding("workload", f"This is for {work} on the given inputs", about),
        *source_of_times(prices, model.priced),
    ]
    findings = fit.warned(findings)
    candidates = [
        ({size.name: size.instead} if size.name else {})
        | {"size": size.size, "instead": size.instead, "same_function": size.exact}
        | gains.as_speedup(size)
        | {"share": size.share}
        for size in model.sizes[model.sizes.low > 0].itertuples()
    ]
    candidates += designs
    tables = {"Sizes to change": size_words.table(model.sizes), "What the GPU runs": model.table()}
    details = model.details() | {"parameters": model.captured.parameters, "training": training}
    details |= modes.details()
    tables["Memory"], details["memory"] = fit.table(), fit.record()
    details["notes"] = model.captured.notes
    shown: dict[str, Any] = {
        "shares": model.shares(),
        "subject": f"Sizes for {type(module).__name__}",
        "gaps": [*not_built, *model.unseen(), *model.unjudged()],
    }
    return Advice(findings, candidates, model.to_measure(), tables, details, **shown)


def _saving(finding: Finding) -> float:
    saving = finding.numbers.get("saving", 0)
    return saving if saving > 0 else 0  # it is NaN where it is not known


def _by_saving(changes: list[Finding], others: list[Finding]) -> list[Finding]:
    """`changes` in their order, with each of the others before the first that saves less."""
    found = list(changes)
    for other in others:
        smaller = (place for place, own in enumerate(found) if _saving(own) < _saving(other))
        found.insert(next(smaller, len(found)), other)
    return found


def _size_finding(model: CapturedModel, size: Any, plan: padding.Plan | None) -> Finding:
    found = size_words.finding(size, model.whole, in_modules=True)
    is_a_head = size.size in model.head_sizes and not size.exact
    if is_a_head or size.size not in model.captured.weight_sizes:
        return replace(found, detail=sentences(found.detail, _origin(model, size.size)))
    recipe = ""
    if not size.exact:
        recipe = "It is a size of the weights, and zeros may not keep a trained model's outputs."
        if model.advised.get(2 * size.size) == 2 * size.instead:
            recipe += f" Change {2 * size.size:,} to {2 * size.instead:,} with it."
        if size.size in model.captured.output_sizes:
            recipe = size_words.cut_the_logits(size.size, "If it counts classes or tokens, cut")
    by_pad = padding.what_pad_does(plan, size.size) if plan else ""
    return replace(found, detail=sentences(found.detail, recipe, by_pad))


def _origin(model: CapturedModel, size: int) -> str:
    """For a head size, or a size that no weight has."""
    if size in model.head_sizes:
        attention = model.calls[model.calls.kind.isin(["attention", "softmax"])]
        is_a_length_too = size in {*attention.m, *attention.n}
        return sentences(
            "It is attention's head size, so changing it makes another model. The saving leaves "
            "out that the layers around attention grow with it.",
            "It is also a number of tokens." if is_a_length_too else "",
        )
    if size in model.captured.input_sizes:
        return "It is a size of the input, such as a sequence length: pad the data, with a mask."
    return (
        "No weight and no input has that size. If it counts tokens or patches, pad the data, with "
        "a mask. If it is a head size, changing it makes another model."
    )


def _already_padded(model: CapturedModel) -> list[Finding]:
    padding_of = with_pytorch("layers", "A model").padding_of
    padded = [path for path, layer in model.captured.layers.items() if padding_of(layer.module)]
    if not padded:
        return []
    detail = (
        "The times and savings here are against the model without that. So a change of the model "
        "itself now gains only what the copies in each call cost."
    )
    return [
        Finding(
            "already_padded", f"au.pad has already padded {count(len(padded), 'layer')}", detail
        )
    ]


def advise_by_transformers(
    prices: Prices,
    content: dict[str, Any],
    refusal: InputError,
    training: bool,
    software: Software,
    options: dict[str, Any],
) -> Advice:
    """For a config whose family is not modelled, transformers builds the model."""
    if others := options.keys() - {
        "sequence_length",
        "micro_batch",
        "attention",
        "budget",
        "dtype",
    }:
        raise InputError(
            f"{refusal} So it is followed as transformers builds it, and takes no {min(others)}."
        )
    if head := other_head(content):
        raise InputError(f"{refusal} {head} is no language model either. {BUILD_IT}")
    length = positive("sequence_length", options.get("sequence_length", 2048))
    batch = positive("micro_batch", options.get("micro_batch", max(8192 // length, 1)))
    try:
        build = with_pytorch("capture", "That").from_config
        model, inputs = build(content, batch, length, options.get("attention"))
    except (ImportError, InputError) as error:
        is_absent = isinstance(error, ImportError) or "needs PyTorch" in str(error)
        why = (
            "With PyTorch and transformers installed, it is built and run." if is_absent else error
        )
        raise InputError(f"{refusal} {why} {BUILD_IT}") from None
    built = {size for weights in model.parameters() for size in weights.shape}
    not_built = unread.beside_the_text_model(content, built)
    not_built += unread.quantized(content, prices.dtype)
    origin: dict[str, Any] = {"not_built": not_built, "built": of_module.Built(content, options)}
    # Its reference code casts some products to float32, which the user did not choose.
    dtype = options.get("dtype") or prices.dtype or None
    try:
        advice = advise_module(prices, model, inputs, training, software, dtype, **origin)
    except InputError as error:
        raise InputError(f"{refusal} {error} {BUILD_IT}") from None
    title = (
        f"transformers built the model, for a sequence of {length:,} and a micro-batch of {batch:,}"
    )
    detail = "Without its optional kernels, it may run other calls."
    advice.add([Finding("built_by_transformers", title, detail)])
    advice.facts |= {"sequence_length": length, "micro_batch": batch}
    return advice


def _float32(model: CapturedModel) -> tuple[list[Finding], float]:
    """The finding, and the least that 16 bits save: tensor cores run tf32 at half their speed."""
    matmuls = model.priced[(model.priced.kind == "matmul") & model.priced.covered]
    if model.float32_share < settings.MATERIAL or not model.prices.bandwidth:
        return [], 0
    as_tf32 = model.prices.price(matmuls.assign(dtype="tf32"))
    ideal = (matmuls.seconds * (1 - matmuls.loss)).sum()
    saving = model.float32_share * ((as_tf32.seconds * (1 - as_tf32.loss)).sum() - ideal)
    detail = (
        f"Its matmuls take at least {duration(max(saving, 0))} longer in float32, and several "
        "times that without tf32. Use torch.autocast or model.bfloat16(). All times here are for "
        "bfloat16."
    )
    matters = saving >= settings.MATERIAL * ideal
    if not matters:
        detail = "All times here are for bfloat16. At these small sizes the type matters little."
    detail = sentences(detail, model.about_autocast)
    title = "The model runs in float32" + (": use bfloat16" if matters else "")
    return [Finding("float32", title, detail, {"saving": saving})], saving if matters else 0
