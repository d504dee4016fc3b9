"""The tables of a report on requests. Each takes an analysis, and gives None if it has no row."""

import math

import pandas as pd

from analysis_utils.latency import findings
from analysis_utils.latency.results import LatencyResults
from analysis_utils.latency.statistics import PERCENTILES, fewest_for, is_steady
from analysis_utils.report.tables import Table, table
from analysis_utils.wording import duration, listing, number, percent, percent_interval


def groups(analysis: LatencyResults) -> Table | None:
    """Each group's median, percentiles, cold requests and failures."""
    found = analysis.groups
    columns = {
        "group": found.name,
        "compared": found["count"],
        "median": found.median_seconds.map(_time),
        "95% interval": (found.low.map(_time) + " to " + found.high.map(_time)).where(
            found.low.notna(), "–"
        ),
    }
    if (found.independent < found["count"]).any():
        columns["independent"] = found.independent.map("{:,.0f}".format)
    columns |= {
        f"p{p}": found[f"p{p}"].map(_time) for p in PERCENTILES if found[f"p{p}"].notna().any()
    }
    columns |= {
        "cold": found.cold,
        "cold median": found.cold_median_seconds.map(_time),
        "failed": found.failed,
    }
    if found.cost_per_thousand.notna().any():
        columns["cost per 1,000"] = found.cost_per_thousand.map(number, na_action="ignore").fillna(
            "–"
        )
    absent = [p for p in PERCENTILES if found[f"p{p}"].isna().any()]
    needs = listing(f"{fewest_for(p)} for p{p}" for p in absent)
    lead = f"A percentile is given only with enough independent requests: {needs}."
    return table(columns, lead=lead if absent else "")


def phases(analysis: LatencyResults) -> Table | None:
    """The median of each phase, by group."""
    if not findings.where(analysis):
        return None
    return table(analysis.phases.map(duration).reset_index(names="median of group"))


def pairs(analysis: LatencyResults) -> Table | None:
    """How much longer one group takes than another, for each two."""
    return table(
        {
            "group": pair.slower,
            "against": pair.faster,
            "ratio": f"{pair.ratio:.3f}",
            "interval": f"{pair.low:.3f} to {pair.high:.3f}",
            "verdict": _verdict(pair.differs, pair.alike, "slower", "similar median"),
            "compared": f"within {pair.within}" if isinstance(pair.within, str) else "as wholes",
            "detectable": percent(pair.detectable),
        }
        for pair in analysis.pairs.itertuples()
    )


def tokens(analysis: LatencyResults) -> Table | None:
    """Each group's median lengths, and its times to the first token and for each further one."""
    if analysis.common_lengths.empty:
        return None
    found, lead = analysis.groups.set_index("name"), ""
    listed = found[analysis.common_lengths.index].map("{:,.0f}".format, na_action="ignore")
    listed["first token"] = found.first_token_seconds.map(_time)
    listed["each further token"] = found.seconds_per_token.map(_time)
    if analysis.lengths_differ:
        listed["at equal lengths"] = found.equal_length_seconds.map(_time)
        lead = (
            f"Groups are compared at {findings.common_lengths(analysis)}. A token's cost comes "
            "from the regression of time on tokens, or from the decoding times where those are "
            "surer. Its uncertainty is part of each ratio's interval."
        )
    listed = listed.fillna("–").rename(columns=lambda name: name.replace("_", " "))
    return table(listed.reset_index(names="group"), lead=lead)


def token_slopes(analysis: LatencyResults) -> Table | None:
    """From each group's regression of time on tokens: what one more token costs."""
    return table(
        {
            "group": name,
            "regressed on": term.replace("_", " "),
            "time for each": duration(fit.params[term]),
            "95% from": duration(fit.conf_int().loc[term, 0]),
            "to": duration(fit.conf_int().loc[term, 1]),
        }
        for name, fit in analysis.token_regressions.items()
        for term in fit.params.index.drop("Intercept")
    )


def drift(changes: pd.DataFrame) -> Table | None:
    """From `statistics.drift`: each group's change from the start of the run to its end."""
    return table(
        {
            "group": row.name,
            "change (95% interval)": percent_interval(row.change, row.low, row.high, signed=True),
            "verdict": _verdict(row.drifts, row.is_steady, "it drifts", "the line is flat"),
        }
        for row in changes.assign(is_steady=is_steady(changes)).itertuples()
    )


def _verdict(is_shown: bool, is_ruled_out: bool, shown: str, ruled_out: str) -> str:
    if is_shown:
        return shown
    return ruled_out if is_ruled_out else "cannot tell"


def _time(seconds: float) -> str:
    return "–" if math.isnan(seconds) else duration(seconds)
