"""Which names mean a call to other ranks: those of kernels, and those of a user's timers."""

import re
from functools import cache

_KERNELS = re.compile(
    "|".join(
        [
            r"(?i:[nr]ccl|msccl)",  # with the symmetric ones, such as ncclSymkDevKernel_AllReduce
            r"cross_device_reduce",  # vLLM's and SGLang's own all-reduce
            # PyTorch's symmetric memory, FlashInfer and TensorRT-LLM. Not "small_reduce".
            r"(?<![a-z])(?i:all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)",
            r"All(?:[Rr]educe|[Gg]ather|[Tt]o[Aa]ll)|ReduceScatter",
            # DeepEP, which DeepSeek's own traces call dpsk::ep. Its other kernels are local.
            r"(?:deep_ep|dpsk::ep)::(?:\w+::)*(?:intra|inter)node\w*::(?!get_|clean)",
            r"userbuffers_",  # Transformer Engine
        ]
    )
)
# Inductor names a kernel after all that it fused, even a wait for an all-reduce.
_COMPILED = re.compile(r"triton_(?:poi|red|per|tem)_")
_OPERATION = re.compile(
    r"(?i:send_?recv|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|broadcast|reduce"
    r"|notify_dispatch|cached_notify|dispatch|combine|barrier)"
)

_SURELY_A_CALL = re.compile(
    r"send|rec[ve]|all.?reduce|all.?gather|reduce.?scatter|broadcast|bcast|barrier|p2p"
    r"|all.?(?:to|2).?all|a2a|[nr]ccl|gloo|mpi(?![a-z])(?<![a-z]mpi)"
)
# Clipping the gradients takes an all-reduce of their norm.
_LIKELY_A_CALL = re.compile(
    r"reduce|gather|scatter|comm(?!it|and|on)|wait|(?<!a)sync|clip|collective"
)
_LOCAL = re.compile(
    r"data(?!.?parallel)|load|batch|input|fetch|queue|disk|(?<![a-z])io(?![a-z])|h2d|d2h|cuda"
    r"|checkpoint|ckpt|save|log(?!it)|(?<![a-z])gc(?![a-z])"
)


@cache
def is_a_kernel(name: str) -> bool:
    """Whether a GPU kernel exchanges data with other ranks, and so may wait for them."""
    return not _COMPILED.match(name) and bool(_KERNELS.search(name))


def operation_of(kernel: str) -> str:
    """As in "AllReduce" or "dispatch"."""
    found = _OPERATION.search(re.split("[<(]", kernel.replace("(anonymous namespace)", ""))[0])
    return found[0] if found else "communication"


def is_a_call(timer: str) -> bool:
    """True for "grad_sync" and "comm_wait". A timer such as "data_wait" waits for no rank."""
    name = timer.lower()
    if _SURELY_A_CALL.search(name):
        return True
    return bool(_LIKELY_A_CALL.search(name)) and not _LOCAL.search(name)


def direction(operation: str) -> str:
    """One of "send", "recv" and "both" for a call between two ranks; empty for a collective."""
    name = operation.lower()
    sends, receives = "send" in name, bool(re.search("rec[ve]", name))
    if sends != receives:
        return "send" if sends else "recv"
    return "both" if sends or "p2p" in name else ""
