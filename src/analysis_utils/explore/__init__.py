"""Explore a run in JupyterLab: pick it, then see its verdict and the views of its kind."""

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython
from IPython.display import HTML, display

from analysis_utils.advice.configs.read import read_config
from analysis_utils.errors import InputError
from analysis_utils.explore import views
from analysis_utils.explore.upload import Upload
from analysis_utils.explore.views import (
    READING_OPTIONS,
    WIDE_LABEL,
    AdviceView,
    CurveView,
    View,
    alert,
    with_controls,
)
from analysis_utils.files.paths import bundled_runs, name_of
from analysis_utils.files.sources import Source
from analysis_utils.kinds import analyse
from analysis_utils.loading import load
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import Findings, Paragraph
from analysis_utils.runs import Finding, Run

_OTHER_VIEWS = {
    "collectives": ("Latest calls", views.collectives),
    "ring": ("Waits", views.ring),
    "latency": ("Along the run", views.latency),
}
_NO_RUN = "no run: a GPU and a model"
_A_CONFIG = re.compile(
    r'\s*\{.*?"(?:model_type|hidden_size|n_embd|text_config|architectures)"', re.DOTALL
)
_LARGEST_CONFIG = 2**20
_MOST_KEPT = 8
_STYLE = """<style>
.analysis-utils .widget-html-content { line-height: 1.4; }
.analysis-utils :is(p, ul) { margin: 4px 0; }
.analysis-utils ul:has(> li:only-child) { list-style: none; padding: 0; }
.analysis-utils table { border-collapse: collapse; }
.analysis-utils :is(th, td) { padding: 3px 18px 3px 0; border-bottom: 1px solid #8884; }
.analysis-utils [role=alert] { padding: 6px; border: 2px solid #d55e00; background: #d55e0022; }
</style>"""


