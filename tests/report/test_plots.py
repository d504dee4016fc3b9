import io

import pytest
from matplotlib.figure import Figure
from samples import FIXTURES, analysed

import analysis_utils as au
from analysis_utils.collectives import plots as collectives
from analysis_utils.gemm import plots as gemm
from analysis_utils.latency import plots as latency
from analysis_utils.ring import plots as ring

HANG = FIXTURES / "gloo" / "missing_dump" / "json"
PLOTS = {
    "h200-vocabulary": [gemm.throughput, gemm.causes, gemm.effects, gemm.losses],
    "ring-waits": [ring.by_step, ring.by_rank, ring.heat_map],
    "inference-latency": [latency.medians, latency.phases, latency.over_time],
    HANG: [collectives.call_map, collectives.rank_map],
    "allreduce-hang": [collectives.call_map],
}


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.slow
@pytest.mark.parametrize(("run", "plot"), [(run, p) for run in PLOTS for p in PLOTS[run]])
def test_a_plot_takes_a_table_or_an_analysis(run, plot):
    for data in (analysed(run), analysed(run).run.table):
        ax = Figure().subplots()
        assert plot(data, ax=ax) is ax and ax.has_data()
        assert ax.images[0].colorbar if plot is ring.heat_map else legend_of(ax)


def test_a_plot_names_the_operation_that_it_picked():
    seed = analysed("cutlass-sweep")
    ax = gemm.throughput(seed, Figure().subplots())
    assert ax.get_title() == "attention_prob_times_values"
    assert legend_of(ax) == ["2", "4", "8", "16", "32", "64"]
    ax = gemm.causes(seed, Figure().subplots(), op="attention_key_query_prob")
    assert "tile" in legend_of(ax) and ax.get_xlabel().startswith("n ")
    with pytest.raises(au.InputError, match="has no operation"):
        gemm.throughput(seed, Figure().subplots(), op="softmax")
    with pytest.raises(au.InputError, match="needs a ring run"):
        ring.by_step(seed, ax=Figure().subplots())


def test_cold_requests_stay_out_of_a_plot_of_the_table():
    ax = latency.medians(analysed("inference-latency").run.table, ax=Figure().subplots())
    assert (
        sum(len(own.get_offsets()) for own in ax.collections if own.get_label() == "a request")
        == 27
    )


def test_a_bare_table_blames_no_rank():
    assert "suspect" in legend_of(collectives.rank_map(analysed(HANG), Figure().subplots()))
    bare = collectives.rank_map(analysed(HANG).run.table, Figure().subplots())
    assert legend_of(bare) == ["waiting", "nothing pending", "not in the table"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("run", "names"),
    [
        ("h200-vocabulary", ["headline", "residuals", "effects", "causes", "losses", "held out"]),
        ("inference-latency", ["headline", "phases", "drift"]),
        ("ring-waits", ["headline"]),
        (HANG, ["headline", "ranks"]),
    ],
)
def test_every_figure_of_a_report_saves_as_pdf(run, names):
    figures = analysed(run).figures()
    assert list(figures) == names
    for figure in figures.values():
        figure.savefig(pdf := io.BytesIO(), format="pdf")
        assert isinstance(figure, Figure) and figure.get_suptitle()
        assert pdf.getvalue().startswith(b"%PDF")


def test_a_full_stop_in_a_name_does_not_end_a_title(write):
    requests = "gpu,latency_ms\n" + "".join(f"No. 1,{10 + i}\nNo. 2,{50 + i}\n" for i in range(9))
    analysis = au.analyse(au.load(write(requests)))
    title = "No. 1 is fastest, at a median of 14.0 ms"
    assert analysis.conclusions[0].title == analysis.figures()["headline"].get_suptitle() == title
    assert analysis.conclusions[0].numbers["median_seconds"]["No. 1"] == pytest.approx(0.014)
    assert f"<strong>{title}.</strong>" in analysis._repr_html_()
