"""Coverage-guided fuzzing of every reader. Not part of `make test`: run `make fuzz`.

Any exception but InputError is a finding. Its input is kept, and belongs in test_hard_input.py.
"""

import hashlib
import json
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["analysis_utils"]):
    import analysis_utils as au
    from analysis_utils import kinds

    list(map(kinds.reader, kinds.KINDS))

from samples import every_format, report_parts

WORK = Path(os.environ.get("FUZZ_FOLDER") or tempfile.mkdtemp(prefix="fuzz-"))
ANALYSE_EVERY = 4  # an analysis takes ten times as long as a read
AWKWARD = (
    b"0 -1 nan inf NaN Infinity null true [] {} [1] 1e308 1e-308 1e99999999999 1,5 ms s".split()
)
AWKWARD += [b"", b"9" * 19, b"9" * 400, b"9" * 5000, b'"', b'""', b"\\ud800", b"\n", b"'=", b"..."]
AWKWARD += [text.encode() for text in ("²", "٣", "line", "m", "file", "seconds", "unit", "name")]


def mutate(data, max_size, seed):
    """Random bytes seldom get past a parser, so most mutations swap a whole value or line."""
    rng = random.Random(seed)
    values = list(re.finditer(rb"[\w.+-]+", data))
    if not values or rng.random() < 0.3:
        return atheris.Mutate(data, max_size)
    value, other = rng.choice(values), rng.choice(values)
    new = rng.choice([other[0], *rng.sample(AWKWARD, 3)])
    if rng.random() < 0.3:
        return data.replace(value[0], new)[:max_size]
    if rng.random() < 0.2:
        lines = data.splitlines(keepends=True)
        return b"".join(
            rng.choices(lines, k=rng.randint(1, 40)) if seed % 2 else lines[: seed % 7]
        )[:max_size]
    return (data[: value.start()] + new + data[value.end() :])[:max_size]


def try_input(data):
    path = WORK / f"input-{os.getpid()}_0"
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="error"):
            run = au.load(path)
            if hashlib.sha256(data).digest()[0] % ANALYSE_EVERY == 0:
                analysis = au.analyse(run)
                json.dumps(analysis.summary, allow_nan=False)
                report_parts(analysis)
    except au.InputError:
        pass
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = [frame for frame in frames if "analysis_utils" in frame.filename][-1]
        name = f"finding-{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
        if not (kept := WORK / name).exists() or kept.stat().st_size > len(data):
            kept.write_bytes(data)


if __name__ == "__main__":
    (corpus := WORK / "corpus").mkdir(parents=True, exist_ok=True)
    for name, content in every_format().items():
        (corpus / name).write_bytes(content)
    print(f"Findings go to {WORK}")
    settings = [f"-artifact_prefix={WORK}/", "-timeout=20", "-rss_limit_mb=3000", "-max_len=8000"]
    atheris.Setup(
        [sys.argv[0], str(corpus), *settings, *sys.argv[1:]], try_input, custom_mutator=mutate
    )
    atheris.Fuzz()
