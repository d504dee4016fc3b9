"""Headings over tables, squares, two sizes in a cell and sizes as columns. Timings are invented."""

import re
import shlex

import pytest

import analysis_utils as au

SIDES = [256, 512, 1024, 2048, 4096]


@pytest.fixture
def load(tmp_path):
    def loaded(text, **options):
        (tmp_path / "table.md").write_text(text, encoding="utf-8")
        return au.load(tmp_path / "table.md", **options)

    return loaded


def markdown(names, rows):
    lines = [names, ["---"] * len(names), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def under(headings, factors=(1, 1.3, 1.6, 2), timed=("time (us)",)):
    def table(factor):
        rows = [[m, 1024, 1024, *[round(factor * (9 + m / 50), 2)] * len(timed)] for m in SIDES]
        return markdown(["M", "N", "K", *timed], rows)

    return "\n".join(f"{h}\n\n{table(f)}" for h, f in zip(headings, factors, strict=False))


def suggested(load, text):
    with pytest.raises(au.InputError) as refusal:
        load(text)
    found = re.findall(r"--columns ('[^']*'|\"[^\"]*\"|\S+)", str(refusal.value))
    return [shlex.split(option.rstrip(".,"))[0] for option in found]


@pytest.mark.parametrize(
    ("headings", "column", "values"),
    [
        (["### A100", "### H100"], "device", ["A100", "H100"]),
        (["On an H100 PCIe:", "On an H100 SXM:"], "device", ["H100 PCIe", "H100 SXM"]),
        (["## T4\nThe card was idle before.", "## RTX 4090"], "device", ["T4", "RTX 4090"]),
        (["# Results\n## Before", "## After"], "implementation", ["Before", "After"]),
        (["**With bias**", "**No bias**"], "op", ["With bias", "No bias"]),
        (["## CUDA 12.1", "## CUDA 12.4"], "op", ["CUDA 12.1", "CUDA 12.4"]),
        (["### Run 1", "### Run 2"], "op", ["gemm"]),
        (["First run:", "Second run:"], "op", ["gemm"]),
        (["### FP16", "### BF16"], "op", ["gemm"]),
    ],
)
def test_headings_tell_tables_apart(load, headings, column, values):
    table = load(under(headings)).table
    assert (len(table), list(table[column].unique())) == (10, values)


def test_tables_that_agree_are_repeats_unless_they_are_versions(load):
    assert load(under(["## Monday", "## Friday"], [1, 1.01])).table.op.nunique() == 1
    assert load(under(["## Before", "## After"], [1, 1.01])).table.op.nunique() == 2


def test_a_higher_heading_holds_for_the_lower_ones(load):
    table = load(under(["## A100\n### old", "### new", "## L4\n### old", "### new"])).table
    assert table.groupby(["device", "implementation"]).size().tolist() == [5] * 4


def test_rivals_stay_within_their_heading(load):
    table = load(under(["## Eco", "## Boost"], timed=["cuBLAS (us)", "ours (us)"])).table
    assert (table.op.nunique(), set(table.implementation)) == (4, {"cuBLAS", "ours"})


def test_a_heading_with_a_number_over_aligned_columns(load):
    text = "RTX {}\nM  N  K  ms\n64  64  64  {}\n"
    table = load(text.format(3090, 0.2) + text.format(4090, 0.1)).table
    assert table.device.tolist() == ["RTX 3090", "RTX 4090"]


def lone(name, form, power, unit=""):
    rows = [[form.format(n), f"{0.02 + (n / 1024) ** power:.3f}{unit}", "ok"] for n in SIDES]
    return markdown([name, "ours" if unit else "ours (ms)", "Status"], rows)


@pytest.mark.parametrize("kind", [None, "gemm"])
@pytest.mark.parametrize(
    "text",
    [
        lone("Matrix Size", "{0}x{0}", 1),
        lone("Matrix size", "{0}×{0}", 1, "ms"),
        lone("Size", "{0}", 3),
        lone("Shape", "{0}²", 3),
        lone("N", "{0}", 3, " ms"),
    ],
)
def test_squares_beside_times(load, text, kind):
    run = load(text, kind=kind)
    assert run.table.m.tolist() == run.table.k.tolist() == SIDES
    assert len(run.context["premises"]) == 1


@pytest.mark.parametrize("form", ["{0}", "{0}x{0}"])
def test_times_that_grow_otherwise_are_asked_about(load, form):
    text = lone("Size", form, 2)
    assert load(text, columns=suggested(load, text)[-1]).table.k.tolist() == SIDES


def test_requests_with_a_size_stay_requests(load):
    rows = [f"{n}x{n},{n / 4 + i}\n" for i in range(10) for n in SIDES]
    assert load("size,latency_ms\n" + "".join(rows)).kind == "latency"


@pytest.mark.parametrize(
    ("names", "shape"),
    [
        (["N x K", "M"], [16, 512, 128]),
        (["Weight (K, N)", "tokens"], [16, 128, 512]),
        (["M×N", "K"], [512, 128, 16]),
    ],
)
def test_two_sizes_in_a_cell(load, names, shape):
    table = load(markdown([*names, "us"], [["512x128", 16, 5.5], ["256²", 32, 6.5]])).table
    assert (len(table), table[["m", "n", "k"]].iloc[0].tolist()) == (2, shape)


@pytest.mark.parametrize("name", ["Weight", "Shape"])
def test_two_sizes_in_no_stated_order(load, name):
    text = markdown([name, "M", "TFLOPS"], [["512x128", 16, 5.5], ["256x64", 32, 6.5]])
    found = [load(text, columns=option).table.k.tolist() for option in suggested(load, text)]
    assert found == [[128, 64], [512, 256]]


def test_powers_among_shapes_under_a_title_with_the_unit(load):
    rows = [["256²", 0.1, 0.2], ["512³", 0.3, 0.4], ["64×128×32", 0.05, 0.06]]
    text = "Medians (ms):\n\n" + markdown(["Shape", "v0", "v1"], rows)
    table = load(text, columns=suggested(load, text)[0]).table
    assert table.k.tolist() == [256, 256, 512, 512, 32, 32]
    assert table.seconds[0] == pytest.approx(1e-4)


@pytest.mark.parametrize("form", ["{0}x{0}x{0}", "{0}³"])
def test_cubes_need_no_order(load, form):
    run = load(lone("Size", form, 1))
    assert run.table.n.tolist() == SIDES
    assert "premises" not in run.context


def test_sizes_as_columns(load):
    rows = [["cuBLAS", 10, 20, 30, 40, 50], ["ours", 11, 21, 31, 41, 51]]
    table = load(markdown(["Kernel (TFLOPS)", *SIDES], rows)).table
    ours = table[table.implementation == "ours"]
    assert (ours.k.tolist(), ours.tflops.tolist()) == (SIDES, rows[1][1:])
    text = markdown(["Kernel (us)", 1, 2, 4, 8, 16], rows)
    assert load(text, columns=suggested(load, text)[0]).table.m.max() == 16


@pytest.mark.parametrize("header", ["kernel,m,n,k,tflops", "kernel,size,warps,stages,tflops"])
def test_a_row_of_whole_numbers_is_no_header(load, header):
    table = load(f"{header}\nfast,512,64,32,90\nfast,1024,64,32,95\n").table
    assert table.tflops.tolist() == [90, 95]
