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
    backbone_rate: float
    """For a pretrained backbone. One with random weights learns at the full rate."""
    freeze: int


LIGHT_RECIPE = Recipe(50, 400, batch_size=8, learning_rate=4e-3, backbone_rate=0.15, freeze=2)
VGG_RECIPE = Recipe(10, 0, batch_size=4, learning_rate=1e-3, backbone_rate=0.1, freeze=2)
