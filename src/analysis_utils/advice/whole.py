"""What advice says of any whole model, be it a config or a module: sizes, step and coverage."""

from functools import cached_property
from typing import Any

import pandas as pd

from analysis_utils.advice.result import size_records
from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm import settings
from analysis_utils.gemm.shapes import SIZES, shape_text
from analysis_utils.gemm.sizing import calls, sizes, step
from analysis_utils.gemm.sizing import words as size_words
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, count, duration, listing, percent, sentences

_KIND_NAMES = {"matmul": "matmuls", "softmax": "attention's softmax"}
_TILE = 128
PROFILE_IT = "To see what the rest costs, profile a step and analyse the trace."


class PricedModel:
    def __init__(self, priced: pd.DataFrame, prices: Prices) -> None:
        self.priced, self.prices = priced, prices
        self.is_host_bound = False
        """Whether the step's time is that of launching, and not that of the kernels."""
        self.needs_graphs = False
        """Whether it is that of the kernels, though launching them would take longer."""
        self.tokens: int | None = None
        """Those of one micro-batch, where they are known."""
        self.flops = float(calls.work(priced).sum())
        """Of one step. The MFU is of these, so they leave out what is known to be recomputed."""
        self.coverage = step.coverage(priced)
        self.step = step.step_of(priced, prices)
        self.timed_seconds: float = priced.seconds.sum()

    @property
    def whole(self) -> size_words.Whole:
        """What a saving is a share of: the step, where that is known."""
        if self.step:
            return size_words.Whole(self.step.seconds, "the step")
        name = "the matmul time" if self.coverage == 1 else "the work that was timed"
        return size_words.Whole(self.timed_seconds, name)

    @cached_property
    def every_size(self) -> pd.DataFrame:
        """Each that some call would gain from, however little."""
        return sizes.sizes_to_change(sizes.best_changes(self.priced, self.prices), self.priced)

    @cached_property
    def sizes(self) -> pd.DataFrame:
        """Those that are worth a change, or are misaligned at a cost that is not known."""
        found = self.every_size
        least = found.low.gt(0).map({True: settings.WORTHWHILE, False: settings.PROMISING})
        is_misaligned = (found.evidence != "profile") & ~(found.saving <= 0)
        found = found[(found.speedup >= least) | is_misaligned].reset_index(drop=True)
        return found.assign(share=found.saving / self.whole.seconds)

    @property
    def speed(self) -> dict[str, Any] | None:
        """The step with its `tokens_per_second` and its `mfu`, against the peak in 16 bits."""
        if not self.step or not (peak := self.prices.peak):
            return None
        seconds = self.step.seconds
        return self.step._asdict() | {
            "tokens_per_second": self.tokens and self.tokens / seconds,
            "mfu": self.flops / seconds / peak,
        }

    def in_the_step(self, speedup: float) -> float:
        """From a speed-up of the timed calls, the share of the whole that it saves."""
        return self.timed_seconds * (1 - 1 / speedup) / self.whole.seconds

    def unjudged(self) -> list[Unjudged]:
        """The calls that got no time, each sort with its share of the FLOPs."""
        priced, found = self.priced, []
        share = calls.work(priced) / calls.work(priced).sum()
        if (is_uncovered := ~priced.covered & (priced.kind != "unpriced")).any():
            what = listing(priced.layer[is_uncovered].unique(), limit=4)
            why = (
                f"{capital(self.prices.name)} holds nothing like those shapes, which have "
                f"{percent(share[is_uncovered].sum())} of the FLOPs."
            )
            remedy = "Measure the shapes that were not timed, or ask a bundled GPU with --gpu."
            if self.prices.bandwidth:
                remedy = PROFILE_IT
            # A small matmul with a bad size can take as long as a large one.
            lacking = float(share[is_uncovered].sum()) if self.coverage else 1
            found.append(Unjudged(what, why, remedy, lacking, is_decisive=True))
        return found + self.unpriced()

    def unpriced(self) -> list[Unjudged]:
        """The operators that no source of times covers, such as convolutions."""
        work, rows = calls.work(self.priced), self.priced.kind == "unpriced"
        if not rows.any():
            return []
        what = f"the FLOPs of {listing(self.priced.layer[rows].unique(), limit=3)}"
        why = "Only matmuls and attention are judged."
        return [Unjudged(what, why, PROFILE_IT, float(work[rows].sum() / work.sum()))]

    def about_the_time(self, is_whole: bool) -> list[Finding]:
        """`is_whole` is false if the model has parts that are not even among the calls."""
        return [*self._token_step(), *self._step(is_whole), *self._coverage(is_whole)]

    def _step(self, is_whole: bool) -> list[Finding]:
        if not self.step or not (speed := self.speed):
            return []
        rate = f"{speed['tokens_per_second']:,.0f} tokens a second, and " if self.tokens else ""
        seconds, low, high = self.step
        by_kind = self.priced.groupby("kind", sort=False).seconds.sum().loc[lambda time: time > 0]
        parts = [
            f"{_KIND_NAMES.get(kind, kind)} ({percent(time / seconds)})"
            for kind, time in by_kind.items()
        ]
        parts.append(f"{self._rest} ({percent(1 - by_kind.sum() / seconds)})")
        detail = sentences(
            f"Its 90% interval is {duration(low)} to {duration(high)}.",
            f"That is {rate}an MFU of {percent(speed['mfu'])}.",
            f"It divides into {listing(parts)}." if is_whole else "",
            "Communication and the optimizer are not included.",
        )
        title = f"A step should take {duration(seconds)} for one micro-batch"
        title += ", with CUDA graphs" if self.needs_graphs else ""
        title += "" if is_whole else ", without what was not judged"
        return [Finding("step", title, detail, speed)]

    @property
    def _rest(self) -> str:
        return (
            "launching and small kernels" if self.is_host_bound else "other kernels such as norms"
        )

    def _token_step(self) -> list[Finding]:
        """A number of tokens that just begins a tile. No size of the model mends that."""
        priced = self.priced
        linear = priced[(priced.kind == "matmul") & (priced.batch == 1) & ~priced.is_backward]
        linear = linear[linear.covered & (linear.m > _TILE) & (linear.m % _TILE != 0)]
        if linear.empty:
            return []
        tokens = int(linear.groupby("m").seconds.sum().idxmax())
        linear, fewer = linear[linear.m == tokens], tokens // _TILE * _TILE
        after = self.prices.price(linear.assign(m=fewer)).seconds.sum(skipna=False)
        lost = linear.seconds.sum() - after * tokens / fewer
        if not lost >= settings.NOTABLE_TIME * self.timed_seconds:
            return []
        title = f"{tokens:,} tokens begin a new tile, which costs {self.whole.share(lost)}"
        detail = (
            f"With {fewer:,} tokens in a micro-batch, the linear layers take "
            f"{percent(lost / linear.seconds.sum())} less time for each token. Aim for a "
            f"multiple of {_TILE}."
        )
        return [
            Finding(
                "tokens_past_a_tile",
                title,
                detail,
                {"tokens": tokens, "instead": fewer, "seconds": lost},
            )
        ]

    def _coverage(self, is_whole: bool) -> list[Finding]:
        if self.step or not (is_whole and self.priced.covered.all()):
            return []
        title = "The times cover all of the model's matmuls"
        detail = f"Together they take {duration(self.timed_seconds)} for a micro-batch."
        return [Finding("full_coverage", title, detail, {"coverage": self.coverage})]

    def details(self) -> dict[str, Any]:
        """For the summary, in which a call's `seconds` are those of one call."""
        each = self.priced.assign(seconds=self.priced.seconds / self.priced.calls)
        timing = each[["op", "layer", "calls", "seconds", "loss", "covered"]]
        return {
            "coverage": self.coverage,
            "step": self.speed,
            "sizes": self.sizes,
            "gemms": timing.join(each[[*SIZES, "contiguous"]])[each.kind == "matmul"],
            "attention": timing.join(calls.as_attention(each))[each.kind == "attention"],
            "experts": timing.join(calls.as_experts(each))[each.kind == "experts"],
        }

    def to_measure(self) -> list[dict[str, int]]:
        return size_records(self.priced[~self.priced.covered & (self.priced.kind == "matmul")])

    def table(self) -> pd.DataFrame:
        rows = [
            (call.op, f"{call.calls:,}", _sizes_text(call), *self._times(call))
            for call in self.priced.itertuples()
        ]
        return pd.DataFrame(rows, columns=["op", "calls", "shape", "time", "share", "loss"])

    def _times(self, call: Any) -> tuple[str, ...]:
        if not call.covered:
            return "not timed", "", ""
        share = percent(call.seconds / self.whole.seconds)
        return duration(call.seconds / call.calls), share, percent(call.loss)

    def shares(self) -> pd.DataFrame:
        """By layer, the share of the whole that it needs, and the share that it loses."""
        timed = self.priced[self.priced.covered]
        seconds = {"needed": timed.seconds * (1 - timed.loss), "lost": timed.seconds * timed.loss}
        by_layer = pd.DataFrame(seconds).groupby(timed.layer, sort=False).sum()
        if self.step:
            by_layer.loc["the rest" if self.is_host_bound else "other kernels"] = (
                self.step.seconds - self.timed_seconds,
                0,
            )
        return (by_layer / self.whole.seconds).rename_axis(self.whole.name)


def _sizes_text(call: Any) -> str:
    if call.kind == "attention":
        heads = f"{call.heads} heads of {call.k}"
        heads += f", a window of {call.window:,}" if 0 < call.window < call.n else ""
        return (
            f"batch={call.batch:,}, {heads}, {count(call.m, 'query', 'queries')}, {call.n:,} keys"
        )
    if call.kind == "experts":
        experts = f"{call.top_k} of {call.experts} experts of {call.k:,}×{call.n:,}"
        return f"{count(call.m, 'token')}, {experts}"
    if call.kind == "softmax":
        return f"{call.batch:,} × {call.m:,} × {call.n:,} scores"
    return shape_text(call)
