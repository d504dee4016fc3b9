"""The simulator that the ranking of fixes is measured on."""

import pytest
from simulate_step import PLANTS, simulated

VARIANTS = [(cause, variant) for cause, variants in PLANTS.items() for variant in variants]


@pytest.mark.parametrize(("cause", "variant"), VARIANTS)
def test_a_planted_cause_costs_its_share_and_no_kernel_precedes_its_launch(cause, variant):
    made = simulated(cause, 0, variant)
    assert 0.15 <= made.share <= (0.95 if variant == "whole_model" else 0.70)
    for trace in (made.trace, made.mended):
        events = trace["traceEvents"]
        calls = {e["args"]["correlation"]: e["ts"] for e in events if e["cat"] == "cuda_runtime"}
        assert all(e["ts"] > calls[e["args"]["correlation"]] for e in events if e["pid"] == 0)


def test_a_clean_job_keeps_the_gpu_busy_and_a_seed_repeats():
    made = simulated(None, 1, distributed=False)
    busy_us = sum(event["dur"] for event in made.trace["traceEvents"] if event["cat"] == "kernel")
    assert made.saving == 0 and busy_us / 1e6 > 0.97 * made.seconds
    assert made.text() == simulated(None, 1, distributed=False).text()
