"""One job's step, from PyTorch profiler traces: where its time goes, and what to change."""
