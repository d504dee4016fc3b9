"""Which series are rival implementations of one job, as far as their names tell."""

import re
from collections.abc import Iterator

import pandas as pd

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.read.kernel_types import QUANTIZED, named_type
from analysis_utils.gemm.shapes import element_bytes


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{'|'.join(words.split())})(?![a-z])")


_OTHER_WORK = _any_word(
    r"fwd forward fprop bwd backward bprop [dw]?grad dx dw train(?:ing)? inference prefill decode "
    r"qkv mlp ffn attn attention proj gate up down fc\d head bias relu gelu silu softmax norm "
    r"(?:de)?quant\w* cast copy transpose h2d d2h comm allreduce allgather e2e wall launch only "
    rf"(?<!reduce.)overhead cold warm hot sparse {QUANTIZED} "
    r"[ahbv][12]00 mi\d{3}x? l40s? rtx\d*"
)
"""Names that differ in one of these did different work, or did it under other conditions."""
_LAYOUT = _any_word(r"nn(?!\.) nt tn tt")
_REFERENCES = [
    _any_word(
        "base(?:line)? (?<!cutlass.)ref(?:erence)? old before orig(?:inal)? "
        "main master stock default"
    ),
    _any_word(r"(?:cu|roc|hip|open)blas\w* cudnn mkl onednn vendor library"),
    _any_word("(?:py)?torch aten eager native numpy jax xla"),
    _any_word("cutlass naive"),
]
"""The likeliest reference comes first."""
_CHALLENGER = _any_word(
    r"my(?:kernel|gemm|matmul)? mine ours? custom new after opt(?:imi[sz]ed)? tuned patched "
    r"compiled? autotuned? inductor"
)
_OTHER_MAKER = _any_word(
    r"triton cuda cute tilelang deep_?gemm flashinfer fbgemm tvm kernel(?!.only) impl tiled v\d+"
)
_SWITCHED_OFF = re.compile("=(?:false|0|no|off)$")
_SETTING = re.compile(r"(?<!\S)(\S+)=(\S+)")
_NAMES_A_MAKER = re.compile("method|algo|variant|impl|kernel|engine|commit|branch", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")


def rival_groups(series: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Each set of rivals, with the reference first.

    `series` has `series`, `op`, `implementation`, `setup` and `dtype`, in the order of the file.
    A group adds `name`, `job` (what its members have in common, for a reader) and `named_type`.
    """
    parts = pd.DataFrame(map(_parts, series.op, series.implementation), series.index)
    series = series.join(parts)
    for _, same_work in series.groupby(["setup", "stem", "work"], sort=False):
        layouts = same_work.name.str.lower().str.findall(_LAYOUT).str.join(" ")
        if len(set(layouts) - {""}) < 2:  # a name that states none is taken to have the same
            layouts[:] = ""
        for _, group in same_work.groupby([_types(same_work), layouts], sort=False):
            if len(group) > 1 and (group.is_declared.all() or _name_makers(group.name)):
                job = " ".join(filter(None, [group.stem.iloc[0], group.setup.iloc[0]]))
                yield _reference_first(group).assign(job=job)


def left_out(series: pd.DataFrame, compared: set[str]) -> list[str]:
    """For the same table: implementations beside a rival, with which no series was `compared`."""
    parts = pd.DataFrame(map(_parts, series.op, series.implementation), series.index)
    found = [group.name[~group.series.isin(compared)] for group in rival_groups(series)]
    series = series.join(parts).assign(maker=parts.name.map(maker))
    for _, job in series[series.maker != ""].groupby(["setup", "stem"], sort=False):
        is_compared = job.series.isin(compared).groupby(job.maker).transform("any")
        # Where each name states its own data type, the notes say that they are no rivals.
        is_typed = (job.named_type != "") | job.name.str.lower().str.contains(QUANTIZED)
        if job.maker.nunique() > 1 and (job.is_declared.all() or is_compared.any()):
            found.append(job.name[~is_compared & ~is_typed])
    return list(dict.fromkeys(name for names in found for name in names))


def maker(name: str) -> str:
    """The words of a name that tell who made it, such as triton in triton_bwd."""
    patterns = [*_REFERENCES, _CHALLENGER, _OTHER_MAKER]
    return " ".join(word for pattern in patterns for word in pattern.findall(name.lower()))


def _parts(op: str, implementation: str) -> dict[str, object]:
    """ "qkv cublas bias=1" has the name cublas, and the stem "qkv bias=1"."""
    settings = []
    if not implementation:
        settings = [found for found in _SETTING.finditer(op) if _NAMES_A_MAKER.search(found[1])]
    if settings:
        name, stem = settings[0][2], op.replace(settings[0][0], "")
    elif implementation:
        name, stem = implementation, "".join(op.rsplit(implementation, 1))
    else:
        name = _SETTING.sub("", op).strip()
        stem = " ".join(found[0] for found in _SETTING.finditer(op))
    return {
        "name": name,
        "stem": " ".join(word for word in stem.split() if word != "gemm"),
        "work": " ".join(sorted(_OTHER_WORK.findall(name.lower()))),
        "named_type": named_type(name),
        "is_declared": bool(implementation or settings),
    }


def _types(group: pd.DataFrame) -> pd.Series:
    """A name that states no type has that of the table, or else its rivals' one ordinary type."""
    stated = set(group.named_type) - {""}
    usual = named_type(group.dtype.iloc[0])
    if not usual and len(stated) == 1 and (element_bytes(min(stated)) or 0) >= 2:
        usual = min(stated)
    return group.named_type.replace("", usual)


def _name_makers(names: pd.Series) -> bool:
    """Whether names of operations differ in who made them: torch.mm and torch.bmm do not."""
    return len({(kernel_names.written_tile(name), maker(name)) for name in names}) > 1


def _reference_first(group: pd.DataFrame) -> pd.DataFrame:
    """The library, or the older version; otherwise the first in the file."""
    names = group.name.str.lower().tolist()
    bare = [re.sub(r"[\d.]+", "", name) for name in names]
    are_versions = len(set(bare)) == 1 and not any(map(kernel_names.written_tile, names))

    def rank(position: int) -> tuple[int, list[int]]:
        name = names[position]
        version = list(map(int, _NUMBER.findall(name))) if are_versions else []
        if _SWITCHED_OFF.search(name):
            return -1, version
        if _CHALLENGER.search(name):
            return len(_REFERENCES) + 1, version
        ranks = (i for i, pattern in enumerate(_REFERENCES) if pattern.search(name))
        return next(ranks, len(_REFERENCES)), version

    return group.iloc[sorted(range(len(names)), key=rank)]
