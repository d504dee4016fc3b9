"""What a change of size gains in eager mode and under torch.compile, where either may be meant."""

from dataclasses import replace
from typing import Any

import pandas as pd

from analysis_utils.advice.whole import PricedModel
from analysis_utils.gemm import settings
from analysis_utils.gemm.sizing import compiling, sizes
from analysis_utils.gemm.sizing.prices import Prices
from analysis_utils.gemm.sizing.step import Step
from analysis_utils.runs import Finding
from analysis_utils.wording import duration, percent, sentences

_SETTLE_IT = "It sometimes leaves a matmul alone, and a trace shows whether it did."


def prices_for(prices: Prices, is_compiled: bool | None) -> Prices:
    """Eager mode, unless the model is known to be compiled."""
    return (is_compiled and compiling.under_compile(prices)) or prices


class Modes:
    """The other mode's side of the advice on one model."""

    def __init__(self, model: PricedModel, is_compiled: bool | None) -> None:
        self._model, self._is_compiled = model, is_compiled
        prices = compiling.under_compile(model.prices) if is_compiled is None else None
        self._compiled = PricedModel(prices.price(model.priced), prices) if prices else None
        if self._compiled:
            self._compiled.tokens, self._compiled.flops = model.tokens, model.flops
        self._host = [] if is_compiled else _wait_for_the_host(model, is_eager=is_compiled is False)

    def _gain(self, size: Any) -> Any:
        """This size's row of `sizes.SIZE_COLUMNS` under the compiler; None with no gain."""
        if not self._compiled or not size.saving > 0:
            return None
        rows = self._compiled.every_size
        rows = rows[(rows["size"] == size.size) & (rows.name == size.name) & (rows.saving > 0)]
        return next(rows.itertuples(index=False), None)

    def worded(self, finding: Finding, size: Any) -> Finding:
        """A size's finding, with what torch.compile does to its gain."""
        if not size.saving > 0 or size.evidence == "profile":
            return finding
        if self._is_compiled and "copies" in self._model.priced:
            priced = self._model.priced
            holds_it = priced.filter(regex="^[mnk]_size$").map(
                lambda own: bool(own) and own.value == size.size
            )
            if priced.copies[holds_it.any(axis=1)].isna().all():
                return _with(finding, "torch.compile is not expected to pad these calls.")
            pads = "torch.compile pads such matmuls by itself, so this saves mostly its copies."
            return _with(finding, sentences(pads, _SETTLE_IT))
        if self._is_compiled is False:
            return finding
        if not self._compiled:
            less = "That is for eager mode. torch.compile pads by itself, and then gains far less."
            return _with(finding, less)
        if (gain := self._gain(size)) is None:
            return replace(finding, title=f"{finding.title} in eager mode, and little if compiled")
        if gain.saving > size.saving / settings.PROMISING:
            return _with(finding, "The gain is the same under torch.compile.")
        share = percent(gain.saving / self._compiled.whole.seconds)
        title = f"{finding.title} in eager mode, or {duration(gain.saving)} ({share}) if compiled"
        detail = (
            "torch.compile pads by itself, and then the saving's interval is "
            f"{duration(gain.low)} to {duration(gain.high)}."
        )
        return _with(replace(finding, title=title), sentences(detail, _SETTLE_IT))

    def findings(self) -> list[Finding]:
        if not self._compiled or not (step := self._compiled.step):
            return self._host
        title = f"Under torch.compile, a step should take {duration(step.seconds)}"
        detail = (
            f"Its 90% interval is {duration(step.low)} to {duration(step.high)}. All other times "
            "are for eager mode's kernels. Give --compiled or --eager for one answer."
        )
        return [*self._host, Finding("compiled_step", title, detail, step._asdict())]

    def details(self) -> dict[str, Any]:
        """For the summary. If the mode is not known, `if_compiled` has the other answer."""
        other = None
        if self._compiled:
            gains = filter(None, map(self._gain, self._model.sizes.itertuples(index=False)))
            listed = pd.DataFrame(list(gains), columns=list(sizes.SIZE_COLUMNS))
            columns = ["size", "name", "saving", "low", "high"]
            other = {"step": self._compiled.speed, "sizes": listed[columns]}
        return {"compiled": self._is_compiled, "if_compiled": other}


def _wait_for_the_host(model: PricedModel, is_eager: bool) -> list[Finding]:
    """In eager mode, a step of short kernels takes as long as the host needs to launch them.

    That lengthens the model's `step`. If the mode is not known, it only widens the interval.
    """
    calls = int(model.priced.calls.sum())
    least, usual, most = (calls * seconds for seconds in settings.EAGER_CALL)
    if not (step := model.step):
        return []
    if is_eager or usual > step.seconds:
        model.step = step._replace(high=max(step.high, most))
    if usual <= step.seconds:
        return []
    if is_eager:
        model.step = Step(usual, max(step.low, least), max(step.high, most))
    model.is_host_bound, model.needs_graphs = is_eager, not is_eager
    verb = "is" if least > step.seconds else "may be"
    detail = (
        f"The kernels take {duration(step.seconds)}, but launching {calls:,} products and the "
        f"kernels around them takes {duration(least)} to {duration(most)}. While that is longer, "
        "faster kernels gain nothing. Use CUDA graphs, as vLLM and reduce-overhead do."
    )
    return [
        Finding(
            "host_bound", f"In eager mode, the host {verb} the limit", detail, {"seconds": usual}
        )
    ]


def _with(finding: Finding, sentence: str) -> Finding:
    return replace(finding, detail=sentences(finding.detail, sentence))
