"""What the verdicts on a ring's wait times leave unjudged."""

from analysis_utils.all_clear import Unjudged
from analysis_utils.ring.delays import FEWEST_RANKS
from analysis_utils.ring.results import RingResults
from analysis_utils.wording import listing, numbered, ranges

COST_OF_A_CALL = 5e-5
_NEARLY_ALL = 0.9
_ALL_FILES = "Put the files of all ranks in one folder, and report on that folder."


def unjudged(results: RingResults) -> list[Unjudged]:
    return _ranks(results) + _steps(results) + _floor(results)


def is_on_the_floor(results: RingResults) -> bool:
    seconds = results.run.table.seconds
    typical = seconds.median()
    return bool(typical <= COST_OF_A_CALL and (seconds <= 1.5 * typical).mean() >= _NEARLY_ALL)


def _ranks(results: RingResults) -> list[Unjudged]:
    present, absent = results.run.table["rank"].unique(), results.missing["ranks"]
    if not results.rings:
        why = (
            "A slow rank hardly waits itself, so one rank's waits cannot name a straggler. Its "
            f"delay has to be followed over several steps and {FEWEST_RANKS} ranks in a row."
        )
        return [
            Unjudged("all other ranks" if len(present) == 1 else "the ring", why, _ALL_FILES, 1)
        ]
    found = []
    if absent:
        what = numbered("rank", absent, 8)
        share = len(absent) / (len(absent) + len(present))
        why = "A fault beside a missing rank does not show."
        found.append(Unjudged(what, why, _ALL_FILES, share, is_decisive=True))
    if results.from_beyond:
        why = "The ring makes more steps than it has recorded ranks."
        found.append(Unjudged(f"any rank above {present.max()}", why, _ALL_FILES))
    if small := [phase for phase in results.grids if phase not in results.rings]:
        share = results.run.table.phase.isin(small).mean()
        why = "It has too few ranks or steps to follow a delay."
        found.append(Unjudged(f"the phase {listing(small, limit=3)}", why, share=share))
    return found


def _steps(results: RingResults) -> list[Unjudged]:
    places, lacking = [], 0
    for gap in results.missing["steps"]:
        name = f"{gap['phase']} {gap['buffer']}".strip()
        if gap["steps"]:
            places.append(f"{name} steps {ranges(gap['steps'], 4)}")
        if gap["steps_of_some_ranks"]:
            places.append(f"{name} steps {ranges(gap['steps_of_some_ranks'], 4)} of some ranks")
        lacking += len(gap["steps"]) + len(gap["steps_of_some_ranks"])
    if not places:
        return []
    held = len(results.run.table.drop_duplicates(["phase", "buffer", "step"]))
    partial = sum(len(gap["steps_of_some_ranks"]) for gap in results.missing["steps"])
    share = min(lacking / (held + lacking - partial), 0.99)
    return [Unjudged(listing(places, limit=4), "The profile lacks those waits.", share=share)]


def _floor(results: RingResults) -> list[Unjudged]:
    if results.origins or not is_on_the_floor(results):
        return []
    why = (
        "Waits this short may be only the cost of calling wait(), which does not block under NCCL."
    )
    return [Unjudged("the waits on the GPU", why, "Record a profiler trace on each rank.")]
