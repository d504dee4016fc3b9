"""The explorer's views: controls that redraw an answer and a figure, for each kind of run."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd

from analysis_utils import markup
from analysis_utils.advice import advise
from analysis_utils.advice.figures import time_by_gemm
from analysis_utils.advice.run_prices import RunPrices
from analysis_utils.advice.shape import advise_shape
from analysis_utils.errors import InputError
from analysis_utils.gemm import figures
from analysis_utils.gemm.model.profiles import profiles
from analysis_utils.gemm.plots import cause_of, size_label
from analysis_utils.gemm.report import changes, findings, gaps
from analysis_utils.gemm.results import GemmResults
from analysis_utils.gemm.shapes import SETUP, SIZES, shape_text
from analysis_utils.latency import plots as latency_plots
from analysis_utils.options import READING
from analysis_utils.report import style
from analysis_utils.report.blocks import Findings, Paragraph
from analysis_utils.report.style import ReportFigure
from analysis_utils.report.tables import Table, table
from analysis_utils.ring import plots as ring_plots
from analysis_utils.ring import tables as ring_tables
from analysis_utils.runs import Finding
from analysis_utils.trace import tables as trace_tables
from analysis_utils.trace.analysis import TraceAnalysis
from analysis_utils.wording import count, duration, number, percent, sentences

WIDE_LABEL = {"style": {"description_width": "initial"}}
_FIGURE_PIXELS = 820
_MOST_CHOICES = 300
_USUAL_GPU = "h100"
# GPT-2, as a place to start.
_SIZES = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_SIZES |= {"vocab_size": 50257, "num_hidden_layers": 12}
_WORKLOAD = ["sequence_length", "micro_batch", "tensor_parallel"]
READING_OPTIONS = [option.name for option in READING]
_CONTROLS = [*READING_OPTIONS, *_WORKLOAD, "gpu", "training", "recompute", "decode", "attention"]
_A_FLAG = re.compile(rf"--({'|'.join(_CONTROLS).replace('_', '-')})\b")
_A_VALUE = re.compile(rf"--({'|'.join([*READING_OPTIONS, 'gpu'])}) (?:'([^']*)'|(?!and\b)(?=\w))")

Choices = dict[str, Any]
"""By control, what the user chose. All views share it, so it outlasts a change of run."""


@dataclass
class Drawn:
    answer: str
    """HTML. It stands above the figure, so that it needs no scrolling."""
    figure: ReportFigure | None = None
    below: str = ""


def with_controls(text: str) -> str:
    """A message about the command's flags, as one about the controls here."""
    text = _A_VALUE.sub(lambda flag: f"{flag[1]} = {flag[2] or ''}", text)
    return _A_FLAG.sub(lambda flag: flag[1].replace("-", "_"), text)


def alert(text: str) -> str:
    return markup.inert(f'<p role="alert">{escape(with_controls(text))}</p>')


class View:
    """Calls `draw` with the controls' values whenever one changes."""

    def __init__(self, draw: Callable[..., Drawn], **controls: Any) -> None:
        self.controls, self._draw, self._is_held = controls, draw, False
        self.text, self.below = widgets.HTML(), widgets.HTML()
        self.image = widgets.Image(format="png", layout={"max_width": f"{_FIGURE_PIXELS}px"})
        row = widgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"})
        self.widget = widgets.VBox([row, self.text, self.image, self.below])
        for name, control in controls.items():
            control.observe(lambda _, name=name: self._changed(name), "value")
        self._changed("")

    def follow(self, name: str) -> None:
        """For a view whose other controls depend on the one that the user changed, if any."""

    @contextmanager
    def _held(self) -> Iterator[None]:
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    def _changed(self, name: str) -> None:
        if self._is_held:
            return
        with self._held():
            self.follow(name)
            try:
                drawn = self._draw(**{key: control.value for key, control in self.controls.items()})
            except InputError as error:
                drawn = Drawn(alert(str(error)))
        self.text.value, self.below.value = map(with_controls, (drawn.answer, drawn.below))
        self.image.value = drawn.figure.png() if drawn.figure else b""
        self.image.layout.display = None if drawn.figure else "none"


