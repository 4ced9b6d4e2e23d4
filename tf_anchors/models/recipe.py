"""What a net says about how it is best trained."""

from typing import NamedTuple


class Recipe(NamedTuple):
    """A net's defaults for the `TrainSettings` of the same names."""

    epochs: int
    """For up to a thousand images. Larger data gets fewer."""
    least_steps: int
    """Small data gets more epochs, to reach this."""
    batch_size: int
    learning_rate: float
    freeze: int
    augmentation: str
    plain_share: float
    """Of the epochs."""
    backbone_rates: tuple[float, float]
    """For a pretrained backbone, with few and with many objects to learn from."""
    optimizer: str
    """For a pretrained backbone. One with random weights takes Muon."""


LIGHT_RECIPE = Recipe(
    epochs=44,
    least_steps=400,
    batch_size=8,
    learning_rate=4e-3,
    freeze=2,
    augmentation="mosaic",
    plain_share=0.2,
    backbone_rates=(0.15, 0.15),
    optimizer="muon",
)
# On VGG's wide kernels, Muon takes half as long again and learns no more.
VGG_RECIPE = Recipe(
    epochs=10,
    least_steps=0,
    batch_size=4,
    learning_rate=1e-3,
    freeze=2,
    augmentation="jitter",
    plain_share=0.7,
    backbone_rates=(0.05, 0.3),
    optimizer="muon_head",
)
