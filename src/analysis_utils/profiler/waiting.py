"""What was measured of a job's ranks, with no model: who waited, for whom, and in which steps."""

from functools import cached_property
from typing import Any

import pandas as pd

from analysis_utils.profiler import job
from analysis_utils.wording import numbered


class Waiting:
    def __init__(self, context: dict[str, Any]) -> None:
        """`context` is from `job.assembled`."""
        self.context = context = job.completed(context)
        self.cells = pd.DataFrame(context["steps"]).astype({"length": float, "work": float})
        """The `length` and the `work` of each `rank` and `step` that can be compared."""
        grid = self.cells.pivot(index="rank", columns="step", values="work")
        self.work = grid.where(grid > 0).dropna(how="all").dropna(how="all", axis=1)
        """Seconds, as ranks by steps; NaN where a rank lacks a step."""
        self.waits = pd.DataFrame(context["waits"]).astype({"wait": float, "transfer": float})
        self.step_count = max(self.cells.step.nunique(), 1)
        self.has_steps: bool = context["has_steps"]
        self._names = dict(context["names"])

    @cached_property
    def lengths(self) -> pd.Series:
        """Each step's seconds."""
        return self.cells.groupby("step").length.median()

    @property
    def seconds(self) -> float:
        """Of all steps. What a rank does at the end of the last one, no other waits for."""
        return float(max(self.lengths.sum(), self.cells.groupby("rank").length.sum().max()))

    @cached_property
    def by_rank(self) -> pd.DataFrame:
        """The mean seconds in a step: `work`, `wait` and `transfer`."""
        return self.means_in(self.lengths.index)

    def means_in(self, steps: pd.Index) -> pd.DataFrame:
        cells = self.cells[self.cells.step.isin(steps)]
        return cells.groupby("rank")[["work", "wait", "transfer"]].mean().astype(float)

    @property
    def waiting_share(self) -> float:
        """Of all ranks' time."""
        whole = self.lengths.mean()
        return float(self.by_rank.wait.mean() / whole) if whole > 0 else 0.0

    @cached_property
    def waited_for(self) -> pd.DataFrame:
        """The `seconds` that the others waited for each `rank`, and their `share` of all waiting.

        `steps` lists those in which no other rank was waited for longer.
        """
        waits = self.waits[(self.waits.waited_for >= 0) & (self.waits.wait > 0)]
        seconds = waits.groupby("waited_for").wait.sum().sort_values(ascending=False, kind="stable")
        by_step = pd.DataFrame(self.context["waited"]).query("seconds > 0")
        longest = by_step.sort_values("seconds", kind="stable").groupby("step").waited_for.last()
        steps = longest.index.groupby(longest) if self.has_steps else {}
        found = seconds.rename_axis("rank").reset_index(name="seconds")
        return found.assign(
            share=found.seconds / self.waits.wait.sum(),
            steps=[[int(step) for step in steps.get(rank, [])] for rank in found["rank"]],
        )

    def who(self, ranks: list[int]) -> str:
        """As in "ranks 2-3", or "rank 5 (rank 1 of host n2)"."""
        text = numbered("rank", ranks, 8)
        own = [self._names[rank] for rank in ranks if rank in self._names]
        return f"{text} ({', '.join(own)})" if 0 < len(own) <= 2 else text
