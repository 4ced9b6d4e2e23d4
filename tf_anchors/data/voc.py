"""Moved to `formats.voc`."""

from tf_anchors.data.formats.voc import VOC_CLASSES

__all__ = ["VOC_CLASSES"]
