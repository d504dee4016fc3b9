"""The one rule by which every kind of analysis earns an all-clear."""

import pytest

from analysis_utils.all_clear import AllClear, Unjudged, in_brief, settled
from analysis_utils.runs import Finding

CLEAR = AllClear("no_straggler", "No slow worker", "1.07 is ruled out.", question="who is slow")
CAUSE = Finding("straggler", "Rank 3 is slow", "It takes twice as long.")
RANK = Unjudged("rank 2", "It has no rows.", "Add its timers.", 1 / 512, is_decisive=True)
LINE = Unjudged("1 line", "It has no time.", share=0.01)


def test_with_no_gap_the_claim_stands():
    assert settled([CLEAR], []) == [CLEAR]


def test_a_small_gap_leaves_the_claim_and_is_named_last():
    claim, rest = settled([CLEAR], [LINE])
    assert claim == CLEAR and rest.key == "unjudged" and "1 line (1.0%)" in rest.title


@pytest.mark.parametrize("gap", [RANK, Unjudged("rank 2", "No rows.", "Add its timers.")])
def test_an_important_gap_takes_the_place_of_the_claim_and_its_evidence(gap):
    (first,) = settled([CLEAR], [gap])
    assert first.key == "cannot_tell" and first.numbers == {"withheld": "no_straggler"}
    assert "rank 2" in first.detail and "Add its timers." in first.detail
    assert "ruled out" not in str(first)
    assert in_brief([gap]) == "rank 2. Add its timers."


def test_a_cause_stays_first_and_names_the_gap():
    first, second = settled([CAUSE, CLEAR], [RANK])
    assert first.key == "straggler" and "Not judged: rank 2" in first.detail
    assert second.key == "cannot_tell"


def test_no_gap_of_many_is_lost():
    gaps = [Unjudged(f"part {i}", "Unread.") for i in range(7)]
    text = " ".join(map(str, settled([CLEAR], gaps)))
    assert all(gap.what in text for gap in gaps)
