"""torchvision and mmdetection, eager and under `torch.compile`.

Where a shape depends on values, as after `nonzero` or NMS, `torch.compile` falls back to eager
code. So each op compiles the parts whose shapes do not.
"""

import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torchvision import ops
from torchvision.models.detection import _utils, anchor_utils, image_list, rpn, ssd

from benchmarks.cases import anchors_of, fpn, in_pixels
from benchmarks.contenders import (
    LEAVES_DELTAS,
    SHARED_FORCE,
    SWAPPED,
    Contender,
    as_anchor_sizes,
    as_arrays,
    as_detections,
    as_sample,
    as_targets,
)
from benchmarks.mmdetection import Instances, atss_assigner
from tf_anchors import reference

os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(sys.prefix) / "compiled")
CODER = _utils.BoxCoder((10.0, 10.0, 5.0, 5.0))
_EAGER_ONLY = "every shape in it depends on values, so there is nothing to compile"


def _both(build, library="torchvision", read=as_arrays, differs="", dynamic=False):
    """`build(compiled)` gives the call, with its fixed-shape parts wrapped in `compiled`."""
    torch.compiler.reset()
    modes = {"eager": lambda x: x, "compiled": partial(torch.compile, dynamic=dynamic)}
    return {f"{library}, {k}": Contender(build(x), read, differs) for k, x in modes.items()}


def _whole(function, *arguments, **options):
    return _both(lambda compiled: partial(compiled(function), *arguments), **options)


def _x_first(boxes):
    return torch.tensor(np.ascontiguousarray(boxes[..., SWAPPED]))


def _y_first(boxes):
    return boxes.numpy()[..., SWAPPED]


def _with_gradients(loss, *sources):
    def run():
        total = loss(*sources)
        return total.detach(), *torch.autograd.grad(total, sources)

    for source in sources:
        source.requires_grad_()
    return run


def objects_by_image(boxes, labels):
    """Each image's boxes and labels, with no padding."""
    pairs = zip(boxes, labels, strict=True)
    return [(_x_first(b[c > 0]), torch.tensor(c[c > 0]).long()) for b, c in pairs]


def assign_targets(grid, boxes, labels):
    anchors, matcher = _x_first(anchors_of(grid)), _utils.SSDMatcher(0.5)
    images = objects_by_image(boxes, labels)

    def run(match):
        classes = torch.zeros(len(images), len(anchors), dtype=torch.int64)
        deltas = torch.zeros(len(images), len(anchors), 4)
        for i, (own, names) in enumerate(images):
            matched = match(own)
            positive = torch.where(matched >= 0)[0]
            classes[i, positive] = names[matched[positive]]
            deltas[i, positive] = CODER.encode_single(own[matched[positive]], anchors[positive])
        return classes, deltas

    return _both(
        lambda compiled: partial(run, compiled(lambda own: matcher(ops.box_iou(own, anchors)))),
        read=lambda x: as_targets(x[0].numpy(), x[1].numpy()),
        differs=SHARED_FORCE,
        dynamic=True,
    )


def match_atss(grid, boxes, labels, force):
    priors = Instances(priors=_x_first(in_pixels(anchors_of(grid), grid)))
    counts = reference.AnchorGrid(*grid).level_counts
    images = objects_by_image(in_pixels(boxes, grid), labels)
    truth = [Instances(bboxes=own, labels=names) for own, names in images]

    def build(compiled):
        assigner = atss_assigner(compiled)
        return lambda: [assigner.assign(priors, counts, objects) for objects in truth]

    def read(results):
        objects, classes = map(np.stack, zip(*results, strict=True))
        return {"objects": objects, "labels": classes.clip(0)}

    differs = "leaves some objects without an anchor, which is less work" if force else ""
    return _both(build, "mmdetection", read, differs, dynamic=True)


def sample_targets(labels, **_):
    sampler, rows = _utils.BalancedPositiveNegativeSampler(256, 0.5), list(torch.tensor(labels))

    def read(masks):
        positives, negatives = (torch.stack(x).int() for x in masks)
        return as_sample(2 * positives + negatives - 1)

    eager = Contender(lambda: sampler(rows), read, LEAVES_DELTAS)
    return {"torchvision, eager": eager, "torchvision, compiled": _EAGER_ONLY}


def multibox_loss(anchors, logits, deltas, labels, wanted):
    # Its loss encodes the boxes and ours does not, so it gets them encoded and a coder that idles.
    coder = SimpleNamespace(encode_single=lambda boxes, anchors: boxes)
    owner = SimpleNamespace(box_coder=coder, neg_to_pos_ratio=3.0)
    anchors, labels = [torch.tensor(anchors)] * len(labels), torch.tensor(labels).long()
    pairs = zip(torch.tensor(wanted), labels, strict=True)
    truth = [{"boxes": own[row > 0], "labels": row[row > 0]} for own, row in pairs]
    matched = [torch.where(row > 0, (row > 0).cumsum(0) - 1, -1) for row in labels]

    def total(logits, deltas):
        outputs = {"cls_logits": logits, "bbox_regression": deltas}
        return sum(ssd.SSD.compute_loss(owner, truth, outputs, anchors, matched).values())

    heads = torch.tensor(logits), torch.tensor(deltas)
    return _both(lambda compiled: _with_gradients(compiled(total), *heads))


