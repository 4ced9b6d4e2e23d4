"""Coverage of held-out boxes by SSD300's anchors: default, from k-means, and fitted."""

import numpy as np

import tf_anchors as ta
from benchmarks.cases import SSD300
from benchmarks.sets import DATA
from tf_anchors.analysis.analyze import objects_of

SETS = {"VOC2007": ("voc2007_boxes", "train", "val"), "BCCD": ("bccd", "trainval", "test")}


def k_means(data, grid):
    """YOLO's way: cluster sizes by the IoU of centred boxes, and deal them to levels by area."""
    boxes = objects_of(data)[0]
    sizes = (boxes[:, 2:] - boxes[:, :2]) * grid.img_shape
    counts = [len(level.sizes) for level in grid.levels]
    means = np.random.default_rng(0).choice(sizes, sum(counts), replace=False)
    for _ in range(100):
        shared = np.minimum(sizes[:, None], means).prod(-1)
        nearest = (shared / (sizes.prod(1)[:, None] + means.prod(1) - shared)).argmax(1)
        for k in np.unique(nearest):
            means[k] = sizes[nearest == k].mean(0)
    dealt = np.split(means[means.prod(1).argsort()], np.cumsum(counts)[:-1])
    levels = [ta.AnchorLevel(x, old.stride) for x, old in zip(dealt, grid.levels, strict=True)]
    return ta.AnchorGrid(levels, grid.feat_shapes, grid.img_shape)


def main():
    if not DATA.is_dir():
        raise SystemExit(f"This needs VOC2007's boxes and BCCD in {DATA}. Set TF_ANCHORS_DATA.")
    default = ta.AnchorGrid([ta.AnchorLevel(*level) for level in SSD300[0]], *SSD300[1:])
    print("| Data | Default | k-means | `fit` |\n|---|---|---|---|")
    for name, (folder, *splits) in SETS.items():
        seen, unseen = (ta.read_dataset(DATA / folder, split) for split in splits)
        grids = default, k_means(seen, default), ta.fit_anchors(seen, default).grid
        reports = [ta.analyze(unseen, grid).as_dict() for grid in grids]
        figures = " | ".join(f"{x['mean_best_iou']:.3f} / {x['recall']:.3f}" for x in reports)
        print(f"| {name}, fitted on {splits[0]}, scored on {splits[1]} | {figures} |")


if __name__ == "__main__":
    main()
