"""Timing a linear layer on its own device: as it is, padded in each call, and resized for good."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from analysis_utils.advice.copies import LayerWork
from analysis_utils.advice.pytorch.layers import is_transposed
from analysis_utils.advice.pytorch.padded_linear import padded_linear, type_of_product

ROUNDS = 11
_SHORTEST_SAMPLE, _MOST_CALLS = 0.005, 50
"""A sample repeats its call, so that the host runs ahead of a GPU as it does in a model."""


class Setting(NamedTuple):
    """What decides a layer's speed, beside its sizes."""

    device: Any
    stored_as: Any
    runs_as: Any
    precision: str
    has_bias: bool
    is_transposed: bool


def setting_of(module: Any) -> Setting:
    weight, matmul = next(module.parameters()), torch.backends.cuda.matmul
    # Once PyTorch 2.9's way to choose tf32 was used, the older ways to read it raise an error.
    precision = str(getattr(matmul, "fp32_precision", None) or matmul.allow_tf32)
    types = weight.dtype, type_of_product(weight)
    return Setting(weight.device, *types, precision, module.bias is not None, is_transposed(module))


@cache  # so that a second `pad` decides as the first did, whatever the noise
def time_three_ways(work: LayerWork, setting: Setting) -> np.ndarray | None:
    """A row for each round, with the seconds of all the calls: plain, padded and resized.

    None if the memory does not suffice. The model's own tensors and random state are not touched.
    """
    extra = work.new_inputs - work.inputs, work.new_outputs - work.outputs
    try:
        with torch.inference_mode(False):
            operands = _operands(work, work.inputs, work.outputs, setting)
            resized = _operands(work, work.new_inputs, work.new_outputs, setting)
            ways = [
                _passes(functional.linear, operands, work, setting),
                _passes(partial(padded_linear, extra=extra), operands, work, setting),
                _passes(functional.linear, resized, work, setting),
            ]
            return _in_turns(ways, setting.device) * (work.backward or work.forward)
    except torch.cuda.OutOfMemoryError:
        return None


def _operands(work: LayerWork, inputs: int, outputs: int, setting: Setting) -> list[Any]:
    """The input, the weight, the bias and the output's gradient. Zeros would draw less power."""
    generator = torch.Generator(setting.device).manual_seed(0)
    drawn = partial(
        torch.randn, generator=generator, device=setting.device, dtype=setting.stored_as
    )
    weight = drawn(inputs, outputs).T if setting.is_transposed else drawn(outputs, inputs)
    return [
        drawn(work.tokens, inputs, dtype=setting.runs_as).requires_grad_(work.input_gradients > 0),
        weight.requires_grad_(work.weight_gradients > 0),
        drawn(outputs) if setting.has_bias else None,
        drawn(work.tokens, outputs, dtype=setting.runs_as) if work.backward else None,
    ]


def _passes(
    linear: Callable[..., Any], operands: list[Any], work: LayerWork, setting: Setting
) -> Callable[[], None]:
    """One backward pass, with the forward passes that go with it: two under checkpointing."""
    given, weight, bias, gradient = operands
    is_cast = setting.runs_as != setting.stored_as
    learned = [tensor for tensor in (given, weight) if tensor.requires_grad]

    def run() -> None:
        # A training step casts each weight afresh, so autocast must not remember it here.
        cast = torch.autocast(setting.device.type, setting.runs_as, is_cast, cache_enabled=False)
        with cast, torch.set_grad_enabled(bool(learned)):
            for _ in range(max(work.forward // work.backward, 1) if learned else 1):
                result = linear(given, weight, bias)
        if learned:
            torch.autograd.grad(result, learned, gradient)

    return run


def _in_turns(ways: list[Callable[[], None]], device: Any) -> np.ndarray:
    """Each round starts with another way, so that a drift in the clock hits all alike."""
    for way in ways:  # to warm up
        way()
    calls = min(math.ceil(_SHORTEST_SAMPLE / _seconds(ways[0], 1, device)), _MOST_CALLS)
    seconds = np.zeros((ROUNDS, len(ways)))
    for turn in range(ROUNDS):
        for which in np.roll(range(len(ways)), turn):
            seconds[turn, which] = _seconds(ways[which], calls, device)
    return seconds


def _seconds(way: Callable[[], None], calls: int, device: Any) -> float:
    wait = partial(torch.cuda.synchronize, device)
    if device.type != "cuda":
        wait = getattr(torch, device.type).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        way()
    wait()
    return (time.perf_counter() - start) / calls
