"""`design`: the fastest transformers for a number of parameters."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from analysis_utils.advice.configs import proportions, unread
from analysis_utils.advice.configs.memory import has_gelu_by_hand, memory_of
from analysis_utils.advice.configs.transformer import Transformer
from analysis_utils.advice.configs.workload import Workload
from analysis_utils.advice.memory.of_config import job_of
from analysis_utils.advice.memory.search import remedies
from analysis_utils.advice.memory.verdict import as_flags
from analysis_utils.advice.result import source_of_times
from analysis_utils.all_clear import Unjudged
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.sizing import step
from analysis_utils.markup import WithCode
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import Bullets, Change, Findings, Heading, bullets, show
from analysis_utils.report.tables import Table, table
from analysis_utils.runs import Finding, Run
from analysis_utils.wording import duration, number, percent, printable, sentences

if TYPE_CHECKING:
    from analysis_utils.report.style import ReportFigure

_MEASURES = ["parameters", "seconds", "low", "high", "tokens_per_second", "mfu", "fits"]
_SHORT_NAMES = {
    "layers": "layers",
    "hidden": "width",
    "heads": "heads",
    "kv_heads": "key-value heads",
    "head_size": "head size",
    "mlp": "MLP",
    "expert_mlp": "expert",
    "shared_mlp": "shared expert",
}
_COMPARABLE = 0.1
"""By how much the given model's parameters may differ from the budget, to be held against it."""


