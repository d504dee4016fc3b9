"""The findings that quote a line of the log: an error, a stated hang, or a warning of NCCL."""

from typing import Any

from analysis_utils.collectives.results import HangResults
from analysis_utils.runs import Finding
from analysis_utils.wording import capital, numbered, sentences


def quotation(logged: dict[str, Any]) -> str:
    return f"On line {logged['line']:,} of {logged['file']}: “{logged['text']}”"


def around(results: HangResults, verdicts: list[Finding]) -> list[Finding]:
    """The verdicts on the calls, behind the lines that say more and before those that say less."""
    errors = [_error(results)] if results.errors else []
    leading, following = ([], errors) if results.is_error_a_guess else (errors, [])
    for kind, lines in results.stated.items():
        finding = _stated(results, kind, lines)
        if kind in ("barrier", "store"):
            leads = results.absent_from(kind) == results.suspect_ranks != []
        else:
            leads = kind == "nccl_warning" and results.is_networks and not lines[0]["is_late"]
        (leading if leads else following).append(finding)
    return [*leading, *verdicts, *following]


def survived(results: HangResults) -> list[Finding]:
    """Output can be out of order, so the reader is told what was passed over."""
    ranks = [None, *results.suspect_ranks]
    errors = [e for e in results.survived if e["rank"] in ranks or not results.has_fault]
    if not errors or results.is_explained:
        return []
    detail = f"{quotation(errors[-1])} The log shows more work after it."
    numbers = {"file": errors[-1]["file"], "line": errors[-1]["line"]}
    return [Finding("survived_error", "The job went on after an earlier error", detail, numbers)]


def _writers(lines: list[dict[str, Any]]) -> list[int]:
    return sorted({line["rank"] for line in lines} - {None})


def _named(ranks: list[int]) -> str:
    return numbered("rank", ranks) if ranks else "a rank"


def _error(results: HangResults) -> Finding:
    ranks, first = _writers(results.errors), results.errors[0]
    where = capital(_named(ranks))
    title = f"{where} failed before the hang, which is the likely root"
    if not results.has_hung:
        title = f"{where} failed with a fatal error, and the log shows no timeout"
    elif not ranks and not first["is_fatal"]:
        title = "An exception came before the hang, and may be its root"
    numbers = {"suspect_ranks": ranks, "file": first["file"], "line": first["line"]}
    return Finding("error", title, quotation(first), numbers)


def _stated(results: HangResults, kind: str, lines: list[dict[str, Any]]) -> Finding:
    ranks, first = _writers(lines), lines[0]
    if kind == "barrier":
        title, meaning = _barrier(results)
    elif kind == "store":
        title, meaning = _store(results, ranks)
    elif kind == "gloo_timeout":
        title = f"{capital(_named(ranks))} timed out in a call of gloo"
        meaning = "Gloo names neither the call nor the rank that it waited for."
        if silent := results.silent_in_gloo:
            title += f", and {_named(silent)} logged no timeout"
            meaning += " That rank may never have made the call, if no output is missing."
    elif kind == "watchdog_stuck":
        title = f"The NCCL watchdog of {_named(ranks)} got stuck"
        meaning = (
            "A call to CUDA or NCCL never returned there, or a thread kept Python's lock. The "
            "cause may lie in that process, or in one that it waits for."
        )
    elif first["is_late"]:
        title = "NCCL printed a warning after the first timeout"
        meaning = "It may tell the cause, or only follow from the end of another rank."
    else:
        title = "NCCL printed a warning before the hang"
        meaning = "A rank that dies causes such warnings on its peers, too."
        if results.is_networks:
            title = "NCCL reported a network error before the hang, which is the likely root"
            meaning = ""
    numbers = {"ranks": ranks, "suspect_ranks": results.suspect_ranks}
    numbers |= {"file": first["file"], "line": first["line"]}
    return Finding(kind, title, sentences(quotation(first), meaning), numbers)


def _store(results: HangResults, waiting: list[int]) -> tuple[str, str]:
    gave_up = f"{_named(waiting)} gave up waiting at PyTorch's store"
    if results.absent_from("store"):
        return (
            f"Rank 0 never arrived, and {gave_up}",
            "Before a group's first call, its ranks wait there for NCCL's id from its first rank, "
            "taken here for rank 0. That rank was still busy, as with preparing data, or had died.",
        )
    return (
        capital(gave_up),
        "Ranks meet there before a group's first call. Either one never arrived, or the store's "
        "host was lost. The log does not tell which.",
    )


def _barrier(results: HangResults) -> tuple[str, str]:
    if absent := results.absent_from("barrier"):
        return (
            f"{capital(_named(absent))} did not reach a monitored barrier",
            "The message counts within the barrier's group, which is taken for the default one.",
        )
    return (
        "A monitored barrier failed",
        "The message counts within the barrier's group, and a rank that it names may only have "
        "been waiting elsewhere.",
    )