def rpn_loss(logits, deltas, labels, wanted, **_):
    # Its loss draws the sample and ours does not, so it gets one that is already drawn.
    labels, wanted = torch.tensor(labels).float(), list(torch.tensor(wanted))
    masks, labels = (list(labels > 0), list(labels == 0)), list(labels)
    owner = SimpleNamespace(fg_bg_sampler=lambda _: masks)

    def total(*heads):
        return sum(rpn.RegionProposalNetwork.compute_loss(owner, *heads, labels, wanted))

    run = _with_gradients(total, torch.tensor(logits), torch.tensor(deltas).reshape(-1, 4))
    return {"torchvision, eager": Contender(run), "torchvision, compiled": _EAGER_ONLY}


def focal_loss(logits, labels):
    logits, labels = torch.tensor(logits), torch.tensor(labels)
    columns = torch.arange(1, logits.shape[-1] + 1)

    def total(logits):
        wanted = (labels[..., None] == columns).float()
        return ops.sigmoid_focal_loss(logits, wanted, reduction="sum") / (labels > 0).sum()

    return _both(lambda compiled: _with_gradients(compiled(total), logits))


def giou_loss(anchors, boxes):
    total = partial(ops.generalized_box_iou_loss, boxes2=torch.tensor(anchors), reduction="sum")
    return _both(lambda compiled: _with_gradients(compiled(total), torch.tensor(boxes)))


def detect(anchors, logits, deltas, **_):
    outputs = {"cls_logits": torch.tensor(logits), "bbox_regression": torch.tensor(deltas)}
    per_image = [_x_first(anchors)] * len(logits), [(1, 1)] * len(logits)
    limits = {"topk_candidates": 400, "detections_per_img": 200}

    def build(compiled):
        coder = SimpleNamespace(decode_single=compiled(CODER.decode_single))
        owner = SimpleNamespace(box_coder=coder, score_thresh=0.01, nms_thresh=0.45, **limits)
        return lambda: ssd.SSD.postprocess_detections(owner, outputs, *per_image)

    def read(images):
        boxes, scores, labels = ([x[k] for x in images] for k in ("boxes", "scores", "labels"))
        return as_detections(list(map(_y_first, boxes)), scores, labels)

    return _both(build, read=read, differs="clips before NMS, and keeps 400 candidates a class")


def propose(grid, logits, deltas):
    anchors, batch = _x_first(in_pixels(anchors_of(grid), grid)), len(logits)
    logits, deltas = torch.tensor(logits), torch.tensor(deltas).reshape(-1, 4)
    limits = {"testing": 6000}, {"testing": 300}
    net = rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, *limits, 0.7).eval()
    net.min_size = 16
    tiled = anchors.repeat(batch, 1)

    def run(decode):
        boxes = decode(deltas, tiled).view(batch, -1, 4)
        return net.filter_proposals(boxes, logits, [grid[2]] * batch, [len(anchors)])

    def read(found):
        return as_detections([_y_first(x) / np.tile(grid[2], 2) for x in found[0]], found[1])

    return _both(lambda compiled: partial(run, compiled(net.box_coder.decode_single)), read=read)


def anchors(size, static):
    levels, shapes, _ = fpn(*size)
    sizes = tuple(tuple(int(4 * x.stride * 2 ** (k / 3)) for k in range(3)) for x in levels)
    generator = anchor_utils.AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(levels))
    maps = [torch.empty(1, 1, *shape) for shape in shapes]
    images = image_list.ImageList(torch.empty(1, 1, *size), [size])
    options = {"read": lambda x: as_anchor_sizes(x[0].numpy()), "dynamic": not static}
    return _whole(generator, images, maps, **options)


def pairwise_iou(anchors, boxes):
    return _whole(ops.box_iou, torch.tensor(boxes), torch.tensor(anchors))


def encode_boxes(anchors, boxes):
    return _whole(CODER.encode_single, _x_first(boxes), _x_first(anchors))


def decode_boxes(anchors, boxes):
    arguments = torch.tensor(boxes), _x_first(anchors)
    return _whole(CODER.decode_single, *arguments, read=lambda x: as_arrays(_y_first(x)))


def convert_boxes(boxes, **_):
    return _whole(ops.box_convert, torch.tensor(boxes), "cxcywh", "xyxy")