class Designs(Analysis):
    """Transformers of one size, with the predicted speed and memory of each."""

    def __init__(
        self,
        workload: Workload,
        content: dict[str, Any],
        parameters: float,
        written: dict[str, Any] | None,
    ) -> None:
        """`written` is the config as the user gave it; None if `content` is only a default."""
        config = workload.config
        found = proportions.within(content, config, parameters)
        if not found:
            raise InputError(
                f"No {config.name} of the usual proportions has {size_text(parameters)} "
                "parameters with this vocabulary and tensor parallelism. Try a larger budget."
            )
        self.workload, self.parameters, self._content = workload, parameters, content
        self._written = written or content
        changes, models = zip(*found, strict=True)
        self._priced = workload.priced(config.model, *models)
        every = _timed(workload, [config.model, *models], self._priced, has_gelu_by_hand(content))
        self.yours: pd.Series | None = every.iloc[0]
        """The given config itself, if it is about as large as the budget."""
        is_comparable = abs(config.model.parameters / parameters - 1) <= _COMPARABLE
        if not (written and is_comparable) or config.model.flaw:
            self.yours = None
        self._keys = list(changes[0])
        every = pd.DataFrame(list(changes)).join(every[1:].reset_index(drop=True))
        self.tried = every.dropna(subset="seconds").sort_values(
            "seconds", kind="stable", ignore_index=True
        )
        """Every design, fastest first, also those that do not fit. `depth` is its layers."""
        if self.tried.empty:
            raise InputError(f"{workload.prices.name} cannot time these designs.")
        may_fit = self.tried.fits.map(lambda fits: fits is not False)
        self._fitting = self.tried[may_fit].reset_index(drop=True)
        self.designs = self._fitting[[*self._keys, *_MEASURES]]
        """Those that fit or may fit, fastest first: the config's own keys, and their speed."""
        name = f"Designs like {config.name} with {size_text(parameters)} parameters"
        name += f", from {workload.prices.name}"
        super().__init__(Run("design", self.designs, config.notes, name), {})

    def config(self, place: int = 0) -> dict[str, Any]:
        """The whole config of one of `designs`: by default, of the fastest."""
        if not 0 <= place < len(self._fitting):
            why = str(self.conclusions[0]) if self.designs.empty else ""
            raise InputError(sentences(f"There is no design {place}.", why))
        whole, design = dict(self._written), self._fitting.iloc[place]
        old, changes = self.workload.config.model.hidden, self._changes(design)
        for key, part in whole.items():  # a vision tower hands its result over at the text's width
            if isinstance(part, dict) and part.get("out_hidden_size") == old:
                whole[key] = part | {"out_hidden_size": int(design.width)}
        if self._is_nested:
            return whole | {"text_config": whole["text_config"] | changes}
        return whole | changes

    @property
    def _is_nested(self) -> bool:
        return isinstance(self._written.get("text_config"), dict)

    def _changes(self, design: pd.Series) -> dict[str, Any]:
        return {
            key: own if isinstance(own, list) else int(own)
            for key, own in design[self._keys].items()
        }

    def table(self, most_rows: int = 12) -> Table | None:
        """The fastest of `designs`, to display."""
        rows = self.designs[self._keys].select_dtypes("number")
        if (found := self._fitting).empty:
            return None
        rows = rows.loc[:, rows.nunique() > 1] if len(rows) > 1 else rows
        names = self.workload.config.names
        rows = rows.rename(columns={names[size]: short for size, short in _SHORT_NAMES.items()})
        shown = rows.map("{:,}".format).assign(
            **{
                "parameters": found.parameters.map(size_text),
                "step": found.seconds.map(duration).str.replace(" ", "\N{NO-BREAK SPACE}"),
                "tokens a second": found.tokens_per_second.map("{:,.0f}".format),
                "MFU": found.mfu.map(percent),
                "memory (GiB)": (found.bytes / 2**30).map(number),
                "fits": found.fits.map(lambda fits: "yes" if fits else "perhaps"),
            }
        )
        return table(shown, most_rows)

    def to_paste(self, most: int = 5) -> Bullets | None:
        """The fastest of `designs`, each as the lines of a config."""
        designs = (design for _, design in self._fitting.head(most).iterrows())
        return bullets([WithCode.of(duration(own.seconds), self._as_json(own)) for own in designs])

    def _as_json(self, design: pd.Series) -> str:
        return json.dumps(self._changes(design))[1:-1]

    def details(self) -> dict[str, Any]:
        yours = None if self.yours is None else self.yours[_MEASURES].to_dict()
        about = {"parameters": self.parameters, "compiled": self.workload.software.compiled}
        return {"designs": self.designs, "yours": yours} | about | self.workload.settings

    def _describe(self) -> str:
        work = self.workload
        doing = "training" if work.training else "a forward pass"
        mode = "under torch.compile" if work.software.compiled else "in eager mode"
        return (
            f"Searched {len(self.tried):,} designs, for {doing} {mode}, with a sequence of "
            f"{work.sequence_length:,} and a micro-batch of {work.micro_batch:,}."
        )

    def _conclude(self) -> list[Finding]:
        quality = Finding(
            "only_speed",
            "We predict speed, and not the model's quality",
            "Of two models with as many parameters, the deeper one often learns more. The designs "
            f"have a hidden size of {proportions.ASPECTS[0]} to {proportions.ASPECTS[1]} times "
            "their layers, as published models do.",
        )
        first = (
            [self._none_fits()] if self.designs.empty else [self._fastest(), *self._against_yours()]
        )
        found = [*first, quality, *self._as_fast(), *self._communication()]
        return found + source_of_times(self.workload.prices, self._priced[self._priced.design > 0])

    def _fastest(self) -> Finding:
        best = self._fitting.iloc[0]
        title = (
            f"The fastest design has {best.depth:,} layers of width {best.width:,}, at "
            f"{duration(best.seconds)} a step"
        )
        detail = sentences(
            f"Its 90% interval is {duration(best.low)} to {duration(best.high)}.",
            f"That is {best.tokens_per_second:,.0f} tokens a second,",
            f"and an MFU of {percent(best.mfu)}.",
            f"It has {size_text(best.parameters)} parameters, and needs about",
            f"{number(best.bytes / 2**30)} GiB{'' if best.fits else ', which may not fit'}.",
        )
        pasted = self._as_json(best)
        change = WithCode.of(
            f"Put this into {'text_config' if self._is_nested else 'the config'}", pasted
        )
        return Finding("fastest", title, detail, best[_MEASURES].to_dict(), change=change)

    def _none_fits(self) -> Finding:
        smallest = self.tried.loc[self.tried.bytes.idxmin()]
        detail = (
            f"The smallest needs about {number(smallest.bytes / 2**30)} GiB, and the GPU has "
            f"{number(smallest.capacity / 2**30)}."
        )
        work = self.workload
        fastest = replace(work, config=replace(work.config, model=self.tried.model[0]))
        job = job_of(fastest, by_hand=has_gelu_by_hand(self._content))
        change = "No change of the batch or of the number of GPUs was found to be enough."
        if enough := remedies(job):
            cost = ", which can cost accuracy," if "weights" in enough[0] else ""
            change = WithCode.of(f"With these options{cost} the fastest fits", as_flags(enough[0]))
        title = f"None of the {len(self.tried):,} designs fits"
        return Finding("none_fits", title, detail, {"bytes": smallest.bytes}, change=change)

    def _against_yours(self) -> list[Finding]:
        if self.yours is None or np.isnan(self.yours.seconds):
            return []
        best, yours = self._fitting.iloc[0], self.yours
        speedup, low, high = _speedup(yours, best)
        mine = f"your {yours.depth:,} layers of width {yours.width:,}"
        if (yours.depth, yours.width) == (best.depth, best.width):
            mine = "your own heads, MLP and vocabulary"
        title = (
            f"That is {speedup:.2f} times as fast as {mine}, which take {duration(yours.seconds)}"
        )
        if high < 1:
            title = f"That is slower than {mine}, which lie outside these proportions"
        elif low <= 1:
            title = f"These data cannot tell whether that is faster than {mine}"
        detail = sentences(
            f"The speed-up is {speedup:.2f}, with a 90% interval of {low:.2f} to {high:.2f}.",
            f"Yours has {size_text(yours.parameters)} parameters"
            + (", and does not fit." if yours.fits is False else "."),
        )
        return [
            Finding("against_yours", title, detail, {"speedup": speedup, "low": low, "high": high})
        ]

    def _as_fast(self) -> list[Finding]:
        """Depth is what a user may not want to give up."""
        found = self._fitting
        if found.empty:
            return []
        near = found[found.seconds <= 1.1 * found.seconds[0]]
        deepest = near.loc[near.depth.idxmax()]
        if deepest.depth == found.depth[0]:
            return []
        title = (
            f"{deepest.depth:,} layers of width {deepest.width:,} take only "
            f"{percent(deepest.seconds / found.seconds[0] - 1)} longer"
        )
        change = WithCode.of("For that depth, use", self._as_json(deepest))
        detail = "Differences under 10% are within the error of these predictions."
        return [Finding("deepest_as_fast", title, detail, {"depth": deepest.depth}, change=change)]

    def _communication(self) -> list[Finding]:
        if self.workload.software.shards * self.workload.config.model.tensor_parallel == 1:
            return []
        detail = "Each layer makes calls of its own, so deeper designs lose more than is shown."
        return [Finding("no_communication", "Communication is not in these times", detail)]

    def _unjudged(self) -> list[Unjudged]:
        parts = unread.parts(self._content, self.workload.config)
        return [
            replace(part, remedy="The numbers of parameters leave that out too.") for part in parts
        ]

    def _change(self) -> Change | None:
        return Change(self.conclusions[0].change, "What to do:")

    def _figures(self) -> Iterator[ReportFigure | None]:
        from analysis_utils.advice import figures

        yield figures.speed_by_depth(self)

    def __repr__(self) -> str:
        parts = [printable(self.run.name), self.description, repr(Findings(self.conclusions))]
        listed = self.table()
        return "\n\n".join(
            parts if listed is None else [*parts, listed.head(12).to_string(index=False)]
        )

    def _ipython_display_(self) -> None:
        show(Heading(self.run.name, 3), Findings(self.conclusions), self.headline(), self.table())