class CurveView(View):
    def __init__(self, analysis: GemmResults) -> None:
        self._analysis, self._shapes = analysis, analysis.by_shape.assign(named=cause_of)
        worst = self._shapes.drop_duplicates("series")  # and the worst of all comes first
        wide = {"layout": {"width": "390px"}} | WIDE_LABEL
        super().__init__(
            self._drawn,
            op=widgets.Dropdown(
                options=[(_operation_label(row), row.series) for row in worst.itertuples()],
                description="Operation",
                **wide,
            ),
            dip=widgets.Dropdown(description="Dip", **wide),
            size=widgets.IntText(description="Size", layout={"width": "150px"}, **WIDE_LABEL),
            sweep=widgets.Dropdown(description="Sweep", **wide),
            span=widgets.IntRangeSlider(
                value=(0, 100), description="Zoom (%)", continuous_update=False, **WIDE_LABEL
            ),
            model=widgets.Checkbox(
                True, description="Model", indent=False, layout={"width": "80px"}
            ),
            causes=widgets.Checkbox(
                True, description="Causes", indent=False, layout={"width": "80px"}
            ),
        )

    def follow(self, name: str) -> None:
        """The dip, the sweep and the size always name one shape."""
        op, dip, sweep, size = (self.controls[key] for key in ("op", "dip", "sweep", "size"))
        shapes = self._shapes[self._shapes.series == op.value]
        if name in ("", "op"):
            dips = shapes.dropna(subset="cause").head(_MOST_CHOICES)
            dip.options = [(_dip_label(row), row.Index) for row in dips.itertuples()]
            sweeps = shapes[shapes.sweep.isin(shapes.sweep.unique()[:_MOST_CHOICES])].groupby(
                "sweep"
            )
            sweep.options = [(_sweep_label(rows), int(key)) for key, rows in sweeps]
            self._pick(shapes)
        elif name == "dip" and dip.value is not None:
            self._pick(shapes.loc[[dip.value]])
        elif name == "sweep":
            self._pick(shapes[shapes.sweep == sweep.value])
        elif name == "size":
            here = shapes[shapes.sweep == sweep.value]
            # A size beyond this sweep may have been measured on another.
            is_beyond = not here["size"].min() <= size.value <= here["size"].max()
            among = shapes[shapes.along == here.along.iloc[0]] if is_beyond else here
            self._pick(among[among["size"] == size.value])

    def _pick(self, shapes: pd.DataFrame) -> None:
        """The first of these, which is their worst dip."""
        dip, sweep, size = (self.controls[key] for key in ("dip", "sweep", "size"))
        self._picked = shapes.head(1)
        row: Any = next(shapes.itertuples(), None)
        dip.value = row.Index if row and row.Index in dict(dip.options).values() else None
        if row:
            if row.sweep not in (value for _, value in sweep.options):
                label = _sweep_label(self._shapes[self._shapes.sweep == row.sweep])
                sweep.options = [*sweep.options, (label, row.sweep)]
            sweep.value, size.disabled = row.sweep, not row.along
            size.value, size.description = (int(row.size), row.along) if row.along else (0, "Size")

    def _drawn(
        self,
        op: str,
        sweep: int,
        size: int,
        span: tuple[int, int],
        model: bool,
        causes: bool,
        **_: Any,
    ) -> Drawn:
        rows = self._analysis.modelled_rows.loc[lambda modelled: modelled.sweep == sweep]
        if len(self._picked):
            answer, point = self._measured(next(self._picked.itertuples())), self._picked
        else:
            answer, point = self._predicted(rows, size)
        low, high = rows["size"].quantile([span[0] / 100, span[1] / 100], "nearest")
        shown = rows[rows["size"].between(low, high)]
        shown = shown if model else shown.drop(columns=["modelled", "attainable"])
        figure = (
            figures.by_cause(op, [shown]) if causes else figures.by_alignment_with_model(op, shown)
        )
        return Drawn(
            Findings([answer]).html(), _marked(figure, point[point["size"].between(low, high)])
        )

    def _measured(self, row: Any) -> Finding:
        speed = f"It ran at {number(row.tflops)} of an attainable {number(row.attainable)} TFLOP/s"
        if blind_spot := self._analysis.blind_spots[row.shape]:
            title = f"{shape_text(row)} was not judged: {gaps.LABELS[blind_spot]}"
            return Finding("cannot_tell", title, f"It ran at {number(row.tflops)} TFLOP/s.")
        if not isinstance(row.cause, str):
            detail = sentences(f"{speed}.", findings.waits_for(row.bound))
            return Finding("no_dip", f"{shape_text(row)} is no dip", detail)
        speed += f", in the worst of {row.repeats} timings." if row.repeats > 1 else "."
        cause = changes.causes_in_words(self._analysis, self._picked).iloc[0]
        title = f"{shape_text(row)} loses {percent(row.loss)} ({cause})"
        instead = "No larger size is clearly faster."
        if row.speedup > 1:
            title += f". Pad {changes.padding(row)}, which is {row.speedup:.2f} times as fast"
            instead = changes.what_remains(self._analysis, self._picked).iloc[0]
        elif row.smaller_speedup > 1:
            instead += f" {changes.going_down(row)}"
        why = findings.ALL[row.cause].reason(self._analysis.model.internals, row)
        return Finding("dip", title, sentences(instead, why, speed))

    def _predicted(self, rows: pd.DataFrame, size: int) -> tuple[Finding, pd.DataFrame]:
        if size < 1:
            return Finding("bad_size", "A size is 1 or more"), rows[:0]
        nearest = rows.iloc[[np.abs(rows["size"] - size).argmin()]]
        # Whatever else moves along this sweep does so in proportion.
        moving = [name for name in SIZES if name == rows.along.iloc[0] or rows[name].nunique() > 1]
        scaled = nearest[moving].mul(size / nearest["size"], axis=0).round().clip(1, 10**9 - 1)
        setup = nearest[["op", "contiguous", *SETUP]]
        shape = nearest[SIZES].assign(**scaled.astype(int)).join(setup)
        found = next(self._analysis.model.predict(shape).itertuples())
        title = f"{shape_text(next(shape.itertuples()))} was not measured"
        detail = (
            f"The model predicts {number(found.tflops)} TFLOP/s (90% interval {number(found.low)} "
            f"to {number(found.high)})."
        )
        if found.outside:
            advice = "It lies far from what was, so that is only a guess."
        else:
            model = self._analysis.model
            prices = RunPrices(model.internals, model.conditions, setup.iloc[0].to_dict())
            advice = advise_shape(prices, shape[SIZES].iloc[0].tolist()).findings[0]
        return Finding("predicted", title, sentences(detail, advice)), pd.DataFrame(
            {"size": [size], "tflops": found.tflops}
        )


