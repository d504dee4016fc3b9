"""For a transformer: what to change, what that gains, and how much of the model was timed."""

from functools import partial
from typing import Any

import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.advice.result import (
    Advice,
    around,
    gain_sentence,
    gain_text,
    size_records,
    source_of_times,
)
from analysis_utils.gemm.report import sizes as size_words
from analysis_utils.gemm.shapes import (
    SIZES,
    VECTOR_BYTES,
    flops,
    misaligned_sizes,
    round_up,
    shape_text,
    vector_length,
)
from analysis_utils.gemm.sizing import designs, gains, sizes
from analysis_utils.gemm.sizing.configs import Config
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.gemm.sizing.workload import SEQUENCE, Workload, best_covered
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, duration, listing, number, percent, sentences

_SHOWN = 5


def advise_config(
    prices: Prices,
    config: Config,
    *,
    training: bool = False,
    sequence_length: int | None = None,
    micro_batch: int | None = None,
    budget: float = 0.05,
) -> Advice:
    if not 0 <= budget < 1:
        raise InputError(f"The budget is a fraction of the parameters, such as 0.05, not {budget}.")
    workload = best_covered(config, prices, sequence_length, micro_batch, training)
    priced = workload.priced()
    work = flops(priced) * priced.calls
    coverage = work[priced.covered].sum() / work.sum()
    padded = _sizes_to_pad(workload, priced, budget)
    speedups = dict(zip(padded.name, padded.speedup.fillna(1), strict=True))
    redesigns = designs.faster(workload, budget, speedups)
    sure = [design for design in redesigns if design["is_sure"]][:_SHOWN]
    misaligned = _misaligned(workload, priced)

    scope = "the matmul time" if coverage == 1 else "the matmuls that were timed"
    whole = size_words.Whole(priced.seconds.sum(), scope)
    changes = [size_words.finding(size, whole) for size in padded.itertuples(index=False)]
    changes += [_redesign(design, config, scope) for design in (sure or redesigns)[:1]]
    has_a_gain = bool(padded.saving.notna().any() or redesigns)
    said = {-(-size // config.model.tensor_parallel) for size in padded["size"]} | set(
        padded["size"]
    )
    findings = [
        *changes,
        *(_misalignment(flag) for flag in misaligned if flag["size"] not in said),
        *([] if has_a_gain else _no_change(prices, priced, budget, is_aligned=not misaligned)),
        _coverage(prices, priced, coverage),
        _about(workload, priced, is_chosen=None in (sequence_length, micro_batch)),
        *source_of_times(prices, priced),
        _not_counted(training),
    ]
    tokens = workload.sequence_length * workload.micro_batch
    candidates = [
        {key: value for key, value in candidate.items() if key not in ("seconds", "is_sure")}
        | {"seconds_per_token": candidate["seconds"] / tokens}
        for candidate in _paddings(config, padded, whole.seconds) + sure
    ]
    gemms = priced.assign(seconds=priced.seconds / priced.calls)
    gemms = gemms[["op", "layer", "calls", *SIZES, "contiguous", "seconds", "loss", "covered"]]
    tables = {
        "Sizes to pad, which keeps the model's outputs": size_words.table(padded),
        "Changes to the architecture": _design_table(candidates, config),
        "The model's GEMMs": _gemm_table(gemms),
    }
    details = workload.settings | {
        "parameters": config.model.parameters,
        "coverage": coverage,
        "sizes": padded,
        "misaligned": misaligned,
        "notes": config.notes,
        "gemms": gemms,
    }
    to_measure = size_records(priced[~priced.covered])
    return Advice(findings, candidates, to_measure, tables, details, partial(_curves, workload))


def _sizes_to_pad(workload: Workload, priced: pd.DataFrame, budget: float) -> pd.DataFrame:
    """Those within the budget that are worth the change, or are misaligned at an unknown cost."""
    found = sizes.sizes_to_change(sizes.best_changes(priced, workload.prices), priced)
    least = found.low.gt(0).map({True: settings.WORTHWHILE, False: settings.PROMISING})
    is_worthwhile = (found.speedup >= least) | (
        (found.evidence != "profile") & ~(found.saving <= 0)
    )
    growth = [_growth(workload.config, size) for size in found.itertuples()]
    return found[is_worthwhile & (pd.Series(growth, dtype=float) <= budget)]


def _growth(config: Config, size: Any) -> float:
    """The share by which this padding adds parameters."""
    names = [
        name for name in ("vocabulary", "mlp", "expert_mlp") if config.names[name] == size.name
    ]
    padded = config.model.resized(**dict.fromkeys(names, size.instead))
    return padded.parameters / config.model.parameters - 1


def _paddings(config: Config, padded: pd.DataFrame, seconds: float) -> list[dict[str, Any]]:
    """The sure paddings as candidates: changes to the config, of which the sequence is no part."""
    return [
        {size.name: size.instead, "same_function": True, "parameter_change": _growth(config, size)}
        | gains.as_speedup(size)
        | {"not_counted": size.not_counted, "seconds": seconds - size.saving}
        for size in padded[(padded.low > 0) & (padded.name != SEQUENCE)].itertuples()
    ]


def _misaligned(workload: Workload, priced: pd.DataFrame) -> list[dict[str, Any]]:
    """Each misaligned `size`, with its `name`, the `multiple` it needs, its `ops` and `loss`."""
    rows_of: dict[int, list[int]] = {}
    for call in priced.itertuples():
        for size in {getattr(call, name) for name in misaligned_sizes(call, call.dtype)}:
            rows_of.setdefault(size, []).append(call.Index)
    names, lost = _names(workload), priced.seconds * priced.loss / priced.seconds.sum()
    return [
        {
            "size": size,
            "name": names.get(size, ""),
            "multiple": max(map(vector_length, priced.dtype[rows])),
            "ops": priced.layer[rows].unique().tolist(),
            "loss": lost[rows].sum() if priced.covered[rows].all() else None,
        }
        for size, rows in sorted(rows_of.items(), key=lambda item: -priced.seconds[item[1]].sum())
    ]


def _names(workload: Workload) -> dict[int, str]:
    """What the user would change, by the size that it has on one GPU."""
    model, keys = workload.config.model, workload.config.names
    names = {
        workload.sequence_length: "The sequence length",
        model.experts.count if model.experts else 0: keys["experts"],
        model.head_size: "The head size",
        model.hidden: keys["hidden"],
    }
    for size in ("mlp", "expert_mlp", "vocabulary"):
        per_gpu = -(-getattr(model, size) // model.tensor_parallel)
        names[per_gpu] = _split_name(keys[size], model.tensor_parallel)
    return names


def _split_name(key: str, parts: int) -> str:
    return f"{key} over {parts} GPUs" if parts > 1 else key


def _misalignment(flag: dict[str, Any]) -> Finding:
    size, multiple = flag["size"], flag["multiple"]
    cost = "That was not timed here, and can take several times as long."
    if flag["loss"] is not None:
        cost = f"The shapes concerned lose {percent(flag['loss'])} of all the GEMM time."
    return Finding(
        f"{flag['name'] or 'A size'} is misaligned at {size:,}, in {listing(flag['ops'], limit=4)}",
        f"Fast kernels need a multiple of {multiple}, which is {VECTOR_BYTES} bytes, such as "
        f"{round_up(size, multiple):,.0f}. {cost}",
        flag,
    )


def _change_text(candidate: dict[str, Any], config: Config) -> str:
    keys = dict.fromkeys(config.names.values())
    return listing(f"{key} = {candidate[key]:,}" for key in keys if key in candidate)


def _redesign(design: dict[str, Any], config: Config, scope: str) -> Finding:
    change, growth = _change_text(design, config), design["parameter_change"]
    detail = sentences(
        f"On its own, that speeds up {scope} by {gain_sentence(design)}.",
        "It alters the architecture, so it is for a model that is not trained yet.",
        f"The parameters change by {percent(growth, signed=True)}." if round(growth, 3) else "",
        "" if design["is_sure"] else "Measure it to be sure.",
    )
    title = f"Consider {change}" if design["is_sure"] else f"Try {change}, which is probably faster"
    return Finding(title, detail, design)


def _no_change(
    prices: Prices, priced: pd.DataFrame, budget: float, is_aligned: bool
) -> list[Finding]:
    if not priced.covered.any():
        title = f"{capital(prices.name)} holds nothing like this model's GEMMs"
        return [Finding(title, "Measure its shapes, or ask a bundled GPU with --gpu.")]
    if dips := _measured_dips(prices, priced):
        return dips
    detail = f"Of the sizes within {percent(budget)} of the parameters, none is shown to gain."
    title = "No change is clearly faster for the GEMMs that were timed"
    if priced.covered.all():
        title = "Keep these sizes" if is_aligned else "No change of the config is clearly faster"
    return [Finding(title, detail, {"budget": budget})]


def _measured_dips(prices: Prices, priced: pd.DataFrame) -> list[Finding]:
    """The GEMMs that were measured slower than a larger one."""
    findings = []
    for position, better in prices.measured_dips(priced).query("is_measured == True").iterrows():
        gemm = priced.loc[position]
        changes = listing(f"{d} = {better[d]:,}" for d in SIZES if better[d] != gemm[d])
        detail = f"That larger shape was measured at {better.speedup:.2f} times the speed."
        numbers = {"op": gemm.op, "speedup": better.speedup}
        findings.append(Finding(f"Pad {gemm.op} to {changes}", detail, numbers))
    return findings


def _coverage(prices: Prices, priced: pd.DataFrame, coverage: float) -> Finding:
    if priced.covered.all():
        detail = f"Together they take {duration(priced.seconds.sum())} for a micro-batch."
        return Finding("The times cover all of the model's GEMMs", detail, {"coverage": coverage})
    missing = listing(priced.op[~priced.covered], "or", limit=8)
    share = f"Only {percent(coverage)}" if coverage else "None"
    return Finding(
        f"{share} of the model's GEMM FLOPs were timed",
        f"{capital(prices.name)} holds nothing like {missing}: measure those shapes.",
        {"coverage": coverage},
    )


def _about(workload: Workload, priced: pd.DataFrame, is_chosen: bool) -> Finding:
    model = workload.config.model
    scale, unit = (1e9, "B") if model.parameters >= 1e9 else (1e6, "M")
    split = f", split over {model.tensor_parallel} GPUs" if model.tensor_parallel > 1 else ""
    experts = "Tokens are split evenly among its experts, which count as separate calls."
    is_scaled = (priced.scale[priced.covered] != 1).any()
    detail = sentences(
        f"The model has {number(model.parameters / scale)}{unit} parameters{split}.",
        f"Its MLP {'has a' if model.gated else 'has no'} gate.",
        experts if model.experts else "",
        *workload.config.notes,
        "Give your own --sequence-length and --micro-batch." if is_chosen else "",
        "Times were scaled to another batch or m." if is_scaled else "",
    )
    title = (
        f"This is for a sequence of {workload.sequence_length:,} and a micro-batch of "
        f"{workload.micro_batch:,}"
    )
    return Finding(title, detail, workload.settings)


def _not_counted(training: bool) -> Finding:
    return Finding(
        "Forward and backward GEMMs are counted" if training else "Only forward GEMMs are counted",
        sentences(
            "All else is not, such as communication, so a whole step gains less.",
            "Attention counts as two batched products, which a fused kernel beats.",
            "" if training else "--training adds the backward pass.",
        ),
    )


def _gemm_table(gemms: pd.DataFrame) -> pd.DataFrame:
    total = (gemms.seconds * gemms.calls).sum()
    rows = [
        (g.op, f"{g.calls:,}", shape_text(g))
        + (
            (duration(g.seconds), percent(g.seconds * g.calls / total), percent(g.loss))
            if g.covered
            else ("not covered", "", "")
        )
        for g in gemms.itertuples()
    ]
    return pd.DataFrame(rows, columns=["op", "calls", "shape", "time", "share", "loss"])


def _design_table(candidates: list[dict[str, Any]], config: Config) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "change": _change_text(design, config),
            "parameters": percent(design["parameter_change"], signed=True),
            "time per token": duration(design["seconds_per_token"]),
            "speed-up (90% interval)": gain_text(design),
        }
        for design in candidates
        if not design["same_function"]
    )


def _curves(workload: Workload) -> list[pd.DataFrame]:
    """For each size on its own, the columns of `Advice.curves`, in the time of all timed GEMMs."""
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
