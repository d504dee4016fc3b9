"""Every threshold on which a GEMM verdict turns, with its reason (docs/sweeps.md has the method).

Shares and losses are fractions, and evidence is a log-likelihood ratio. None is delicate:
tests/gemm/test_settings.py moves each by a fifth, and the bundled findings stay.
"""

# What stands out

MATERIAL = 0.05
"""A smaller loss is estimated and listed, but is no finding: nobody reshapes a model for it."""
CAUSE_SIGMAS = 3.0
"""A loss that the model predicts is a dip from this many times the noise."""
DIP_SIGMAS = 4.0
"""Noise alone makes a loss with no cause, so that must stand out further."""
ASSUMED_NOISE = 0.025
"""Where a table is too small to show its noise: that of a power-limited GPU."""
FEWEST_FOR_NOISE = 8
"""Fewer differences give no usable median."""
MANY_SHAPES = 30
"""Fewer shapes cannot tell noise from structure, so their timings count as they are."""
NEIGHBOURING = 0.1
"""Sizes farther apart differ by tiles and waves, which are no noise."""
ALL_BUT_EQUAL = 0.025
"""Sizes this close should run at the same throughput."""
DISTURBED = 0.15
"""A repeat this much slower than the others says nothing about the shape."""
ERRATIC = 0.08
"""Repeats that differ by this much do not reproduce, however deep the dip."""
FEWEST_FOR_A_TICK = 12
"""Fewer times can all be round by chance."""
COARSE = 0.03
"""A timer's step above this share of the time makes steps of its own."""
HIDDEN_LOSS = 0.2
"""Where rounding or noise could hide a loss this large, finding no dip is no all-clear."""
OWN_NOISE = 3.0
"""A series that is this many times as noisy or as quiet as the run is judged by its own noise."""

# Sweeps and grids

SHORTEST_SWEEP = 6
"""Among scattered shapes, fewer lie on a line by chance."""
FEWEST_SWEEPS = 8
"""A grid needs this many for the median of a step to have an interval."""
LARGE_SHARE = 0.2
"""Only a grid's largest sweeps show what a size costs: the rest wait for launch or memory."""
JUST_PAST = 0.07
"""In a grid, 17 is just past 16."""

# Alignment

SIGNIFICANCE = 0.01
"""For a whole run's tests together."""
COMPARABLE = 0.35
"""A class needs a better-aligned size this near: 32 is not 64 misaligned."""
SPARE_ROWS = 5
"""The regression needs this many more shapes than terms, to have any scatter to go by."""
MOST_BLOCKS = 60
"""More levels along a sweep cost time and precision, and remove little more."""
FEWEST_DENSE = 24
"""The dense part of a sweep stands alone once it holds three multiples of 8."""
MOST_INFLATION = 25.0
"""A class is inseparable once the controls make its interval five times as wide."""
OWN_VARIANCE = 15
"""A variance from fewer shapes is noisy, and noisy weights shorten intervals."""
SHOWN_SHARE = 1 / 3
"""A cause must show in the raw timings to at least this share of its fitted size."""
OVERRULING = 0.1
"""A loss that is surely this large counts even in a size that is said not to be contiguous."""
MOST_OF = 0.75
"""What "most" means: of a loss that is gone, or of pairs that agree."""

# The user's own columns

CHANGED = 0.03
"""Two estimates of a loss that differ by less lead to the same decision."""
SHOWN_CONTROL = 0.05
"""A column that the user named adjusts the times at this level. A guessed slope would add noise."""
MOST_PER_CLOCK = 1.5
"""Time is at most inversely proportional to a clock. The rest allows for a reading that lags."""
STEADY_CLOCK = 0.1
"""Within this range, assuming that time follows the clock can be wrong by only a few percent."""
HOT = 78.0
"""Degrees Celsius. GPUs throttle from about 83 on."""
MOST_WHEN_COOL = 0.1
"""Below that, a GPU gives up only a few steps of its boost clock."""
LIKE_THE_TIME = 0.5
"""A column that is named like a timing is one from this rank correlation on."""
FEWEST_FOR_A_FORMULA = 8
"""Fewer values can lie in the order of the times by chance."""
OUT_OF_ORDER = 0.0005
"""Rounding leaves less than this share of a computed column's ranks out of order."""
EXACT = 0.001
"""No timer is this quiet, so a column that follows the time this closely was computed from it."""

