"""`pad`: which linear layers gain from being padded inside each call, and doing that."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis_utils.advice import copies
from analysis_utils.advice.captured import CapturedModel
from analysis_utils.advice.copies import LAYER_GAINS, LayerWork
from analysis_utils.advice.pytorch import with_pytorch
from analysis_utils.all_clear import Unjudged, important, settled
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.model.profiles import USUAL_TYPE
from analysis_utils.gemm.shapes import DIMENSIONS, misaligned_sizes, vector_length
from analysis_utils.gemm.sizing import sizes
from analysis_utils.gemm.sizing import words as size_words
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.report.blocks import Findings
from analysis_utils.runs import Finding
from analysis_utils.wording import (
    count,
    duration,
    listing,
    modules_text,
    number,
    percent,
    sentences,
)

_MOST_LISTED = 5
_NOT_CALLED = "these inputs never call the layer, though other code may use its weight"
_NOT_A_LAYER = "no plain linear layer makes that product"
_A_VECTOR = "the layer has only one input or output, so it runs no matrix product"
_NO_MEMORY = "there was too little memory to time the layer with its copies"
_NOT_COVERED = "the layer's time cannot be predicted"
_NO_GAIN = "the copies in each call would cost more than alignment gains, or nearly as much"
_UNSURE = "the copies in each call may well cost more than alignment gains"


@dataclass(repr=False)
class Padding:
    """What `pad` did to a model."""

    changes: pd.DataFrame
    """A row for each size of each padded layer: its `module`, `size`, and the size `instead`."""
    left: pd.DataFrame
    """A row for each `size` that was left as it is, with its `modules` and the `reason`."""
    conclusions: list[Finding]
    unjudged: list[Unjudged]
    """The parts of the model whose sizes were not looked at."""
    _padded: list[Any] = field(default_factory=list)

    @property
    def findings(self) -> list[str]:
        return list(map(str, self.conclusions))

    def undo(self) -> None:
        """Give the layers their plain forward pass back. That is safe at any moment, and twice."""
        for forward in self._padded:
            forward.remove()

    def __repr__(self) -> str:
        return repr(Findings(self.conclusions))

    def _repr_html_(self) -> str:
        return Findings(self.conclusions).html()


class Plan(NamedTuple):
    work: dict[str, list[LayerWork]]
    """By path, for each plain layer that has a size to pad."""
    gains: pd.DataFrame
    """`LAYER_GAINS` for those of them that are worth padding."""
    left: dict[str, tuple[list[int], str]]
    """By the path of each module that keeps a bad size: its sizes, and the reason."""

    def changes(self, path: str) -> dict[int, int]:
        one = self.work[path][0]
        pairs = [(one.inputs, one.new_inputs), (one.outputs, one.new_outputs)]
        return {size: instead for size, instead in pairs if size != instead}


def pad_module(
    prices: Prices | None, module: Any, inputs: Any, training: bool, run_for_real: bool
) -> Padding:
    """Nothing is changed until all is decided, so an error leaves the model as it was."""
    layers = with_pytorch("layers", "pad")
    given, module = module, with_pytorch("capture", "pad").checked(module)
    devices = {weight.device.type for weight in module.parameters()}
    is_timed = "meta" not in devices and (prices is None or "cpu" not in devices)
    if not is_timed and not (prices and prices.bandwidth):
        raise InputError(
            "This model is on no GPU, so pad must predict what each copy costs. For that it needs "
            'a bundled GPU, such as gpu="h100".'
        )
    model = CapturedModel(prices or Prices(), given, inputs, training, None, run_for_real, False)
    plan = _timed_plan(model, run_for_real) if is_timed else predicted_plan(model)
    changes = [
        (path, *change) for path in plan.gains.index for change in plan.changes(path).items()
    ]
    left = _left_table(plan, model)
    gaps = [*model.unseen(), *model.unpriced()]
    findings = settled(_findings(model, plan, left, gaps, is_timed, training), gaps)

    padded = []
    for path, layer in model.captured.layers.items():
        if path in plan.gains.index:
            one = plan.work[path][0]
            multiples = (
                _multiple(one.inputs, one.new_inputs),
                _multiple(one.outputs, one.new_outputs),
            )
            padded.append(layers.pad_layer(layer.module, multiples))
        elif earlier := layers.padding_of(layer.module):
            earlier.remove()
    table = pd.DataFrame(changes, columns=["module", "size", "instead"])
    return Padding(table, left, findings, gaps, padded)


def _multiple(size: int, instead: int) -> int:
    """A multiple, and not a size, stays right if the layer is resized later."""
    rounding_up = (m for m in (1, *sizes.MULTIPLES) if size + -size % m == instead)
    return next(rounding_up, instead)


# Which layers gain


def predicted_plan(model: CapturedModel) -> Plan:
    """`advise` words this very plan, so the two cannot contradict each other."""
    work, left = _candidates(model)
    plan = Plan(work, pd.DataFrame(columns=LAYER_GAINS, dtype=float), left)
    if not work:
        return plan
    calls = model.calls[model.calls.module.isin(work.keys()) & (model.calls.kind == "matmul")]
    changes = [plan.changes(path) for path in calls.module]
    resized = {
        name: [change.get(size, size) for size, change in zip(calls[name], changes, strict=True)]
        for name in DIMENSIONS
    }
    before, after = model.prices.price(calls), model.prices.price(calls.assign(**resized))
    copying = {
        path: sum(copies.copy_seconds(one.copies, model.prices.bandwidth or 1) for one in own)
        for path, own in work.items()
    }
    gains = copies.predicted_gains(before, after, before.module, pd.Series(copying))
    return _decided(Plan(work, gains, left), settings.MOST_RISK, _NOT_COVERED)


def _timed_plan(model: CapturedModel, run_for_real: bool) -> Plan:
    timing = with_pytorch("layer_timing", "pad")
    work, left = _candidates(model)
    setting = {path: timing.setting_of(model.captured.layers[path].module) for path in work}
    distinct = {(one, setting[path]) for path, own in work.items() for one in own}
    on_a_cpu = sum(one.flops for one, own in distinct if own.device.type == "cpu")
    if on_a_cpu > settings.MOST_UNASKED and not run_for_real:
        raise InputError(
            "This model is on the CPU, where timing its layers may take minutes. Name the GPU that "
            'it will run on, as in gpu="h100", or move it there. Or pass run_for_real=True.'
        )
    gains = {}
    for path, own in work.items():
        rounds = [timing.time_three_ways(one, setting[path]) for one in own]
        if all(times is not None for times in rounds):
            gains[path] = copies.timed_gains(np.sum(rounds, axis=0))
    table = pd.DataFrame.from_dict(gains, "index", float, LAYER_GAINS).reindex(list(work))
    return _decided(Plan(work, table, left), settings.MOST_TIMED_RISK, _NO_MEMORY)


def _decided(plan: Plan, most_risk: float, if_unknown: str) -> Plan:
    """From a plan with the gains of every layer that could be padded."""
    is_worth_it = copies.is_promising(plan.gains) & (plan.gains.risk <= most_risk)
    left = {}
    for path, gain in plan.gains[~is_worth_it].iterrows():
        reason = _UNSURE if copies.is_promising(gain) else _NO_GAIN
        left[path] = (list(plan.changes(path)), if_unknown if pd.isna(gain.saving) else reason)
    return Plan(plan.work, plan.gains[is_worth_it], left | plan.left)


def _candidates(
    model: CapturedModel,
) -> tuple[dict[str, list[LayerWork]], dict[str, tuple[list[int], str]]]:
    """The `work` and the `left` of a plan, before any time is known."""
    layers, instead = model.captured.layers, model.advised
    calls_of, work, left = defaultdict(list), {}, {}
    for call in model.calls[model.calls.kind.isin(["matmul", "attention"])].itertuples():
        calls_of[call.module].append(call)
    for path, layer in layers.items():
        old = layer.inputs, layer.outputs
        new = instead.get(old[0]) or _aligned(old[0]), instead.get(old[1]) or _aligned(old[1])
        if not (bad := [size for size, to in zip(old, new, strict=True) if size != to]):
            continue
        not_run = _A_VECTOR if 1 in old else "" if path in calls_of else _NOT_CALLED
        if reason := layer.obstacle or not_run:
            left[path] = (bad, reason)
        else:
            work[path] = copies.work_of(calls_of[path], old, new)
    for path, calls in calls_of.items():
        found = {getattr(c, name) for c in calls for name in misaligned_sizes(c, c.dtype)}
        if found and path not in layers:
            left[path] = (sorted(set(map(model.origin, found))), _NOT_A_LAYER)
    return work, left


def _aligned(size: int) -> int:
    """For a size that the advice has no reason to change, in a layer that is padded anyway."""
    return size + -size % vector_length(USUAL_TYPE) if size > 1 else size


def _left_table(plan: Plan, model: CapturedModel) -> pd.DataFrame:
    modules = defaultdict(list)
    for path, (kept, reason) in plan.left.items():
        for size in dict.fromkeys(kept):
            modules[size, reason].append(path)
    rows = [(size, model.places.of(paths), reason) for (size, reason), paths in modules.items()]
    return pd.DataFrame(rows, columns=["size", "modules", "reason"])


# In words


def what_pad_does(plan: Plan, size: int) -> str:
    """For the advice on a size."""
    padded = plan.gains[[size in plan.changes(path) for path in plan.gains.index]]
    reasons = [reason for kept, reason in plan.left.values() if size in kept]
    if len(padded):
        gain = padded.sum()
        return (
            f"With no change to the weights, au.pad pads {count(len(padded), 'such layer')} inside "
            f"each call, which saves {duration(gain.saving)} ({size_words.interval(gain)})."
        )
    if reasons:
        return (
            f"Only a change of the model gains that. au.pad leaves this size, since {reasons[0]}."
        )
    return ""


def _findings(
    model: CapturedModel,
    plan: Plan,
    left: pd.DataFrame,
    gaps: list[Unjudged],
    is_timed: bool,
    training: bool,
) -> list[Finding]:
    alike = defaultdict(list)
    for path in plan.gains.index:
        alike[tuple(sorted(plan.changes(path).items()))].append(path)
    groups = sorted(alike.values(), key=lambda paths: -plan.gains.saving[paths].sum())
    padded = [_padded(model, plan, paths, is_timed) for paths in groups[:_MOST_LISTED]]
    if others := sum(map(len, groups[_MOST_LISTED:])):
        padded.append(
            Finding(
                "more_padded",
                f"Padded {count(others, 'more layer')}",
                "padding.changes lists them all.",
            )
        )
    if not padded:
        why = "" if len(left) or important(gaps) else "No linear layer has a misaligned size."
        padded = [Finding("nothing_padded", "Nothing was padded", why)]
    advised = {size.size: size for size in model.sizes.itertuples()}
    first = sorted(left["size"].unique().tolist(), key=lambda size: [*advised, size].index(size))
    kept = [
        _left(size, left[left["size"] == size], advised.get(size)) for size in first[:_MOST_LISTED]
    ]
    if others := len(first[_MOST_LISTED:]):
        kept.append(
            Finding(
                "more_left", f"Left {count(others, 'more size')}", "padding.left lists them all."
            )
        )
    source = _how_timed(model, plan) if is_timed else _how_predicted(model, plan)
    about = sentences(
        "" if training else "The backward pass was not counted: for that, pass training=True.",
        "" if model.is_padded_by_inductor else "Under torch.compile, pad gains little.",
        *model.captured.notes,
    )
    if model.is_padded_by_inductor and len(plan.gains):
        detail = "It pads such matmuls by itself, as a rule. The savings below are for eager mode."
        padded.insert(0, Finding("compiled", "Under torch.compile, pad gains little", detail))
    notes = [replace(found, detail=sentences(found.detail, about)) for found in source]
    return [*padded, *model.shifted_weights(), *kept, *_memory(plan), *notes]


def _padded(model: CapturedModel, plan: Plan, paths: list[str], is_timed: bool) -> Finding:
    gain, changes = plan.gains.loc[paths].sum(), plan.changes(paths[0])
    if is_timed:
        share = percent(gain.saving / gain.seconds)
        saved = f"was timed to save {duration(gain.saving)} ({share} of the time of those layers)"
    else:
        saved = f"is predicted to save {model.whole.share(gain.saving)}"
    for_good = listing(
        f"{model.keys.get(size) or f'{size:,}'} to {instead:,}" for size, instead in changes.items()
    )
    detail = (
        f"Padding inside each call of {count(len(paths), 'layer')} {saved}, with a 90% interval of "
        f"{size_words.interval(gain)}. The copies are counted."
    )
    risk = plan.gains.risk[paths].max()
    if gain.low < 0:
        detail += f" The chance of a loss is about {max(risk, 0.05):.0%}."
    if (beyond := gain.resized - gain.saving) > 0:
        detail += f" Changing {for_good} in the model itself would save {duration(beyond)} more."
    what = listing(f"{size:,} to {instead:,}" for size, instead in changes.items())
    return Finding(
        "padded",
        f"Padded {what} in {_place(model.places.of(paths))}",
        detail,
        gain.to_dict()
        | {
            "risk": risk,
            "sizes": {model.keys.get(size) or size: to for size, to in changes.items()},
        },
    )


def _left(size: int, rows: pd.DataFrame, advised: Any) -> Finding:
    reasons = [f"In {_place(row.modules)}, {row.reason}." for row in rows.itertuples()]
    for_good = ""
    if advised and advised.saving > 0:
        for_good = (
            f"Changing {advised.name or 'the size'} to {advised.instead:,} throughout the model "
            f"needs no copy, and is predicted to save {duration(advised.saving)}: see au.advise."
        )
    return Finding("left", f"Left {size:,} as it is", sentences(*reasons, for_good))


def _memory(plan: Plan) -> list[Finding]:
    if plan.gains.empty:
        return []
    numbers = max(one.copied_numbers for path in plan.gains.index for one in plan.work[path])
    detail = (
        "So checkpoints and the optimizer are as they were. The copies last for one call, and the "
        f"largest call's take {number(2 * numbers / 1e6)} MB in 16 bits."
    )
    return [Finding("memory", "No parameter was changed", detail, {"bytes": 2 * numbers})]


def _how_predicted(model: CapturedModel, plan: Plan) -> list[Finding]:
    source = f"{model.prices.name}. On a model that is on a GPU, pad times the layers instead."
    if model.float32_share < settings.MATERIAL or plan.gains.empty:
        return [Finding("predicted", "The times are predictions", f"They come from {source}")]
    detail = (
        "In plain float32 alignment gains nothing, and the copies make those layers slower. So "
        f"train under torch.autocast, or call undo(). The times are predicted by {source}"
    )
    detail = sentences(detail, model.about_autocast)
    return [
        Finding(
            "assumes_bfloat16", "These gains assume bfloat16, but the model runs in float32", detail
        )
    ]


def _how_timed(model: CapturedModel, plan: Plan) -> list[Finding]:
    if not plan.work:
        return []
    setting_of = with_pytorch("layer_timing", "pad").setting_of
    used = [setting_of(model.captured.layers[path].module) for path in plan.work]
    devices = sorted({str(setting.device) for setting in used})
    types = sorted({str(setting.runs_as).removeprefix("torch.") for setting in used})
    on_a_cpu = 'That says nothing of a GPU. For one, move the model there, or pass gpu="h100".'
    in_float32 = "If you train under torch.autocast, call pad inside it."
    detail = sentences(
        on_a_cpu if "cpu" in devices else "", in_float32 if "float32" in types else ""
    )
    return [
        Finding(
            "timed",
            f"The layers were timed on {listing(devices)}, in {listing(types)}",
            detail,
            {"devices": devices, "dtypes": types},
        )
    ]


def _place(modules: list[str]) -> str:
    return modules_text(modules) or "the model"
