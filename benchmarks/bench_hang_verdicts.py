"""The verdicts on 1,000 simulated pipeline jobs. This takes about twenty minutes."""

import sys
from collections import Counter

from measuring import header, row

# isort: split
from judge_pipeline import FORMS, verdicts
from simulate_pipeline import LEFT_AS, simulate

tally = Counter()
for seed in range(int(sys.argv[1]) if sys.argv[1:] else 1000):
    job = simulate(seed)
    for form, (fault, suspects) in verdicts(job, list(LEFT_AS)[seed % len(LEFT_AS)]).items():
        outcomes = {
            "healthy": not job.fault,
            "false": not job.fault and fault is not None,
            "faulty": bool(job.fault),
            "missed": bool(job.fault) and fault is None,
            "innocent": bool(set(suspects) - {job.culprit}),
            "determined": job.is_determined,
            "named": job.is_determined and suspects == [job.culprit],
        }
        tally.update((form, name) for name, holds in outcomes.items() if holds)
        if outcomes["false"] or outcomes["missed"] or outcomes["innocent"]:
            print(f"Seed {seed}, {form}: {job.fault} on {job.culprit} gave {fault}, {suspects}")

SHARES = {
    "healthy, given a fault": ("false", "healthy"),
    "faulty, given none": ("missed", "faulty"),
    "innocent rank named": ("innocent", "faulty"),
    "planted rank named": ("named", "determined"),
}
header("from", *SHARES)
for form in FORMS:
    row(form, *(f"{tally[form, part]} of {tally[form, whole]}" for part, whole in SHARES.values()))