def _operation_label(worst: Any) -> str:
    loss = f"up to {percent(worst.loss)} lost" if isinstance(worst.cause, str) else "no dip found"
    return f"{worst.series} ({loss})"


def _dip_label(row: Any) -> str:
    return f"{percent(row.loss)} {row.named}: {shape_text(row)}"


def _sweep_label(shapes: pd.DataFrame) -> str:
    return f"{size_label(shapes)}, {count(len(shapes), 'shape')}"


def _marked(figure: ReportFigure, point: pd.DataFrame) -> ReportFigure:
    ring: dict[str, Any] = {"markersize": 14, "fillstyle": "none", "color": style.INK}
    figure.axes[0].plot(point["size"], point.tflops, "o", clip_on=False, **ring)
    return figure


def _html(*parts: Any) -> str:
    return "".join(part.html() for part in parts if part is not None)


class AdviceView(View):
    """Only what the user chose is passed on, so `advise` is the one source of defaults."""

    def __init__(
        self,
        analysis: GemmResults | None = None,
        config: Path | None = None,
        choices: Choices | None = None,
    ) -> None:
        self._analysis, self._config = analysis, config
        self._choices = {} if choices is None else choices
        gpus = [("this run's timings", "")] if analysis else []
        gpus += [(name, name) for name in profiles().name]
        kernels = [("the usual", ""), ("fused", "fused"), ("eager", "eager")]
        controls = {
            "gpu": widgets.Dropdown(
                options=gpus, value="" if analysis else _USUAL_GPU, description="GPU"
            ),
            "attention": widgets.Dropdown(options=kernels, description="attention"),
        }
        for name in ("training", "recompute"):
            narrow = {"width": "110px"}
            controls[name] = widgets.Checkbox(description=name.title(), indent=False, layout=narrow)
        numbers = ({} if config else _SIZES) | dict.fromkeys([*_WORKLOAD, "decode"], 0)
        for name, size in numbers.items():
            controls[name] = widgets.IntText(
                size, description=name, layout={"width": "230px"}, **WIDE_LABEL
            )
        controls["decode"].description = "decode (cache length)"
        for name, value in self._choices.items():
            if value and name in controls:
                controls[name].value = value
        super().__init__(self._drawn, **controls)

    def follow(self, name: str) -> None:
        if name:
            self._choices[name] = self.controls[name].value
        self.controls["sequence_length"].disabled = bool(self.controls["decode"].value)

    def _drawn(self, gpu: str, **shown: Any) -> Drawn:
        question = {name: self._choices[name] for name in shown if self._choices.get(name)}
        question |= {name: shown[name] for name in _SIZES if name in shown}
        if "decode" in question:
            question.pop("sequence_length", None)
        if gpu or not self._analysis:
            advice = advise(gpu=gpu, config=self._config, **question)
        else:
            model = self._analysis.model
            commonest = model.internals.shapes.value_counts(SETUP).idxmax()
            setup = dict(zip(SETUP, commonest, strict=True))
            advice = advise(model, config=self._config, **setup, **question)
        for name in _WORKLOAD:
            self.controls[name].value = self._choices.get(name) or advice.facts.get(name, 1)
        first, *others = advice.conclusions
        answer = Paragraph(f"{advice.subject}:").html() + Findings([first]).html()
        return Drawn(answer, time_by_gemm(advice), _html(Findings(others), *advice.titled_tables()))


