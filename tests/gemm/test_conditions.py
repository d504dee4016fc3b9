"""The user's own columns as conditions of a sweep. All timings here are simulated."""

import json

import numpy as np
import pandas as pd
import pytest
import simulate_conditions as simulate
import statsmodels.formula.api as smf
from click.testing import CliRunner
from samples import assert_finding, keys, report_parts

import analysis_utils as au
from analysis_utils import gemm
from analysis_utils.cli import main
from analysis_utils.errors import InputError
from analysis_utils.gemm import alignment

TRUTH = pytest.approx(-0.2, abs=0.025)


def confounded(name="sm_clock", loss=0.2, shares=(0.8, 0.25), **sweep):
    rng = np.random.default_rng(4)
    return simulate.confounded(simulate.sweep(rng, loss=loss, **sweep), name, rng, shares)


def analysed(table, **options):
    return au.analyse(au.load(table), **options)


def squares(**columns):
    size = np.array([512, 1024, 2048, 3072, 4096])
    return pd.DataFrame(
        {"m": size, "n": size, "k": size, "tflops": [3, 5.4, 5.6, 5.6, 3.1]} | columns
    )


def uses(analysis):
    return {use["column"]: use for use in analysis.summary["columns"]}


@pytest.mark.parametrize("name", simulate.CONDITIONS)
def test_the_first_finding_has_both_estimates_and_controls_picks_one(name):
    table = confounded(name)
    plain, held = analysed(table), analysed(table, controls=[name])
    first = plain.conclusions[0].numbers
    assert first["columns"] == [name] and not first["is_held"]
    assert first["held"]["effect"] == TRUTH and first["measured"]["effect"] < -0.24
    assert_finding(held, "misalignment", at=0, effect=TRUTH, is_held=True)
    assert set(held.dips.cause) == {"alignment"}
    assert held.instead.speedup.median() == pytest.approx(1.25, abs=0.06)
    json.dumps(plain.summary, allow_nan=False)


def test_a_loss_that_is_all_the_clocks_gets_no_advice_to_pad():
    table = confounded(loss=0, shares=(0.9, 0.1), count=200)
    plain, held = analysed(table), analysed(table, controls="SM clock")
    assert plain.conclusions[0].numbers["held"]["effect"] == pytest.approx(0, abs=0.02)
    assert plain.change.text.startswith("Before you pad")
    assert not held.model.effects.material.any()
    assert held.rows.loss.max() < 0.06


def test_a_loss_that_the_clock_hides_is_found():
    analysis = analysed(confounded(shares=(0.1, 0.9)))
    assert analysis.conclusions[0].numbers["held"]["effect"] == TRUTH
    assert not {"no_alignment_loss", "no_dip"} & set(keys(analysis))


@pytest.mark.parametrize("controls", [None, "node"])
def test_a_node_that_ran_just_the_misaligned_sizes_cannot_be_told_from_them(controls):
    table = confounded("node", loss=0, shares=(1, 0))
    analysis = analysed(table, controls=controls)
    assert np.isnan(analysis.conclusions[0].numbers["held"]["effect"])
    assert bool(controls) == any("node" in part.what for part in analysis.unjudged)


def test_repeats_under_different_clocks_are_adjusted_one_by_one():
    analysis = analysed(confounded(repeats=3), controls="sm_clock")
    assert_finding(analysis, "misalignment", at=0, effect=TRUTH)
    assert "not_reproducible" not in set(analysis.dips.cause)


def test_an_empty_cell_loses_no_row():
    table = confounded()
    table.loc[[5, 40], "sm_clock"] = np.nan
    analysis = analysed(table, controls="sm_clock")
    assert len(analysis.rows) == len(table)
    assert_finding(analysis, "misalignment", at=0, effect=TRUTH)


