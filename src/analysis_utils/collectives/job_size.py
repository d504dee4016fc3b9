"""How many ranks a job had, from every clue in its logs.

Each clue is a floor: a communicator may be a sub-group, and a launcher may speak of one node. So
the largest counts. The patterns are for text in lower case, and start with a word, for speed.
"""

import re
from dataclasses import dataclass

from analysis_utils.collectives.log_lines import Line
from analysis_utils.files.sources import Source

_SAMPLE = 2**21
_N = r"(\d{1,6})(?![\d-]|\.\d)"
_IS = r"['\"]?[ =:.]{1,60}"

_JOB_SIZES = [
    rf"world(?<![a-z]_world)(?<!parallel world)[ _-]?size{_IS}{_N}",
    rf"global_world_sizes=\[{_N}",  # torchrun
    rf"dist_world_size={_N}",  # DeepSpeed
    rf"nranks[ =]{_N}",  # NCCL
    rf"initialization options: size: {_N}",  # PyTorch
    rf"member: \d+/{_N}",  # Lightning
    rf"starting with {_N} processes",
    rf"num[ _-]processes{_IS}{_N}",  # Accelerate
    rf"slurm_ntasks={_N}",
    rf"\(total\) +\(total\)\s+(?:[\d-]+ +){{4}}{_N}",  # RAS: the job's GPUs
    rf"per comm +in group\s+(?:[\d-]+ +){{5}}{_N}",  # RAS: its first communicators
]
_PART_SIZES = [rf"world[ _-]?size{_IS}{_N}", rf"num_gpus[ =]{_N}"]
_PREFIX = re.compile(r"\[rank(\d{1,6})\]:")
_RANKS = [
    rf"rank {_N}\]",
    rf"rank +: {_N} \(local_rank",  # torchrun's list of failures
    rf"local_rank: {_N}",
    rf"global[ _]rank[:=] ?{_N}",
    rf"\[{_N}\] is setting up nccl",
    rf"timeout from +rank {_N}",
    rf"\[default{_N}\]:",
    rf"connected peer ranks is ?: {_N}",  # gloo counts the others
]
_RANK_LIST = re.compile(r"ranks['\"]?[ =:]{1,3}\[(\d{1,6}(?:, ?\d{1,6})*+)\]")
_PER_NODE = rf"nproc[_-]per[_-]node{_IS}{_N}"
_NODES = [rf"nnodes[ =]{_N}", rf"min_nodes +: {_N}"]
_CLOSED = re.compile(r"sending process (\d+) closing signal")
_SHARDED = re.compile(
    r"optype=(?:_allgather_base|_reduce_scatter_base), "
    r"numelin=(\d{1,15}), numelout=(\d{1,15}),"
)
_MOST_RANKS = 2**20


@dataclass(frozen=True)
class JobSize:
    least: int
    is_stated: bool
    """Whether a line gives this number as a size. If not, higher ranks may well exist."""
    prefixed: set[int]
    """The ranks that have some output in the log."""


def read(sources: list[Source], lines: list[Line]) -> JobSize:
    """`lines` are those of the hang, which may have been wrapped or lie far from either end."""
    first_of = {line.file: line.end for line in reversed(lines)}
    texts = [_sample(source, first_of.get(source, 0)) for source in sources]
    texts.append("\n".join(line.text for line in lines).lower())
    stated = max(map(_stated_size, texts))
    prefixed = {int(rank) for text in texts for rank in set(_PREFIX.findall(text))}
    least = max(stated, max(prefixed, default=0) + 1, *map(_implied_size, texts))
    return JobSize(least, stated == least, prefixed)


def _sample(source: Source, hang: int) -> str:
    """Ranks speak as a job starts, hangs and ends."""
    data = source.utf8
    if len(data) > 3 * _SAMPLE:
        around = data[max(hang - _SAMPLE // 2, 0) : hang + _SAMPLE // 2]
        data = b"\n".join([data[:_SAMPLE], around, data[-_SAMPLE:]])
    return data.lower().decode("latin-1")


def _largest(patterns: list[str], text: str) -> int:
    return max((int(n) for pattern in patterns for n in set(re.findall(pattern, text))), default=0)


def _stated_size(text: str) -> int:
    launched = _largest([_PER_NODE], text) * _largest(_NODES, text)
    return max(_largest(_JOB_SIZES, text), launched if launched < _MOST_RANKS else 0)


def _implied_size(text: str) -> int:
    listed = (int(rank) for ranks in set(_RANK_LIST.findall(text)) for rank in ranks.split(","))
    highest_rank = max(_largest(_RANKS, text), max(listed, default=0))
    # When a worker fails, torchrun closes the others. A restart would add new processes.
    before_failure, failure, _ = text.partition("failed (exitcode")
    closed = len(set(_CLOSED.findall(before_failure))) + bool(failure)
    parts = _largest([*_PART_SIZES, _PER_NODE], text)
    return max(highest_rank + 1, closed, parts, _most_shards(text))


def _most_shards(text: str) -> int:
    """An all_gather of 512 elements into 4,096 has 8 members."""
    pairs = (sorted(map(int, pair)) for pair in set(_SHARDED.findall(text)))
    shards = (whole // part for part, whole in pairs if part and whole % part == 0)
    return max((number for number in shards if number < _MOST_RANKS), default=0)
