"""`fit`: from a table of timings to a `Model`, one stage after another (docs/sweeps.md)."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import optimize, stats
from scipy.spatial import KDTree
from statsmodels.stats.sandwich_covariance import S_hac_simple

from analysis_utils import progress
from analysis_utils.gemm import alignment, kernel_names, settings
from analysis_utils.gemm.alignment import Alignment
from analysis_utils.gemm.model import baselines, hardware, proofs
from analysis_utils.gemm.model.cost import (
    CostModel,
    Costs,
    Kernel,
    Penalties,
    Terms,
    from_effects,
    slowest,
    waits,
)
from analysis_utils.gemm.model.hardware import Evidence, Hardware, neighbours
from analysis_utils.gemm.model.proofs import Noise
from analysis_utils.gemm.shapes import (
    FITTED_COLUMNS,
    HELD,
    SETUP,
    SHAPE,
    SIZES,
    Floats,
    balanced_sample,
    elements,
    flops,
)
from analysis_utils.gemm.sweeps import distinct_shapes, tick

APART = 1000.0  # farther than any two log sizes, so that unlike shapes never meet


@dataclass(frozen=True)
class Device:
    """One GPU of a run. Most runs have one."""

    shapes: pd.DataFrame
    kernels: dict[int, Kernel]
    evidence: Evidence
    hardware: Hardware


@dataclass(frozen=True, eq=False)
class Fit:
    rows: pd.DataFrame
    """Each measurement, with its series."""
    shapes: pd.DataFrame
    """Each distinct shape, with the `shapes.FITTED_COLUMNS`."""
    given: pd.DataFrame
    """For each of them, the user's own columns, and the terms of any that are held fixed."""
    alignment: Alignment
    cost: CostModel
    devices: dict[str, Device]
    noise: Noise
    steps: pd.DataFrame
    """The jumps along each sweep, from `steps.locate`."""
    boundaries: pd.DataFrame
    """In a grid, the step past each aligned size, from `boundaries.measure`."""
    matches: pd.DataFrame
    """Misaligned shapes and their aligned matches, from `proofs.matched_pairs`."""
    own_noise: dict[str, Noise]
    """For each series that is much noisier or quieter than the run."""
    trees: dict[tuple[str, ...], KDTree] = field(default_factory=dict)
    """Those that `nearest` has built so far."""

    @cached_property
    def series(self) -> pd.DataFrame:
        """What each series is, by its name."""
        return self.shapes.groupby("series")[["op", "setup", "contiguous", *SETUP]].first()

    @cached_property
    def row_shape(self) -> np.ndarray:
        """For each row, its position in `shapes`."""
        positions = self.shapes[SHAPE].assign(position=np.arange(len(self.shapes)))
        return self.rows[SHAPE].merge(positions, "left", SHAPE).position.to_numpy()

    def noise_of(self, series: str) -> Noise:
        """The run's, unless this series is much noisier or quieter."""
        return self.own_noise.get(series, self.noise)

    def nearest(
        self, query: pd.DataFrame, keys: list[str], leave_out: bool = False
    ) -> tuple[Floats, np.ndarray]:
        """The distance in log size to the nearest shape with the same keys, and its position."""
        if tuple(keys) not in self.trees:
            self.trees[tuple(keys)] = KDTree(self._place(self.shapes, keys))
        distance, position = self.trees[tuple(keys)].query(
            self._place(query, keys), [1 + leave_out], distance_upper_bound=APART / 2
        )
        return distance[:, 0], np.minimum(position[:, 0], len(self.shapes) - 1)

    def nearest_among(self, series: pd.Index, query: pd.DataFrame) -> np.ndarray:
        positions = np.flatnonzero(self.shapes.series.isin(series))
        if len(series) == 1:  # only the series is of interest
            return positions[:1]
        return positions[
            KDTree(self._place(self.shapes.iloc[positions], [])).query(self._place(query, []))[1]
        ]

    def _place(self, shapes: pd.DataFrame, keys: list[str]) -> Floats:
        codes = (
            self.series.index.get_indexer(shapes.series) if key == "series" else shapes[key]
            for key in keys
        )
        sizes = np.log(shapes[SIZES].to_numpy(float))
        return np.column_stack([sizes, *(APART * code for code in codes)])


