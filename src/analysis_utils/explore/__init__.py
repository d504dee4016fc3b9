"""Explore a run with ipywidgets, in JupyterLab."""

from analysis_utils.explore.explorer import Explorer

__all__ = ["Explorer"]
