"""A config and a micro-batch as a table of calls."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.advice.configs.read import Config, positive
from analysis_utils.advice.configs.software import Software
from analysis_utils.advice.configs.transformer import Gemm, Transformer
from analysis_utils.gemm.shapes import DIMENSIONS
from analysis_utils.gemm.sizing import calls
from analysis_utils.gemm.sizing.calls import Size
from analysis_utils.gemm.sizing.prices import Prices

SEQUENCE = "sequence_length"
_USUAL_SEQUENCE, _USUAL_TOKENS = 2048, 8192


@dataclass(frozen=True)
class Workload:
    """A model at work, with the source of its times."""

    config: Config
    prices: Prices
    sequence_length: int
    micro_batch: int
    training: bool = False
    attention: str = "fused"
    recompute: bool = False
    decode: int | None = None
    """The length of the cache, if this is one step of decoding."""
    software: Software = field(default_factory=Software)

    @property
    def tokens(self) -> int:
        return self.micro_batch * (1 if self.decode else self.sequence_length)

    @property
    def settings(self) -> dict[str, Any]:
        names = ["sequence_length", "micro_batch", "training", "attention", "recompute", "decode"]
        return {name: getattr(self, name) for name in names}

    def priced(self, *models: Transformer) -> pd.DataFrame:
        """The priced calls of the config's model, or those of several designs one after another.

        `design` numbers the designs, and `layer` is the `op` of a call's forward product.
        """
        rows = [
            {"design": number} | self._row(gemm, sizes)
            for number, model in enumerate(models or [self.config.model])
            for sizes in [self._sizes(model)]
            for gemm in self._gemms(model)
        ]
        table = pd.DataFrame(rows)
        table["feeds_fused_loss"] = self.software.fused_loss & (table.layer == "logits")
        dtype = np.where(table.pop("keeps_16_bits"), self.prices.wide_dtype, self.prices.dtype)
        if self.software.weights == "float32" and not self.training and self.prices.bandwidth:
            dtype = np.where(table.kind == "matmul", "tf32", dtype)  # only training has autocast
        return self.prices.price(calls.table(table.assign(dtype=dtype)))

    def flops(self, priced: pd.DataFrame) -> pd.Series:
        """Of each of these calls, without what is recomputed: the forward pass up to the head."""
        runs_twice = (
            self.recompute & ~priced.is_backward & ~priced.op.isin(["logits", "classifier"])
        )
        return calls.work(priced) / (1 + runs_twice)

    def _gemms(self, model: Transformer) -> list[Gemm]:
        how: dict[str, Any] = {"attention": self.attention, "recompute": self.recompute}
        sizes = self.sequence_length, self.micro_batch
        return model.gemms(*sizes, self.training, **how, is_decoding=bool(self.decode))

    def _sizes(self, model: Transformer) -> dict[str, Size]:
        """Those that can be padded with no change to what the model has learnt."""
        found = {"sequence": Size(self.sequence_length, SEQUENCE)}
        if model.labels:
            found["labels"] = Size(model.labels, self.config.names["labels"], 1, True)
        for name in ("vocabulary", "mlp", "expert_mlp"):
            key, modules = self.config.names[name], self.config.modules.get(name, ())
            exact = name == "vocabulary" or self.config.has_plain_mlp
            found[name] = Size(getattr(model, name), key, model.tensor_parallel, exact, modules)
        return found

    @staticmethod
    def _row(gemm: Gemm, sizes: dict[str, Size]) -> dict[str, object]:
        row = gemm._asdict()
        row |= dict(row.pop("fused"))
        for dimension, name in zip(DIMENSIONS, row.pop("grows_with"), strict=True):
            row[f"{dimension}_size"] = sizes.get(name)
        layer = gemm.layer or gemm.op
        about = {"is_backward": bool(gemm.layer), "keeps_16_bits": gemm.keeps_16_bits}
        return row | about | {"layer": layer, "module": layer}


def best_covered(
    config: Config, prices: Prices, sequence: int | None, batch: int | None, **how: Any
) -> Workload:
    """Where the sequence length or the micro-batch is not given, the one that is covered best."""
    longest, known = min(config.positions or _USUAL_SEQUENCE, 2**20), prices.measured_sizes
    if how["decode"] is not None:
        sequences = [positive("decode", how["decode"])]
        batch = 1 if batch is None else batch
    elif sequence is not None:
        sequences = [positive("sequence_length", sequence)]
    elif len(known):
        sequences = [longest, _USUAL_SEQUENCE, *known.m.mode()[:1]]
    else:
        sequences = [min(longest, _USUAL_SEQUENCE)]
    if batch is not None:
        batches = [positive("micro_batch", batch)]
    else:
        batches = [1, 2, 4, 8, 16, 32] if len(known) else [max(_USUAL_TOKENS // sequences[0], 1)]
    options = [Workload(config, prices, s, b, **how) for s in sequences for b in batches]
    return max(options, key=_coverage) if options[1:] else options[0]


def _coverage(workload: Workload) -> tuple[int, float]:
    """How many calls are covered, and how little their times had to be scaled."""
    covered = workload.priced().query("covered")
    return len(covered), -round(np.abs(np.log(covered.scale)).sum(), 9)
