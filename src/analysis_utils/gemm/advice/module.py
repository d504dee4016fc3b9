"""For a PyTorch model: the sizes to change and where they are, and `pad`, which changes them."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.advice.result import Advice, source_of_times
from analysis_utils.gemm.advice.whole import PricedModel
from analysis_utils.gemm.model.profiles import USUAL_TYPE
from analysis_utils.gemm.pytorch import with_pytorch
from analysis_utils.gemm.report import sizes as size_words
from analysis_utils.gemm.shapes import DIMENSIONS
from analysis_utils.gemm.sizing import calls, gains
from analysis_utils.gemm.sizing.calls import Size
from analysis_utils.gemm.sizing.configs import KEYS, positive
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.report.blocks import Findings
from analysis_utils.runs import Finding
from analysis_utils.wording import count, duration, folded, modules_text, percent, sentences

_WIDE_TYPES = ("float32", "float64")
_PADDED_KEYS = [*KEYS["vocabulary"], *KEYS["mlp"], *KEYS["expert_mlp"], "d_ff"]
_MOST_SIZES = 5


class CapturedModel(PricedModel):
    def __init__(
        self, prices: Prices, model: Any, inputs: Any, training: bool, dtype: str | None
    ) -> None:
        self.captured = with_pytorch("capture", "A model").capture(model, inputs, training)
        if not self.captured.rows:
            raise InputError("The model ran no matmul, attention or convolution on these inputs.")
        self._keys = _config_keys(model)
        self._weight_sizes = set().union(*self.captured.weight_sizes.values())
        rows = calls.table(pd.DataFrame(self.captured.rows))
        self.float32_share = _float32_share(rows)
        # Nobody tunes sizes for float32, so they are judged in the type that one would use.
        is_retyped = (rows.kind == "matmul") & (rows.dtype.isin(_WIDE_TYPES) | bool(dtype))
        rows["dtype"] = rows.dtype.mask(is_retyped, prices.dtype if dtype else USUAL_TYPE)
        if "attention" not in prices.kinds:  # a run stands for whatever type it has
            rows["dtype"] = prices.dtype
        super().__init__(prices.price(self._grouped(rows)), prices)

    def _grouped(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Repeated layers as one row, with a `Size` for each dimension."""
        rows = rows.assign(module=rows.module.map(folded), paths=rows.module)
        keys = ["module", "kind", "op", "is_backward", "batch", *DIMENSIONS, "dtype", "contiguous"]
        groups = rows.groupby([*keys, *calls.OF_A_FUSED_CALL], sort=False)
        found = groups.agg(calls=("calls", "sum"), paths=("paths", frozenset)).reset_index()
        sizes = {
            value: self._size(value) for value in set(found[DIMENSIONS].to_numpy().ravel().tolist())
        }
        for name in DIMENSIONS:
            found[f"{name}_size"] = [sizes[value] for value in found[name].tolist()]
        is_grouped = found.op.str.contains("grouped")
        for name in DIMENSIONS:  # a group's share of the tokens is no size of the model
            is_share = is_grouped & ~found[name].isin(self._weight_sizes)
            found[f"{name}_size"] = found[f"{name}_size"].where(~is_share, None)
        place = found.module.replace("", "the model")
        layer = place.where(found.kind == "matmul", found.op + " in " + place)
        op = layer.mask(found.is_backward, layer + ", backward")
        modules = [(module,) if module else () for module in found.module]
        return calls.table(found.assign(layer=layer, op=op, modules=modules))

    def _size(self, value: int) -> Size:
        if value not in self._weight_sizes:
            return Size(value)
        key, groups = self._keys.get(value, ""), self.groups_of(value)
        can_pad = bool(groups) and not any(group.obstacle for group in groups)
        return Size(value, key, exact=can_pad or (key in _PADDED_KEYS and not groups))

    def groups_of(self, size: int) -> list[Any]:
        return [group for group in self.captured.groups if group.size == size]

    def size_finding(self, size: Any) -> Finding:
        found = size_words.finding(size, self.whole, in_modules=True)
        origin = "It is a size of the input, such as a sequence length: pad the data, with a mask."
        if size.size in self._weight_sizes:
            obstacles = [group.obstacle for group in self.groups_of(size.size) if group.obstacle]
            origin = "It is a size of the weights."
            origin += f" Zero padding changes the outputs: {obstacles[0]}." if obstacles else ""
        return Finding(found.title, sentences(found.detail, origin), found.numbers)


