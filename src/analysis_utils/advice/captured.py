"""A PyTorch model as a table of priced calls."""

import math
from collections import Counter
from functools import cached_property
from typing import Any

import pandas as pd

from analysis_utils.advice import addresses, grouped_experts, unfused
from analysis_utils.advice.compiled import prices_for
from analysis_utils.advice.labels import MLP_KEYS, OUTPUT_KEYS, ConfigKeys, Places, bare
from analysis_utils.advice.pytorch import with_pytorch
from analysis_utils.advice.whole import PROFILE_IT, PricedModel
from analysis_utils.all_clear import Unjudged
from analysis_utils.errors import InputError
from analysis_utils.gemm.model.profiles import USUAL_TYPE
from analysis_utils.gemm.shapes import DIMENSIONS, misaligned_sizes, vector_length
from analysis_utils.gemm.sizing import calls
from analysis_utils.gemm.sizing.calls import Size
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.runs import Finding
from analysis_utils.wording import folded, listing, modules_text, shorten

_WIDE_TYPES = ("float32", "float64")
_NEGLIGIBLE = 0.002
"""Of the FLOPs. Even several times slower, so few would not show in a step."""


class CapturedModel(PricedModel):
    def __init__(
        self,
        prices: Prices,
        model: Any,
        inputs: Any,
        training: bool,
        dtype: str | None = None,
        run_for_real: bool = False,
        is_compiled: bool | None = None,
    ) -> None:
        """`is_compiled` is None to go by the model, which may as well be compiled later."""
        capture = with_pytorch("capture", "A model").capture
        self.captured = capture(model, inputs, training, run_for_real)
        if not self.captured.rows:
            raise InputError("The model ran no matmul, attention or convolution on these inputs.")
        self.is_padded_by_inductor = _is_padded_by_inductor(self.captured)
        self.is_compiled = (
            (self.is_padded_by_inductor or None) if is_compiled is None else is_compiled
        )
        eager, prices = prices, prices_for(prices, self.is_compiled)
        self._config_keys = ConfigKeys(with_pytorch("capture", "A model").checked(model))
        self._known_sizes: dict[tuple[int, str], Size] = {}
        run = unfused.as_run(unfused.with_written_out(self.captured.rows), prices)
        self.places = Places([*(row.get("module", "") for row in run), *self.captured.layers])
        self._twins = unfused.fused_twins(self.captured.rows, prices)
        self.head_sizes = set(self._twins.k) | {r["k"] for r in run if r["kind"] == "attention"}
        self.float32_share = _float32_share(calls.table(pd.DataFrame(run)))
        self.calls = _table(run, prices, dtype)
        """Every call, with the full path of its `module`."""
        flops = _own_flops(run)
        if "experts" in prices.kinds:
            run = grouped_experts.as_layers(run)
        self._if_aligned = prices.price(self._grouped(_table(run, prices, dtype)))
        """The priced calls, if each weight started on 16 bytes."""
        # The compiler pads sizes, but it moves no weight.
        super().__init__(addresses.slowed(self._if_aligned, eager), prices)
        self.tokens, self.flops = self.captured.tokens, flops

    @cached_property
    def sizes(self) -> pd.DataFrame:
        """A new size does not move a weight, so it gets no credit for a better address."""
        found = PricedModel(self._if_aligned, self.prices).sizes
        share = found.saving / self.whole.seconds
        return found.assign(share=share, modules=found.modules.map(self.places.of))

    @cached_property
    def keys(self) -> dict[int, str]:
        """The config's key for each size that has only one."""
        named = {(size.value, size.name) for size in self._known_sizes.values()}
        uses = Counter(value for value, _ in named)
        return {value: name for value, name in named if name and uses[value] == 1}

    @property
    def about_autocast(self) -> str:
        """For a model that runs in float32, though its user may well have asked for autocast."""
        if self.captured.has_cuda:
            return ""
        return (
            'This machine has no GPU, so PyTorch switches torch.autocast("cuda") off. To stand '
            'for it here, make this call inside torch.autocast("cpu").'
        )

    def shifted_weights(self) -> list[Finding]:
        """One finding for those that do not start on 16 bytes."""
        shifted = self.calls[self.calls["shift"] > 0]
        if shifted.empty:
            return []
        names = [f"{path}.weight" for path in self.captured.layers]
        weights = Places([*names, *shifted.shifted_weight]).of(shifted.shifted_weight)
        shifters = self.captured.shifters
        return [addresses.finding(self._if_aligned, self.priced, weights, shifters, self.whole)]

    def unfused_attention(self) -> list[Finding]:
        found = []
        for obstacle, twins in self._twins.groupby("unfused"):
            own = self.priced[self.priced.unfused == obstacle]
            place = modules_text([path for path in self.places.of(twins.module) if path])
            place = place or "the model"
            found.append(unfused.finding(str(obstacle), place, own, twins, self.prices, self.whole))
        return [finding for finding in found if finding]

    def unseen(self) -> list[Unjudged]:
        """The model's work that is not among the calls, so that not even its FLOPs are known."""
        found = []
        if operators := self.captured.unknown_operators:
            what = f"the calls of {listing(map(shorten, operators), limit=4)}"
            why = "They may hold matrix products, whose sizes could not be read."
            found.append(Unjudged(what, why, PROFILE_IT))
        if unused := self.captured.unused_weights:
            modules = self.places.of(name.rpartition(".")[0] or name for name in unused)
            multiple = vector_length(USUAL_TYPE)
            sizes = {size for shape in unused.values() for size in shape[:2]}
            odd = [f"{size:,}" for size in sorted(sizes) if size > multiple and size % multiple]
            why = "These inputs never use them."
            why += f" They have misaligned sizes: {listing(odd, limit=4)}." if odd else ""
            found.append(
                Unjudged(
                    f"the weights of {modules_text(modules)}",
                    why,
                    "Give inputs that reach every part of the model that you run.",
                    sum(map(math.prod, unused.values())) / self.captured.parameters,
                    is_decisive=bool(odd),
                )
            )
        return found

    def _grouped(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Repeated layers as one row, with a `Size` for each dimension."""
        paths = rows.module.fillna("")
        rows = rows.assign(module=paths.map(folded), paths=paths)
        keys = ["module", "kind", "op", "is_backward", "batch", *DIMENSIONS, "dtype", "contiguous"]
        groups = rows.groupby([*keys, "shift", "unfused", *calls.OF_A_FUSED_CALL], sort=False)
        found = groups.agg(calls=("calls", "sum"), paths=("paths", tuple)).reset_index()
        places = map(self.places.of, found.paths)
        found["module"] = [modules_text(own) if own[1:] else own[0] for own in places]
        for name in DIMENSIONS:
            uses = zip(found[name].tolist(), found.paths, strict=True)
            found[f"{name}_size"] = [self._size(value, paths[0]) for value, paths in uses]
        is_grouped = found.op.str.contains("grouped")
        for name in DIMENSIONS:  # a group's share of the tokens is no size of the model
            is_share = is_grouped & ~found[name].isin(self.captured.weight_sizes)
            found[f"{name}_size"] = found[f"{name}_size"].where(~is_share, None)
        place = found.module.replace("", "the model")
        layer = place.where(found.kind == "matmul", found.op + " in " + place)
        op = layer.mask(found.is_backward, layer + ", backward")
        modules = [tuple(filter(None, dict.fromkeys(paths))) for paths in found.paths]
        return calls.table(found.assign(layer=layer, op=op, modules=modules))

    @cached_property
    def _mlp_sizes(self) -> set[int]:
        """Any h between matrices from d to 2h and from h to d, be they layers or experts."""
        shapes = {(layer.inputs, layer.outputs) for layer in self.captured.layers.values()}
        forward = [r for r in self.captured.rows if r["kind"] == "matmul" and not r["is_backward"]]
        products = {(row["k"], row["n"]) for row in forward}
        shapes |= {shape for shape in products if self.captured.weight_sizes.issuperset(shape)}
        return {
            h for h, d in shapes if h != d and (d, 2 * h) in shapes and (2 * h, d) not in shapes
        }

    @property
    def advised(self) -> dict[int, int]:
        """The new value of each size to change, and of each weight's size that follows from one."""
        instead = dict(zip(self.sizes["size"].tolist(), self.sizes.instead.tolist(), strict=True))
        origins = {value: self.origin(value) for value in self.captured.weight_sizes}
        return {
            value: value // size * instead[size]
            for value, size in origins.items()
            if size in instead
        }

    def origin(self, value: int) -> int:
        """The size that this one follows from, as twice an MLP's follows from the MLP's."""
        sizes = (size.value for (known, _), size in self._known_sizes.items() if known == value)
        return max(sizes, default=value)

    def _size(self, value: int, path: str) -> Size:
        if (value, path) not in self._known_sizes:
            self._known_sizes[value, path] = self._new_size(value, path)
        return self._known_sizes[value, path]

    def _new_size(self, value: int, path: str) -> Size:
        if value not in self.captured.weight_sizes:
            return Size(value)
        is_last = path == self._last_module and value in self.captured.output_sizes
        key = self._config_keys.of(value, path, is_last)
        half = value // 2
        if value % 2 == 0 and not self._config_keys.has(value):
            is_named = bare(self._config_keys.of(half, path, False)) in MLP_KEYS
            if is_named or half in self._mlp_sizes:
                return self._size(half, path)  # a gate and an up projection in one weight
        # A norm across an MLP would see the added zeros.
        is_plain_mlp = bare(key) in MLP_KEYS and value not in self.captured.scale_sizes
        return Size(value, key, exact=is_plain_mlp or bare(key) in OUTPUT_KEYS)

    @cached_property
    def _last_module(self) -> str:
        forward = [row for row in self.captured.rows if not row.get("is_backward")]
        last = [row["module"] for row in forward if row["n"] in self.captured.output_sizes]
        # With checkpointing the forward pass runs again, so the order of first calls counts.
        return str(["", *dict.fromkeys(last)][-1])


def _is_padded_by_inductor(captured: Any) -> bool:
    """Whether it compiles most of the FLOPs, and each matmul that would need its padding."""
    rows = calls.table(pd.DataFrame(captured.rows))
    is_inside, work = rows.module.isin(captured.compiled_modules), calls.work(rows)
    if not work[is_inside].sum() > work.sum() / 2:
        return False
    outside = rows[~is_inside & (rows.kind == "matmul") & (rows[list(DIMENSIONS)] > 1).all(axis=1)]
    is_odd = [bool(misaligned_sizes(call, USUAL_TYPE)) for call in outside.itertuples()]
    return bool(work[outside.index[is_odd]].sum() < _NEGLIGIBLE * work.sum())


def _own_flops(run: list[dict[str, Any]]) -> float:
    """Without what checkpointing computes again, and the scores that a window hides."""
    once = (row for row in run if not row["is_recomputed"])
    rows = pd.DataFrame(row | {"window": row.get("masked_window", 0)} for row in once)
    return float(calls.work(calls.table(rows)).sum())


def _table(run: list[dict[str, Any]], prices: Prices, dtype: str | None) -> pd.DataFrame:
    """Nobody tunes sizes for float32, so they are judged in the type that one would use."""
    rows = calls.table(pd.DataFrame({"shift": 0, "unfused": ""} | row for row in run))
    is_retyped = rows.kind.isin(["matmul", "experts"]) & (
        rows.dtype.isin(_WIDE_TYPES) | bool(dtype)
    )
    rows["dtype"] = rows.dtype.mask(is_retyped, prices.dtype if dtype else USUAL_TYPE)
    if "attention" not in prices.kinds:  # a run stands for whatever type it has
        rows["dtype"] = prices.dtype
    return rows


def _float32_share(rows: pd.DataFrame) -> float:
    """Of the forward matmuls' FLOPs, those in float32 outside autocast."""
    forward = rows[(rows.kind == "matmul") & ~rows.is_backward]
    if forward.empty or "is_cast" not in forward:
        return 0.0
    work = calls.work(forward)
    return work[forward.dtype.isin(_WIDE_TYPES) & ~forward.is_cast.astype(bool)].sum() / work.sum()
