"""How a model is run, apart from its sizes and its inputs."""

from dataclasses import dataclass

from analysis_utils.advice.configs.read import positive
from analysis_utils.errors import InputError

WEIGHT_TYPES = ("float32", "bfloat16")


@dataclass(frozen=True)
class Software:
    compiled: bool | None = None
    """Whether it runs under torch.compile; None if that is not known."""
    shards: int = 1
    """The GPUs over which the weights, the gradients and the optimizer's state are split."""
    weights: str | None = None
    """The type in which they are kept. By default float32 in training, under autocast."""
    fused_loss: bool = False
    """Whether the loss is computed without building all logits."""

    def __post_init__(self) -> None:
        positive("shards", self.shards)
        if self.weights not in (None, *WEIGHT_TYPES):
            raise InputError(f"weights is float32 or bfloat16, not {self.weights!r}.")
        for name in ("compiled", "fused_loss"):
            if getattr(self, name) not in (None, True, False):
                raise InputError(f"{name} is True or False, not {getattr(self, name)!r}.")
