"""What a log's kernel names and launch grids state outright."""

import math
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from analysis_utils.gemm.shapes import ROW_MAJOR
from analysis_utils.profiler import communication

# An instruction's size (s64x128x16gemm, MI16x16x1) or a slicing (sliced1x4) follows a letter.
_TILE = re.compile(r"(?:^|[_ ]|tilesize|MT)([1-9]\d{1,2})x(8|[1-9]\d{1,2})(?!\d)")
_ALIGNMENT = re.compile(r"align[abc]?(\d{1,2})")
_TRANSPOSES = re.compile(r"_([nt]{2})(?![a-z])|_([NT]{2})[NT](?![A-Za-z])")
_TENSILE_TRANSPOSES = re.compile(r"Cijk_(Ailk|Alik)_(Bljk|Bjlk)")
_TENSOR_CORES = re.compile(r"tensorop|s1688|s16816|tf32|xf32|nvjet", re.IGNORECASE)
_PLAIN_FLOAT32 = re.compile(
    r"(?<![a-z])sgemm|scudnn|f32f32_f32f32|grad(?:2d)?_\w*engine\w*<float|Cijk_\w{4}_\w{4}_S(?:B|_B)_"
)
_NARROW = re.compile(r"half|f16|fp16|bfloat", re.IGNORECASE)

LIBRARY_GEMM = "library GEMM"
# The first that fits. Attention and convolution kernels often have "gemm" in their names too.
_PURPOSES = {
    "attention": r"flash_?(?:fwd|bwd|attn)|fmha|attention|attn|sdpa",
    "convolution": r"conv(?!ert)|fprop|dgrad|wgrad|igemm_(?:fwd|bwd|wrw)|winograd|scudnn",
    "custom matmul": r"^_?matmul|^bmm_|^triton_tem|fused_moe_kernel|marlin|deep_gemm",
    LIBRARY_GEMM: r"(?<!fb)gem[mv]|^Cijk_|^nvjet|splitKreduce",
}


def purpose(kernel: str) -> str:
    """What a kernel is for, as far as its name says; otherwise "other"."""
    if communication.is_a_kernel(kernel):
        return "communication"
    # Inductor names a pointwise kernel after all that it fused, such as the bias of an addmm.
    if re.match(r"triton_(?:poi|red|per)_", kernel):
        return "other"
    named = (name for name, words in _PURPOSES.items() if re.search(words, kernel, re.IGNORECASE))
    return next(named, "other")


def short(kernel: str) -> str:
    """Without the C++ around it."""
    if wrapped := re.search(r"Kernel2?<(cutlass\w+)>", kernel):
        return wrapped[1]
    bare = kernel.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.split(r"[<(]", bare)[0] or kernel


def uses_tensor_cores(kernel: str) -> bool:
    return bool(_TENSOR_CORES.search(kernel))


def is_plain_float32(kernel: str) -> bool:
    """Whether a matmul's or a convolution's kernel computes in float32, without tensor cores."""
    if "magma_sgemmEx" in kernel:  # which runs bfloat16 on a GPU that has none
        return True
    is_excepted = uses_tensor_cores(kernel) or _NARROW.search(kernel)
    return bool(_PLAIN_FLOAT32.search(kernel)) and not is_excepted


def named_alignment(kernel: str) -> int | None:
    """The elements that a kernel loads at a time. Plain fp32 kernels always say 1, at no loss."""
    found = _ALIGNMENT.findall(kernel)  # Hopper's kernels state one for each matrix
    return min(map(int, found)) if found and "simt" not in kernel else None


def named_contiguous(kernel: str) -> str:
    """`contiguous` for the PyTorch call that ran this kernel; empty if its name does not say."""
    if found := _TENSILE_TRANSPOSES.search(kernel):
        return ROW_MAJOR["NT"[found[1] == "Alik"] + "NT"[found[2] == "Bjlk"]]
    found = _TRANSPOSES.search(kernel)
    return ROW_MAJOR[(found[1] or found[2]).upper()] if found else ""


def written_tile(kernel: str) -> tuple[int, int] | None:
    """The output tile in a cuBLAS, CUTLASS or rocBLAS kernel's name."""
    found = _TILE.search(kernel)
    return (int(found[1]), int(found[2])) if found else None


def named_tile(kernel: str) -> tuple[int, int] | None:
    """The same, longer side first: libraries work on the transposed product as often as not."""
    tile = written_tile(kernel)
    return (max(tile), min(tile)) if tile else None


def named_tiles(kernels: Iterable[str]) -> list[tuple[int, int]]:
    return sorted({tile for name in set(kernels) if (tile := named_tile(name))})


def tile_codes(shapes: pd.DataFrame) -> pd.Series:
    """A text that the shapes share whose kernels name the same tile, or none."""
    return shapes.kernel.map({name: str(written_tile(name)) for name in shapes.kernel.unique()})


def persistent_blocks(shapes: pd.DataFrame) -> int | None:
    """The SM count, if kernels launch one block per SM and loop over far more tiles than that."""
    launches = shapes[shapes.grid.str.fullmatch(r"\d{1,9}(?:x\d{1,9}){0,2}")]
    blocks = []
    for (kernel, grid), alike in launches.groupby(["kernel", "grid"]):
        if tile := named_tile(kernel):
            launched = math.prod(map(int, grid.split("x")))
            tiles = alike.batch * alike.m * alike.n / math.prod(tile)
            blocks += [launched] * int((tiles > 1.5 * launched).sum())
    # Clusters of blocks can leave a few SMs unused, so the largest common launch counts.
    sizes, counts = np.unique(blocks, return_counts=True)
    common = sizes[(counts >= 3) & (counts >= 0.1 * len(blocks))]
    return int(common.max()) if len(common) and common.max() > 0 else None
