"""Run by test_padded_training.py on each of two gloo ranks: a twin that is padded in mid-run."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

sys.path.insert(0, str(Path(__file__).parents[1]))
from padding_helpers import misaligned_matmuls, pad


def train(wrapper, is_padded):
    torch.manual_seed(0)
    layers = [nn.Linear(64, 683), nn.BatchNorm1d(683), nn.Dropout(), nn.Linear(683, 1001)]
    model = nn.Sequential(*layers).double()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for module in (model[0], model[3], model):
            fully_shard(module)
    torch.manual_seed(1 + distributed.get_rank())
    optimizer, losses, misaligned = torch.optim.AdamW(model.parameters(), 1e-2), [], []

    def step():
        optimizer.zero_grad()
        losses.append(model(torch.randn(16, 64).double()).square().mean())
        losses[-1].backward()
        optimizer.step()

    for number in range(6):
        if is_padded and number in (1, 4):
            padding = pad(model, (torch.empty(65536, 64, device="meta").double(),))
        if is_padded and number == 3:
            padding.undo()
        misaligned.append(bool(misaligned_matmuls(step)))
    state = {n: getattr(w, "full_tensor", w.clone)() for n, w in model.state_dict().items()}
    return torch.stack(losses), state, misaligned


if __name__ == "__main__":
    store, rank = sys.argv[1:]
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=int(rank))
    for wrapper in ("ddp", "fsdp2"):
        *padded, misaligned = train(wrapper, True)
        torch.testing.assert_close(padded, train(wrapper, False)[:2])
        assert misaligned == [True, False, False, True, False, False], misaligned
        print(wrapper, "agrees")
    distributed.destroy_process_group()
