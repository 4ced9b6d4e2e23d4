"""The names that `tf_anchors` offers."""

from tf_anchors.analysis import plot
from tf_anchors.analysis.analyze import analyze
from tf_anchors.analysis.fit import fit_anchors
from tf_anchors.anchors.grid import AnchorGrid, generate_anchors
from tf_anchors.anchors.levels import AnchorLevel, faster_rcnn_level, fpn_levels, ssd_level
from tf_anchors.anchors.storage import load_anchors, save_anchors
from tf_anchors.data.augment import augment
from tf_anchors.data.images import load_image
from tf_anchors.data.pipeline import Pipeline
from tf_anchors.data.read import read_dataset, read_for_evaluation, read_splits
from tf_anchors.data.records import Dataset, Record
from tf_anchors.data.shapes import generate_shapes
from tf_anchors.evaluation.evaluate import evaluate
from tf_anchors.matching.assignment import Assignment
from tf_anchors.matching.atss import match_atss
from tf_anchors.matching.inputs import check_objects
from tf_anchors.matching.iou import match_iou
from tf_anchors.models.detector import Detector
from tf_anchors.models.loader import load_model
from tf_anchors.models.pyramid import PyramidHead
from tf_anchors.models.ssd.weights import load_imagenet
from tf_anchors.ops.boxes import convert_boxes, decode_boxes, encode_boxes, pairwise_iou
from tf_anchors.ops.detection import Detections, decode_heads, detect
from tf_anchors.ops.focal import focal_loss
from tf_anchors.ops.giou import giou_loss
from tf_anchors.ops.losses import Losses, multibox_loss, rpn_loss
from tf_anchors.ops.proposals import propose
from tf_anchors.ops.quality import quality_loss
from tf_anchors.ops.sampling import sample_targets
from tf_anchors.ops.targets import Targets, assign_targets, encode_targets
from tf_anchors.serving.export import export
from tf_anchors.serving.runners import load_detector
from tf_anchors.training.replicas import default_strategy
from tf_anchors.training.settings import TrainSettings
from tf_anchors.training.train import train

__all__ = [
    "AnchorGrid",
    "AnchorLevel",
    "Assignment",
    "Dataset",
    "Detections",
    "Detector",
    "Losses",
    "Pipeline",
    "PyramidHead",
    "Record",
    "Targets",
    "TrainSettings",
    "analyze",
    "assign_targets",
    "augment",
    "check_objects",
    "convert_boxes",
    "decode_boxes",
    "decode_heads",
    "default_strategy",
    "detect",
    "encode_boxes",
    "encode_targets",
    "evaluate",
    "export",
    "faster_rcnn_level",
    "fit_anchors",
    "focal_loss",
    "fpn_levels",
    "generate_anchors",
    "generate_shapes",
    "giou_loss",
    "load_anchors",
    "load_detector",
    "load_image",
    "load_imagenet",
    "load_model",
    "match_atss",
    "match_iou",
    "multibox_loss",
    "pairwise_iou",
    "plot",
    "propose",
    "quality_loss",
    "read_dataset",
    "read_for_evaluation",
    "read_splits",
    "rpn_loss",
    "sample_targets",
    "save_anchors",
    "ssd_level",
    "train",
]
