"""The verdicts on one simulated job, in each form in which people bring it."""

import tempfile
from pathlib import Path

import simulate_pipeline as pipeline
from simulate_job import save

import analysis_utils as au

FORMS = ["full dumps", "wrapped dumps", "pending-only dumps", "log"]


def verdicts(job, left_as="written"):
    """By form: the fault and the suspects. A healthy job's log tells of no hang."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = [{}, {"buffer": 40}, {"only_pending": True}]
        runs = [save(pipeline.dumps(job, **own), folder / str(i)) for i, own in enumerate(options)]
        if job.fault:
            (folder / "log").write_text(pipeline.log(job, left_as=left_as))
            runs.append(folder / "log")
        found = [au.analyse(au.load(run)).summary for run in runs]
    return {
        form: (own["fault"], own["suspect_ranks"]) for form, own in zip(FORMS, found, strict=False)
    }
