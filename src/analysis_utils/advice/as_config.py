"""A model that its own config describes gets that config's advice on its architecture."""

from dataclasses import replace
from typing import Any

from analysis_utils.advice.captured import CapturedModel
from analysis_utils.advice.config import advise_config, understand
from analysis_utils.advice.configs.read import KEYS
from analysis_utils.advice.configs.software import Software
from analysis_utils.advice.result import Advice
from analysis_utils.errors import InputError
from analysis_utils.runs import Finding
from analysis_utils.wording import sentences

_SAME_PARAMETERS = 0.01


def architecture(
    advice: Advice | None, model: CapturedModel
) -> tuple[list[Finding], list[dict[str, Any]]]:
    """The findings and candidates for a new model. They replace the head size in `model.sizes`.

    A head cannot grow alone, and only a config says which sizes must follow it.
    """
    if advice is None:
        return [], []
    heads = model.head_sizes - {advice.facts["sequence_length"]}
    is_a_head = model.sizes["size"].isin(heads) & ~model.sizes.exact.astype(bool)
    model.sizes = model.sizes[~is_a_head].reset_index(drop=True)
    is_unfused = (model.priced.kind == "softmax").any()
    caveat = "Those times are with fused attention." if is_unfused else ""
    findings = [
        replace(finding, detail=sentences(finding.detail, caveat))
        for finding in advice.conclusions
        if finding.key == "redesign"
        or (finding.key == "misaligned" and finding.numbers["size"] in heads)
    ]
    padded = [{size.name: size.instead}.items() for size in advice.facts["sizes"].itertuples()]
    keys = {key for names in KEYS.values() for key in names}
    designs = [
        found
        for found in advice.candidates
        if not found["same_function"]
        and {key: found[key] for key in keys & found.keys()}.items() not in padded
    ]
    return findings, designs


def config_advice(
    model: CapturedModel, module: Any, training: bool, software: Software
) -> Advice | None:
    """None if there is no such config, as for a model that was pruned after it was built."""
    config: Any = getattr(module, "config", None)
    attention = model.priced[model.priced.kind.isin(["attention", "softmax"])]
    if not hasattr(config, "to_dict") or attention.empty or not model.prices.bandwidth:
        return None
    first = attention.iloc[0]
    if first.m != first.n:  # decoding, or attention to another sequence
        return None
    content = config.to_dict() | {"architectures": [type(module).__name__]}
    try:
        understood = understand(content, {}, None)
        if abs(understood.model.parameters / model.captured.parameters - 1) > _SAME_PARAMETERS:
            return None
        is_fused = first.kind == "attention"
        batch = first.batch if is_fused else first.batch // understood.model.heads
        return advise_config(
            model.prices,
            understood,
            content,
            software,
            training=training,
            sequence_length=int(first.m),
            micro_batch=int(batch),
        )
    except InputError:  # a family that only PyTorch can follow
        return None
