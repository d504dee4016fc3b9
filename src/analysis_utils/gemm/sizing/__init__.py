"""Which size to change, and what that saves.

Every way in builds a table of `calls`: a shape directly, a config through `configs` and
`transformer`, and a trace in `job`. `prices` gives each call a time, `gains` compares the times
before and after a change, and `sizes` holds the one rule that chooses a size. `designs` searches
the changes that alter a model.
"""
