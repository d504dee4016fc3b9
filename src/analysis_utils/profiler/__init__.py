"""PyTorch profiler traces, for any kind of analysis.

`events` decodes a file. `timeline` sorts its events into operations and kernels, and joins them.
`ranks` matches the calls of several ranks, and `stragglers` says why they wait.
"""