def _config_keys(model: Any) -> dict[int, str]:
    """For a transformers model, its config's key for each value. The usual keys win."""
    config = getattr(model, "config", None)
    content = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
    nested = [value for value in content.values() if isinstance(value, dict)]
    pairs = [pair for part in [content, *nested] for pair in part.items() if type(pair[1]) is int]
    usual = [*_PADDED_KEYS, *(key for keys in KEYS.values() for key in keys)]
    pairs = [(key, value) for key, value in pairs if not str(key).endswith(("_id", "_index"))]
    pairs.sort(key=lambda pair: usual.index(pair[0]) if pair[0] in usual else len(usual))
    return {value: key for key, value in reversed(pairs)}


def _float32_share(rows: pd.DataFrame) -> float:
    """Of the forward matmuls' FLOPs, those in float32 outside autocast."""
    forward = rows[(rows.kind == "matmul") & ~rows.is_backward]
    if forward.empty:
        return 0.0
    work = calls.work(forward)
    return work[forward.dtype.isin(_WIDE_TYPES) & ~forward.is_cast.astype(bool)].sum() / work.sum()


def advise_module(
    prices: Prices, module: Any, inputs: Any, training: bool, dtype: str | None
) -> Advice:
    model = CapturedModel(prices, module, inputs, training, dtype)
    first, rest = model.sizes[:_MOST_SIZES], model.sizes[_MOST_SIZES:]
    changes = [model.size_finding(size) for size in first.itertuples(index=False)]
    changes += size_words.more_sizes(rest, model.whole)
    float32, saving = _float32(model) if not dtype else ([], 0)
    is_first = saving > max(model.sizes.saving.fillna(0), default=0)
    changes = changes or [_no_change(model)]
    work = "training" if training else "a forward pass"
    about = sentences(
        f"The model has {model.captured.parameters:,} parameters.", *model.captured.notes
    )
    findings = [
        *(float32 + changes if is_first else changes + float32),
        *model.about_the_time(),
        *size_words.how_to_measure(model.sizes),
        Finding(f"This is for {work} on the given inputs", about),
        *source_of_times(prices, model.priced),
    ]
    candidates = [
        ({size.name: size.instead} if size.name else {})
        | {"size": size.size, "instead": size.instead, "same_function": size.exact}
        | gains.as_speedup(size)
        | {"share": size.share}
        for size in model.sizes[model.sizes.low > 0].itertuples()
    ]
    tables = {"Sizes to change": size_words.table(model.sizes), "What the GPU runs": model.table()}
    details = model.details() | {"parameters": model.captured.parameters, "training": training}
    details["notes"] = model.captured.notes
    shown: dict[str, Any] = {
        "shares": model.shares(),
        "subject": f"Sizes for {type(module).__name__}",
    }
    return Advice(findings, candidates, model.to_measure(), tables, details, **shown)


