"""The sizes, type and layout of a PyTorch matmul, from the shapes and strides of its inputs."""

from typing import Any

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.shapes import LARGEST_SIZE, alignment
from analysis_utils.profiler.events import Inputs

FIRST_MATRIX = {
    **dict.fromkeys(["aten::mm", "aten::bmm", "aten::_int_mm"], 0),
    **dict.fromkeys(["aten::_scaled_mm", "aten::_scaled_mm_v2"], 0),
    **dict.fromkeys(["aten::_grouped_mm", "aten::_scaled_grouped_mm"], 0),
    **dict.fromkeys(["aten::addmm", "aten::addmm_", "aten::_addmm_activation"], 1),
    **dict.fromkeys(["aten::baddbmm", "aten::baddbmm_"], 1),
}
"""PyTorch's matmuls, each with the place of A among its inputs: a bias comes first."""
_TYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64", "signed char": "int8"}


def product(op: str, inputs: Inputs, kernel: str = "") -> dict[str, Any] | None:
    """The sizes, type and layout. None if no shapes were recorded, or they make no product."""
    first = FIRST_MATRIX[op]
    a, b = inputs.sizes(first), inputs.sizes(first + 1)
    is_grouped = "grouped" in op
    if not ({len(a), len(b)} <= {2, 3} and (is_grouped or len(a) == len(b)) and a[-1] == b[-2]):
        return None
    sizes = {"batch": [*a[:-2], *b[:-2], 1][0], "m": a[-2], "n": b[-1], "k": a[-1]}
    if not all(1 <= size <= LARGEST_SIZE for size in sizes.values()):
        return None
    dtype = _dtype("".join(inputs.types[first : first + 1]), kernel)
    places = [first, first + 1, max(len(inputs.strides) - 1, first + 2)]  # `out` comes last
    strides = list(map(inputs.strides_of, places))
    if min(map(len, strides[:2])) < 2:
        contiguous = kernel_names.named_contiguous(kernel)
        layout: dict[str, Any] = {
            "contiguous": contiguous,
            "leading": 0,
            "result_leading": 0,
            "strides": "",
        }
    else:
        layout = _layout(sizes, strides, has_result=op.endswith(("::mm", "bmm", "addmm")))
    if dtype.startswith("float4"):  # two numbers in each element
        sizes["k"] *= 2
        layout["leading"] *= 2
    if is_grouped:
        sizes = _in_groups(sizes, (len(a), len(b)), inputs)
    return {"op": op.removeprefix("aten::"), **sizes, "dtype": dtype, **layout}


def _in_groups(sizes: dict[str, int], ranks: tuple[int, int], inputs: Inputs) -> dict[str, int]:
    """As a batch of equal products. The offsets that split the tokens are not in a trace."""
    split = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}.get(ranks)
    offsets = [inputs.sizes(i) for i, name in enumerate(inputs.types) if name == "int"]
    groups = max([sizes["batch"], *(found[0] for found in offsets if len(found) == 1)])
    return sizes | {"batch": groups} | ({split: -(-sizes[split] // groups)} if split else {})


def _dtype(written: str, kernel: str) -> str:
    name = written.removeprefix("c10::").lower()
    is_tf32 = name == "float" and kernel_names.uses_tensor_cores(kernel)
    return "tf32" if is_tf32 else _TYPE_NAMES.get(name, name)


def _layout(sizes: dict[str, int], strides: list[list[int]], has_result: bool) -> dict[str, Any]:
    a, a_leading = _matrix("mk", sizes, strides[0])
    b, b_leading = _matrix("kn", sizes, strides[1])
    is_given = has_result and len(strides[2]) >= 2  # as `out`
    c, c_leading = _matrix("mn", sizes, strides[2]) if is_given else ("n", sizes["n"])
    leading = min(a_leading, b_leading, key=lambda length: alignment(min(length, LARGEST_SIZE)))
    lengths = {
        "leading": min(leading, LARGEST_SIZE),
        "result_leading": min(c_leading, LARGEST_SIZE),
    }
    each = zip([a, b, c], [a_leading, b_leading, c_leading], strict=True)
    wider = [length if length > sizes[name] else 0 for name, length in each]
    text = "x".join(map(str, wider)) if any(wider) else ""
    return {"contiguous": a + b + c, "strides": text} | lengths


def _matrix(names: str, sizes: dict[str, int], strides: list[int]) -> tuple[str, int]:
    """Its contiguous size and its leading dimension. PyTorch copies what BLAS could not read."""
    rows, columns = names[0], names[1]
    row_stride, column_stride = strides[-2:]
    if row_stride == 1 and column_stride >= sizes[rows] and (column_stride, sizes[rows]) != (1, 1):
        return rows, column_stride
    is_read_in_place = column_stride == 1 and row_stride >= sizes[columns]
    return columns, row_stride if is_read_in_place else sizes[columns]