def budget_of(parameters: float | str) -> float:
    """From a number, or from a text such as "1e9", "1.5B" or "350M"."""
    text = str(parameters).strip().upper().replace("_", "")
    scale = {"M": 1e6, "B": 1e9, "T": 1e12}.get(text[-1:])
    try:
        budget = float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        budget = np.nan
    if not 1e6 <= budget <= 1e13:
        raise InputError(f"parameters is a number such as 1e9 or 350M, not {parameters!r}.")
    return budget


def size_text(parameters: float) -> str:
    scale, unit = (1e9, "B") if parameters >= 0.9995e9 else (1e6, "M")
    return number(parameters / scale) + unit


def _timed(
    workload: Workload, models: list[Transformer], priced: pd.DataFrame, by_hand: bool
) -> pd.DataFrame:
    """A row for each model, from the priced calls of them all. `by_hand` is for `memory_of`."""
    found = step.steps_of(priced, workload.prices, priced.design)
    memories = [memory_of(workload, model, by_hand=by_hand) for model in models]
    weighted = (priced.margin * priced.predicted).groupby(priced.design).sum()
    return found.assign(
        parameters=[model.parameters for model in models],
        model=models,
        depth=[model.layers for model in models],
        width=[model.hidden for model in models],
        tokens_per_second=workload.tokens / found.seconds,
        mfu=workload.flops(priced).groupby(priced.design).sum()
        / found.seconds
        / workload.prices.peak,
        fits=pd.Series([memory.fits for memory in memories], dtype=object),
        bytes=[memory.bytes for memory in memories],
        capacity=[memory.capacity for memory in memories],
        margin=weighted / found.seconds,
    )


def _speedup(old: pd.Series, new: pd.Series) -> tuple[float, float, float]:
    """With its 90% interval. The machine's own error cancels, and so does that of the small
    kernels, as far as they are an equal share of both steps."""
    unlike = abs(old.small / old.seconds - new.small / new.seconds)
    margin = np.linalg.norm([old.margin, new.margin, settings.OTHER_KERNELS * unlike])
    speedup = old.seconds / new.seconds
    return speedup, speedup / np.exp(margin), speedup * np.exp(margin)
