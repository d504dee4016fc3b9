"""How long `design` takes beyond its imports, against one piece of advice on the same config."""

from functools import partial

from measuring import header, row, side_by_side

import analysis_utils as au

header("family", "budget", "designs", "seconds", "over `advise`")
for family, budget in [
    ("llama", "1B"),
    ("llama", "70B"),
    ("qwen3_moe", "30B"),
    ("deepseek_v3", "600B"),
]:
    question = {"config": {"model_type": family}, "gpu": "h100", "training": True}

    def search(question=question, budget=budget):
        return au.design(**question, parameters=budget).summary

    designs = len(au.design(**question, parameters=budget).tried)
    ours, advice = side_by_side(search, partial(au.advise, **question), rounds=3)
    row(family, budget, designs, f"{ours:.1f}", f"{ours / advice:.1f}")
