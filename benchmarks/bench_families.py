"""The parameters that advice states for each causal language model of transformers, by default."""

import json
from collections import Counter

import transformers
from measuring import header, row
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import analysis_utils as au
from analysis_utils.advice.configs.read import from_config, read_config
from analysis_utils.advice.pytorch import capture


def guessed_and_true():
    """For the configs that the table of families reads alone, and that transformers builds."""
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            config = json.loads(transformers.AutoConfig.for_model(name).to_json_string(False))
            guess = from_config(read_config(config)).model.parameters
            model, _ = capture.from_config(read_config(config), 1, 1, None)
        except Exception:  # some classes have no usable defaults
            continue
        yield config, guess, model.num_parameters()


def verdict(count, true):
    return "right" if abs(count / true - 1) <= 0.01 else "wrong"


def main():
    guessed, advised = Counter(), Counter()
    for config, guess, true in guessed_and_true():
        guessed[verdict(guess, true)] += 1
        try:
            advice = au.advise(config=config, gpu="h100", sequence_length=512, micro_batch=2)
            advised[verdict(advice.summary["parameters"], true)] += 1
        except au.InputError:
            advised["refused"] += 1
    header("parameters", "within 1%", "wrong", "refused")
    for name, found in {"without transformers": guessed, "with it": advised}.items():
        row(name, found["right"], found["wrong"], found["refused"])


if __name__ == "__main__":
    main()
