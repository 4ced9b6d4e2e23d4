"""The NumPy oracle: a slow, plain float64 twin of each anchor function and op.

It shares no code with the ops. Where they take an `AnchorLevel`, it takes the raw
`(sizes, stride, offset)`, so that the two cannot share an ordering bug.
"""

from .anchors import (
    AnchorGrid,
    faster_rcnn_level,
    fpn_levels,
    generate_anchors,
    ssd_anchor_one_layer,
    ssd_anchors_all_layers,
    ssd_feat_shapes_from_net,
    ssd_level,
    ssd_size_bounds_to_values,
)
from .boxes import convert_boxes, decode_boxes, encode_boxes, pairwise_iou
from .detection import Detections, detect
from .losses import Losses, multibox_loss, multibox_loss_gradients
from .targets import Targets, assign_targets, sample_targets

__all__ = [
    "AnchorGrid",
    "Detections",
    "Losses",
    "Targets",
    "assign_targets",
    "convert_boxes",
    "decode_boxes",
    "detect",
    "encode_boxes",
    "faster_rcnn_level",
    "fpn_levels",
    "generate_anchors",
    "multibox_loss",
    "multibox_loss_gradients",
    "pairwise_iou",
    "sample_targets",
    "ssd_anchor_one_layer",
    "ssd_anchors_all_layers",
    "ssd_feat_shapes_from_net",
    "ssd_level",
    "ssd_size_bounds_to_values",
]
