"""GPUs go by longer and shorter names."""

from analysis_utils.files.tables import words


def names_differ(old: str, new: str) -> bool:
    """False for H100 and NVIDIA H100 80GB HBM3, and where either is unnamed."""
    first, second = set(words(old)), set(words(new))
    return not (first <= second or second <= first)
