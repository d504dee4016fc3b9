"""Which size to change, and what that saves.

A shape, a config, a model and a trace each build a table of `calls`. `prices` gives each call a
time, `gains` compares the times before and after a change, `sizes` holds the one rule that chooses
a size, and `words` presents the result. `remedies` applies that rule to a sweep's dips.
"""