class Explorer:
    """Display this in a notebook. `analysis` is that of the run on show, if there is one."""

    def __init__(self, run: str = "cutlass-sweep") -> None:
        self.analysis: Analysis | None = None
        self._views: dict[str, View] = {}
        self._asked: str | Path = run
        self._uploads = tempfile.TemporaryDirectory()
        self._chosen: views.Choices = {}
        self._analyses: dict[str, Analysis] = {}
        self._choices: dict[str, str | Path] = {name: name for name in [*bundled_runs(), _NO_RUN]}
        self._runs = widgets.Dropdown(description="Run", **WIDE_LABEL)
        self._path = widgets.Text(
            placeholder="or a path to a run or a config.json, then Enter", continuous_update=False
        )
        self._upload = Upload(Path(self._uploads.name), self.open)
        self._options_of: dict[str | Path, dict[str, str]] = {}
        """Options belong to one run, and come back with it."""
        self._on_show: str | None = None
        self._options = {
            name: widgets.Text(description=name, continuous_update=False)
            for name in READING_OPTIONS
        }
        self._show_options = widgets.ToggleButton(description="Options", layout={"width": "80px"})
        self._message, self._verdict, self._tabs = widgets.HTML(), widgets.HTML(), widgets.Tab()
        self._widget = self._laid_out()
        self._is_listening = True
        self._listen()
        # The widgets appear only once this returns.
        progress = get_ipython() and display(HTML(_analysing(run)), display_id=True)
        self.open(run)
        if progress:
            progress.update(HTML(""))

    def _laid_out(self) -> widgets.Widget:
        wrapping = {"flex_flow": "row wrap"}
        choice = [self._runs, self._path, self._show_options, self._upload, widgets.HTML(_STYLE)]
        options = widgets.HBox(list(self._options.values()), layout=wrapping | {"display": "none"})
        self._show_options.observe(
            lambda change: setattr(options.layout, "display", None if change.new else "none"),
            "value",
        )
        rows = [widgets.HBox(choice, layout=wrapping), options, self._message, self._verdict]
        return widgets.VBox([*rows, self._tabs]).add_class("analysis-utils")

    def _listen(self) -> None:
        def when_changed(control: Any, action: Callable[[Any], object]) -> None:
            control.observe(lambda change: self._is_listening and action(change.new), "value")

        when_changed(self._runs, lambda name: self.open(self._choices[name]))
        when_changed(self._path, self._open_path)
        for option in self._options.values():
            when_changed(option, lambda _: self.open(self._asked))
        # Enter on a path that has not changed sends this message, and no new value.
        self._path.on_msg(lambda *_: self._open_path(self._path.value))

    def open(self, run: str | Path) -> None:
        """Load and fit once. If that fails, the cause appears and the earlier run stays."""
        typed = {name: box.value for name, box in self._options.items()}
        self._options_of[self._asked] = typed
        own = self._options_of.get(run, {})
        self._quietly({box: own.get(name, "") for name, box in self._options.items()})
        self._asked, self._message.value = run, _analysing(run)
        try:
            self._show(run)
        except InputError as error:
            cause = self._upload.without_folders(str(error))
            earlier = f" Below is still {self._on_show}." if self._on_show else ""
            self._quietly({self._runs: self._on_show})  # it names what the tabs show
            self._message.value = alert(f"Could not open it. {cause}{earlier}")
            self._show_options.value = self._show_options.value or "--" in cause
            return
        self._message.value = ""
        label = self._on_show = self._label(run)
        self._choices[label] = run
        path = self._path.value if self._path.value == str(run) else ""
        self._is_listening = False
        self._runs.options = list(self._choices)
        self._quietly({self._runs: label, self._path: path})

    def _label(self, run: str | Path) -> str:
        """Its name, with a number if another run has that."""
        name = _name(run)
        labels = (f"{name} ({number})" if number > 1 else name for number in count(1))
        return next(label for label in labels if self._choices.get(label, run) == run)

    def _quietly(self, values: dict[Any, Any]) -> None:
        self._is_listening = False
        for control, value in values.items():
            control.value = value
        self._is_listening = True

    def _show(self, run: str | Path) -> None:
        if run == _NO_RUN or _is_a_config(path := Path(os.path.expanduser(run))):  # noqa: PTH111
            config = None if run == _NO_RUN else path
            lead = "" if config else Paragraph("Change these sizes, or open a config.json.").html()
            if config:
                read_config(config)  # a broken one leaves the earlier run on show
            self.analysis, self._verdict.value = None, lead
            self._set_tabs({"Advice for a model": AdviceView(None, config, self._chosen)}, {})
            return
        loaded = load(run, **{name: option.value for name, option in self._options.items()})
        if (analysis := self._analysed(loaded)) is self.analysis:
            return
        is_a_trace = loaded.kind == "trace"
        pages = {} if is_a_trace else {"Findings": Findings(analysis.conclusions).html()}
        self._set_tabs(self._views_of(analysis), pages | {"Rows and notes": loaded.html()})
        self.analysis = analysis
        # A trace's verdict depends on the GPU that is picked in its view.
        verdict = (
            ""
            if is_a_trace
            else Findings(
                [Finding(analysis.conclusions[0].key, analysis.conclusions[0].title)]
            ).html()
        )
        self._verdict.value = Paragraph(f"{loaded.name}: {analysis.description}").html() + verdict

    def _analysed(self, run: Run) -> Analysis:
        """The latest few are kept, so that a run which is picked again is not fitted again."""
        known_as = repr((run.kind, run.files, run.options))
        analysis = self._analyses.pop(known_as, None) or analyse(run)
        self._analyses = dict([*self._analyses.items(), (known_as, analysis)][-_MOST_KEPT:])
        return analysis

    def _views_of(self, analysis: Any) -> dict[str, View]:
        if analysis.run.kind == "trace":
            return {"Shapes": views.trace(analysis, self._chosen)}
        if analysis.run.kind == "gemm":
            advice = AdviceView(analysis, None, self._chosen)
            return {"Curve": CurveView(analysis), "Advice for a model": advice}
        title, view = _OTHER_VIEWS[analysis.run.kind]
        return {title: view(analysis)}

    def _set_tabs(self, views: dict[str, View], pages: dict[str, str]) -> None:
        self._views = views
        shown = [view.widget for view in views.values()]
        self._tabs.children = [
            *shown,
            *(widgets.HTML(with_controls(page)) for page in pages.values()),
        ]
        self._tabs.titles, self._tabs.selected_index = [*views, *pages], 0

    def _open_path(self, path: str) -> None:
        if path:
            self.open(path)

    def _ipython_display_(self) -> None:
        display(self._widget)


def _name(run: str | Path) -> str:
    return _NO_RUN if run == _NO_RUN else name_of(run)


def _analysing(run: str | Path) -> str:
    return Paragraph(f"Analysing {_name(run)}…").html()


def _is_a_config(path: Path) -> bool:
    """Also one that is cut off, so that its error is about a config."""
    with suppress(InputError, OSError):
        if path.is_file() and path.stat().st_size < _LARGEST_CONFIG:
            if path.name == "config.json":
                return True
            return bool(_A_CONFIG.match(Source(path).top)) and not _is_a_run(path)
    return False


def _is_a_run(path: Path) -> bool:
    with suppress(InputError):
        return bool(load(path))
    return False
