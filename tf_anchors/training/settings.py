"""How to train. The command line reads this too, so it imports no TensorFlow."""

import math
from dataclasses import dataclass

PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")


@dataclass(frozen=True)
class TrainSettings:
    """How to train. The defaults suit ImageNet weights and a few hundred images."""

    epochs: int = 10
    batch_size: int = 4
    """Over all replicas."""
    learning_rate: float = 3e-4
    """AdamW's peak rate, after a warm-up and before a cosine decay."""
    weight_decay: float = 0.05
    freeze: int = 2
    """How many of the first blocks keep their weights. Use 0 from scratch."""
    plain_epochs: int = 7
    """How many of the last epochs show whole images, with no zooming out or cropping."""
    precision: str = "float32"
    seed: int = 0

    @property
    def reframed(self) -> float:
        """The share of the epochs that zoom out and crop."""
        return max(0, 1 - self.plain_epochs / self.epochs)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            positive = name in ("epochs", "batch_size", "learning_rate")
            if name != "precision" and not (0 <= value < math.inf and (value or not positive)):
                least = "positive" if positive else "at least 0"
                raise ValueError(f"{name} must be {least}, not {value}.")
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}, not {self.precision!r}.")
