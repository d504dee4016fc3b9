"""Whether a job fits: as findings, as a table, and for the summary."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from analysis_utils.advice.capacity import GIB
from analysis_utils.advice.memory import search
from analysis_utils.advice.memory.search import Changes, Job
from analysis_utils.advice.whole import PricedModel
from analysis_utils.runs import Finding
from analysis_utils.wording import listing, number, percent, sentences

_IN_WORDS = {
    "micro_batch": "a micro-batch of {:,}",
    "fused_loss": "a fused loss (fused_loss=True)",
    "recompute": "gradient checkpointing",
    "shards": "FSDP over {0:,} GPUs (shards={0})",
    "weights": 'weights in {0} (weights="{0}")',
}
_NARROWER = "Training wholly in bfloat16 rounds small updates away, which can cost accuracy."
_EXPERTS = "Expert parallelism, which is not modelled, would split the experts over GPUs."
_NOT_AT_ONCE = "Each part is at its largest, and they do not all peak at once."
_NO_COMMUNICATION = "The step's time leaves out the communication between the GPUs."


class NotCounted:
    """For a model whose memory is not known."""

    def __init__(self, why: str) -> None:
        self.remarks = [Finding("memory_unknown", "We cannot tell whether it fits", why)]

    def warned(self, findings: list[Finding]) -> list[Finding]:
        return findings

    def record(self) -> None:
        return None

    def table(self) -> pd.DataFrame:
        return pd.DataFrame()


class Fit:
    def __init__(
        self,
        job: Job,
        model: PricedModel,
        assumptions: Sequence[str],
        *,
        is_split: bool,
        is_whole: bool,
        has_flags: bool,
    ) -> None:
        """`is_split` over GPUs; `is_whole` if no part is unjudged; `has_flags` for a config."""
        self._job, self._assumptions = job, assumptions
        self._is_split, self._is_whole, self._has_flags = is_split, is_whole, has_flags
        self.memory = memory = job.memory()
        is_known = memory.capacity is not None
        self._remedies = search.remedies(job) if is_known and not memory.fits else []
        self._largest = search.largest_batch(job) if is_known and job.micro_batch else None
        self._paying = search.paying_batch(model, job.micro_batch)
        self._is_a_warning = is_known and not memory.fits

    @property
    def remarks(self) -> list[Finding]:
        """What stands beside the step's time, where there is nothing to warn of."""
        return [] if self._is_a_warning else [self._finding()]

    def warned(self, findings: list[Finding]) -> list[Finding]:
        """A model that does not fit is the first news, unless it cannot run at all."""
        if not self._is_a_warning:
            return findings
        is_first = self.memory.fits is False and findings[0].key != "not_divisible"
        place = 0 if is_first else 1
        return [*findings[:place], self._finding(), *findings[place:]]

    def record(self) -> dict[str, Any]:
        return self.memory._asdict() | {
            "largest_micro_batch": self._largest,
            "paying_micro_batch": self._paying,
            "changes": self._remedies,
        }

    def table(self) -> pd.DataFrame:
        memory = self.memory
        suffix = ", at its largest" if self._parts_exceed_the_peak() else ""
        rows = {name + suffix: _size(size) for name, size in memory.parts.items() if size}
        rows["peak (interval)"] = f"{_size(memory.bytes)} ({self._interval()})"
        if memory.capacity:
            rows["free on an empty GPU"] = _size(memory.capacity)
        return pd.DataFrame({"part": list(rows), "on one GPU": list(rows.values())})

    def _parts_exceed_the_peak(self) -> bool:
        """By more than rounding would hide."""
        return sum(self.memory.parts.values()) > 1.005 * self.memory.bytes

    def _interval(self) -> str:
        return f"{_size(self.memory.low)} to {_size(self.memory.high)}"

    def _finding(self) -> Finding:
        memory = self.memory
        key, title = self._headline()
        largest = sorted(memory.parts.items(), key=lambda part: -part[1])
        parts = [f"{name} ({_size(size)})" for name, size in largest if size > 0.05 * memory.bytes]
        is_split = self._is_split or any(
            found.keys() & {"shards", "tensor_parallel"} for found in self._remedies
        )
        detail = sentences(
            self._remedy() if self._is_a_warning else "",
            f"Depending on the code, the peak is {self._interval()}.",
            f"It goes to {listing(parts)}." if parts else "",
            _NOT_AT_ONCE if self._parts_exceed_the_peak() else "",
            "The size of this GPU's memory is not known." if memory.capacity is None else "",
            self._batches(),
            *self._assumptions,
            _NO_COMMUNICATION if is_split else "",
        )
        return Finding(key, title, detail, self.record())

    def _headline(self) -> tuple[str, str]:
        memory = self.memory
        needs = f"about {_size(memory.bytes)}" + (" on each GPU" if self._is_split else "")
        if memory.capacity is not None:
            needs += f", of the {_size(memory.capacity)} that the GPU has free"
        if not self._is_a_warning:
            rest = "" if self._is_whole else ", without what was not judged"
            lead = "It fits in" if memory.fits else "It needs"
            return "memory", f"{lead} {needs}{rest}"
        if memory.fits is None:
            is_likely = memory.bytes > (memory.capacity or memory.bytes)
            verdict = "probably does not fit" if is_likely else "may not fit"
            return "may_not_fit", f"It {verdict}: it needs {needs}"
        return "does_not_fit", f"It does not fit: it needs {needs}"

    def _remedy(self) -> str:
        state, capacity = search.state_of(self.memory), self.memory.capacity or 0
        if self.memory.fits is not False or state <= capacity:
            return self._changes()
        what = "weights and their training state" if self.memory.parts["gradients"] else "weights"
        return sentences(
            self._changes(),
            f"The {what} alone take about {_size(state)} with their copies, whatever the batch.",
            _EXPERTS if self._job.has_experts else "",
        )

    def _changes(self) -> str:
        if not self._remedies:
            has_room = search.least_state(self._job) < (self.memory.capacity or 0)
            smaller = "a shorter sequence" if self._job.micro_batch else "a smaller input"
            return sentences(
                "None of the changes that we tried is sure to mend that.",
                f"Try {smaller}, or a pipeline, which splits the layers over GPUs."
                if has_room
                else "Try a pipeline, which splits the layers over GPUs.",
            )
        least, *others = map(self._as_text, self._remedies)
        verb = "fits" if self.memory.fits is False else "is sure to fit"
        also = f"It also fits with {listing(others, 'or')}." if others else ""
        is_narrower = "weights" in self._remedies[-1] and self.memory.parts["gradients"]
        return sentences(f"It {verb} with {least}.", also, _NARROWER if is_narrower else "")

    def _as_text(self, changes: Changes) -> str:
        if not self._has_flags:
            return listing(_IN_WORDS[name].format(value) for name, value in changes.items())
        return as_flags(changes)

    def _batches(self) -> str:
        found = []
        if self._largest:
            found.append(f"The largest micro-batch that is sure to fit is {self._largest:,}.")
        if self._paying:
            found.append(
                f"Beyond a micro-batch of {self._paying:,}, a larger one saves under "
                f"{percent(search.NO_LONGER_PAYS)} of the time per token."
            )
        return sentences(*found)


def as_flags(changes: Changes) -> str:
    return " ".join(
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in changes.items()
    )


def defaults(sequence: int | None, batch: int | None) -> str:
    """A sentence on those of the two that were assumed."""
    names = {"sequence of {:,}": sequence, "micro-batch of {:,}": batch}
    assumed = [f"a {name.format(value)}" for name, value in names.items() if value]
    return f"This assumes the default: {listing(assumed)}." if assumed else ""


def _size(size: float) -> str:
    return f"{number(size / GIB)} GiB" if size >= GIB else f"{number(size / 2**20)} MiB"