def held_shapes(rows: pd.DataFrame, given: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The distinct shapes at their adjusted times, and for each a row of `given`.

    Of several repeats, that row is the one whose time is nearest to the shape's.
    """
    adjusted = _adjusted(rows, given)
    shapes = distinct_shapes(adjusted)
    if given.columns.empty:
        return shapes, pd.DataFrame(index=shapes.index)
    if HELD in given:  # adjusted times no longer show the timer's step
        shapes["rounding"] = tick(rows.seconds.to_numpy()) / shapes.seconds
    timed = adjusted[[*SHAPE, "seconds"]].reset_index(names="row")
    timed = timed.merge(shapes[[*SHAPE, "seconds"]].reset_index(names="shape"), on=SHAPE)
    distance = np.log(timed.seconds_x / timed.seconds_y).abs().round(9)
    nearest = timed.row[distance.groupby(timed["shape"]).idxmin()]
    return shapes, given.loc[nearest].set_axis(shapes.index)


def _adjusted(rows: pd.DataFrame, given: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(seconds=rows.seconds / np.exp(given[HELD])) if HELD in given else rows


def fit_rows(rows: pd.DataFrame, given: pd.DataFrame, pinned: Kernel) -> Fit:
    """Every stage of the fit, for a table's `measurements`.

    `given` has the user's columns for each row. `pinned` has the tile and the SM count, if the
    user gave them.
    """
    shapes, by_shape = held_shapes(rows, given)
    rows, shapes = _adjusted(rows, given), alignment.checked_layouts(shapes)
    regressed = alignment.estimate(shapes.join(by_shape))
    slower = from_effects(shapes, regressed.effects)
    shapes = slower.classify(shapes)
    named = kernel_names.tile_codes(shapes)
    shapes["family"] = shapes.groupby([shapes.series, shapes.variant, named]).ngroup()

    # What a model without steps leaves over is the evidence for steps.
    cost = fitted(initial(shapes, slower), shapes, regressed.is_compared)
    residual = cost.residual(shapes)
    by_device = shapes.groupby("device").indices.items()
    searches = {
        device: _search(shapes.iloc[of_device], residual[of_device], pinned)
        for device, of_device in progress.shown(by_device, "Looking for tiles", "device")
    }
    kernels = {family: k for _, of_device in searches.values() for family, k in of_device.items()}
    cost = fitted(cost.with_kernels(kernels), shapes, regressed.is_compared)

    # What that leaves over is the evidence for kernel switches, which are then a term too.
    shapes = _with_terms(shapes, cost)
    edges = proofs.measure_boundaries(shapes)
    shapes["starts_tile"] = proofs.starts_tile(shapes, edges)
    floor = proofs.estimate_noise(rows, shapes)
    own_noise = proofs.unlike_noise(rows, shapes, floor)
    levels, switches = baselines.trace(shapes, floor, own_noise)
    if switches:
        unswitched = shapes.assign(seconds=shapes.seconds / np.exp(levels.switch))
        cost = fitted(cost, unswitched, regressed.is_compared)
        shapes = _with_terms(shapes, cost)
        levels, switches = baselines.trace(shapes, floor, own_noise)
    shapes = shapes.join(levels).assign(larger=proofs.fastest_larger(shapes, floor))
    shapes["class_gap"] = baselines.class_gaps(shapes, floor)
    shapes = shapes[list(FITTED_COLUMNS)]

    devices = {
        name: _device(shapes[shapes.device == name], cost, *found, floor, pinned)
        for name, found in searches.items()
    }
    jumps = baselines.locate_steps(shapes, cost, floor, switches)
    pairs = proofs.matched_pairs(shapes, regressed.effects, floor)
    return Fit(
        rows, shapes, by_shape, regressed, cost, devices, floor, jumps, edges, pairs, own_noise
    )


def _search(
    shapes: pd.DataFrame, residual: Floats, pinned: Kernel
) -> tuple[Evidence, dict[int, Kernel]]:
    """The kernels of one device, whose families share an SM count."""
    pairs = neighbours(shapes, residual)
    evidence = hardware.weigh(pairs, pinned.tile, hardware.known_sms(shapes, pinned)[0])
    kernels = hardware.choose(evidence, pairs, force_waves=bool(pinned.sms))
    if pinned.tile:
        kernels = dict.fromkeys(shapes.family.unique().tolist(), pinned) | kernels
    return evidence, kernels


def _with_terms(shapes: pd.DataFrame, cost: CostModel) -> pd.DataFrame:
    stages = cost.stages(shapes)
    padding = stages.tile + stages.wave
    return shapes.assign(**stages, padding=padding, residual=cost.residual(shapes))


def _device(
    shapes: pd.DataFrame,
    cost: CostModel,
    evidence: Evidence,
    kernels: dict[int, Kernel],
    floor: proofs.Noise,
    pinned: Kernel,
) -> Device:
    misfit = np.median(np.abs(shapes.residual))
    fits = misfit <= max(settings.CLOSE_FIT, 1.5 * floor.judged) and not shapes.switch.any()
    found = hardware.conclude(shapes, evidence, kernels, bool(fits), pinned)
    if overhead := _overhead(cost, shapes):
        found = replace(found, overhead_seconds=overhead[0], overhead_interval=overhead[1:])
    return Device(shapes, kernels, evidence, found)


_MOST_SHAPES = 4000
_MOST_FAMILIES = 24
_SHARED = len(Costs._fields)
_LAUNCH, _SOFTNESS = map(Costs._fields.index, ["launch", "launch_softness"])
_ROUGH_SCALE = 0.05
# Each prior is a mean, a standard deviation, and the least and the most that is possible.
_FAMILY_PRIORS = [(0, 0.2, -5, 5), *[(1, 1 / 3, 0, 1)] * 3]  # the level, and the exponents


def initial(shapes: pd.DataFrame, penalties: Penalties) -> CostModel:
    """A model without steps, at the priors' means."""
    ranges = np.log(flops(shapes)).groupby(shapes.setup).agg(["min", "max"])
    costs = np.array([_priors(of_setup)[:, 0] for _, of_setup in shapes.groupby("setup")])
    kernels = [Kernel()] * (shapes.family.max() + 1)
    factors = -np.log1p(penalties.table.effect.to_numpy(float))
    return CostModel(ranges, costs, kernels, penalties, factors)


def fitted(model: CostModel, shapes: pd.DataFrame, is_compared: np.ndarray) -> CostModel:
    """The model nearest to these times. `is_compared` marks the alignment regression's shapes."""
    costs, kernels = [], {}
    by_setup = progress.shown(shapes.groupby("setup"), "Fitting the cost model", "setup")
    for position, (_, of_setup) in enumerate(by_setup):
        problem = _Problem(model, of_setup)
        solution = problem.solve(model.costs[position])
        costs.append(solution[:_SHARED])
        for family, (level, *exponents) in zip(
            problem.families, solution[_SHARED:].reshape(-1, 4).tolist(), strict=True
        ):
            kernels[family] = replace(model.kernels[family], level=level, exponents=(*exponents,))
    model = replace(model, costs=np.array(costs)).with_kernels(kernels)
    return _calibrated(model, shapes[is_compared])


def _overhead(model: CostModel, shapes: pd.DataFrame) -> tuple[float, float, float] | None:
    """The fixed time of a call, with a 95% interval, for the fitted shapes of one device.

    None if it is not known to within a factor of two, as when other terms could stand in for it.
    """
    ends = []
    for setup, of_setup in shapes.groupby("setup"):
        costs = model.costs[model.work_ranges.index.get_loc(setup)]
        is_held_back = np.isclose(Costs(*costs).launch, np.log(settings.LONG_LAUNCH), 0, 0.02)
        if len(of_setup) < settings.MANY_SHAPES or is_held_back or not _is_wide(of_setup):
            return None
        margin = stats.norm.ppf(0.975) * _Problem(model, of_setup).launch_error(costs)
        ends.append(Costs(*costs).launch + np.array([0, -margin, margin]))
    estimates, lows, highs = np.exp(ends).T
    launch, low, high = float(estimates.mean()), float(lows.min()), float(highs.max())
    return (launch, low, high) if high < 2 * low else None


def _is_wide(shapes: pd.DataFrame) -> bool:
    return bool(flops(shapes).max() >= settings.WIDE_WORK * flops(shapes).min())


def _priors(shapes: pd.DataFrame) -> Floats:
    launch, balance = np.log([settings.USUAL_LAUNCH, settings.USUAL_BALANCE])
    flop = np.log(shapes.seconds / (flops(shapes) + np.exp(balance) * elements(shapes)))
    return np.array(
        Costs(
            launch=(
                launch,
                2,
                -np.inf,
                np.log(settings.LONG_LAUNCH) if _is_wide(shapes) else launch,
            ),
            flop=(flop.quantile(0.1), 10, -np.inf, np.inf),
            balance=(balance, 0.7, balance - 4, balance + 1.5),
            start_up=(np.log(64), 1, 0, np.log(4096)),
            drift=(0, 0.02, -0.02, 0.3),
            launch_softness=(1, 0.3, 0.05, 1),
            memory_softness=(0.6, 0.3, 0.05, 1),
        )
    )


class _Problem:
    """One setup's fit. The parameters are its `Costs`, then four for each of its main families."""

    def __init__(self, model: CostModel, shapes: pd.DataFrame) -> None:
        shapes = shapes.iloc[balanced_sample(shapes.family, _MOST_SHAPES)]
        counts = shapes.groupby("family").size().sort_values(ascending=False, kind="stable")
        self.families: list[int] = counts.index[:_MOST_FAMILIES].tolist()
        self._own = [(model.kernels[f].level, *model.kernels[f].exponents) for f in self.families]
        self._place = pd.Index(self.families).get_indexer(shapes.family)
        self._terms, self._measured = model.terms(shapes), np.log(shapes.seconds.to_numpy())
        priors = np.vstack([_priors(shapes), _FAMILY_PRIORS * len(self.families)])
        self._mean, self._spread, self._least, self._most = priors.T
        self._is_wide = _is_wide(shapes)
        self._worth = min(settings.INDEPENDENT_SHAPES / len(shapes), 1)

    def solve(self, costs: Floats) -> Floats:
        """With an ordinary launch time, unless a long one fits far better.

        A long one usually adds to the kernel's time, since the timer also waited for the host.
        """
        bounds = np.array([self._least, self._most])
        best = self._refined(np.r_[costs, np.ravel(self._own)], bounds)
        shortest = np.quantile(self._measured, 0.05)
        if not self._is_wide or shortest < np.log(settings.LONG_LAUNCH):
            return best
        start, bounds[1, _LAUNCH] = np.r_[shortest - 0.5, best[1:]], np.inf
        for least_softness in (0.999, self._least[_SOFTNESS]):
            bounds[0, _SOFTNESS] = least_softness
            long = self._refined(start, bounds)
            misfits = np.array([self._misfit(best), self._misfit(long)]) / self._scale(long)
            surprise = self._worth * np.log1p(misfits**2).sum(axis=1)
            if surprise[0] - surprise[1] >= settings.LAUNCH_EVIDENCE:
                best = long
        return best

    def _refined(self, start: Floats, bounds: Floats) -> Floats:
        """First with a generous scale, which finds the bulk of the shapes; then with their own."""
        rough = self._solve(start, bounds, _ROUGH_SCALE, tolerance=1e-4)
        return self._solve(rough, bounds, self._scale(rough), tolerance=1e-8)

    def launch_error(self, costs: Floats) -> float:
        """The standard error of the log launch time: Newey-West's, plus what the priors decide."""
        solution = np.r_[costs, np.ravel(self._own)]
        scale = self._scale(solution)
        misfit, slopes = self._misfit(solution) / scale, self._slopes(solution) / scale
        weighted, prior = slopes * (self._worth / (1 + misfit**2))[:, None], self._spread**-2
        sensitivity = np.linalg.inv(weighted.T @ slopes + np.diag(prior))[0]
        influence = weighted @ sensitivity * misfit
        from_data = S_hac_simple(influence, nlags=min(len(misfit) // 10, 100)).item()
        return float(np.sqrt(from_data + sensitivity**2 @ prior))

    def _scale(self, solution: Floats) -> float:
        typical = np.median(np.abs(self._misfit(solution))) / stats.norm.ppf(0.75)
        return max(2 * float(typical), 2 * settings.FINEST_SCALE)

    def _solve(self, start: Floats, bounds: Floats, scale: float, tolerance: float) -> Floats:
        count, prior_slopes = len(self._measured), np.diag(1 / self._spread)

        def loss(squares: Floats) -> Floats:
            """Cauchy's loss and its slope for the timings, and plain squares for the priors."""
            rho, timings = np.array([squares, 1 + 0 * squares, 0 * squares]), squares[:count]
            rho[:2, :count] = self._worth * np.log1p(timings), self._worth / (1 + timings)
            return rho

        return optimize.least_squares(
            lambda x: np.r_[self._misfit(x) / scale, (x - self._mean) / self._spread],
            np.clip(start, bounds[0] + 1e-6, bounds[1] - 1e-6),
            lambda x: np.vstack([self._slopes(x) / scale, prior_slopes]),
            bounds=bounds,
            loss=loss,
            x_scale=np.minimum(self._spread, 1),
            ftol=tolerance,
            max_nfev=200,
        ).x

    def _unpacked(self, solution: Floats) -> tuple[Costs, Terms]:
        of_family, is_free = solution[_SHARED:].reshape(-1, 4)[self._place], self._place >= 0
        level = np.where(is_free, of_family[:, 0], self._terms.level)
        exponents = np.where(is_free[:, None], of_family[:, 1:], self._terms.exponents)
        return Costs(*solution[:_SHARED]), self._terms._replace(level=level, exponents=exponents)

    def _misfit(self, solution: Floats) -> Floats:
        return waits(*self._unpacked(solution)).total - self._measured

    def _slopes(self, solution: Floats) -> Floats:
        """The derivatives of `_misfit`. In log time, each wait counts by its share of the whole."""
        costs, terms = self._unpacked(solution)
        memory, compute, kernel, _ = waits(costs, terms)
        of_kernel, outer = _share(costs.launch, kernel, costs.launch_softness)
        inside, inner = _share(memory, compute, costs.memory_softness)
        of_compute = of_kernel * inside
        steps = terms.k + terms.paddings[:, 2] * terms.exponents[:, 2]
        of_loop = of_compute * _share(costs.start_up, steps, 1)[0]
        slopes = np.zeros((len(kernel), len(solution)))
        slopes[:, :_SHARED] = np.column_stack(
            Costs(
                launch=1 - of_kernel,
                flop=of_kernel,
                balance=of_kernel - of_compute,
                start_up=of_compute - of_loop,
                drift=of_compute * terms.work,
                launch_softness=outer,
                memory_softness=of_kernel * inner,
            )
        )
        of_padding = terms.paddings * np.column_stack([of_compute, of_compute, of_loop])
        rows = np.flatnonzero(self._place >= 0)
        columns = _SHARED + 4 * self._place[rows, None] + np.arange(4)
        slopes[rows[:, None], columns] = np.column_stack([of_kernel, of_padding])[rows]
        return slopes


def _share(first: Floats, second: Floats, softness: Floats | float) -> tuple[Floats, Floats]:
    """The slopes of `slowest` in the second wait, and in the softness."""
    both = slowest(first, second, softness)
    share = np.exp((second - both) / softness)
    return share, (both - share * second - (1 - share) * first) / softness


def _calibrated(model: CostModel, shapes: pd.DataFrame) -> CostModel:
    """With factors at which each class loses, on average, just what the regression says.

    The launch does not slow down, so the kernel must slow down by more than the whole call.
    """
    wanted = -np.log1p(model.penalties.table.effect.to_numpy(float))
    shapes = shapes[shapes.penalty > 0]
    if shapes.empty:
        return model
    costs, terms, found = model.costs_of(shapes), model.terms(shapes), model.penalties.of(shapes)
    aligned = waits(costs, terms._replace(misalignment=0 * terms.level)).kernel
    counts = np.bincount(found[found >= 0], minlength=len(wanted))
    factors, low, high = model.factors, wanted, 4 * wanted
    for _ in range(25):  # bisection, for all penalties at once
        applied = np.append(factors, 0)[found]
        kernel = aligned + applied.sum(axis=1)
        without = slowest(costs.launch, kernel - applied.T, costs.launch_softness)
        lost = (slowest(costs.launch, kernel, costs.launch_softness) - without).T
        totals = np.bincount(found[found >= 0], lost[found >= 0], len(wanted))
        is_short = totals < wanted * counts
        low, high = np.where(is_short, factors, low), np.where(is_short, high, factors)
        factors = (low + high) / 2
    return replace(model, factors=factors)
