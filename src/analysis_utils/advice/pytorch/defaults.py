"""What transformers assumes for a family that it cannot build as a language model alone."""

from typing import Any

_KEYS = ("hidden_act", "hidden_activation")


def activation_of(model_type: str) -> dict[str, Any]:
    """It tells whether the MLP has a gate. Empty for a family that transformers lacks."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        return {}
    content = transformers.AutoConfig.for_model(model_type).get_text_config().to_dict()
    return {key: content[key] for key in _KEYS if content.get(key)}
