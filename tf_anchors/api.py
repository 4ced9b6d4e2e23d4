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
from tf_anchors.data.read import read_dataset
from tf_anchors.data.records import Dataset, Record
from tf_anchors.data.shapes import generate_shapes
from tf_anchors.evaluation.evaluate import evaluate
from tf_anchors.models.ssd.weights import load_imagenet
from tf_anchors.ops.boxes import convert_boxes, decode_boxes, encode_boxes, pairwise_iou
from tf_anchors.ops.detection import Detections, detect
from tf_anchors.ops.losses import Losses, multibox_loss
from tf_anchors.ops.targets import Targets, assign_targets, sample_targets
from tf_anchors.serving.export import export
from tf_anchors.serving.runners import load_detector
from tf_anchors.training.settings import TrainSettings
from tf_anchors.training.train import default_strategy, train

__all__ = [
    "AnchorGrid",
    "AnchorLevel",
    "Dataset",
    "Detections",
    "Losses",
    "Pipeline",
    "Record",
    "Targets",
    "TrainSettings",
    "analyze",
    "assign_targets",
    "augment",
    "convert_boxes",
    "decode_boxes",
    "default_strategy",
    "detect",
    "encode_boxes",
    "evaluate",
    "export",
    "faster_rcnn_level",
    "fit_anchors",
    "fpn_levels",
    "generate_anchors",
    "generate_shapes",
    "load_anchors",
    "load_detector",
    "load_image",
    "load_imagenet",
    "multibox_loss",
    "pairwise_iou",
    "plot",
    "read_dataset",
    "sample_targets",
    "save_anchors",
    "ssd_level",
    "train",
]
