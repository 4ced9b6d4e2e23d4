"""The names that `tf_anchors` offers."""

from tf_anchors.anchors.grid import AnchorGrid, generate_anchors
from tf_anchors.anchors.levels import AnchorLevel, faster_rcnn_level, fpn_levels, ssd_level
from tf_anchors.ops.boxes import convert_boxes, decode_boxes, encode_boxes, pairwise_iou
from tf_anchors.ops.detection import Detections, detect
from tf_anchors.ops.losses import Losses, multibox_loss
from tf_anchors.ops.targets import Targets, assign_targets, sample_targets

__all__ = [
    "AnchorGrid",
    "AnchorLevel",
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
    "pairwise_iou",
    "sample_targets",
    "ssd_level",
]