def advise_by_transformers(
    prices: Prices,
    content: dict[str, Any],
    refusal: InputError,
    training: bool,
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
        raise InputError(f"{refusal} It takes no {min(others)}.")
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
        raise InputError(f"{refusal} {why}") from None
    advice = advise_module(prices, model, inputs, training, options.get("dtype"))
    title = (
        f"transformers built the model, for a sequence of {length:,} and a micro-batch of {batch:,}"
    )
    advice.conclusions.append(
        Finding(title, "Without its optional kernels, it may run other calls.")
    )
    advice.details |= {"sequence_length": length, "micro_batch": batch}
    return advice


def _no_change(model: CapturedModel) -> Finding:
    title = "Keep these sizes"
    if model.coverage < 1 - settings.MATERIAL:
        title = (
            f"No size needs to change in the {percent(model.coverage)} of the work that was timed"
        )
    return Finding(title, "No padding is shown to gain.")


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
    title = "The model runs in float32" + (": use bfloat16" if matters else "")
    return [Finding(title, detail, {"saving": saving})], saving if matters else 0


@dataclass(repr=False)
class Padding:
    """What `pad` did to a model."""

    changes: pd.DataFrame
    """A row for each padded layer: its `module`, the old `size`, and the size `instead`."""
    left: pd.DataFrame
    """A row for each `size` that was left as it is, with its `modules` and the `reason`."""
    conclusions: list[Finding]
    _steps: list[Any] = field(default_factory=list)

    @property
    def findings(self) -> list[str]:
        return list(map(str, self.conclusions))

    def undo(self) -> None:
        """Restore the original shapes, with whatever was trained since."""
        with_pytorch("padding", "pad").take_back(self._steps)

    def __repr__(self) -> str:
        return repr(Findings(self.conclusions))

    def _repr_html_(self) -> str:
        return Findings(self.conclusions).html()


def pad_module(prices: Prices, module: Any, inputs: Any, training: bool) -> Padding:
    padding, capture = with_pytorch("padding", "pad"), with_pytorch("capture", "pad")
    if not prices.bandwidth:
        raise InputError("pad needs a bundled GPU, such as h100, to know what a copy costs.")
    padding.check_weights(module := capture.checked(module))
    model = CapturedModel(prices, module, inputs, training, None)
    steps: list[Any] = []
    changes, left, findings, expected = [], [], [], None
    try:
        for size in model.sizes.itertuples():
            groups, saving, reason = _plan(model, size, training)
            tried: list[Any] = []
            steps.append(lambda tried=tried: padding.take_back(tried))
            if not reason:
                expected = expected or padding.outputs_of(module, inputs)
                for group in groups:
                    padding.pad_group(module, group, size.instead, tried)
                reason = padding.difference(module, inputs, expected)
            if reason:
                padding.take_back(tried)
                left.append((size.size, size.modules, reason))
                continue
            paths = list(dict.fromkeys(path for g in groups for path in [*g.writers, *g.readers]))
            changes += [(path, size.size, size.instead) for path in paths]
            findings.append(_padded(model, size, paths, saving))
    except BaseException:
        padding.take_back(steps)
        raise
    findings += [
        Finding(f"Left {size:,} as it is in {modules_text(where) or 'the model'}", f"Why: {why}.")
        for size, where, why in left
    ]
    last = (
        Finding("Make a new optimizer now", _OPTIMIZER)
        if changes
        else Finding("Nothing was padded")
    )
    return Padding(
        pd.DataFrame(changes, columns=["module", "size", "instead"]),
        pd.DataFrame(left, columns=["size", "modules", "reason"]),
        [*findings, last],
        steps,
    )


_OPTIMIZER = (
    "One that has taken a step keeps state in the old shapes. Call undo() before you save a "
    "checkpoint, so that it loads into the original model."
)


def _plan(model: CapturedModel, size: Any, training: bool) -> tuple[list[Any], float, str]:
    """The groups of layers to pad, the seconds that this saves, and any reason not to."""
    every = model.groups_of(size.size)
    if not (groups := [group for group in every if not group.obstacle]):
        return [], 0, every[0].obstacle if every else "it is no size of a plain linear layer"
    paths = {path for group in groups for path in [*group.writers, *group.readers]}
    before = model.priced[model.priced.paths.map(lambda found: found <= paths)]
    change = {Size(size.size, size.name, exact=exact): size.instead for exact in (True, False)}
    after = model.prices.price(calls.resized(before, [change] * len(before)))
    # A copy reads and writes 16 bits, and the backward pass copies the gradient.
    moving = 4 * sum(group.copied for group in groups) / (model.prices.bandwidth or 1)
    launches = sum(bool(group.copied) for group in groups) * settings.SMALL_KERNEL
    copies = (moving + launches) * (1 + training)
    saving = before.seconds.sum() - after.seconds.sum() - copies
    if saving > (settings.WORTHWHILE - 1) * before.seconds.sum():
        return groups, saving, ""
    cost = f", since its copies take {duration(copies)}" if copies else ""
    return [], 0, f"padding would gain too little{cost}"


def _padded(model: CapturedModel, size: Any, paths: list[str], saving: float) -> Finding:
    place = modules_text(list(dict.fromkeys(map(folded, paths))))
    detail = (
        f"That changes {count(len(paths), 'layer')}, and the outputs are the same up to rounding. "
        f"It should save {model.whole.share(saving)}, with any copy counted. To time it on your "
        f"GPU: {size_words.measure_command(size.worst)}"
    )
    return Finding(
        f"Padded {size.size:,} to {size.instead:,} in {place}", detail, {"saving": saving}
    )