# The cost model

USUAL_LAUNCH = 1e-5
"""Seconds. Public logs show 5 to 50 µs. This decides only where the timings cannot."""
LONG_LAUNCH = 6e-5
"""Seconds. A plateau above this may as well be memory or one tile, so it needs evidence."""
LAUNCH_EVIDENCE = 20.0
"""Smooth terms take up a misfit of a percent or two easily, which is worth about half of this."""
USUAL_BALANCE = 250.0
"""Tensor cores do about this many FLOPs while one element moves. The same holds."""
WIDE_WORK = 3.0
"""Over a narrower range of work, one tile's plateau could pass for a long launch."""
INDEPENDENT_SHAPES = 100
"""Neighbours misfit alike, so a long sweep is worth no more than this many against a prior."""

# Tiles and waves

STEP_EVIDENCE = 10.0
"""The best of thousands of candidate tiles and SM counts reaches about half of this by chance."""
OVERWHELMING = 50.0
"""With this much, waves are real even if other steps remain."""
MARGIN = 3.0
"""A candidate that is twenty times less likely than the best is ruled out."""
OWN_TILE_COST = 4.0
"""What a family pays for a tile of its own, which it picks from about fifty."""
BUILT_PRIOR = 6.0
"""For an SM count that some GPU has: enough to break a tie, and too little to overrule data."""
ODD_SIDE_PRIOR = 4.0
"""Against a tile side that is no power of two, likewise."""
HEIGHT_TOLERANCE = 0.2
"""No step has exactly its predicted height."""
FINEST_SCALE = 0.003
"""No model fits neighbours more closely, however quiet the timer."""
FEW_TILE_STEPS = 12
"""If so few tile steps each start a wave, an SM count could only be tuning their heights."""
EXPLAINED_SHARE = 0.6
"""Some candidate matches any two or three steps. The true one explains this share of them."""
FEWEST_WAVES = 2
"""One step fits some SM count, wherever it lies."""
MANY_STEPS = 8
"""So many explained steps suffice whatever their share, since a library may change its tile."""
CLOSE_FIT = 0.015
"""One tile is stated only if the median misfit is this small: a mixture of tiles fits worse."""
SAME_COUNT = 0.03
"""A short sweep cannot tell SM counts this close, such as 108 and 110."""

# Kernel switches, regimes and rivals

SWITCH_SIGMAS = 5.0
"""A step is picked from every place in a sweep, so it must stand out most."""
PLATEAU = 4
"""Two or three slow shapes in a row can be outliers."""
FLATNESS = 0.4
"""A plateau varies by less than this share of the step, or the stretch is merely erratic."""
REACH = 2.0
"""A throughput says something about sizes within this factor."""
SEPARATE_TIMES = 6
"""Slow neighbours that ran at this many separate times were hardly all throttled."""
REGIME_FIT = 0.15
"""The pseudo-R² from which size tells slow shapes from fast ones."""
STRIDE = 128
"""Rows whose length is a multiple of such a power of two can collide in the cache."""
NOTABLE_SHARE = 0.25
"""Waiting for the launch or for memory is a finding once this share of the shapes does it."""

# Prediction and advice

NEARBY = 0.2
"""In log size: a shape farther from any measured one lies outside the run."""
BESIDE = 0.05
"""Padding the last size of a sweep goes a little past it, which is no leap."""
OTHER_LAYOUT = 0.2
"""The log error to allow for a layout that was not measured: an A100's differ by that much."""
OFF_COURSE = 0.05
"""A change counts as measured if no more than this share of it leaves the swept directions."""
PADDING_REACH = 0.15
"""Measured shapes up to this much larger are tried as padding: a slow kernel may end there."""
MOST_SCALING = 4.0
"""Beyond this factor in batch or m, time is not even roughly proportional."""
SCALING_ERROR = 0.1
"""The log error to allow for each unit of log size beyond the run."""
AS_FAST = 0.03
"""Sizes whose times differ by less are equally fast: another GPU or batch reverses their order."""
MOST_PADDED = 0.125
"""Nobody grows a size by more than this just to make it rounder."""
NOISY = 0.03
"""From this scatter on, advice says that the run is noisy."""
WORTHWHILE = 1.01
"""A smaller speed-up is not worth a change, however sure it is."""
PROMISING = 1.03
"""Beside a speed-up this large, advice does not say "Keep", even if its interval includes 1."""

