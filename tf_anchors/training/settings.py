"""How to train. The command line reads this too, so it imports no TensorFlow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tf_anchors.models.recipe import LIGHT_RECIPE, Recipe

MAX_BATCH_SIZE = 4096
CHOICES = {
    "precision": ("float32", "mixed_bfloat16", "mixed_float16"),
    "schedule": ("linear", "cosine"),
    "optimizer": ("muon", "muon_head", "adamw"),
    "augmentation": ("mosaic", "jitter", "ssd"),
}
_POSITIVE = ("epochs", "batch_size", "learning_rate", "patience")
_FEWEST_TO_HOLD_OUT = 50
_LARGE_DATA = 1000
_FEW_OBJECTS = 100


@dataclass(frozen=True)
class TrainSettings:
    """How to train. What is left as None follows the run being resumed, or the net and the data."""

    epochs: int | None = None
    batch_size: int | None = None
    """Over all replicas."""
    learning_rate: float | None = None
    """The peak, after a warm-up and before a decay to 0."""
    weight_decay: float | None = None
    freeze: int | None = None
    """How many of the backbone's first stages keep their weights, besides any that are frozen."""
    plain_epochs: int | None = None
    """How many of the last epochs show whole images, with no zooming or cropping."""
    precision: str | None = None
    seed: int | None = None
    backbone_rate: float | None = None
    """The backbone's share of the learning rate."""
    optimizer: str | None = None
    augmentation: str | None = None
    val_fraction: float | None = None
    """The share of the images to hold out, where there is no validation data."""
    patience: int | None = None
    """Stop after this many epochs without a better validation AP."""
    schedule: str | None = None
    """How the learning rate decays."""

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name in CHOICES:
                if value not in CHOICES[name]:
                    raise ValueError(f"{name} must be one of {CHOICES[name]}, not {value!r}.")
            elif not 0 <= value < math.inf or (name in _POSITIVE and not value):
                least = "positive" if name in _POSITIVE else "at least 0"
                raise ValueError(f"{name} must be {least}, not {value}.")
        if (self.batch_size or 0) > MAX_BATCH_SIZE:
            raise ValueError(f"batch_size must be at most {MAX_BATCH_SIZE}, not {self.batch_size}.")
        if (self.val_fraction or 0) >= 1:
            raise ValueError(f"val_fraction must be below 1, not {self.val_fraction}.")

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def reframed(self) -> float:
        """The share of the epochs that zoom and crop, for `fit_anchors`."""
        if self.plain_epochs is None or self.epochs is None:
            return 1 - LIGHT_RECIPE.plain_share
        return max(0.0, 1 - self.plain_epochs / self.epochs)


@dataclass(frozen=True)
class Plan:
    """`TrainSettings` with every choice made."""

    epochs: int
    batch_size: int
    learning_rate: float
    freeze: int
    precision: str
    backbone_rate: float
    optimizer: str
    augmentation: str
    val_fraction: float
    weight_decay: float = 0.05
    plain_epochs: int = 0
    seed: int = 0
    schedule: str = "linear"
    patience: int | None = None


def planned(
    given: Mapping[str, Any],
    recipe: Recipe,
    images: int,
    objects: int,
    *,
    pretrained: bool,
    precision: str,
) -> Plan:
    """Fills in what is not `given`, for a net with this recipe and this much data.

    >>> recipe = LIGHT_RECIPE._replace(epochs=50, least_steps=400, batch_size=8)
    >>> sizes = 40, 300, 50_000
    >>> [planned({}, recipe, n, n, pretrained=True, precision="float32").epochs for n in sizes]
    [80, 50, 14]
    """
    # A few objects cannot replace the features that a high rate would wear away.
    low, high = recipe.backbone_rates
    backbone_rate = round(min(high, low * math.sqrt(max(1, objects / _FEW_OBJECTS))), 3)
    defaults = Plan(
        epochs=recipe.epochs,
        batch_size=recipe.batch_size,
        learning_rate=recipe.learning_rate,
        freeze=recipe.freeze,
        precision=precision,
        backbone_rate=backbone_rate if pretrained else 1.0,
        optimizer=recipe.optimizer if pretrained else "muon",
        augmentation=recipe.augmentation,
        val_fraction=0.1 if images >= _FEWEST_TO_HOLD_OUT else 0.0,
    )
    steps = math.ceil(images / given.get("batch_size", recipe.batch_size))
    epochs = recipe.epochs * min(1.0, _LARGE_DATA / images) ** (1 / 3)
    epochs = given.get("epochs") or math.ceil(max(epochs, recipe.least_steps / steps))
    defaults = replace(defaults, epochs=epochs, plain_epochs=int(recipe.plain_share * epochs))
    return replace(defaults, **given)
