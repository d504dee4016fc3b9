"""Two runs of one kind: what changed beyond noise."""
