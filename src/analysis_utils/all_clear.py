"""An all-clear must be earned: what was not judged, and the findings that follow from that.

An analysis lists its `Unjudged` parts. Where it found nothing, it proposes an `AllClear`. Only
`settled` lets such a claim stand, so no kind of analysis can forget its gaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from analysis_utils.runs import Finding
from analysis_utils.wording import count, percent, sentences

IMPORTANT_SHARE = 0.05
_MOST_STATED = 3
CANNOT_TELL = "cannot_tell"
LEAD = "Not judged:"


@dataclass(frozen=True)
class Unjudged:
    """A part of what was given, or of the job behind it, about which the findings say nothing."""

    what: str
    """A noun phrase, such as "rank 2" or "16 calls of custom_gemm"."""
    why: str
    """Whole sentences, such as "It has no rows."."""
    remedy: str = ""
    """Whole sentences on how to supply it."""
    share: float | None = None
    """Of the rows, the time or the ranks. It is 1 if nothing at all could be judged."""
    is_decisive: bool = False
    """It could hold the whole cause however small it is, as one rank of 512 can."""

    @property
    def is_important(self) -> bool:
        return self.is_decisive or self.share is None or self.share >= IMPORTANT_SHARE

    def record(self) -> dict[str, Any]:
        """For a summary."""
        share = {} if self.share is None else {"share": self.share}
        plain = {"what": self.what, "why": self.why, "remedy": self.remedy}
        return plain | share | {"important": self.is_important}


@dataclass(frozen=True)
class AllClear(Finding):
    """The claim that nothing is wrong, such as "No slow worker was found", with its evidence."""

    question: str = field(kw_only=True)
    """What the claim answers. It completes "These data cannot tell": "whether a rank is slow"."""
    in_part: str = field(default="", kw_only=True)
    """What can still be said if the claim is withheld, where that deserves its own words."""


def important(parts: Sequence[Unjudged]) -> list[Unjudged]:
    return [part for part in parts if part.is_important]


def settled(findings: Sequence[Finding], parts: Sequence[Unjudged]) -> list[Finding]:
    """The findings that stand, given what was not judged.

    With an important gap, each all-clear becomes "cannot tell", and the first finding names the
    gap. What that leaves unsaid gets a finding at the end.
    """
    gaps = important(parts)
    first, *others = (_withheld(finding, gaps) for finding in findings)
    stated = gaps[:_MOST_STATED]
    if isinstance(findings[0], AllClear):  # where the claim fell, the gaps are the news
        first = replace(first, detail=sentences(*map(_in_full, stated), first.detail))
    elif len(gaps) == 1:
        first = replace(first, detail=sentences(first.detail, _in_full(gaps[0])))
    elif gaps:  # so many reasons would bury the cause
        first, stated = replace(first, detail=sentences(first.detail, LEAD, _names(gaps))), []
    rest = [*gaps[len(stated) :], *(part for part in parts if not part.is_important)]
    return [first, *others, *([_the_rest(rest)] if rest else [])]


def _names(gaps: Sequence[Unjudged]) -> str:
    names = [gap.what for gap in gaps[:_MOST_STATED]]
    if more := len(gaps[_MOST_STATED:]):
        names.append(count(more, "more part"))
    return "; ".join(names) + "."


def in_brief(gaps: Sequence[Unjudged]) -> str:
    """For the box at the top of a page, after `LEAD`: what, and how to supply it."""
    return sentences(_names(gaps), *remedies(gaps[:_MOST_STATED]))


def remedies(parts: Sequence[Unjudged]) -> list[str]:
    return list(dict.fromkeys(part.remedy for part in parts if part.remedy))


def _withheld(finding: Finding, gaps: Sequence[Unjudged]) -> Finding:
    """Its evidence goes too: "A factor above 1.07 is ruled out" is part of the claim."""
    if not gaps or not isinstance(finding, AllClear):
        return finding
    has_a_rest = all(gap.share != 1 for gap in gaps)
    return Finding(
        CANNOT_TELL,
        f"These data cannot tell {finding.question}",
        finding.in_part
        or ("Nothing stands out in the part that was judged." if has_a_rest else ""),
        {"withheld": finding.key},
    )


def _in_full(part: Unjudged) -> str:
    return sentences(f"{LEAD} {_with_share(part)}.", part.why, part.remedy)


def _with_share(part: Unjudged) -> str:
    is_telling = part.share is not None and part.share < 1 and not part.is_decisive
    return f"{part.what} ({percent(part.share or 0)})" if is_telling else part.what


def _the_rest(parts: Sequence[Unjudged]) -> Finding:
    first, *others = parts
    title = f"These findings leave out {_with_share(first)}"
    details = [first.why, first.remedy, *map(_in_full, others[:_MOST_STATED])]
    if more := len(others[_MOST_STATED:]):
        details.append(f"The summary lists {count(more, 'more such part')} under unjudged.")
    return Finding("unjudged", title, sentences(*details), {"parts": len(parts)})
