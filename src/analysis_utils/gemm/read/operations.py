"""What a trace's operations multiply: the sizes of each matmul, and each call of attention."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.shapes import LARGEST_SIZE, alignment
from analysis_utils.traces.events import Event, Inputs, args_of
from analysis_utils.traces.timeline import Spans, Timeline, sequence_of

FIRST_MATRIX = {
    **dict.fromkeys(["aten::mm", "aten::bmm", "aten::_int_mm"], 0),
    **dict.fromkeys(["aten::_scaled_mm", "aten::_scaled_mm_v2"], 0),
    **dict.fromkeys(["aten::_grouped_mm", "aten::_scaled_grouped_mm"], 0),
    **dict.fromkeys(["aten::addmm", "aten::addmm_", "aten::_addmm_activation"], 1),
    **dict.fromkeys(["aten::baddbmm", "aten::baddbmm_"], 1),
}
"""PyTorch's matmuls, each with the place of A among its inputs: a bias comes first."""
TRANSFORMER_ENGINE = ("_Linear", "_LayerNormLinear")
_TYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64", "signed char": "int8"}
_ATTENTION = re.compile(r"aten::_?scaled_dot_product_\w*attention\w*")
_MOST_OPERATIONS = 1000
_SOFTMAX = ("aten::_softmax", "aten::_safe_softmax")


# Matmuls


def matmuls(timeline: Timeline) -> list[Event]:
    """Each product once, though it may be recorded at several depths.

    Autocast, DTensor and fp8 tensors call the operation again with what really runs, so the inner
    one counts. Any other inner matmul is how the CPU or the meta device implements the outer one.
    """
    names = {*FIRST_MATRIX, *TRANSFORMER_ENGINE}
    found = [event for event in timeline.operations if event.name in names]
    spans, wrappers, parts = Spans(found), set(), set()
    for inner in sorted(found, key=lambda event: (event.ts, -event.dur)):
        if outer := spans.parent(inner):
            is_called_again = inner.name == outer.name or "scaled" in inner.name
            if is_called_again and id(outer) not in parts:
                wrappers.add(id(outer))
            else:
                parts.add(id(inner))
    return [event for event in found if id(event) not in wrappers and id(event) not in parts]


def operands(event: Event, kernel: str) -> dict[str, Any] | None:
    """`product` for an event of a trace."""
    op, inputs = event.name, args_of(event, Inputs)
    if op not in TRANSFORMER_ENGINE:
        return product(op, inputs, kernel)
    found = product("aten::mm", _as_a_product(op, inputs), kernel)
    return found and found | {"op": op}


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


def _as_a_product(op: str, inputs: Inputs) -> Inputs:
    """A linear layer of Transformer Engine. `_Linear` takes its weight first, and others second."""
    tensors = [sizes for place in range(len(inputs.dims)) if len(sizes := inputs.sizes(place)) > 1]
    if len(tensors) < 2:
        return Inputs()
    weight, given = tensors[:2] if op == "_Linear" else tensors[1::-1]
    if op == "_Linear":  # older releases put the weight's copies before the input
        given = next((sizes for sizes in tensors if sorted(sizes) != sorted(weight)), given)
    k = given[-1]
    dims = [[math.prod(given[:-1]), k], weight[::-1]]
    return Inputs(dims, strides=[[k, 1], [1, k]], types=inputs.types)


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


# Attention


@dataclass
class Attention:
    """One call, forward or backward."""

    sizes: dict[str, Any]
    """Under the names that `predict_attention` takes."""
    spans: list[Event]
    """The stretches of the host's time in which its kernels were launched."""
    products: list[Event] = field(default_factory=list)
    """Its matmuls; none if it ran as one kernel."""
    was_asked_fused: bool = True
    """Whether the code called scaled_dot_product_attention."""