COMPUTED = {
    "speedup": lambda t, rng: 1e-3 / t.seconds,
    "std_ms": lambda t, rng: t.seconds * rng.uniform(9, 11, len(t)),
    "x1": lambda t, rng: (t.k / t.seconds / 1e5).round(1),
    "x2": lambda t, rng: 1 - t.k / t.seconds / 1e7,
    "x3": lambda t, rng: ((t.m * t.k + t.k * t.n + t.m * t.n) / t.seconds / 1e9).round(2),
    "x4": lambda t, rng: np.where(t.seconds > t.seconds.median(), "b", "a"),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_a_column_that_is_computed_from_the_time_is_never_held_fixed(name):
    rng = np.random.default_rng(0)
    table = simulate.sweep(rng)
    more = table.assign(**{name: COMPUTED[name](table, rng)})
    assert analysed(more).findings == analysed(table).findings
    with pytest.raises(InputError, match="computed from the time"):
        analysed(more, controls=[name])


def test_what_a_slow_kernel_brings_about_is_no_condition():
    rng = np.random.default_rng(0)
    table = simulate.sweep(rng)
    speed = (table.k / table.seconds) / (table.k / table.seconds).max()
    jitter = rng.normal(1, 0.01, (3, len(table)))
    more = table.assign(
        power_w=400 * speed * jitter[0],
        sm_clock=1400 / speed**0.3 * jitter[1],
        tensor_util=90 * speed * jitter[2],
        k_mod_8=table.k % 8,
        is_aligned=table.k % 8 == 0,
    )
    assert analysed(more).findings == analysed(table).findings


def test_unrelated_columns_change_nothing():
    rng = np.random.default_rng(0)
    table = simulate.sweep(rng, outliers=0.03)
    more = table.assign(**simulate.unrelated(len(table), rng))
    assert analysed(more).findings == analysed(table).findings


@pytest.mark.parametrize(
    ("name", "values", "key"),
    [
        ("sm_clock_avg_mhz", [1500, 1500, 1490, 1480, 800], "low_clock"),
        ("c7", [1500, 1500, 1490, 1480, 800], "condition"),
        ("state", ["ok", "ok", "ok", "ok", "power cap"], "condition"),
    ],
)
def test_a_dip_gets_the_column_that_it_goes_with(name, values, key):
    analysis = analysed(squares(**{name: values}))
    assert_finding(analysis, key, at=0, column=name, value=values[-1])
    assert [dip["goes_with"] for dip in analysis.summary["dips"]] == [name]
    assert "unexplained_dips" not in keys(analysis)


def test_two_rows_at_different_clocks_do_not_show_misalignment():
    table = pd.DataFrame({"m": 8192, "n": [4095, 4096], "k": 4096, "time_ms": [1.5, 1.0]})
    assert keys(analysed(table))[0] == "misaligned_pairs"
    analysis = analysed(table.assign(sm_clock=[930, 1400]))
    assert keys(analysis)[0] == "low_clock" and "misaligned_pairs" not in keys(analysis)


def test_a_slow_node_is_named_though_it_makes_every_second_row_slow():
    table = confounded("node", loss=0, shares=(0.5, 0.5))
    assert_finding(analysed(table), "condition", column="node", value="node-17")


@pytest.mark.parametrize("name", ["np", "C", "block", "weight", "a b", "1/0", "k') + open('x"])
def test_a_name_is_never_code(name):
    analysis = analysed(confounded().rename(columns={"sm_clock": name}), controls=[name])
    assert_finding(analysis, "misalignment", at=0, effect=TRUTH)
    assert report_parts(analysis)


def test_a_formula_can_use_the_column():
    data = alignment.design(analysed(confounded()).shapes_of())
    fit = smf.ols(alignment.formula(data) + " + np.log(sm_clock)", data).fit()
    assert fit.params["np.log(sm_clock)"] == pytest.approx(1, abs=0.05)
    assert alignment.effects(fit).effect.min() == TRUTH


def test_the_notebooks_steps_give_the_reports_regression():
    analysis = analysed(confounded(), controls="sm_clock")
    assert alignment.formula(alignment.design(analysis.shapes_of())) == (
        analysis.main_regression.model.formula
    )
    assert analysis.main_regression.params["held_sm_clock_log"] == pytest.approx(1, abs=0.05)


def test_a_missing_column_is_refused_with_those_that_there_are():
    with pytest.raises(InputError, match="it has sm_clock"):
        analysed(confounded(), controls="temperature")


def test_the_flag(tmp_path):
    confounded().to_csv(path := tmp_path / "sweep.csv", index=False)
    result = CliRunner().invoke(main, ["summary", str(path), "--controls", "sm_clock", "--json"])
    assert min(row["effect"] for row in json.loads(result.stdout)["alignment"]) == TRUTH


def test_advice_says_that_the_gain_may_be_the_clocks():
    table = confounded()
    shape = (4096, 4096, int(table.k[table.k % 8 > 0].iloc[20]))
    doubtful = au.advise(au.load(table), shape=shape)
    held = au.advise(gemm.fit(au.load(table).table, controls=["sm_clock"]), shape=shape)
    assert ["sm_clock" in part.what for part in doubtful.unjudged] == [True]
    assert not held.unjudged


@pytest.mark.parametrize(
    ("column", "own", "other"), [("sm_clock", 1400, 1750), ("hostname", "n2", "n1")]
)
def test_rivals_under_different_conditions_are_not_judged_at_equal_ones(column, own, other):
    rng = np.random.default_rng(0)
    table = simulate.sweep(rng, loss=0)
    custom = table.assign(impl="custom", seconds=table.seconds * rng.normal(1.25, 0.01, len(table)))

    def gaps(own):
        sides = [table.assign(impl="cublas", **{column: other}), custom.assign(**{column: own})]
        return [part.what for part in analysed(pd.concat(sides)).unjudged]

    assert gaps(own) == [f"custom against cublas at equal {column}"]
    assert gaps(other) == []


def with_a_dip(**columns):
    """One shape takes 1.6 times as long, for a reason of its own. Each column has two values."""
    table = simulate.sweep(np.random.default_rng(0), loss=0)
    is_slow = table.index == 40
    values = {name: np.where(is_slow, *pair) for name, pair in columns.items()}
    return table.assign(seconds=table.seconds * np.where(is_slow, 1.6, 1), **values)


@pytest.mark.parametrize(("name", "pair"), [("sm_clock", (1395, 1410)), ("temp_c", (71, 62))])
@pytest.mark.parametrize("is_held", [False, True])
def test_too_small_a_change_is_not_the_cause_of_a_deep_dip(name, pair, is_held):
    analysis = analysed(with_a_dip(**{name: pair}), controls=name if is_held else None)
    assert_finding(analysis, "unexplained_dips", at=0, worst_loss=pytest.approx(0.37, abs=0.03))


def test_a_single_row_that_was_adjusted_is_named_beside_the_all_clear():
    analysis = analysed(with_a_dip(sm_clock=(880, 1410)), controls="sm_clock")
    assert_finding(analysis, "condition", is_held=True, value=880)


def test_a_clock_that_is_one_percent_lower_at_misaligned_sizes_leaves_their_loss():
    table = simulate.sweep(np.random.default_rng(0))
    table["sm_clock"] = np.where(table.k % 8, 1395, 1410)
    assert_finding(analysed(table, controls="sm_clock"), "misalignment", at=0, effect=TRUTH)


@pytest.mark.parametrize("reading", [np.nan, 0, 210])
def test_a_missing_or_idle_reading_makes_no_row_faster_than_the_rest(reading):
    table = confounded()
    is_fast = table.sm_clock > 1500
    table.loc[[table.index[is_fast & (table.k % 8 == 0)][1], is_fast.idxmin()], "sm_clock"] = (
        reading
    )
    analysis = analysed(table, controls="sm_clock")
    assert_finding(analysis, "misalignment", at=0, effect=TRUTH)
    assert (analysis.dips.cause != "alignment").sum() <= 1


def test_a_power_cap_is_a_condition_where_misaligned_sizes_can_run_at_full_speed():
    table = confounded("node", loss=0, shares=(0.85, 0.1), count=200)
    table["power_w"] = np.where(table.pop("node") == "node-17", 250, 400)
    assert analysed(table).conclusions[0].numbers["held"]["effect"] == pytest.approx(0, abs=0.02)


def test_the_sensors_of_nvidia_smi_name_no_device():
    table = confounded("temp_c").rename(columns={"temp_c": "temperature.gpu"})
    assert_finding(analysed(table, controls="temperature.gpu"), "misalignment", effect=TRUTH)


def test_the_alignment_itself_cannot_be_held_fixed():
    table = confounded()
    with pytest.raises(InputError, match="no more than the alignment"):
        analysed(table.assign(aligned=table.k % 8 == 0), controls="aligned")


def test_no_implementation_is_chosen_for_its_clock():
    table = simulate.sweep(np.random.default_rng(0), loss=0)
    mine = table.assign(impl="mine", seconds=table.seconds * 1410 / 1100, sm_clock=1100)
    analysis = analysed(pd.concat([table.assign(impl="cublas", sm_clock=1410), mine]))
    assert analysis.next_steps[0] == "Do not choose between mine and cublas yet."


def test_a_rival_of_no_stated_type_is_not_left_out_in_silence():
    times = {"mine_fp32_ms": 3.0, "mine_fp16_ms": 1.0, "cublas_ms": 2.0}
    table = squares().drop(columns="tflops")
    table = table.assign(**{name: time * (table.m / 1e3) ** 3 for name, time in times.items()})
    assert "cublas against the others" in [part.what for part in analysed(table).unjudged]


def few_shapes(**columns):
    """Every odd k takes 1.4 times as long, and has each column's first value."""
    k = np.array([2047, 2048, 4095, 4096, 8191, 8192])
    values = {name: np.where(k % 2, *pair) for name, pair in columns.items()}
    times = {"time_us": k / 7 * np.where(k % 2, 1.4, 1)}
    return pd.DataFrame({"m": 4096, "n": 4096, "k": k} | times | values)


@pytest.mark.parametrize("controls", [None, "sm_clock"])
def test_a_few_misaligned_shapes_at_a_low_clock_are_not_blamed(controls):
    analysis = analysed(few_shapes(sm_clock=(1005, 1410)), controls=controls)
    assert keys(analysis)[0] == "low_clock" and not analysis.model.conditions.held


def test_a_few_misaligned_shapes_on_another_day_are_not_judged_at_an_equal_one():
    analysis = analysed(few_shapes(date=("2026-03-09", "2026-03-02")))
    assert "the shapes at equal date" in [part.what for part in analysis.unjudged]


def test_a_clock_that_drifts_along_the_sweep_is_not_said_to_be_held():
    table = simulate.sweep(np.random.default_rng(0), loss=0)
    clock = np.linspace(1410, 900, len(table)).round()
    analysis = analysed(
        table.assign(seconds=table.seconds * 1410 / clock, clk=clock), controls="clk"
    )
    assert "the shapes at equal clk" in [part.what for part in analysis.unjudged]


def test_each_rival_of_a_wide_table_may_have_its_own_clock():
    table = simulate.sweep(np.random.default_rng(0), loss=0)
    us = table.pop("seconds") * 1e6
    wide = table.assign(
        cublas_us=1.4 * us, triton_us=1.1 * us, cublas_clock=1005, triton_clock=1410
    )
    (gap,) = analysed(wide, controls="cublas_clock,triton_clock").unjudged
    assert "would be 1.10" in gap.why


def test_repeats_at_a_lower_clock_are_no_operation_of_their_own():
    rng = np.random.default_rng(0)
    table = simulate.sweep(rng, 16, loss=0, repeats=3)
    clock = np.where(rng.random(len(table)) < 0.25, 990, 1410)
    analysis = analysed(table.assign(seconds=table.seconds * 1410 / clock, sm_clock=clock))
    assert_finding(analysis, "low_clock", at=0, worst_loss=pytest.approx(0.3, abs=0.03))


def test_a_remark_is_no_cause():
    assert keys(analysed(with_a_dip(notes=("see to it", ""))))[0] == "unexplained_dips"


def test_two_speeds_do_not_make_an_interval_absurd():
    table = au.load(confounded(count=160, noise=0.002).drop(columns="sm_clock")).table
    predicted = gemm.fit(table).predict(table)
    assert (predicted.high / predicted.low).max() < 4


def test_a_loss_that_no_regression_can_estimate_is_not_taken_for_noise():
    k = np.add.outer(np.arange(4096, 8193, 256), [0, 1]).ravel()
    seconds = k / 7e6 * np.where(k % 2, 3, 1) * np.random.default_rng(0).normal(1, 0.01, len(k))
    analysis = analysed(pd.DataFrame({"m": 4096, "n": 4096, "k": k, "seconds": seconds}))
    assert keys(analysis)[0] in ("misalignment", "misaligned_pairs")
    assert (analysis.model.noise or 0) < 0.03


def from_memory_to_compute():
    """A third of the rows ran at a low clock, which only the arithmetic feels."""
    rng = np.random.default_rng(0)
    m = np.unique(np.geomspace(8, 8192, 300) // 8 * 8).astype(int)
    clock = np.where(rng.random(len(m)) < 0.3, 1005, 1410)
    seconds = np.maximum(2.5e-5, 2 * m * 4096**2 / 250e12 * 1410 / clock) + 4e-6
    noisy = seconds * rng.normal(1, 0.01, len(m))
    return pd.DataFrame({"m": m, "n": 4096, "k": 4096, "seconds": noisy, "sm_clock": clock})


def test_a_clock_is_not_taken_out_of_shapes_that_wait_for_memory():
    table = from_memory_to_compute()
    analysis = analysed(table, controls="sm_clock")
    adjusted = analysis.rows.seconds / table.seconds
    assert adjusted[table.m <= 64].min() > 0.95
    assert adjusted[(table.m >= 1024) & (table.sm_clock == 1005)].median() == pytest.approx(
        0.72, abs=0.02
    )
    assert len(analysis.dips) <= 3


def test_every_row_that_a_column_slowed_is_its_dip_however_many_there_are():
    table = confounded("node", loss=0, shares=(0.5, 0.5))
    analysis = analysed(table)
    assert ((analysis.rows.goes_with == "node") == (table.node == "node-17")).all()
    assert any("--controls node" in part.remedy for part in analysis.unjudged)


def test_padding_is_not_credited_with_a_clock_that_slows_all_classes_alike():
    analysis = analysed(confounded(shares=(0.15, 0.15), count=200))
    assert analysis.instead.speedup.max() < 1.4


def test_a_label_of_the_size_is_no_cause():
    table = simulate.sweep(np.random.default_rng(0), loss=0)
    is_large = table.k >= table.k.median()
    table["seconds"] *= np.where(is_large, 1.3, 1)
    labelled = table.assign(size_class=np.where(is_large, "large", "small"))
    assert analysed(labelled).findings == analysed(table).findings


def test_a_reading_that_changes_once_is_tried_whatever_its_name():
    table = simulate.sweep(np.random.default_rng(0), loss=0)
    reading = np.where(table.k >= table.k.median(), 1100, 1410)
    analysis = analysed(table.assign(seconds=table.seconds * 1410 / reading, c7=reading))
    assert_finding(analysis, "condition", at=0, column="c7")


def test_a_clock_that_explains_all_is_not_taken_for_a_formula():
    table = confounded(loss=0, shares=(0.5, 0.5)).rename(columns={"sm_clock": "c7"})
    assert uses(analysed(table, controls="c7"))["c7"]["use"] == "held"


def test_a_clock_beside_the_worse_of_two_sizes():
    rng = np.random.default_rng(0)
    sizes = 4096 + 2 * rng.integers(0, 64, (2, 400))
    table = pd.DataFrame({"m": 4096, "n": sizes[0], "k": sizes[1]})
    is_off = (table.n % 8 > 0) | (table.k % 8 > 0)
    clock = np.where(rng.random(400) < np.where(is_off, 0.8, 0.2), 1250, 1750)
    seconds = table.n * table.k / 3e10 * np.where(is_off, 1.25, 1) * 1750 / clock
    analysis = analysed(table.assign(seconds=seconds * rng.normal(1, 0.01, 400), sm_clock=clock))
    assert analysis.conclusions[0].numbers["held"]["effect"] == TRUTH
    assert report_parts(analysis)
