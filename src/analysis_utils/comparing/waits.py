"""The comparison of two rings' wait times, which hold no time of a step."""

from dataclasses import replace

from analysis_utils.all_clear import Unjudged
from analysis_utils.comparing.findings import Comparison
from analysis_utils.runs import Finding
from analysis_utils.wording import duration, sentences

_MUCH_MORE = 1.5


class WaitComparison(Comparison):
    def _gain(self) -> list[Finding]:
        caveat = "That is the waits alone, which also shrink if the computation gets slower."
        return [replace(gain, detail=sentences(gain.detail, caveat)) for gain in super()._gain()]

    def _unjudged(self) -> list[Unjudged]:
        """A few long waits can hold most of the time, and leave the median wait as it was."""
        before, after = self.rows.seconds_before.sum(), self.rows.seconds.sum()
        if self.has_fault or after < _MUCH_MORE * before:
            return super()._unjudged()
        why = f"All waits together went from {duration(before)} to {duration(after)}."
        how = "Profile another iteration, to see whether they return."
        return [Unjudged("the few waits that grew", why, how), *super()._unjudged()]
