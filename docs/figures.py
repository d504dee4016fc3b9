"""Draw the manual's figures from the bundled runs: `python docs/figures.py`."""

from pathlib import Path

import analysis_utils as au
from analysis_utils.gemm import plots
from analysis_utils.report import style

RUNS = ["cutlass-sweep", "h200-vocabulary"]


def draw(canvas):
    for ax, run in zip(canvas.subplots(1, 2), RUNS, strict=True):
        plots.throughput(au.analyse(au.load(run)), ax, legend=False).set_title(run)
    handles = plots.legend_handles(plots.ALIGNMENT_LOOKS, plots.ALIGNMENT_LOOKS)
    canvas.legend(handles=handles, title="alignment", loc="outside right center")


def draw_causes(canvas):
    analysis = au.analyse(au.load("cutlass-sweep"))
    left, right = canvas.subplots(1, 2)
    plots.throughput(analysis, left).set_title("Misaligned k splits the curve")
    plots.causes(analysis, right, op="attention_key_query_prob")
    right.set_title("Tiles of 128 in n make a sawtooth")


if __name__ == "__main__":
    png = style.figure(
        "", "The largest power of two that divides a size sets its speed", draw, 3.2
    ).png()
    Path(__file__).with_name("headline.png").write_bytes(png)
    png = style.figure("", "Two causes in cutlass-sweep", draw_causes, 3.2).png()
    Path(__file__).with_name("causes.png").write_bytes(png)
