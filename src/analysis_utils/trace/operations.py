"""What a trace's operations multiply: the sizes of each matmul, and each call of attention."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from analysis_utils.gemm.read.products import FIRST_MATRIX, product
from analysis_utils.gemm.shapes import LARGEST_SIZE
from analysis_utils.profiler.events import Event, Inputs, args_of
from analysis_utils.profiler.timeline import Spans, Timeline, sequence_of

TRANSFORMER_ENGINE = ("_Linear", "_LayerNormLinear")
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


# Attention


@dataclass
class Attention:
    """One call, forward or backward."""

    sizes: dict[str, Any]
    """Under the names that `predict_attention` takes. Empty if no shapes were recorded."""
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
        span = Event(pid=first.pid, tid=first.tid, ts=first.ts, dur=second.end - first.ts)
        if first.tid == second.tid and not args_of(first, Inputs).sizes(0):
            yield Attention({}, [span], [first, second], was_asked_fused=False)
        if not (scores and values and first.tid == second.tid):
            continue
        made = scores["batch"], scores["m"], scores["n"]
        is_between = math.prod(args_of(softmax, Inputs).sizes(0)) == math.prod(made)
        if is_between and made == (values["batch"], values["m"], values["k"]):
            heads = {"batch": 1, "heads": scores["batch"], "kv_heads": scores["batch"]}
            lengths = {"queries": scores["m"], "keys": scores["n"], "head_size": scores["k"]}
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
            sizes = call.sizes and call.sizes | {"backward": True}
            backward = Attention(sizes, [], [], call.was_asked_fused)
            passes |= dict.fromkeys(range(min(numbers), max(numbers) + 1), backward)
    for node in timeline.backward_nodes if passes else ():
        if found := passes.get(sequence_of(node)):
            found.spans.append(node)
    for matmul in products if passes else ():
        if found := passes.get(timeline.differentiates(matmul)):
            found.products.append(matmul)
    return list({id(call): call for call in passes.values() if call.products}.values())
