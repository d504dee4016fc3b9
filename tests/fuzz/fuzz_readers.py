"""Coverage-guided fuzzing of every reader. Not part of `make test`: run `make fuzz`.

Any exception but InputError is a finding. Its input is kept, and belongs in test_hard_input.py.
"""

import hashlib
import json
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ["ANALYSIS_UTILS_PROCESSED"] = os.devnull

with atheris.instrument_imports(include=["analysis_utils"]):
    import analysis_utils as au
    from analysis_utils import kinds

    list(map(kinds.reader, kinds.KINDS))

from samples import every_format

WORK = Path(os.environ.get("FUZZ_FOLDER") or tempfile.mkdtemp(prefix="fuzz-"))
ANALYSE_EVERY = 8  # an analysis takes ten times as long as a read


def try_input(data):
    path = WORK / f"input-{os.getpid()}_0"
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="error"):
            run = au.load(path)
            if hashlib.sha256(data).digest()[0] % ANALYSE_EVERY == 0:
                json.dumps(au.analyse(run).summary, allow_nan=False)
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
    atheris.Setup([sys.argv[0], str(corpus), *settings, *sys.argv[1:]], try_input)
    atheris.Fuzz()
