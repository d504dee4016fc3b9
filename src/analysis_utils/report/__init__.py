"""What a notebook displays: sentences, tables and figures; and a notebook as one HTML page."""

from analysis_utils.report.common import Report

__all__ = ["Report"]
