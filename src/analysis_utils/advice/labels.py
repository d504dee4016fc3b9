"""True names for a model's sizes and places. Where a name is in doubt, there is none."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from analysis_utils.advice.configs.read import KEYS
from analysis_utils.wording import folded

MLP_KEYS = [*KEYS["mlp"], *KEYS["expert_mlp"], *KEYS["shared_mlp"], "d_ff"]
OUTPUT_KEYS = [*KEYS["vocabulary"], "num_labels"]
_USUAL = [*OUTPUT_KEYS, *MLP_KEYS, *KEYS["hidden"], *KEYS["head_size"], *KEYS["experts"]]
_OF_A_WEIGHT = re.compile(r"(?:^|_)(?:size|dim|width|channels|features|rank)(?:_|$)|^d_")
_OF_THE_DATA = re.compile(r"image|window|chunk|batch|sample|block|patch|kernel|group|cache")


class Places:
    """Writes layers.*.mlp only where every such layer is meant."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._layers = Counter(map(folded, set(paths)))

    def of(self, paths: Iterable[str]) -> list[str]:
        paths = list(dict.fromkeys(paths))
        given = Counter(map(folded, paths))
        is_all = {pattern: number >= self._layers[pattern] for pattern, number in given.items()}
        return list(dict.fromkeys(folded(p) if is_all[folded(p)] else p for p in paths))


class ConfigKeys:
    """For a transformers model, the key of its config that sets a size in a module."""

    def __init__(self, model: Any) -> None:
        self._keys: dict[int, list[str]] = defaultdict(list)
        self._parts: dict[str, str] = {}
        """By the path of a part such as a vision tower, what the keys of its config begin with."""
        self._tables: set[int] = set()
        config: Any = getattr(model, "config", None)
        if not hasattr(config, "to_dict"):
            return
        nested = {name: part for name, part in vars(config).items() if hasattr(part, "to_dict")}
        # Advice on a config names the text model's keys without their prefix.
        prefixes = {name: "" if name == "text_config" else f"{name}." for name in nested}
        self._read(config, "")
        for name, part in nested.items():
            self._read(part, prefixes[name])
        for path, module in model.named_modules():
            for name, part in nested.items():
                if vars(module).get("config") is part:
                    self._parts[path] = prefixes[name]
        self._tables = {getattr(module, "num_embeddings", 0) for module in model.modules()}

    def _read(self, config: Any, prefix: str) -> None:
        content = config.to_dict()
        content["num_labels"] = len(content.get("id2label") or ())
        for key, value in content.items():
            is_a_size = key in _USUAL or (_OF_A_WEIGHT.search(key) and not _OF_THE_DATA.search(key))
            if type(value) is int and is_a_size:
                self._keys[value].append(prefix + key)

    def has(self, value: int) -> bool:
        return value in self._keys

    def of(self, value: int, path: str, is_last: bool) -> str:
        """`is_last` says whether the module gives the model's outputs, as `lm_head` does."""
        keys = self._keys.get(value, [])
        prefixes = [prefix for part, prefix in self._parts.items() if path.startswith(f"{part}.")]
        if prefixes:
            keys = [key for key in keys if key == prefixes[-1] + bare(key)] or keys
        outputs = [key for key in keys if bare(key) in OUTPUT_KEYS]
        others = [key for key in keys if key not in outputs]
        if is_last and outputs:
            is_vocabulary = value in self._tables
            outputs.sort(key=lambda key: (bare(key) == "num_labels") == is_vocabulary)
            return outputs[0]
        # A count of labels that merely equals an inner width does not set that width.
        keys = others or [key for key in outputs if value in self._tables]
        keys = [key for key in keys if bare(key) in _USUAL] or keys
        for word, own in [("shared", "shared_mlp"), ("expert", "expert_mlp")]:
            keys = [key for key in keys if (bare(key) in KEYS[own]) == (word in path)] or keys
        return keys[0] if len(set(keys)) == 1 else ""


def bare(key: str) -> str:
    """Without the name of a nested config."""
    return key.rpartition(".")[2]