# Profiles

BROAD = 100.0
"""A run that spans this factor in m, n and k shows launch, memory and compute alike."""
THIN_MISALIGNED = 0.4
"""Of its log factor, the error of misalignment in a thin shape, for which it was not measured."""
UNTESTED = 0.15
"""The least log error to allow where a run is too small to hold any shapes out."""

NEAR_THE_LIMIT = 1.03
"""No kernel is expected to come closer than this to the least time that the data sheet allows."""
PADDING_ALLOWED = 1.1
"""A profile never predicts a shape to take longer than this times a shape of twice its size."""
BACKWARD = 3.0
"""Attention's backward pass has 2.5 times the forward FLOPs, and takes 3 times as long in cuDNN."""
ASSUMED_BACKWARD = 0.25
"""The log error to allow for a backward pass, of which the public tables hold none."""
BORROWED_KERNEL = 0.15
"""The log error to allow where another head size or another mask stands in for a call."""

OTHER_LIBRARY = (0.7, 0.1)
"""The shares of misalignment's log cost by which another library may lose less, and more.
benchmarks/bench_gains.py fits them, and they are rounded up."""
WIDE_INTERVAL = 2.0
"""Where the ends of a gain's interval differ by this factor, advice says how to measure it."""

# The rest of a step. bench_steps.py and bench_compiled.py fit the counts of passes.

ACTIVATION_PASSES = 15.3
"""How often norms, activations, residuals and copies move the result of each product."""
COMPILED_PASSES = 9.2
"""The same under torch.compile, which fuses many of those kernels."""
SOFTMAX_PASSES = 9.0
"""How often scaling, the mask, the softmax and dropout move the scores of unfused attention."""
SMALL_KERNEL = 3e-6
"""Seconds. Each product is taken to bring one such kernel with it. This is assumed."""
EAGER_CALL = (1.5e-5, 5e-5, 1.5e-4)
"""Seconds. What the host takes to launch one product and the small kernels around it in eager mode:
at least, as a rule and at most. These are assumed."""
OTHER_KERNELS = 0.5
"""The log error to allow for all those, since a compiler can fuse many of them."""

# Padding inside each call. benchmarks/bench_padding.py fits the first two.

COPY_PASSES = 3.0
"""How often a padded copy moves its matrix: to fill in zeros, to read and to write."""
COPY_LAUNCH = 2e-5
"""Seconds. What such a copy takes however small it is, the host's part included."""
OTHER_COPIES = 0.5
"""The log error to allow for those two, which were measured on one GPU."""
UNFUSED_COPIES = 0.25
"""The least share of its copies that Inductor is assumed to pay for. It plans others away."""
MOST_RISK = 0.25
"""A layer is padded on a prediction if a loss is no likelier. The copies then cost under half of
what alignment should save, and they are the most that can be lost."""
MOST_TIMED_RISK = 0.05
"""The same for timings, which can be surer."""
MOST_UNASKED = 1e11
"""FLOPs. A CPU takes seconds for these, so no more are run on one unless the user asks."""

# Traces

OTHER_TYPE = 0.25
"""The log error to allow where tf32 is timed as twice bfloat16."""
OTHER_GPU = 1.0
"""The log error to allow in the level of another GPU's profile, of which only ratios carry."""
NOTABLE_TIME = 0.02
"""A size that touches less of the matmuls' time gets no finding of its own, unless it is first."""
BETWEEN_RUNS = 0.01
"""The standard deviation of a whole trace's speed, as clocks and heat differ."""
