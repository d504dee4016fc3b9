"""PyTorch profiler traces, and the ranks of a job, for any kind of analysis.

`events` decodes a file, and `timeline` sorts its events into operations and kernels. `ranks` takes
each rank's calls and work from those. `job` assembles them, or a table's timers, with `matching`.
`waiting` holds what was measured, `stragglers` explains it with `pace`, and `findings` and `gaps`
say so in words.
"""
