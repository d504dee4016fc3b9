"""Numbers and lists, as a sentence needs them."""

import math
import re
from collections.abc import Iterable

from analysis_utils.privacy import LONGEST_SECRET, redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def percent(fraction: float, signed: bool = False) -> str:
    """Whole percents from 10% up, and one decimal below that or just short of 100%."""
    if 0 < abs(100 * fraction) < 0.05 and not signed:
        return "under 0.1%"
    return _percent_number(fraction, _decimals(fraction), signed) + "%"


def _decimals(fraction: float) -> int:
    return 0 if 9.95 <= abs(100 * fraction) < 99 or abs(fraction) >= 0.9995 else 1


def _percent_number(fraction: float, decimals: int, signed: bool) -> str:
    return f"{100 * fraction:{'+' if signed else ''}z,.{decimals}f}".replace("-", "−")


def percent_interval(value: float, low: float, high: float, signed: bool = False) -> str:
    """As in "11% (9 to 14%)". All three get a decimal if the ends would look the same."""
    decimals = _decimals(value) if round(100 * low) != round(100 * high) else 1
    middle, first, last = (_percent_number(each, decimals, signed) for each in (value, low, high))
    return f"{middle}% ({first} to {last}%)"


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    if 0 < abs(value) < 1e-4:
        return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}".replace("-", "−")
    return (f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}").replace("-", "−")


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(seconds) >= 0.9995 * scale:
            return f"{number(seconds / scale)} {unit}"
    is_a_rounding_error = abs(seconds) < 1e-15
    return "0 s" if is_a_rounding_error else f"{number(seconds * 1e9)} ns"


def listing(items: Iterable[object], last: str = "and", limit: int = 8) -> str:
    words = [str(item) for item in items]
    if len(words) > limit:
        words = [*words[: limit - 1], f"{len(words) - limit + 1:,} more"]
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranges(numbers: Iterable[int], limit: int = 12) -> str:
    """0, 1, 2, 3, 8 becomes "0-3, 8"."""
    values = sorted(set(numbers))
    spans: list[list[int]] = []
    shown = 0
    for value in values:
        if spans and value == spans[-1][1] + 1:
            spans[-1][1] = value
        elif len(spans) < limit:
            spans.append([value, value])
        else:
            break
        shown += 1
    text = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in spans)
    return f"{text} and {len(values) - shown:,} more" if shown < len(values) else text


def numbered(noun: str, numbers: Iterable[int], limit: int = 12) -> str:
    """As in "step 4", or "ranks 0-3, 8"."""
    distinct = set(numbers)
    return f"{noun if len(distinct) == 1 else noun + 's'} {ranges(distinct, limit)}"


def lines(numbers: Iterable[int]) -> str:
    return numbered("line", numbers, limit=6)


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentences(*parts: str) -> str:
    """Those that are not empty, one after another."""
    return " ".join(filter(None, parts))


def shorten(text: str, width: int = 60) -> str:
    """For quoting. Secrets go first, since the part of one that a cut leaves may not be known."""
    return cut(redact(text[: width + LONGEST_SECRET]), width)


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def printable(text: str) -> str:
    """Text from a file must not be able to drive the terminal that shows it."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def folded(path: str) -> str:
    """A module's path with * for each index: layers.3.mlp becomes layers.*.mlp."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", path)


def modules_text(paths: list[str]) -> str:
    """As in "layers.*.mlp (up_proj, down_proj)"."""
    by_parent: dict[str, list[str]] = {}
    for path in paths:
        path = re.sub(
            r"^\d+(?=\.|$)", r"model[\g<0>]", path
        )  # a Sequential only numbers its layers
        by_parent.setdefault(path.rpartition(".")[0], []).append(path)
    texts = []
    for parent, alike in by_parent.items():
        names = ", ".join(path.rpartition(".")[2] for path in alike)
        texts += [f"{parent} ({names})"] if parent and alike[1:] else alike
    return listing(texts, limit=3)
