"""Record the matmuls of any PyTorch model on a laptop, with no GPU and no memory for its weights.

    python docs/record_trace.py trace.json.gz
    analysis-utils report trace.json.gz --gpu h100

The model here has GPT-2's sizes. Put your own in its place.
"""

import sys

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=50257, hidden=768, heads=12, layers=12):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, hidden)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(hidden, heads, 4 * hidden, 0.0, batch_first=True)
                for _ in range(layers)
            )
        )
        self.head = nn.Linear(hidden, vocabulary, bias=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def name_modules(model):
    """Mark each module's forward pass with its path, so that the report can say where a size is."""
    entered = []
    for path, module in model.named_modules():

        def enter(*_, path=path):
            entered.append(record_function(f"nn.Module: {path}").__enter__())

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(lambda *_: entered.pop().__exit__(None, None, None))


with torch.device("meta"):  # tensors here have shapes, and no data
    model = LanguageModel().bfloat16()
    tokens = torch.zeros(8, 1024, dtype=torch.long)

name_modules(model)
with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
    logits = model(tokens)
    nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()

profiler.export_chrome_trace(sys.argv[1])
