"""The model of a sweep. `fitting` runs its stages (docs/sweeps.md); users get `fitted_model`."""
