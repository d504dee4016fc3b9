"""The wall clock of a job, as its `account` has it. Seconds are totals over steps and ranks."""

from collections import defaultdict
from typing import Any, NamedTuple

from analysis_utils.trace.account import PARTS
from analysis_utils.trace.idle import CAUSES, REASONS

_NOT_THE_HOSTS = ("starting", "queued", "other_gpu", "short", "warm_up", "compiling")
_HOST_BOUND = 0.1
"""The share of the steady time that the GPU must wait for the host, for that to be the limit."""


class Place(NamedTuple):
    what: str
    where: str
    seconds: float


class Clock:
    def __init__(self, breakdown: dict[str, float], account: dict[str, Any] | None) -> None:
        """A table from an earlier release has a breakdown, and no account."""
        self.breakdown = {name: breakdown.get(name, 0.0) for name in [*PARTS, "idle"]}
        self.seconds = sum(self.breakdown.values())
        self.account = account = account or {}
        self.reasons: dict[str, float] = defaultdict(float, account.get("reasons", {}))
        """See `idle.REASONS`."""
        self.totals: dict[str, Any] = defaultdict(int, account.get("totals", {}))
        """See `account.TOTALS`."""
        self.steady: float = self.totals["steady"] or self.seconds
        self.warm_up: list[int] = account.get("warm_up", [])

    @property
    def idle(self) -> dict[str, float]:
        """The idle time by its cause."""
        found = by_cause(self.reasons)
        return found if self.account else found | {"other": self.breakdown["idle"]}

    @property
    def busy(self) -> float:
        return self.seconds - self.breakdown["idle"]

    @property
    def steady_step(self) -> float | None:
        """Its mean seconds on one GPU, if steps were counted."""
        steps = self.totals["steady_steps"]
        return self.steady / steps if steps else None

    @property
    def steps(self) -> dict[str, Any]:
        """For a summary."""
        return {
            "steady_seconds": self.steady_step,
            "warm_up": self.warm_up,
            "warm_up_seconds": self.totals["warm_up"],
            "start_up_seconds": self.totals["start_up"],
        }

    @property
    def is_host_bound(self) -> bool:
        late = (time for reason, time in self.reasons.items() if reason not in _NOT_THE_HOSTS)
        # A loader that the GPU's work just hides would hold up a faster GPU.
        return sum(late) >= _HOST_BOUND * self.steady or self.hidden_loading >= self.steady / 4

    @property
    def hidden_loading(self) -> float:
        return max(self.totals["loading"] - self.reasons["loading"], 0)

    def places(self, cause: str) -> list[Place]:
        """Where this cause costs most, the largest first."""
        listed = (place for place in self.account.get("places", []) if place["cause"] == cause)
        return [Place(place["what"], place["where"], place["seconds"]) for place in listed]

    def by_step(self, cause: str) -> dict[int, float]:
        """The idle seconds of this cause in each steady step that has any."""
        return dict(self.account.get("by_step", {}).get(cause, []))

    @property
    def idle_by_rank(self) -> dict[int, dict[str, float]]:
        return {own["rank"]: by_cause(own) for own in self.account.get("ranks", [])}


def with_kernels_predicted(parts: dict[str, float], account: dict[str, Any] | None) -> Clock:
    """For a trace from the CPU. What holds up the host takes as long as it did there."""
    if not account:
        return Clock(parts, None)
    waits = {
        name: account["reasons"].get(name, 0.0)
        for name in ("loading", "compiling", "host", "saving")
    }
    totals = defaultdict(int, account["totals"])
    steady_share = totals["steady_steps"] / totals["steps"] if totals["steps"] else 1
    totals |= {
        "steady": steady_share * sum(parts.values()) + sum(waits.values()) - waits["compiling"]
    }
    totals |= {"communication": 0.0, "warm_up": 0.0, "start_up": 0.0}
    predicted = account | {"reasons": waits, "totals": totals, "strip": {}}
    return Clock(parts | {"idle": sum(waits.values())}, predicted)


def by_cause(reasons: dict[str, float]) -> dict[str, float]:
    found = dict.fromkeys(CAUSES, 0.0)
    for reason, cause in REASONS.items():
        found[cause] += reasons.get(reason, 0.0)
    return found
