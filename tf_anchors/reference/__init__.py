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
from .detection import Detections, decode_heads, detect, propose
from .losses import Losses, focal_loss, giou_loss, multibox_loss, multibox_loss_gradients, rpn_loss
from .quality import quality_loss
from .targets import (
    Assignment,
    Targets,
    assign_targets,
    encode_targets,
    match_atss,
    match_iou,
    sample_targets,
)

__all__ = [
    "AnchorGrid",
    "Assignment",
    "Detections",
    "Losses",
    "Targets",
    "assign_targets",
    "convert_boxes",
    "decode_boxes",
    "decode_heads",
    "detect",
    "encode_boxes",
    "encode_targets",
    "faster_rcnn_level",
    "focal_loss",
    "fpn_levels",
    "generate_anchors",
    "giou_loss",
    "match_atss",
    "match_iou",
    "multibox_loss",
    "multibox_loss_gradients",
    "pairwise_iou",
    "propose",
    "quality_loss",
    "rpn_loss",
    "sample_targets",
    "ssd_anchor_one_layer",
    "ssd_anchors_all_layers",
    "ssd_feat_shapes_from_net",
    "ssd_level",
    "ssd_size_bounds_to_values",
]
