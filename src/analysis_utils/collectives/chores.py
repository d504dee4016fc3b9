"""Checkpoints and compilations that were under way when a call timed out.

Either can keep one rank from the others for longer than the timeout, with nothing broken.
"""

import re
from typing import Any

from analysis_utils import wording
from analysis_utils.collectives.log_lines import LOOK_BACK, Line, last_lines
from analysis_utils.collectives.progress import steps_in
from analysis_utils.files.sources import Source

_STARTS = {
    "checkpoint": re.compile(
        r"\b(?:saving|writing|dumping|uploading)\b.{0,60}?"
        r"(?:checkpoint|ckpt|model|state|weights|snapshot|\.pth?\b|safetensors)"
        r"|\bsave (?:\w+ )?(?:checkpoint|ckpt|model) (?:to|at)\b|about to be saved"
        r"|\bcheckpointing (?:to|at|step|model)\b"
    ),
    "compiling": re.compile(
        r"\b(?:re)?compiling\b|\bautotun(?:ing\b|e \w+\()|building extension module"
        r"|torch[/.]_(?:dynamo|inductor)\S* \[\d+/\d+|torchdynamo start tracing"
        r"|\bstart\w* (?:torch\.compile|compilation)|compilation start"
    ),
}
_STEMS = b"sav writing dumping uploading checkpointing compil autotun building dynamo inductor"
"""Each start has one of these, so most logs need no closer look."""
_ENDS = {
    "checkpoint": re.compile(
        r"(?:saved|wrote|(?:finished|done) (?:saving|writing)) (?:\w+ ){0,2}(?:checkpoint|ckpt)\b"
        r"|\b(?:checkpoint|ckpt) (?:\S+ ){0,2}(?:saved|written|complete|done|finished|ready)"
        r"|successfully saved"
    ),
    "compiling": re.compile(
        r"(?:compil|autotun)\w+ (?:\w+ )?(?:finished|done|complete|took|takes)|\bcompiled in\b"
        r"|(?:finished|done) (?:with )?compil|time to load \w+ op|loading extension module"
    ),
}
_ONLY_PLANNED = re.compile(r"\bevery\b|\bwill be\b|\b(?:not|skip\w*) (?:sav|compil)|disabled")


def before_timeout(sources: list[Source], events: list[Line]) -> list[dict[str, Any]]:
    """For each rank, a chore that it began and did not end, with no new step after it."""
    firsts = {line.file: line for line in reversed(events)}
    return [chore for source in sources for chore in _under_way(source, firsts.get(source))]


def _last_lines(source: Source, event: Line | None) -> list[Line]:
    end = event.end if event else len(source.utf8)
    lowered = source.utf8[max(end - LOOK_BACK, 0) : end].lower()
    return last_lines(source, event) if any(stem in lowered for stem in _STEMS.split()) else []


def _under_way(source: Source, event: Line | None) -> list[dict[str, Any]]:
    begun: dict[tuple[str, int | None], Line] = {}
    steps = set[str]()
    for line in _last_lines(source, event):
        text = line.text.lower()
        own_steps = steps_in(text)
        if (chore := _begins(text)) is not None:
            begun[chore, line.rank] = line
        elif own_steps - steps:  # a bar that is redrawn, or another rank's echo, is no new step
            begun.clear()
        else:
            for chore, rank in list(begun) if "ProcessGroupNCCL" not in line.text else []:
                if line.rank in (rank, None) and _ENDS[chore].search(text):
                    del begun[chore, rank]
        steps |= own_steps
    return [
        {"chore": chore, "rank": rank, "file": source.name, "line": line.number}
        | {"text": wording.shorten(re.sub(r"^.*\[rank\d+\]:", "", line.text).strip(), 200)}
        for (chore, rank), line in begun.items()
    ]


def _begins(text: str) -> str | None:
    for chore, start in _STARTS.items():
        if start.search(text) and not _ONLY_PLANNED.search(text):
            has_ended = _ENDS[chore].search(text) and "about to" not in text
            return None if has_ended else chore
    return None
