"""A sweep's all-clear must be earned. All timings here are simulated."""

import numpy as np
import pandas as pd
import pytest
import simulate_gemm as simulate
from samples import FIXTURES, analysed, assert_finding, keys, record

import analysis_utils as au
from analysis_utils.all_clear import LEAD, AllClear
from analysis_utils.gemm import tables

pytestmark = pytest.mark.slow

SLOW = 5120


def smooth(seed=0, noise=0.005, sizes=range(4096, 6144, 64), **fixed):
    table = simulate.shapes(**{"n": np.array(sizes)} | fixed)
    seconds = 1e-5 + 2.0 * table.m * table.n * table.k / 250e12
    timed = simulate.measure(table, seconds, np.random.default_rng(seed), noise)
    return timed.drop(columns=["seconds", "line"])


def with_a_dip(table, loss=0.4):
    return table.assign(tflops=table.tflops.mask(table.n == SLOW, table.tflops * (1 - loss)))


def analyse(table):
    return au.analyse(au.load(table))


def gives_an_all_clear(analysis):
    claims = [isinstance(analysis.conclusions[0], AllClear), "Nothing" in analysis.change.text]
    return any(claims) or "No dip" in analysis.headline().title


def test_a_healthy_sweep_is_cleared():
    analysis = analyse(smooth())
    assert keys(analysis)[0] == "no_dip" and analysis.unjudged == []
    assert analysis.change.text.startswith("Nothing") and "No dip" in analysis.headline().title


def _faster_kernel(table, rng):
    return pd.concat([table.assign(kernel="a"), smooth().assign(kernel="b", tflops=500.0)])


