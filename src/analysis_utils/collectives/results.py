"""The results of a job's collectives, and what to call its ranks and calls."""

import json
import math
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from analysis_utils.collectives.diagnosis import Cause, Side, diagnose, may_be_one_host
from analysis_utils.collectives.job import Job
from analysis_utils.collectives.waits import Wait, find_waits, may_be_rooted
from analysis_utils.runs import Results, Run
from analysis_utils.wording import count, ranges, shorten

_STATES_A_HANG = ("barrier", "gloo_timeout", "watchdog_stuck", "store")
_NEARLY = 0.9
_TIME_ZONES = 900
"""Their clocks differ by multiples of so many seconds."""
_OF_THE_NETWORK = re.compile(r"NET/|[Ss]ocket|ibv_|[Cc]onnect")


class HangResults(Results):
    def __init__(self, run: Run, options: dict[str, Any]) -> None:
        super().__init__(run, options)
        self.job = Job(run)
        self.stuck = find_waits(self.job)
        """Each call that ranks are stuck in. `waits` has them as a table."""
        found, logged = diagnose(self.job, self.stuck), run.context.get("errors", [])
        self.survived = [error for error in logged if error.get("is_survived")]
        """The errors after which the job went on."""
        errors = [error for error in logged if not error.get("is_survived")]
        self.alarms: list[dict[str, Any]] = run.context.get("alarms", [])
        """The log's alarming lines that the job did not outlive."""
        has_failed = run.context.get("has_timed_out") or any(e["is_fatal"] for e in errors)
        # Calls that disagree are a fault at any age. Calls that only wait may yet finish.
        is_early = "young" in run.context and not has_failed
        self.in_flight = [cause for cause in found if is_early and "mismatch" not in cause.fault]
        """What would be the causes, had the calls waited as long as their timeout."""
        self.causes = [] if self.in_flight else list(map(self._with_the_log, found))
        """The root causes, the best supported first."""
        self.errors = [] if self.in_flight else self._root_errors(errors)
        """What ranks printed before the hang, and what may have caused it."""
        self.chores: list[dict[str, Any]] = run.context.get("chores", [])
        """The checkpoints and compilations that the log shows under way at the timeout."""

    def _root_errors(self, errors: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A rank that went on to wait like the others got over its error."""
        blamed, stuck = set(self._blamed), self.job.heads if self.job.has_ranks else {}
        if (
            not self.has_hung or self._is_mismatch
        ):  # then no stray exception is needed to explain it
            errors = [error for error in errors if error["is_fatal"] or error["rank"] in blamed]
        survived = {
            error["text"] for error in errors if error["rank"] in stuck and not error["is_fatal"]
        }
        of_ranks = [error for error in errors if error["rank"] is not None]
        roots = [
            error for error in of_ranks if error["rank"] in blamed or error["rank"] not in stuck
        ]
        roots = [error for error in roots if error["text"] not in survived]
        unplaced = [
            error for error in errors if error["rank"] is None and error["text"] not in survived
        ]
        fatal = [
            error for error in errors if error["is_fatal"] and (error["rank"] is None or not blamed)
        ]
        return [error for error in roots if error["is_fatal"]] or roots or fatal or unplaced[-1:]

    def _alarms(self, kind: str) -> list[dict[str, Any]]:
        return [alarm for alarm in self.alarms if alarm["kind"] == kind]

    def _with_the_log(self, cause: Cause) -> Cause:
        """Its stamps tell who came late, and its messages which of the silent ranks was absent."""
        if cause.fault == "stalled" and self.late_ranks:
            return replace(
                cause, fault="missing_call", suspects=self.late_ranks, is_ambiguous=False
            )
        absent = self.stated_absent
        is_told = absent and cause.fault == "no_dump" and set(absent) <= set(self.job.without_dump)
        return replace(cause, suspects=absent, is_ambiguous=False) if is_told else cause

    @cached_property
    def late_ranks(self) -> list[int]:
        """The few that made the call when its time was nearly up, unless clocks may explain it."""
        late, timeout = self.run.context.get("late"), self.run.context.get("timeout_seconds")
        if not late or not timeout or not self.job.has_ranks:
            return []
        ranks, seconds = late["ranks"], late["seconds"]
        of_others = [wait for wait in self.stuck if not set(wait.waiting) <= set(ranks)]
        if len(of_others) != 1:
            return []
        (wait,) = of_others
        # No rank gets through a call without a root until all have made it.
        passed = set() if may_be_rooted(wait.entry) else set(wait.passed)
        were_awaited = set(ranks) <= {*wait.waiting, *passed} and set(wait.passed) <= set(ranks)
        is_a_zone = abs(math.remainder(seconds, _TIME_ZONES)) <= 5
        is_a_host = len(ranks) > 1 and may_be_one_host(ranks)
        are_few = were_awaited and 2 * len(ranks) <= len({*wait.waiting, *ranks}) and not wait.needs
        is_too_late = seconds >= _NEARLY * timeout and not late.get("is_earlier")
        return ranks if is_too_late and are_few and not is_a_zone and not is_a_host else []

    def absent_from(self, kind: str) -> list[int]:
        """From a "barrier" or the "store". A rank that waits elsewhere is not at fault."""
        alarms = self._alarms(kind)
        # A group's first rank writes a barrier's message.
        if not self.job.has_ranks or (kind == "barrier" and any(a["rank"] for a in alarms)):
            return []
        named = {rank for alarm in alarms for rank in alarm["named"]}
        waiting = {a["rank"] for a in self._alarms("gloo_timeout") + self._alarms("store")}
        return sorted(r for r in named - {*waiting, *self.job.heads} if r < self.job.world_size)

    @cached_property
    def stated_absent(self) -> list[int]:
        return self.absent_from("barrier") or self.absent_from("store")

    @cached_property
    def silent_in_gloo(self) -> list[int]:
        """The only rank of the job that logged no timeout of gloo, if that is all there is."""
        job, waiting = self.job, {alarm["rank"] for alarm in self._alarms("gloo_timeout")}
        silent = sorted(set(range(job.world_size)) - waiting)
        is_sure = waiting and None not in waiting and job.knows_every_member("0")
        return silent if is_sure and len(silent) == 1 and not self.causes else []

    @cached_property
    def stated(self) -> dict[str, list[dict[str, Any]]]:
        """By kind, the alarms that we can read and that add to what the calls show."""
        if self._is_mismatch or not self.has_hung:
            return {}
        found = {kind: self._alarms(kind) for kind in (*_STATES_A_HANG, "nccl_warning")}
        # Once a rank has timed out in a call, its watchdog often gets stuck as it shuts down.
        for kind in ("gloo_timeout", "watchdog_stuck", "store"):
            found[kind] = [alarm for alarm in found[kind] if alarm["rank"] not in self.job.heads]
        warnings = sorted(
            found["nccl_warning"],
            key=lambda alarm: (alarm["is_late"], not _OF_THE_NETWORK.search(alarm["text"])),
        )
        has_a_suspect = bool(self.errors or self._blamed)
        found["nccl_warning"] = [w for w in warnings if not (w["is_late"] and has_a_suspect)]
        return {kind: alarms for kind, alarms in found.items() if alarms}

    @property
    def is_networks(self) -> bool:
        """Whether NCCL reported a network error, and no rank can have caused it by dying."""
        warnings = self.stated.get("nccl_warning")
        is_open = self.fault == "stalled" and not self.errors and not self.job.without_dump
        return bool(is_open and warnings and _OF_THE_NETWORK.search(warnings[0]["text"]))

    @property
    def is_error_a_guess(self) -> bool:
        """Whether it is an exception of an unknown rank, while the calls show who is missing."""
        is_stray = all(error["rank"] is None and not error["is_fatal"] for error in self.errors)
        return bool(self.errors and is_stray and self._blamed) and self.causes[0].fault != "no_dump"

    @property
    def has_hung(self) -> bool:
        return bool(self.causes or self.run.context.get("has_timed_out"))

    @property
    def is_explained(self) -> bool:
        """Whether a cause is known from which any other alarm may follow."""
        return bool(self.errors) or self._is_mismatch

    @property
    def _is_mismatch(self) -> bool:
        return bool(self.causes) and "mismatch" in self.causes[0].fault

    @property
    def has_fault(self) -> bool:
        return self.fault is not None

    @property
    def fault(self) -> str | None:
        fault = self.causes[0].fault if self.causes else None
        if self.is_unseen_mismatch:
            return "mismatch"
        is_unanswered = fault is None or (fault == "no_dump" and self.job.log)
        if is_unanswered and (self.errors or self.stated_absent):
            return "missing_call"
        if fault is None and any(kind in self.stated for kind in _STATES_A_HANG):
            return "no_dump" if self.silent_in_gloo else "stalled"
        return fault

    @property
    def is_unseen_mismatch(self) -> bool:
        """Whether PyTorch says that the calls differ, and the log shows only one side."""
        is_reported = self.job.log.get("source") == "fingerprints"
        return is_reported and len(self.stuck) == 1 and "mismatch" not in self.causes[0].fault

    @property
    def is_first_call(self) -> bool:
        """Whether a group's very first call timed out, with no rank to blame."""
        is_unexplained = self.fault in ("no_dump", "stalled") and not self.suspect_ranks
        if not is_unexplained or self.job.log.get("source") != "watchdog":
            return False
        return all(wait.call.seq == 1 for wait in self.stuck)

    @cached_property
    def suspect_ranks(self) -> list[int]:
        failed = sorted({error["rank"] for error in self.errors} - {None})
        absent = self.stated_absent if self.stated.keys() & {"barrier", "store"} else []
        return failed or self._blamed or absent or self.silent_in_gloo

    @property
    def _blamed(self) -> list[int]:
        causes = [cause for cause in self.causes if cause.suspects and self.job.has_ranks]
        seen_in_dumps = [cause for cause in causes if cause.fault != "no_dump"]
        return sorted({rank for cause in seen_in_dumps or causes for rank in cause.suspects})

    @property
    def sides(self) -> pd.DataFrame:
        """The groups of ranks that did the same at the first bad call."""
        rows = []
        for side in self.causes[0].sides if self.causes else []:
            entry, what = side.entry, ["", "", ""]
            if entry:
                what = [call_text(self.job, entry), shorten(entry.sizes), entry.dtypes]
            is_silent = self.job.log and side.standing == "no dump"
            standing = "not in the log" if is_silent else side.standing
            rows.append((who(self.job, side.ranks), standing, *what))
        table = pd.DataFrame(rows, columns=["who", "standing", "call", "sizes", "types"])
        return table if table.types.any() else table.drop(columns="types")

    @property
    def waits(self) -> pd.DataFrame:
        """The call that each rank is stuck in and whom it needs, those nearest the root first."""
        job, suspects = self.job, set(self.suspect_ranks)
        waits = sorted(
            self.stuck,
            key=lambda w: (
                suspects.isdisjoint(w.waiting),
                suspects.isdisjoint(w.needs),
                -len(w.waiting),
            ),
        )
        rows = [(who(job, w.waiting), call_text(job, w.entry), self._awaited(w)) for w in waits]
        return pd.DataFrame(rows, columns=["who", "stuck in", "waiting for"])

    def _awaited(self, wait: Wait) -> str:
        if wait.blockers:
            return who(self.job, wait.blockers)
        for cause in self.causes:
            if "mismatch" in cause.fault and cause.call == wait.call:
                if cause.suspects and self.job.has_ranks:
                    return f"a matching call of {who(self.job, cause.suspects)}"
                return "calls that match"
        return "unknown" if self.job.log else "the call to finish: no member is absent"

    @property
    def victims(self) -> list[int]:
        """Ranks whose waits lead to a suspect."""
        reached, waits = set(self.suspect_ranks), self.stuck
        while near := [w for w in waits if not reached.isdisjoint([*w.needs, *w.waiting])]:
            reached.update(rank for wait in near for rank in wait.waiting)
            waits = [wait for wait in waits if not reached.issuperset(wait.waiting)]
        return sorted(reached - set(self.suspect_ranks))

    def details(self) -> dict[str, Any]:
        first = self.causes[0] if self.causes else None
        return {
            "fault": self.fault,
            "suspect_ranks": self.suspect_ranks,
            "ambiguous": bool(first and first.is_ambiguous and not self.errors),
            "errors": self.errors,
            "chores": self.chores,
            "timeout_seconds": self.run.context.get("timeout_seconds"),
            "world_size": self.job.world_size if self.job.has_ranks else None,
            "ranks_without_dump": self.job.without_dump,
            "waiting_ranks": self.victims,
            "group": first.call.group if first and not self.job.is_pasted else None,
            "sides": [self._side(side) for side in first.sides] if first else [],
        }

    def _side(self, side: Side) -> dict[str, Any]:
        entry = side.entry
        return {
            "count": len(side.ranks),
            "ranks": side.ranks if self.job.has_ranks else None,
            "standing": side.standing,
            "op": entry and entry.op,
            "sizes": entry and _parsed(entry.sizes),
            "dtypes": entry.dtypes.split(", ") if entry and entry.dtypes else None,
            "seq": entry and entry.seq,
            "stack": entry.stack.splitlines() if entry else [],
        }


def _parsed(sizes: str) -> Any:
    try:
        return json.loads(sizes)
    except ValueError:
        return None


def who(job: Job, ranks: list[int], limit: int = 8) -> str:
    noun = "rank" if len(ranks) == 1 else "ranks"
    if job.has_ranks:
        return f"{noun} {ranges(ranks, limit)}"
    if job.log and (places := job.entries.group_rank[ranks]).notna().all() and places.is_unique:
        return f"group {noun} {ranges(places, limit)}"
    return count(len(ranks), "rank" if job.log else "row")


def op_name(entry: Any) -> str:
    return shorten(entry.op.split(":", 1)[-1]) or "call"


def call_text(job: Job, entry: Any, op: str | None = None) -> str:
    if entry.is_p2p and (entry.batch >= 0 or op_name(entry) == "coalesced"):
        op = op or "a batch"
    number = "" if entry.is_p2p else f" #{entry.seq}"
    return f"{op or op_name(entry)}{number}" + (
        "" if job.is_pasted else f" of {job.group_name(entry.group)}"
    )
