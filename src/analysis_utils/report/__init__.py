"""Findings as things to display, and their export to HTML."""

from analysis_utils.report.analysis import Report

__all__ = ["Report"]
