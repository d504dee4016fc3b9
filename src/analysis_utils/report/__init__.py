"""Findings as things to display, and their export to HTML."""

from analysis_utils.report.sections import Report

__all__ = ["Report"]
