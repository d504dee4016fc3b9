"""Which kind some files hold, and what to say if they hold none."""

import re
from contextlib import suppress
from typing import Any

from analysis_utils import wording
from analysis_utils.errors import Hint, InputError, QuestionError
from analysis_utils.files.sources import Source
from analysis_utils.kinds import KINDS, reader
from analysis_utils.options import OPTIONS

_ONLY_IN_TIDY_TABLES = {
    "a trace": {"in_attention", "result_leading", "neighbours"},
    "a hung job": {"p2p_seq", "pending", "created_ns", "line"},
}
_OF_TIMERS = [r"rank\W{0,3}\d", r"step|iter", r"\dms|\bms\b"]
_TIMERS = (
    "If it logs each rank's timers, put them into a table with the columns rank, step, op and "
    "duration_ms."
)
_LIKE_A_SWEEP = "has a row for each size, like a sweep. If these are requests, add --kind latency."
_NCCL_TESTS = (
    "It is the output of nccl-tests, which is not supported. To see where a job waits, save a "
    "profiler trace from each of its ranks instead."
)


def kind_of(
    sources: list[Source], run: object, wanted: str | None, options: dict[str, Any]
) -> tuple[str, list[Source]]:
    """The kind, and the files that hold it."""
    implied = (OPTIONS[name].kinds[0] for name in options if OPTIONS[name].settles_kind)
    settled = wanted or next(implied, None)
    known = options | {"kind": settled}
    asked = ["gemm"] if "pattern" in options else list(KINDS)  # a pattern may read any text
    if settled == "ring":  # which reads a trace too
        asked.sort(key="ring".__ne__)
    found: dict[str, list[Source]] = {}
    for source in sources:
        if not wanted:
            _refuse_a_bare_table(source)
        if kind := next((kind for kind in asked if reader(kind).recognises(source, known)), None):
            found.setdefault(kind, []).append(source)
    hung = found.get("collectives", [])
    if len(hung) < len(sources) and any(map(reader("collectives").is_a_log, hung)):
        return "collectives", sources
    if hung:
        taken = {source for files in found.values() for source in files}
        others = [source for source in sources if source not in taken]
        hung += [source for source in others if reader("collectives").bears_on(hung, source)]
    if "trace" in found:
        found.pop("gemm", None)  # such as the profiler's own table of that trace
    if found.keys() == {"latency"} and all(
        reader("gemm").may_be_squares(source, known) for source in found["latency"]
    ):
        source = found["latency"][0]
        text, hints = reader("gemm").hints(source, known)
        raise source.error(f"{_LIKE_A_SWEEP} {text}", hints=hints)
    if len(found) == 1:
        return found.popitem()
    if found:
        examples = wording.listing(f"{kind} ({files[0].name})" for kind, files in found.items())
        raise InputError(f"{run}: holds runs of several kinds: {examples}. Name one of them.")
    logs = [source for source in sources if not _is_nccl_tests(source)]
    if settled in (None, "collectives") and any(map(reader("collectives").may_be_a_log, logs)):
        return "collectives", sources
    raise _unrecognised(sources, run, known)


def _refuse_a_bare_table(source: Source) -> None:
    """A trace's own table of matmuls would pass for a sweep, with none of the trace's findings."""
    if source.frame is not None:
        return
    header = set(re.findall(r"\w+", source.top.partition("\n")[0]))
    for what, columns in _ONLY_IN_TIDY_TABLES.items():
        if header >= columns:
            raise source.error(
                f"is the tidy table of {what}. As CSV it lacks what the analysis needs, so save "
                "it as .parquet."
            )


def _unrecognised(sources: list[Source], run: object, options: dict[str, Any]) -> InputError:
    from analysis_utils.files import json_text

    expected = f"Expected {wording.listing((kind.takes for kind in KINDS.values()), 'or')}."
    if len(sources) > 1:
        seen = ((file, *_seen_in(file, options)) for file in sources[:20])
        told = ((f"In {file.name}: {text}", hints) for file, text, hints in seen if text)
        text, hints = next(told, (expected, []))
        cause = f"no measurement in any of its {len(sources)} files. {text}"
        return QuestionError(f"{run}: {cause}", hints)
    (source,) = sources
    if source.frame is not None or source.top.strip():
        json_text.check_nesting(source, source.text)
        text, hints = _seen_in(source, options)
        text = text or f"{_opening(source)} {expected}"
        return source.error(f"no measurement was recognised. {text}", hints=hints)
    if source.utf8 or source.size <= 4:  # at most a byte-order mark
        return source.error("the file is empty.")
    return source.error(
        f"is a binary file of no known format. If it is text, save it as UTF-8. {expected}"
    )


def _seen_in(source: Source, options: dict[str, Any]) -> tuple[str, list[Hint]]:
    """What the readers make of a file that none recognises, and the options that may read it."""
    if _is_nccl_tests(source):
        return _NCCL_TESTS, []
    texts, hints = [], []
    if source.frame is None and all(re.search(word, source.top, re.I) for word in _OF_TIMERS):
        texts.append(_TIMERS)
    with suppress(InputError):  # too broken for a hint, which the general message covers
        if options["kind"] != "gemm" and (summary := reader("latency").as_a_summary(source)):
            if options["kind"] is None and reader("gemm").has_one_size(source, options):
                text, hints = reader("gemm").hints(source, options)
                return wording.sentences(summary, text), hints
            return summary, []  # that needs another run of its tool, and no option helps
        for kind in ("gemm", "latency"):
            if options["kind"] in (None, kind):
                text, own = reader(kind).hints(source, options)
                texts.append(text)
                hints += own
    return wording.sentences(*texts), hints


def _is_nccl_tests(source: Source) -> bool:
    return source.frame is None and "algbw" in source.top and "busbw" in source.top


def _opening(source: Source) -> str:
    if source.frame is not None:
        return f"Its columns are {wording.listing(source.frame.columns, limit=12)}."
    return f"It begins {wording.shorten(source.top.strip().partition(chr(10))[0], 80)!r}."
