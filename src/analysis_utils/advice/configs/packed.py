"""The bytes that one weight takes, in a data type or in a quantized checkpoint."""

from typing import Any, NamedTuple

_WIDTHS = {"float32": 4, "tf32": 4, "fp8": 1, "float8": 1, "int8": 1, "fp4": 0.5625}
"""4-bit floats have a scale of one byte for each 16 weights."""
_SCALES = 1.06
"""The scales and zero points of a quantized matrix add about this much."""


class Packed(NamedTuple):
    """The bytes of one quantized weight."""

    least: float
    usual: float
    most: float


def width_of(dtype: str) -> float:
    return next((width for name, width in _WIDTHS.items() if name in dtype), 2)


def packed_in(content: dict[str, Any]) -> Packed | None:
    """From a config's `quantization_config`. None if it has none."""
    if not isinstance(how := content.get("quantization_config"), dict) or not how:
        return None
    bits = how.get("bits") or 4 * bool(how.get("load_in_4bit")) or 8 * bool(how.get("load_in_8bit"))
    if isinstance(bits, int | float) and 0 < bits < 16:
        width = bits / 8 * _SCALES
    elif (width := width_of(str(how.get("quant_method")).lower())) >= 2:
        return Packed(0.5, 1, 2)  # an unknown scheme
    # Some layers are often left in 16 bits.
    return Packed(width / _SCALES, width, width + 0.1 * (2 - width))
