"""Two runs of requests in the same terms. Each was loaded alone, and may have guessed otherwise."""

from dataclasses import replace

from analysis_utils.files.tables import SECONDS_PER
from analysis_utils.latency import units
from analysis_utils.latency.outcomes import checksum
from analysis_utils.latency.records import PHASE
from analysis_utils.runs import Run


def in_one_unit(baseline: Run, run: Run) -> tuple[Run, Run, str | None]:
    """Both with one guess for times that state no unit; and that unit, if it remains in doubt."""
    guesses = [side.context.get("guess", {}) for side in (baseline, run)]
    unit, is_doubtful = units.agree(
        [
            units.Typical(side.table.seconds[~side.table.failed].median(), guess.get("unit"))
            for side, guess in zip((baseline, run), guesses, strict=True)
        ]
    )
    if unit is None:
        return baseline, run, None
    # A sum of columns of which only some were guessed cannot be scaled as a whole.
    is_doubtful |= any(
        own["unit"] != unit and "seconds" not in own["scales"] for own in guesses if own
    )
    return _in_unit(baseline, unit), _in_unit(run, unit), unit if is_doubtful else None


def _in_unit(run: Run, unit: str) -> Run:
    guess = run.context.get("guess")
    if not guess or guess["unit"] == unit or "seconds" not in guess["scales"]:
        return run
    factor = SECONDS_PER[unit] / SECONDS_PER[guess["unit"]]
    scaled = {name: run.table[name] * factor for name in guess["scales"] if name in run.table}
    phases = [name for name in run.table if name.startswith(PHASE)]  # which are not compared
    note = f"Beside the other run, took the times for {unit} instead."
    premises = [text for text in run.context.get("premises", []) if text != units.TAKEN_FOR_SECONDS]
    return replace(
        run,
        table=run.table.assign(**scaled).drop(columns=phases),
        notes=[*(own for own in run.notes if own != units.TAKEN_FOR_SECONDS), note],
        context=run.context | {"guess": guess | {"unit": unit}, "premises": premises},
    )


def grouped_alike(baseline: Run, run: Run) -> tuple[Run, Run]:
    """A column names groups only where it varies. A run in which it does not is one such group."""
    if set(baseline.table.group) & set(run.table.group):
        return baseline, run
    return _named_as(baseline, run), _named_as(run, baseline)


def _named_as(run: Run, other: Run) -> Run:
    column = other.context.get("grouped_by")
    if not column or run.table.group.nunique() > 1 or other.table.group.nunique() == 1:
        return run
    own = (run.context.get("usual", {}) | run.context.get("targets", {})).get(column)
    name = next((name for name in other.table.group.unique() if checksum(name) == own), "(none)")
    return replace(run, table=run.table.assign(group=name))
