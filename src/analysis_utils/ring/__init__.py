"""Ring-attention waits: where the ring waits, and for whom."""
