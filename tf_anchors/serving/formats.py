"""The kinds of export, and what each says about itself. The command line reads this too."""

import json
from dataclasses import asdict, dataclass

from tf_anchors.files import Stored, upgraded

EXPORT_FORMATS = ("savedmodel", "litert", "onnx")
EXPORT_VERSION = 2
METADATA = "tf_anchors.json"
"""The name under which LiteRT and ONNX files keep their `Metadata`."""

SCORE_FLOOR = 0.01
"""The score threshold for measuring AP, and the one that an export has built in by default."""

USUAL_THRESHOLD = 0.3
"""Stands in for the best threshold of a model that was never validated."""

MAX_DETECTIONS = 10_000


@dataclass(frozen=True)
class NmsOptions:
    """The options of `detect` that an export fixes."""

    score_threshold: float = SCORE_FLOOR
    iou_threshold: float = 0.45
    max_detections: int = 200
    class_agnostic: bool = False

    def __post_init__(self) -> None:
        for name in ("score_threshold", "iou_threshold"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(
                    f"{_both_names(name)} must lie in 0 to 1, not {getattr(self, name)}."
                )
        if not 1 <= self.max_detections <= MAX_DETECTIONS:
            raise ValueError(
                f"{_both_names('max_detections')} must lie in 1 to {MAX_DETECTIONS:,}, not "
                f"{self.max_detections:,}. For every anchor's box, export with --no-nms."
            )


@dataclass(frozen=True)
class Metadata:
    """What an export says about itself. Version 1 said nothing but its class names."""

    class_names: list[str]
    best_threshold: float | None
    nms: bool
    """Whether the model applies `suppression` itself, or leaves that to its caller."""
    suppression: NmsOptions | None
    img_shape: list[int] | None
    half_pixel_centres: bool | None
    """Which bilinear resize the net was trained with."""

    def to_json(self) -> str:
        """The stored form."""
        return json.dumps({"format_version": EXPORT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Metadata":
        """Reads the stored form of this release or an older one."""
        fields = upgraded(json.loads(text), EXPORT_VERSION, {1: _from_version_1})
        del fields["format_version"]
        if fields["suppression"] is not None:
            fields["suppression"] = NmsOptions(**fields["suppression"])
        return cls(**fields)


def _from_version_1(fields: Stored) -> Stored:
    unknown = ("best_threshold", "suppression", "img_shape", "half_pixel_centres")
    return fields | dict.fromkeys(unknown) | {"nms": True}


def _both_names(name: str) -> str:
    return f"{name} (--{name.replace('_', '-')})"
