"""The results of a ring-attention profile."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils.ring import delays, regression
from analysis_utils.ring.read import KEY
from analysis_utils.runs import Results, Run
from analysis_utils.stats import timer_resolution

_DEFAULT_RANKS_PER_NODE = 8
_SPIKE_SIGMAS = 6
_MOST_LISTED = 10_000


class RingResults(Results):
    ranks: Any = None
    """From traces or timers: the `Stragglers` of the job, with each rank's work."""

    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        self.ranks_per_node = int(self.options.get("ranks_per_node", _DEFAULT_RANKS_PER_NODE))
        self.resolution = timer_resolution(run.table.seconds)
        self.grids = {
            phase: delays.grid(waits) for phase, waits in run.table.groupby("phase", observed=True)
        }
        is_a_ring = "job" not in run.context  # traces and timers come from any kind of job
        self.rings = {
            p: grid for p, grid in self.grids.items() if is_a_ring and delays.can_follow(grid)
        }
        """Those `grids`, of ranks by steps, in which delay can be followed."""
        found = [
            o
            for phase, grid in self.rings.items()
            for o in delays.origins(grid, phase, self.resolution)
        ]
        self.origins = sorted(found, key=lambda origin: (origin.kind == "one_off", -origin.seconds))

    @property
    def phases(self) -> list[str]:
        """The first few of `rings`, beginning with the phase that has the longest delay."""
        worst_first = [origin.phase for origin in self.origins] + list(self.rings)
        return list(dict.fromkeys(worst_first))[:4]

    @cached_property
    def spikes(self) -> pd.DataFrame:
        """The waits far above those of their phase and buffer, longest first."""
        table = self.run.table
        kinds = [table.phase, table.buffer]
        log = np.log(table.seconds + self.resolution).groupby(kinds, observed=True)
        typical = table.seconds.groupby(kinds, observed=True).transform("median")
        spread = (log.transform("median") - log.transform("quantile", 0.25)) / 0.6745
        # Most waits are equal, so the spread is often zero: the timer's steps set a floor.
        limit = np.maximum(
            typical * np.maximum(np.exp(_SPIKE_SIGMAS * spread), 2), typical + 3.5 * self.resolution
        )
        return table[table.seconds > limit].sort_values("seconds", ascending=False, kind="stable")

    @property
    def from_beyond(self) -> list[delays.Origin]:
        """Delay that crosses from the highest rank to 0, in a ring that may have more ranks.

        A ring makes as many steps as it has ranks. If there are more steps, and the sender does
        not absorb the delay when it comes back, then ranks that were not recorded may lie between.
        """

        def is_open(origin: delays.Origin) -> bool:
            grid = self.rings[origin.phase]
            is_across = {origin.sender, origin.receiver} == {0, grid.index.max()}
            return is_across and origin.kind != "straggler" and grid.shape[1] > grid.index.max() + 2

        return list(filter(is_open, self.origins))

    @property
    def stragglers(self) -> list[int]:
        sure = (origin for origin in self.origins if origin not in self.from_beyond)
        slow = (origin.sender for origin in sure if origin.kind.startswith("straggler"))
        return sorted({rank for rank in slow if rank is not None})

    @property
    def waited_for(self) -> pd.DataFrame:
        """In a ring, each rank waits for the one before it. That need not be the slow one."""
        parts = [pd.Series(dtype=float)]
        for grid in self.rings.values():
            senders = (grid.index - delays.ring_direction(grid)) % (grid.index.max() + 1)
            parts.append(grid.sum(axis=1).set_axis(senders))
        seconds = (
            pd.concat(parts).groupby(level=0).sum().sort_values(ascending=False, kind="stable")
        )
        found = seconds.rename_axis("rank").reset_index(name="seconds")
        return found.assign(share=found.seconds / seconds.sum())

    @cached_property
    def _splits(self) -> dict[str, regression.Split]:
        return {
            phase: regression.separate(grid, self.ranks_per_node)
            for phase, grid in self.rings.items()
        }

    @property
    def regressions(self) -> dict[str, Any]:
        """By phase: the regression of each rank's extra wait on its place in a node."""
        return {
            phase: split.result for phase, split in self._splits.items() if split.result is not None
        }

    @property
    def effects(self) -> dict[str, dict[str, Any]]:
        """By phase: what goes with the step, the rank and the node boundary."""
        return {
            phase: {"variance_shares": split.variance_shares, "node_ends": split.node_ends}
            for phase, split in self._splits.items()
        }

    @cached_property
    def missing(self) -> dict[str, Any]:
        """Gaps below the highest rank and step seen. What lies above them cannot be known."""
        if job := self.run.context.get("job"):
            return {"ranks": job["missing"], "steps": []}
        table, gaps = self.run.table, []
        ranks = set(table["rank"].unique().tolist())
        for (phase, buffer), waits in table.groupby(["phase", "buffer"], observed=True):
            last = self.grids[phase].columns.max()
            seen = waits.drop_duplicates(["rank", "step"]).step.value_counts()
            absent = np.setdiff1d(
                np.arange(min(self.grids[phase].columns.min(), 1), last + 1), seen.index
            )
            partial = sorted(seen.index[seen < len(ranks)])
            if len(absent) or partial:
                gaps.append(
                    {
                        "phase": phase,
                        "buffer": buffer,
                        "steps": absent.tolist(),
                        "steps_of_some_ranks": partial,
                    }
                )
        return {"ranks": sorted(set(range(max(ranks, default=0))) - ranks), "steps": gaps}

    def details(self) -> dict[str, Any]:
        total = self.run.table.seconds.sum()
        return {
            "waited_for": self.waited_for,
            "stragglers": self.stragglers,
            "slowdown": None,  # which takes the ranks' working times
            "spikes": self.spikes[["rank", "phase", "buffer", "step", "seconds"]].head(
                _MOST_LISTED
            ),
            "spike_count": len(self.spikes),
            "spike_share": self.spikes.seconds.sum() / total if total else None,
            "resolution_seconds": self.resolution,
            "typical_seconds": self.run.table.seconds.median(),
            "origins": [asdict(origin) for origin in self.origins],
            "effects": self.effects,
            "missing": self.missing,
        }

    def measures(self) -> pd.DataFrame:
        waits = (
            self.run.table.astype({"phase": str, "buffer": str})
            .groupby(KEY)
            .seconds.mean()
            .reset_index()
        )
        seconds = waits.seconds.clip(lower=self.resolution)
        return waits.assign(
            group=waits.phase + " " + waits.buffer,
            seconds=seconds,
            tick=self.resolution / seconds / 2,
        )


def kind_name(row: Any) -> str:
    return f"{row.phase} {row.buffer}".strip() or "waits"