def attention(timeline: Timeline, products: list[Event]) -> list[Attention]:
    """Every call of PyTorch's own attention, and every product, softmax and product in a row."""
    calls = Spans(event for event in timeline.operations if _ATTENTION.fullmatch(event.name))
    asked = {id(e): Attention(sizes, [e]) for e in calls.outermost() if (sizes := _asked_for(e))}
    outside = []
    for matmul in products:
        around = calls.around(matmul)
        if around and id(around[-1]) in asked:
            asked[id(around[-1])].products.append(matmul)
        else:
            outside.append(matmul)
    forward = [*asked.values(), *_written_out(timeline, outside)]
    return forward + _backward_passes(timeline, forward, outside)


def _asked_for(event: Event) -> dict[str, Any] | None:
    inputs, is_backward = args_of(event, Inputs), "backward" in event.name
    sizes = attention_sizes(inputs.sizes(is_backward), inputs.sizes(is_backward + 1))
    # In every signature, is_causal is the first flag after the dropout.
    values = " ".join(map(str, inputs.values))[:2000]
    flag = re.search(r"\d\.\d*(?:e-\d+)? .*?(True|False)", values)
    return sizes and sizes | {"causal": bool(flag and flag[1] == "True"), "backward": is_backward}


def attention_sizes(query: list[int], key: list[int]) -> dict[str, Any] | None:
    """From the shapes of two tensors, which end in heads, tokens and the head size."""
    if min(len(query), len(key)) < 3 or not 0 < min(query + key) <= max(query + key) < 2**31:
        return None
    return {
        "batch": min(math.prod(query[:-3]), LARGEST_SIZE),
        "heads": query[-3],
        "kv_heads": math.gcd(key[-3], query[-3]),
        "queries": query[-2],
        "keys": key[-2],
        "head_size": query[-1],
    }


def _written_out(timeline: Timeline, products: list[Event]) -> Iterator[Attention]:
    """Its mask is a tensor, whose values a trace lacks, so it is taken to hide nothing."""
    softmaxes = Spans(event for event in timeline.operations if event.name in _SOFTMAX).outermost()
    in_order = sorted([*products, *softmaxes], key=lambda e: (str(e.pid), str(e.tid), e.ts))
    for (first, softmax), second in zip(pairwise(in_order), in_order[2:], strict=False):
        if softmax.name not in _SOFTMAX or "bmm" not in first.name or "bmm" not in second.name:
            continue
        scores, values = operands(first, ""), operands(second, "")
        if not (scores and values and first.tid == second.tid):
            continue
        made = scores["batch"], scores["m"], scores["n"]
        is_between = math.prod(args_of(softmax, Inputs).sizes(0)) == math.prod(made)
        if is_between and made == (values["batch"], values["m"], values["k"]):
            heads = {"batch": 1, "heads": scores["batch"], "kv_heads": scores["batch"]}
            lengths = {"queries": scores["m"], "keys": scores["n"], "head_size": scores["k"]}
            span = Event(pid=first.pid, tid=first.tid, ts=first.ts, dur=second.end - first.ts)
            sizes = heads | lengths | {"causal": False, "backward": False}
            yield Attention(sizes, [span], [first, second], was_asked_fused=False)


def _backward_passes(
    timeline: Timeline, forward: list[Attention], products: list[Event]
) -> list[Attention]:
    """Of the calls that ran as products. Autograd numbers their operations one after another."""
    passes: dict[int | None, Attention] = {}
    for call in forward:
        numbers = [n for n in map(sequence_of, call.products) if n is not None]
        if numbers and max(numbers) - min(numbers) < _MOST_OPERATIONS:
            backward = Attention(call.sizes | {"backward": True}, [], [], call.was_asked_fused)
            passes |= dict.fromkeys(range(min(numbers), max(numbers) + 1), backward)
    for node in timeline.backward_nodes if passes else ():
        if found := passes.get(sequence_of(node)):
            found.spans.append(node)
    for matmul in products if passes else ():
        if found := passes.get(timeline.differentiates(matmul)):
            found.products.append(matmul)
    return list({id(call): call for call in passes.values() if call.products}.values())
