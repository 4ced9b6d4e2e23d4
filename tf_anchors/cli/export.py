"""The command `export`."""

from argparse import Namespace
from pathlib import Path

from tf_anchors.data.folders import find_images
from tf_anchors.data.images import ImageFiles
from tf_anchors.serving.destination import check_output
from tf_anchors.serving.export import export

_CALIBRATION_IMAGES = 100


def run_export(args: Namespace) -> None:
    paths = find_images(args.images)
    if Path(args.out).is_file():
        check_output(args.out, True, paths)
    count = min(len(paths), _CALIBRATION_IMAGES)
    compared = export(
        args.model,
        args.out,
        args.format,
        images=ImageFiles([paths[k * len(paths) // count] for k in range(count)]),
        int8=args.int8,
        nms=not args.no_nms,
        overwrite=args.overwrite,
        resize=not args.own_size,
        score_threshold=args.score_threshold,
        iou_threshold=args.iou_threshold,
        max_detections=args.max_detections,
    )
    print(f"Wrote {args.out}, and checked {compared} detections against {args.model}.")
