"""Turns arguments into nets and grids."""

from argparse import Namespace

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.models.grids import grid_of
from tf_anchors.models.loader import load_model as load_net

__all__ = ["grid_from", "load_net"]


def grid_from(args: Namespace) -> AnchorGrid:
    """The grid that `--preset`, `--anchors` and `--size` ask for."""
    return grid_of(args.preset, args.anchors, args.size)
