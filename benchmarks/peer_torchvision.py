"""torchvision's SSD, part by part."""

import types

import torch
from torchvision.models import detection
from torchvision.models.detection import _utils, anchor_utils, image_list
from torchvision.ops import box_iou

from benchmarks.cases import anchors_of

NAME = "torchvision eager"
CODER = _utils.BoxCoder((10.0, 10.0, 5.0, 5.0))


def targets(grid, boxes, labels):
    anchors, matcher = torch.tensor(anchors_of(grid)), _utils.SSDMatcher(0.5)
    images = [
        (torch.tensor(b[c > 0]), torch.tensor(c[c > 0])) for b, c in zip(boxes, labels, strict=True)
    ]

    def run():
        classes = torch.zeros(len(images), len(anchors), dtype=torch.int32)
        deltas = torch.zeros(len(images), len(anchors), 4)
        for i, (own, names) in enumerate(images):
            if len(own):
                matched = matcher(box_iou(own, anchors))
                positive = torch.where(matched >= 0)[0]
                classes[i, positive] = names[matched[positive]]
                deltas[i, positive] = CODER.encode_single(own[matched[positive]], anchors[positive])
        return classes, deltas

    return {NAME: run}


def anchors(size):
    strides = (8, 16, 32, 64, 128)
    sizes = tuple(tuple(int(4 * s * 2 ** (k / 3)) for k in range(3)) for s in strides)
    generator = anchor_utils.AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * 5)
    maps = [torch.empty(1, 1, -(-size[0] // s), -(-size[1] // s)) for s in strides]
    images = image_list.ImageList(torch.empty(1, 1, *size), [size])
    return {NAME: lambda: generator(images, maps)}


def loss(anchors, logits, deltas, labels, **_):
    owner = types.SimpleNamespace(box_coder=CODER, neg_to_pos_ratio=3.0)
    anchors, labels = torch.tensor(anchors), torch.tensor(labels).long()
    truth = [{"boxes": anchors[row > 0], "labels": row[row > 0]} for row in labels]
    matched = [torch.where(row > 0, (row > 0).cumsum(0) - 1, -1) for row in labels]
    logits, deltas = (torch.tensor(x, requires_grad=True) for x in (logits, deltas))

    def run():
        outputs = {"cls_logits": logits, "bbox_regression": deltas}
        losses = detection.ssd.SSD.compute_loss(
            owner, truth, outputs, [anchors] * len(truth), matched
        )
        return torch.autograd.grad(sum(losses.values()), [logits, deltas])

    return {NAME: run}


def detect(anchors, logits, deltas, threshold, **_):
    owner = types.SimpleNamespace(
        box_coder=CODER,
        score_thresh=threshold,
        topk_candidates=400,
        nms_thresh=0.45,
        detections_per_img=200,
    )
    outputs = {"cls_logits": torch.tensor(logits), "bbox_regression": torch.tensor(deltas)}
    per_image = [torch.tensor(anchors)] * len(logits), [(1, 1)] * len(logits)
    return {NAME: lambda: detection.ssd.SSD.postprocess_detections(owner, outputs, *per_image)}


def _pairwise(function):
    def op(anchors, boxes):
        anchors, boxes = torch.tensor(anchors), torch.tensor(boxes)
        return {NAME: lambda: function(boxes, anchors)}

    return op


iou, encode, decode = map(_pairwise, (box_iou, CODER.encode_single, CODER.decode_single))


def _ssd300():
    net = detection.ssd300_vgg16(weights=None, weights_backbone=None, num_classes=21)
    return net.to(memory_format=torch.channels_last)


def model(images):
    net = _ssd300().eval()
    batch = torch.tensor(images).permute(0, 3, 1, 2) / 255

    def convolutions(half):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=half):
            return net.head(list(net.backbone(batch).values()))

    halved = _ssd300().eval().bfloat16()

    def halved_convolutions():
        with torch.inference_mode():
            return halved.head(list(halved.backbone(batch.bfloat16()).values()))

    return {
        "torchvision convolutions, float32": lambda: convolutions(False),
        "torchvision convolutions, bfloat16 autocast": lambda: convolutions(True),
        "torchvision convolutions, bfloat16 weights": halved_convolutions,
    }


def train_step(grid, boxes, labels):
    net, images = _ssd300().train(), list(torch.rand(len(boxes), 3, 300, 300))
    for layer in list(net.backbone.features)[:10]:  # the two blocks that ours freezes too
        layer.requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-6, momentum=0.9)
    truth = [
        {"boxes": torch.tensor(b[c > 0]) * 300, "labels": torch.tensor(c[c > 0]).long()}
        for b, c in zip(boxes, labels, strict=True)
    ]

    def step():
        optimizer.zero_grad()
        sum(net(images, truth).values()).backward()
        optimizer.step()

    return {"torchvision, float32": step}