CHANGES = {
    "remove some": lambda t, rng: t[(rng.random(len(t)) < 0.3) | (t.n == SLOW)],
    "remove the neighbours": lambda t, rng: t[((t.n - SLOW).abs() > 900) | (t.n == SLOW)],
    "keep two": lambda t, rng: t[t.n.isin([rng.choice(t.n[t.n != SLOW]), SLOW])],
    "cut after": lambda t, rng: t[t.n <= SLOW],
    "cut before": lambda t, rng: t[t.n >= SLOW],
    "duplicate": lambda t, rng: pd.concat([t, t.sample(frac=0.5, random_state=rng)]),
    "reorder": lambda t, rng: t.sample(frac=1, random_state=rng),
    "rename the slow row": lambda t, rng: t.assign(op=t.op.mask(t.n == SLOW, "other")),
    "rename some": lambda t, rng: t.assign(op=rng.choice(["a", "b", "c"], len(t))),
    "move it off the sweep": lambda t, rng: t.assign(m=t.m.mask(t.n == SLOW, 12288)),
    "add a faster kernel": _faster_kernel,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_planted_dip_never_becomes_an_all_clear_or_another_shape(change):
    for seed in range(2):
        analysis = analyse(CHANGES[change](with_a_dip(smooth(seed)), np.random.default_rng(seed)))
        assert not gives_an_all_clear(analysis)
        assert set(analysis.dips.n) <= {SLOW}
        assert len(analysis.dips) or analysis.change.lead == LEAD


def test_types_in_the_kernels_names_are_series():
    analysis = analysed(FIXTURES / "causes" / "type_in_kernel.csv")
    (dip,) = analysis.summary["dips"]
    assert (dip["series"], dip["n"]) == ("gemm (fp32)", 4096)
    assert dip["loss"] == pytest.approx(0.5, abs=0.02)


def test_only_a_librarys_slower_kernels_of_a_known_type_are_harmless():
    def with_kernels(name):
        table = smooth()
        slower = [table.assign(kernel=name.format(16 * i), tflops=90.0 - i) for i in range(1, 12)]
        return analyse(pd.concat([table.assign(kernel=name.format(256)), *slower]))

    assert "no_dip" in keys(with_kernels("gemm_f16_{}x128"))
    for name in ["gemm_{}x128", "mine_bf16_{}"]:
        analysis = with_kernels(name)
        assert_finding(analysis, "cannot_tell", withheld="no_dip")
        assert [part.share for part in analysis.unjudged] == [11 / 12]


@pytest.mark.parametrize(
    "table",
    [
        smooth(k=4095),
        smooth(sizes=[512, 2048, 8192, 32768]),
        smooth(noise=0.12, sizes=range(4096, 8192, 64)),
        simulate.shapes(512, np.arange(512, 1280, 64), 512).assign(time_us=[3, 4] * 6),
    ],
    ids=["misaligned throughout", "far apart", "noisy", "coarse"],
)
def test_what_could_hide_a_loss_bars_the_all_clear(table):
    analysis = analyse(table)
    assert not gives_an_all_clear(analysis)
    assert any(part["important"] for part in analysis.summary["unjudged"])


def layers(sizes):
    pairs = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    return pd.concat(smooth(n=n, k=k, m=np.array(sizes)) for n, k in pairs)


def test_short_sweeps_of_several_layers_are_cleared():
    analysis = analyse(layers([512, 1024, 2048, 4096, 8192]))
    assert keys(analysis)[0] == "no_dip" and analysis.unjudged == []


@pytest.mark.parametrize(
    ("table", "slow", "speed"),
    [
        (layers(range(1024, 8193, 512)), "k == 14336", 0.45),
        (smooth(m=8192, sizes=range(1024, 16385, 1024)), "n == 1024", 0.53),
        (smooth(m=8192, sizes=range(4096, 16385, 4096)), "n == 4096", 0.6),
        (smooth(n=4096, k=np.r_[1024:1281:2, 8001:8100:2]), "k > 8000", 0.74),
        (smooth(n=4096, k=np.r_[1024:1281:2, 8001:8100:2]), "k > 8000", 0.4),
    ],
    ids=["a layer", "the first", "the first of four", "far and odd", "far, odd and slower"],
)
def test_shapes_that_are_slow_without_a_faster_neighbour_are_not_judged(table, slow, speed):
    is_slow = table.eval(slow).to_numpy()
    analysis = analyse(table.assign(tflops=table.tflops * np.where(is_slow, speed, 1)))
    assert not gives_an_all_clear(analysis) and analysis.regimes.empty
    assert [part.share for part in analysis.unjudged] == [pytest.approx(is_slow.mean())]


def doubling(squares, slow=0, factor=1):
    """From shapes that wait for the launch or for memory up to the plateau."""
    m = 2 ** np.arange(7, 15) if squares else 2 ** np.arange(13)
    n = m if squares else 4096
    time = 6 + np.maximum(2 * m * n * n / 650e6, 2 * (2 * m * n + n * n) / 2.8e6)
    time *= np.where(m == slow, factor, 1) * np.random.default_rng(0).lognormal(0, 0.005, len(m))
    return pd.DataFrame({"m": m, "n": n, "k": n, "time_us": time})


@pytest.mark.parametrize(("squares", "slow", "factor"), [(True, 2048, 2), (False, 256, 1.6)])
def test_a_shape_that_lags_on_a_steep_rise_is_not_judged(squares, slow, factor):
    analysis = analyse(doubling(squares, slow, factor))
    assert not gives_an_all_clear(analysis)
    (part,) = analysis.unjudged
    assert f"m={slow:,}," in part.what
    assert keys(analyse(doubling(squares)))[0] == "no_dip"


def test_an_all_clear_states_the_loss_that_a_rise_could_hide():
    def hidden(table):
        return assert_finding(analyse(table), "no_dip", at=0).numbers["hidden_loss"]

    assert hidden(doubling(False, 256, 1.2)) >= 1 - 1 / 1.2
    assert hidden(doubling(True, 2048, 2)[:5]) == pytest.approx(0.5, abs=0.05)
    assert hidden(doubling(True)[5:]) < 0.1


def test_a_gradual_rise_is_cleared():
    sizes = np.arange(1024, 5121, 1024)
    table = pd.DataFrame({"m": sizes, "n": sizes, "k": sizes, "tflops": [90, 180, 230, 245, 250]})
    assert keys(analyse(table))[0] == "no_dip"


def test_a_dip_on_a_rise_is_a_lower_bound():
    on_a_rise, on_the_plateau = (analyse(doubling(True, slow, 1.5)) for slow in (4096, 8192))
    assert "at least" in on_a_rise.conclusions[0].detail
    assert "at least" not in on_the_plateau.conclusions[0].detail


def test_a_long_launch_makes_no_first_shape_slow():
    table = smooth(m=8192, sizes=range(1024, 16385, 1024))
    work = 2e-12 * table.m * table.n * table.k
    assert analyse(table.assign(tflops=work / (work / table.tflops + 1e-3))).unjudged == []


def test_the_table_of_shapes_marks_those_that_were_not_judged():
    causes = tables.every_shape(analyse(pd.concat([smooth(), smooth(op="lone")[:1]]))).cause
    assert (causes == "too few shapes to tell").sum() == 1


def test_a_file_that_was_skipped_is_not_judged(tmp_path):
    smooth().to_csv(tmp_path / "a.csv", index=False)
    smooth().assign(tflops=-1).to_csv(tmp_path / "b.csv", index=False)
    assert keys(analyse(tmp_path))[0] == "cannot_tell"


def test_each_device_is_judged_by_its_own_noise():
    def device(name, noise, sizes):
        return smooth(noise=noise, sizes=sizes).assign(device=name)

    few, many = range(4096, 8192, 64), range(4096, 16384, 64)
    quiet = with_a_dip(device("quiet", 0.003, few), loss=0.1)
    dips = analyse(pd.concat([quiet, device("noisy", 0.05, many)])).dips
    assert dips.n[dips.device == "quiet"].tolist() == [SLOW]
    assert (
        len(analyse(pd.concat([device("quiet", 0.003, many), device("noisy", 0.05, few)])).dips) < 2
    )


def test_a_narrow_sweep_does_not_show_what_a_shape_waits_for():
    assert_finding(analysed(FIXTURES / "causes" / "three_shapes.csv"), "memory_bound", assumed=True)
    assert_finding(
        analysed(FIXTURES / "causes" / "launch_bound.csv"), "launch_bound", assumed=False
    )


def log(order, overhead=2e-4, **sizes):
    """Without echo lines. Misaligned sizes cost 40% more time."""
    gpu = simulate.Gpu(overhead=overhead, slowdown={1: 1.4, 2: 1.4, 4: 1.4})
    rows = simulate.sweep(gpu, simulate.shapes(**sizes), np.random.default_rng(0))
    label = "{m}x{n}x{k}" if order == "cutlass" else "{m}x{k}x{n}"
    return "".join(record(label.format(**row), row["tflops"]) for row in rows.to_dict("records"))


@pytest.mark.parametrize("order", ["cutlass", "pytorch"])
def test_tile_steps_tell_the_order_of_a_log_without_echo_lines(order, write):
    run = au.load(write(log(order, m=27648, n=np.arange(128, 640, 8))))
    assert set(run.table.k) == {4096} and not run.context.get("is_order_assumed")


@pytest.mark.parametrize(("order", "overhead"), [("cutlass", 1.1e-3), ("pytorch", 2e-5)])
def test_the_launch_settles_only_what_the_text_suggests(order, overhead, write):
    text = log(order, overhead, m=2048, n=2048, k=np.arange(64, 16384, 256))
    bare, named = au.load(write(text)), au.load(write("Using CUTLASS\n" + text))
    assert set(bare.table.n) == {2048}
    assert set(named.table["n" if order == "cutlass" else "k"]) == {2048}
    assert bare.context.get("is_order_assumed", False) == (order == "cutlass")
    assert named.context.get("is_order_assumed", False) == (order == "pytorch")


def test_a_slow_host_is_not_taken_for_cutlass(write):
    run = au.load(write(log("pytorch", 6e-4, m=2048, n=2048, k=np.arange(64, 16384, 256))))
    assert set(run.table.n) == {2048} and run.context["is_order_assumed"]


def test_an_order_that_cannot_be_told_is_named(write):
    text = log("cutlass", k=np.arange(4096, 4226, 2))
    run = au.load(path := write(text))
    analysis = au.analyse(run)
    assert "exchanged" in assert_finding(analysis, "misalignment", at=0).title
    assert "--order cutlass" in analysis.change.unjudged
    assert keys(au.advise(run, "4096x4160x4096"))[0] == "cannot_tell"
    told = au.analyse(au.load(path, order="cutlass"))
    assert_finding(told, "misalignment", at=0, dimension="k")
    assert told.unjudged == []
    assert set(au.load(write("import cutlass\n" + text)).table.n) == {4096}
    assert set(au.load(write("Please set $CUTLASS_PATH\n" + text)).table.k) == {4096}


def test_the_bundled_log_reads_the_same_without_its_echo_lines(write):
    run = au.load("cutlass-sweep")
    lines = next(iter(run.files)).read_text().splitlines(keepends=True)
    bare = "".join(line for line in lines if not line.startswith("b: ") and "cutlass" not in line)
    assert au.load(write(bare)).table[["n", "k"]].equals(run.table[["n", "k"]])


@pytest.mark.parametrize("name", ["3d_plot3.out", "V100_h_sweep.out", "ksweep_high_a100.out"])
def test_tiles_and_waves_confirm_the_order_of_public_pytorch_logs(name):
    assert analysed(f"corpus/gemm/{name}").unjudged == []
