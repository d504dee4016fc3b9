"""A PyTorch model as a table of priced calls."""

import math
from functools import cached_property
from typing import Any

import pandas as pd

from analysis_utils.advice.configs.read import KEYS
from analysis_utils.advice.pytorch import with_pytorch
from analysis_utils.advice.whole import PROFILE_IT, PricedModel
from analysis_utils.all_clear import Unjudged
from analysis_utils.errors import InputError
from analysis_utils.gemm.model.profiles import USUAL_TYPE
from analysis_utils.gemm.shapes import DIMENSIONS, vector_length
from analysis_utils.gemm.sizing import calls
from analysis_utils.gemm.sizing.calls import Size
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.wording import folded, listing, modules_text, shorten

_WIDE_TYPES = ("float32", "float64")
_MLP_KEYS = [*KEYS["mlp"], *KEYS["expert_mlp"], "d_ff"]
_PADDED_KEYS = [*KEYS["vocabulary"], *_MLP_KEYS]


class CapturedModel(PricedModel):
    def __init__(
        self,
        prices: Prices,
        model: Any,
        inputs: Any,
        training: bool,
        dtype: str | None = None,
        run_for_real: bool = False,
    ) -> None:
        capture = with_pytorch("capture", "A model").capture
        self.captured = capture(model, inputs, training, run_for_real)
        if not self.captured.rows:
            raise InputError("The model ran no matmul, attention or convolution on these inputs.")
        self.keys = _config_keys(model)
        rows = calls.table(pd.DataFrame(self.captured.rows))
        self.float32_share = _float32_share(rows)
        # Nobody tunes sizes for float32, so they are judged in the type that one would use.
        is_retyped = (rows.kind == "matmul") & (rows.dtype.isin(_WIDE_TYPES) | bool(dtype))
        rows["dtype"] = rows.dtype.mask(is_retyped, prices.dtype if dtype else USUAL_TYPE)
        if "attention" not in prices.kinds:  # a run stands for whatever type it has
            rows["dtype"] = prices.dtype
        self.calls = rows
        """Every call, with the full path of its `module`."""
        super().__init__(prices.price(self._grouped(rows)), prices)

    def unseen(self) -> list[Unjudged]:
        """The model's work that is not among the calls, so that not even its FLOPs are known."""
        found = []
        if operators := self.captured.unknown_operators:
            what = f"the calls of {listing(map(shorten, operators), limit=4)}"
            why = "They may hold matrix products, whose sizes could not be read."
            found.append(Unjudged(what, why, PROFILE_IT))
        if unused := self.captured.unused_weights:
            modules = dict.fromkeys(folded(name.rpartition(".")[0] or name) for name in unused)
            multiple = vector_length(USUAL_TYPE)
            sizes = {size for shape in unused.values() for size in shape[:2]}
            odd = [f"{size:,}" for size in sorted(sizes) if size > multiple and size % multiple]
            why = "These inputs never use them."
            why += f" They have misaligned sizes: {listing(odd, limit=4)}." if odd else ""
            found.append(
                Unjudged(
                    f"the weights of {modules_text(list(modules))}",
                    why,
                    "Give inputs that reach every part of the model that you run.",
                    sum(map(math.prod, unused.values())) / self.captured.parameters,
                    is_decisive=bool(odd),
                )
            )
        return found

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
            is_share = is_grouped & ~found[name].isin(self.captured.weight_sizes)
            found[f"{name}_size"] = found[f"{name}_size"].where(~is_share, None)
        place = found.module.replace("", "the model")
        layer = place.where(found.kind == "matmul", found.op + " in " + place)
        op = layer.mask(found.is_backward, layer + ", backward")
        modules = [(module,) if module else () for module in found.module]
        return calls.table(found.assign(layer=layer, op=op, modules=modules))

    @cached_property
    def _mlp_sizes(self) -> set[int]:
        """Those that the config names, and any h between layers from d to 2h and from h to d."""
        shapes = {(layer.inputs, layer.outputs) for layer in self.captured.layers.values()}
        found = {
            h for h, d in shapes if h != d and (d, 2 * h) in shapes and (2 * h, d) not in shapes
        }
        return found | {size for size, key in self.keys.items() if key in _MLP_KEYS}

    @property
    def advised(self) -> dict[int, int]:
        """The new value of each size to change, and of each weight's size that follows from one."""
        instead = dict(zip(self.sizes["size"].tolist(), self.sizes.instead.tolist(), strict=True))
        origins = {value: self._size(value).value for value in self.captured.weight_sizes}
        return {
            value: value // size * instead[size]
            for value, size in origins.items()
            if size in instead
        }

    def _size(self, value: int) -> Size:
        if value not in self.captured.weight_sizes:
            return Size(value)
        key = self.keys.get(value, "")
        if not key and value % 2 == 0 and value // 2 in self._mlp_sizes:
            return self._size(value // 2)  # a gate and an up projection in one weight
        # A norm across an MLP would see the added zeros.
        is_normed = key not in KEYS["vocabulary"] and value in self.captured.scale_sizes
        return Size(value, key, exact=key in _PADDED_KEYS and not is_normed)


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