def trace(analysis: TraceAnalysis, choices: Choices) -> View:
    def draw(gpu: str, every: bool) -> Drawn:
        job = TraceAnalysis(analysis.run, {"gpu": gpu}) if gpu else analysis
        listed = trace_tables.all_shapes(job) if every else trace_tables.slow_shapes(job)
        if listed is not None:
            listed.most_rows = Table.most_rows
        verdict, others = Findings(job.conclusions[:1]), Findings(job.conclusions[1:])
        return Drawn(verdict.html(), job.headline(), _html(others, listed))

    device = analysis.gpu or "none named"
    gpus = [(f"the trace's: {device}", ""), *((name, name) for name in profiles().name)]
    start = "" if analysis.is_measured else choices.get("gpu") or _USUAL_GPU
    gpu = widgets.Dropdown(options=gpus, value=start, description="GPU")
    gpu.observe(lambda change: choices.update(gpu=change.new), "value")
    return View(draw, gpu=gpu, every=widgets.Checkbox(False, description="List every shape"))


def collectives(analysis: Any) -> View:
    job = analysis.job

    def draw(rank: int) -> Drawn:
        calls = job.entries[job.entries["rank"] == rank].tail(10)
        listed = table(calls[["group", "seq", "op", "sizes", "pending"]])
        return Drawn("", analysis.headline(), _html(listed))

    start, label = [*analysis.suspect_ranks, 0][0], "Rank" if job.has_ranks else "Row"
    return View(draw, rank=widgets.BoundedIntText(start, max=job.world_size - 1, description=label))


def ring(analysis: Any) -> View:
    if analysis.ranks:
        return View(lambda: Drawn("", analysis.headline(), _html(ring_tables.factors(analysis))))
    every, spikes = analysis.run.table, analysis.spikes
    ranks = sorted(every["rank"].unique().tolist())
    origins = [origin.receiver for origin in analysis.origins if origin.receiver in ranks]

    def draw(rank: int) -> Drawn:
        waits, sharp = every[every["rank"] == rank], spikes[spikes["rank"] == rank]
        text = (
            f"Rank {rank} waits {duration(waits.seconds.sum())} in all, with "
            f"{count(len(sharp), 'spike')}."
        )
        figure = style.figure(
            "steps",
            f"Rank {rank}",
            lambda canvas: ring_plots.by_step(waits, sharp, canvas.subplots()),
        )
        return Drawn(Paragraph(text).html(), figure)

    return View(
        draw,
        rank=widgets.Dropdown(options=ranks, value=[*origins, *ranks][0], description="Rank"),
    )


def latency(analysis: Any) -> View:
    def draw(column: str) -> Drawn:
        timed = analysis.timed.assign(seconds=analysis.timed[column].fillna(0))
        medians = timed.groupby("group", observed=True).seconds.median().map(duration)
        title = "The whole request" if column == "seconds" else column
        figure = style.figure(
            "drift", title, lambda canvas: latency_plots.over_time(timed, canvas.subplots())
        )
        return Drawn("", figure, _html(table(medians.reset_index(name="median"))))

    options = [("whole request", "seconds"), *((name, f"phase {name}") for name in analysis.phases)]
    return View(draw, column=widgets.Dropdown(options=options, description="Phase"))
