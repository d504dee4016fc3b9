"""Simulated request times, in seconds."""

import numpy as np
import pandas as pd

_WARM_UP = 500


def independent(rng, count, scatter=0.2):
    return rng.lognormal(0, scatter, count)


def queued(rng, count, load, scatter=None):
    """One server with random arrivals. Its service times are exponential, or else lognormal."""
    total = count + _WARM_UP
    service = rng.lognormal(0, scatter, total) if scatter else rng.exponential(1, total)
    mean = np.exp(scatter**2 / 2) if scatter else 1
    backlog = np.r_[0, np.cumsum(service[:-1] - rng.exponential(mean / load, total - 1))]
    return (backlog - np.minimum.accumulate(backlog) + service)[_WARM_UP:]


def in_turns(rng, count, ratio, level, turn=1, scatter=0.05):
    """Groups a and b take turns of `turn` requests. `level` is a shift in time that both share."""
    is_b = np.arange(2 * count) // turn % 2 == 1
    seconds = level(np.linspace(0, 1, 2 * count)) * independent(rng, 2 * count, scatter)
    return pd.DataFrame(
        {"gpu": np.where(is_b, "b", "a"), "latency_s": seconds * np.where(is_b, ratio, 1)}
    )


def in_trials(rng, trials, count, ratio, own=0.0, scatter=0.05):
    """Each trial shifts both groups by about 30%, and each group alone by `own`."""
    frames = []
    for trial, shared in enumerate(independent(rng, trials, 0.3), start=1):
        for name, factor in (("a", 1), ("b", ratio)):
            seconds = shared * factor * rng.lognormal(0, own) * independent(rng, count, scatter)
            frames.append(pd.DataFrame({"gpu": name, "trial": trial, "latency_s": seconds}))
    return pd.concat(frames, ignore_index=True)


def apart(a, b):
    """All the requests of a, and then those of b."""
    return pd.DataFrame({"gpu": ["a"] * len(a) + ["b"] * len(b), "latency_s": np.r_[a, b]})


def rising(position):
    return 1 + position / 2


def jumping(position):
    return np.where(position < 0.4, 1, 1.5)


def scattered(median):
    """200 times that scatter by 5%. Each median has its own."""
    return median * np.random.default_rng(int(1000 * median)).lognormal(0, 0.05, 200)


def jmeter(ms):
    """JMeter's standard columns, in whole milliseconds."""
    elapsed = scattered(ms).round().astype(int)
    times = {"elapsed": elapsed, "Latency": elapsed - 1, "IdleTime": 0, "Connect": 0}
    about = {"label": "POST /v1", "responseCode": 200, "success": "true", "failureMessage": ""}
    threads = {"threadName": [f"Thread Group 1-{i % 4}" for i in range(200)]}
    return pd.DataFrame(
        {"timeStamp": 1766362285195 + 500 * np.arange(200)} | times | about | threads
    )
