"""Progress bars reach a terminal's standard error, and nothing else."""

import io
import json
import sys

import numpy as np
import pytest
import simulate_gemm as simulate

from analysis_utils.cli import main


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_folder_of_sweeps_shows_its_progress(tmp_path, monkeypatch, capsys, is_terminal):
    rng = np.random.default_rng(0)
    for op, k in (("up", 1024), ("down", 4096), ("out", 2048)):
        shapes = simulate.shapes(n=np.arange(1024, 2048, 64), k=k, op=op)
        simulate.sweep(simulate.Gpu(), shapes, rng).to_csv(tmp_path / f"{op}.csv", index=False)
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    main(["summary", str(tmp_path), "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["rows"] == 48
    if is_terminal:
        assert stderr.getvalue().count("0/3") >= 2  # the files, and then the series
    else:
        assert not stderr.getvalue()
