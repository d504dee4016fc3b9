"""For a transformer: what to change, what that gains, and how much of the model was timed."""

from functools import partial
from typing import Any

import pandas as pd

from analysis_utils.advice.compiled import Modes, prices_for
from analysis_utils.advice.configs import designs, unread
from analysis_utils.advice.configs.families import Family
from analysis_utils.advice.configs.read import Config, from_config
from analysis_utils.advice.configs.software import Software
from analysis_utils.advice.configs.workload import SEQUENCE, Workload, best_covered
from analysis_utils.advice.memory import of_config
from analysis_utils.advice.result import Advice, around, gain_text, keep, source_of_times
from analysis_utils.advice.whole import PricedModel
from analysis_utils.all_clear import important
from analysis_utils.errors import InputError
from analysis_utils.gemm.shapes import (
    SIZES,
    VECTOR_BYTES,
    misaligned_sizes,
    round_up,
    vector_length,
)
from analysis_utils.gemm.sizing import gains
from analysis_utils.gemm.sizing import words as size_words
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    capital,
    duration,
    listing,
    number,
    percent,
    percent_interval,
    sentences,
)

_SHOWN = 5
_ATTENTION = {
    "fused": "Attention runs as one fused kernel.",
    "eager": "Attention runs as two products and a softmax.",
    "products": "Attention counts as two batched products, and each expert as separate calls. "
    "Fused kernels beat both.",
}


def understand(
    content: dict[str, Any],
    sizes: dict[str, Any],
    tensor_parallel: int | None,
    family: Family | None = None,
) -> Config:
    """For a config that holds these sizes. One that the model does not have is refused."""
    found = from_config(content, 1 if tensor_parallel is None else tensor_parallel, family)
    model = found.model
    if "intermediate_size" in sizes and sizes["intermediate_size"] not in model.mlp_sizes:
        raise InputError(
            "Every layer has experts. Give their size: --expert-size or moe_intermediate_size."
        )
    if "moe_intermediate_size" in sizes and not model.experts:
        raise InputError("This model has no experts, so --expert-size has no meaning.")
    if model.latent and sizes.keys() & {"num_key_value_heads", "head_dim"}:
        raise InputError("Latent attention has ranks in place of key-value heads and a head size.")
    return found


