"""The fitted model. `fitting` runs its stages (docs/sweeps.md), and `public` is what users get."""