def advise_config(
    prices: Prices,
    config: Config,
    content: dict[str, Any],
    software: Software,
    *,
    training: bool = False,
    sequence_length: int | None = None,
    micro_batch: int | None = None,
    budget: float = 0.05,
    attention: str | None = None,
    recompute: bool = False,
    decode: int | None = None,
) -> Advice:
    if not 0 <= budget < 1:
        raise InputError(f"The budget is a fraction of the parameters, such as 0.05, not {budget}.")
    _check(config, training, recompute, decode, sequence_length)
    prices = prices_for(prices, software.compiled)
    how: dict[str, Any] = {"training": training, "recompute": recompute, "decode": decode}
    how |= {"attention": _attention(prices, attention), "software": software}
    workload = best_covered(config, prices, sequence_length, micro_batch, **how)
    model = PricedModel(workload.priced(), prices)
    model.tokens, model.flops = workload.tokens, workload.flops(model.priced).sum()
    modes = Modes(model, software.compiled)
    growth = [_growth(config, {size.name: size.instead}) for size in model.sizes.itertuples()]
    model.sizes = padded = model.sizes[pd.Series(growth, dtype=float) <= budget]
    redesigns = designs.faster(workload, budget, _by_field(config, _advised(padded)))
    sure = [design for design in redesigns if design["is_sure"]][:_SHOWN]
    misaligned = _misaligned(workload, model.priced)

    changes = [
        modes.worded(size_words.finding(size, model.whole, _harm(size, config)), size)
        for size in padded.itertuples(index=False)
    ]
    if config.model.flaw:
        changes.insert(0, _divisible(config, sure, budget))
    else:
        changes += [_redesign(design, config, model) for design in (sure or redesigns)[:1]]
    has_a_gain = bool(padded.saving.notna().any() or redesigns)
    split = config.model.tensor_parallel
    said = {*padded["size"], *(-(-size // split) for size in padded["size"])}
    # A design mends the sizes that follow from others, such as the width of qkv.
    flags = [f for f in misaligned if f["size"] not in said and (f["name"] or not redesigns)]
    unpriced = unread.parts(content, config) + unread.quantized(content, prices.dtype)
    fit = of_config.fit(workload, model, content, sequence_length, micro_batch, attention, unpriced)
    findings = [
        *changes,
        *(_misalignment(flag, model, bool(redesigns)) for flag in flags),
        *([] if has_a_gain else _no_change(prices, model.priced, budget, not misaligned)),
        *model.about_the_time(is_whole=not important(unpriced)),
        *fit.remarks,
        *modes.findings(),
        *size_words.how_to_measure(padded),
        _about(workload, model.priced, sequence_length, micro_batch),
        *source_of_times(prices, model.priced),
        *([] if model.step else [_only_matmuls(training)]),
    ]
    findings = fit.warned(findings)
    paddings = [] if config.model.flaw else _paddings(config, padded, model.timed_seconds)
    candidates = [_as_candidate(found, workload, model) for found in paddings + sure]
    tables = {
        "Sizes to change": size_words.table(padded),
        "Whole configs, for a model that is not trained yet": _design_table(candidates, config),
        "What the GPU runs": model.table(),
        "Memory": fit.table(),
    }
    about = {"parameters": config.model.parameters, "misaligned": misaligned, "notes": config.notes}
    details = workload.settings | model.details() | modes.details() | about
    details["memory"] = fit.record()
    curves = partial(_curves, workload)
    shown: dict[str, Any] = {"shares": model.shares(), "subject": f"Sizes for {config.name}"}
    shown["gaps"] = [*unpriced, *model.unjudged()]
    return Advice(findings, candidates, model.to_measure(), tables, details, curves, **shown)


def _check(
    config: Config, training: bool, recompute: bool, decode: int | None, sequence: int | None
) -> None:
    if recompute and not training:
        raise InputError("Recomputing activations is a part of training: add --training.")
    if decode is not None and (training or sequence is not None):
        raise InputError(
            "--decode times one new token against a cache of that length, so it goes with "
            "neither --training nor --sequence-length."
        )
    if decode is not None and not config.model.causal:
        raise InputError("This model is an encoder, so it does not decode.")


def _attention(prices: Prices, asked: str | None) -> str:
    if asked not in (None, "fused", "eager"):
        raise InputError(f"attention is fused or eager, not {asked!r}.")
    if "attention" in prices.kinds:
        return asked or "fused"
    if asked == "fused":
        raise InputError(f"{capital(prices.name)} has no fused attention. Ask a GPU, with --gpu.")
    return "products"


def _harm(size: Any, config: Config) -> str:
    """Where a size is split over GPUs, the kernels see only its shard."""
    parts, harm = config.model.tensor_parallel, size_words.usual_harm(size)
    if parts == 1 or not _by_field(config, {size.name: size.instead}):
        return harm
    return f"is split over {parts} GPUs into shards of {-(-size.size // parts):,}, and that {harm}"


def _advised(padded: pd.DataFrame) -> dict[str, int]:
    """The paddings that probably gain, by the config's key."""
    gaining = padded[(padded.saving > 0) & (padded.name != SEQUENCE)]
    return dict(zip(gaining.name, gaining.instead.tolist(), strict=True))


def _by_field(config: Config, changes: dict[str, int]) -> dict[str, int]:
    """From the config's keys to the fields of a `Transformer`."""
    fields = ("vocabulary", "mlp", "expert_mlp")
    return {name: changes[config.names[name]] for name in fields if config.names[name] in changes}


def _as_candidate(found: dict[str, Any], workload: Workload, model: PricedModel) -> dict[str, Any]:
    public = {key: value for key, value in found.items() if key not in ("seconds", "is_sure")}
    share = model.in_the_step(found["speedup"])
    return public | {"seconds_per_token": found["seconds"] / workload.tokens, "share": share}


def _growth(config: Config, changes: dict[str, int]) -> float:
    """The share by which these paddings add parameters."""
    padded = config.model.resized(**_by_field(config, changes))
    return padded.parameters / config.model.parameters - 1


def _paddings(config: Config, padded: pd.DataFrame, seconds: float) -> list[dict[str, Any]]:
    """The sure paddings as candidates: changes to the config, of which the sequence is no part."""
    return [
        {size.name: size.instead, "same_function": bool(size.exact)}
        | {"parameter_change": _growth(config, {size.name: size.instead})}
        | gains.as_speedup(size)
        | {"not_counted": size.not_counted, "seconds": seconds - size.saving}
        for size in padded[(padded.low > 0) & (padded.name != SEQUENCE)].itertuples()
    ]


def _misaligned(workload: Workload, priced: pd.DataFrame) -> list[dict[str, Any]]:
    """Each misaligned `size`, with its `name`, the `multiple` it needs, its `ops` and `loss`."""
    rows_of: dict[int, list[int]] = {}
    for call in priced[priced.kind != "softmax"].itertuples():
        for size in {getattr(call, name) for name in misaligned_sizes(call, call.dtype)}:
            rows_of.setdefault(size, []).append(call.Index)
    names, lost = _names(workload), priced.seconds * priced.loss / priced.seconds.sum()
    # What misalignment costs was measured for matrices, and a vector runs other kernels.
    is_known = priced.covered & ((priced.m > 1) | priced.measured.notna())
    return [
        {
            "size": size,
            "name": names.get(size, ""),
            "multiple": max(map(vector_length, priced.dtype[rows])),
            "ops": priced.layer[rows].unique().tolist(),
            "loss": lost[rows].sum() if is_known[rows].all() else None,
        }
        for size, rows in sorted(rows_of.items(), key=lambda item: -priced.seconds[item[1]].sum())
    ]


def _names(workload: Workload) -> dict[int, str]:
    """What the user would change, by the size that it has on one GPU."""
    model, keys = workload.config.model, workload.config.names
    names = {
        workload.sequence_length: "The sequence length",
        model.experts.count if model.experts else 0: keys["experts"],
        model.labels or 0: keys["labels"],
        model.head_size: "The head size",
        model.hidden: keys["hidden"],
    }
    for size in ("mlp", "expert_mlp", "vocabulary"):
        per_gpu = -(-getattr(model, size) // model.tensor_parallel)
        names[per_gpu] = _split_name(keys[size], model.tensor_parallel)
    return names


def _split_name(key: str, parts: int) -> str:
    return f"{key} over {parts} GPUs" if parts > 1 else key


def _misalignment(flag: dict[str, Any], model: PricedModel, has_a_design: bool) -> Finding:
    size, multiple = flag["size"], flag["multiple"]
    example = "" if has_a_design else f", such as {round_up(size, multiple):,.0f}"
    cost = "That was not timed here, and can take several times as long."
    if (model.priced.m == 1).all():
        cost = (
            "A single token runs kernels for vectors, which may lose nothing to that, and were "
            "not timed here. For a larger batch, ask again with --micro-batch."
        )
    if flag["loss"] is not None:
        cost = f"Those calls lose {model.whole.share(flag['loss'] * model.timed_seconds)}."
    return Finding(
        "misaligned",
        f"{flag['name'] or 'A size'} is misaligned at {size:,}, in {listing(flag['ops'], limit=4)}",
        f"Fast kernels need a multiple of {multiple}, which is {VECTOR_BYTES} bytes{example}. "
        f"{cost}",
        flag,
    )


def _change_text(candidate: dict[str, Any], config: Config) -> str:
    keys = dict.fromkeys(config.names.values())
    return listing(f"{key} = {candidate[key]:,}" for key in keys if key in candidate)


def _redesign(design: dict[str, Any], config: Config, model: PricedModel) -> Finding:
    change, growth = _change_text(design, config), design["parameter_change"]
    saved, low, high = (model.in_the_step(design[end]) for end in ("speedup", "low", "high"))
    detail = sentences(
        f"With its 90% interval, the saving is {percent_interval(saved, low, high)} of",
        f"{model.whole.name}.",
        "It alters the architecture, so it does not suit trained weights.",
        f"The parameters change by {percent(growth, signed=True)}." if round(growth, 3) else "",
        "" if design["is_sure"] else "Measure it to be sure.",
    )
    verb = "use" if design["is_sure"] else "try"
    return Finding("redesign", f"For a new model, {verb} {change}", detail, design)


def _divisible(config: Config, found: list[dict[str, Any]], budget: float) -> Finding:
    """For a model that cannot run at its tensor parallelism."""
    flaw = config.model.flaw
    if not found:
        changes = designs.nearest_that_runs(config.model)
        nearest = _change_text({config.names[size]: n for size, n in changes.items()}, config)
        rounder = designs.aligned_after_the_split(config.model, changes)
        aligned = _change_text({config.names[size]: n for size, n in rounder.items()}, config)
        raise InputError(
            sentences(
                flaw,
                f"No design within {percent(budget)} of the parameters was shown to mend that.",
                f"The nearest that runs has {nearest}." if nearest else "",
                f"With {aligned}, each GPU's part is also aligned." if aligned else "",
            )
        )
    growth = percent(found[0]["parameter_change"], signed=True)
    detail = (
        f"{flaw} With these sizes it does, and the parameters change by {growth}. The times here "
        "are for the given model, with each GPU's part rounded up."
    )
    return Finding("not_divisible", f"Use {_change_text(found[0], config)}", detail, found[0])


def _no_change(
    prices: Prices, priced: pd.DataFrame, budget: float, is_aligned: bool
) -> list[Finding]:
    if not priced.covered.any():
        title = f"{capital(prices.name)} holds nothing like this model's GEMMs"
        return [Finding("not_covered", title)]
    if dips := _measured_dips(prices, priced):
        return dips
    detail = f"Of the sizes within {percent(budget)} of the parameters, none is shown to gain."
    detail += " Only nearby sizes were searched; design also varies the depth and the width."
    if is_aligned:
        return [keep("Keep these sizes", detail, budget=budget)]
    title = "No change of the config is clearly faster"
    return [Finding("no_clear_gain", title, detail, {"budget": budget})]


def _measured_dips(prices: Prices, priced: pd.DataFrame) -> list[Finding]:
    """The GEMMs that were measured slower than a larger one."""
    findings = []
    for position, better in prices.measured_dips(priced).query("is_measured == True").iterrows():
        gemm = priced.loc[position]
        changes = listing(f"{d} = {better[d]:,}" for d in SIZES if better[d] != gemm[d])
        detail = f"That larger shape was measured at {better.speedup:.2f} times the speed."
        numbers = {"op": gemm.op, "speedup": better.speedup}
        findings.append(Finding("measured_dip", f"Pad {gemm.op} to {changes}", detail, numbers))
    return findings


def _about(
    workload: Workload, priced: pd.DataFrame, sequence: int | None, batch: int | None
) -> Finding:
    """`sequence` and `batch` are those that the user gave."""
    model = workload.config.model
    scale, unit = (1e9, "B") if model.parameters >= 0.9995e9 else (1e6, "M")
    split = f", split over {model.tensor_parallel} GPUs" if model.tensor_parallel > 1 else ""
    given = {"--sequence-length": sequence or workload.decode, "--micro-batch": batch}
    assumed = [flag for flag, value in given.items() if value is None]
    is_scaled = (priced.scale[priced.covered] != 1).any()
    detail = sentences(
        f"The model has {number(model.parameters / scale)}{unit} parameters{split}.",
        f"Its MLP {'has a' if model.gated else 'has no'} gate.",
        _ATTENTION[workload.attention],
        *workload.config.notes,
        f"It has learned only {model.positions:,} positions, so it cannot run such a sequence."
        if 0 < model.positions < workload.sequence_length
        else "",
        f"Give your own {listing(assumed)}." if assumed else "",
        "Times were scaled to another batch or m." if is_scaled else "",
    )
    length, batch = workload.sequence_length, workload.micro_batch
    work = "training" if workload.training else "a forward pass"
    if workload.recompute:
        work += " with recomputation"
    title = f"This is for {work}, with a sequence of {length:,} and a micro-batch of {batch:,}"
    if workload.decode:
        title = f"This is for one new token, with a cache of {length:,} and a batch of {batch:,}"
    return Finding("workload", title, detail, workload.settings)


def _only_matmuls(training: bool) -> Finding:
    return Finding(
        "only_matmuls",
        "Forward and backward GEMMs are counted" if training else "Only forward GEMMs are counted",
        sentences(
            "All else is not, such as communication, so a whole step gains less.",
            "" if training else "--training adds the backward pass.",
        ),
    )


def _design_table(candidates: list[dict[str, Any]], config: Config) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "change": _change_text(design, config),
            "parameters": percent(design["parameter_change"], signed=True),
            "time per token": duration(design["seconds_per_token"]),
            "speed-up of the timed calls (90% interval)": gain_text(design),
        }
        for design in candidates
        if not design["same_function"]
    )


def _curves(workload: Workload) -> list[pd.DataFrame]:
    """For each size on its own, the columns of `Advice.curves`, in the time of all timed calls."""
    model, curves = workload.config.model, []
    is_timed = workload.priced().covered.to_numpy()
    split = {"vocabulary": model.tensor_parallel, "hidden": 1}
    split |= {"mlp": model.tensor_parallel} if model.dense_layers else {}
    split |= {"expert_mlp": model.tensor_parallel} if model.experts else {}
    split |= {} if model.latent else {"head_size": 1}
    for name, parts in split.items() if is_timed.any() else ():
        yours = -(-getattr(model, name) // parts)
        tried = around(yours)
        timed = workload.priced(*(model.resized(**{name: size * parts}) for size in tried.tolist()))
        seconds = timed.seconds.to_numpy().reshape(len(tried), -1)[:, is_timed].sum(axis=1)
        curve = pd.DataFrame({"size": tried, "seconds": seconds, "is_yours": tried == yours})
        if curve.seconds.nunique() > 2:
            curves.append(
                curve.dropna().assign(name=_split_name(workload.config.names[name], parts))
            )
    return curves
