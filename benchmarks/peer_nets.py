"""YOLO11n and SSDLite as ONNX files, and torchvision's SSD300 in training. Weights are random."""

import io
import os
import sys

import numpy as np
import onnx
import torch
from torchvision.models import detection
from torchvision.models.detection import image_list

from benchmarks.cases import in_pixels, photo, threshold_for
from benchmarks.contenders import Contender
from benchmarks.peer_torch import objects_by_image
from benchmarks.worker import attempt

SIZE = (320, 320)
CLASSES = 20


class Candidates(torch.nn.Module):
    """From uint8 `[1, H, W, 3]` to boxes `[1, N, 4]` and scores `[1, C, N]`."""

    centres = False
    """Whether the boxes are centres and sizes, which ONNX's NMS takes as well as corners."""

    def forward(self, images):
        return self.candidates(self.inputs(images))

    def inputs(self, images):
        planes = images.permute(0, 3, 1, 2).float()
        return torch.nn.functional.interpolate(planes, SIZE, mode="bilinear") / 255

    def calibrate(self):
        """Sets BatchNorm's statistics. Without them the activations would fade into denormals."""
        for layer in self.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        inputs = self.inputs(torch.tensor(photo()[None]))
        self.train().heads(torch.cat([inputs, inputs.flip(1), inputs.flip(2), inputs.flip(3)]))
        self.eval()


class Yolo(Candidates):
    centres = True

    def __init__(self):
        super().__init__()
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=sys.prefix)
        from ultralytics.nn.tasks import DetectionModel

        self.heads = DetectionModel("yolo11n.yaml", nc=CLASSES, verbose=False)
        head = self.heads.model[-1]
        for tower in head.cv3:  # its first biases differ by level, which would leave one in NMS
            torch.nn.init.constant_(tower[-1].bias, -4.6)
        self.calibrate()
        self.heads.fuse(verbose=False)
        head.export, head.format = True, "onnx"

    def candidates(self, inputs):
        boxes, scores = self.heads(inputs).split([4, CLASSES], dim=1)
        return boxes.transpose(1, 2), scores


class SsdLite(Candidates):
    """The form with the thinner last stages, which torchvision's COCO weights have."""

    def __init__(self):
        super().__init__()
        options = {"weights_backbone": None, "num_classes": CLASSES + 1}
        self.net = detection.ssdlite320_mobilenet_v3_large(**options)
        self.calibrate()
        blank = torch.zeros(1, 3, *SIZE)
        maps = list(self.net.backbone(blank).values())
        (self.anchors,) = self.net.anchor_generator(image_list.ImageList(blank, [SIZE]), maps)

    def heads(self, inputs):
        return self.net.head(list(self.net.backbone(inputs).values()))

    def candidates(self, inputs):
        heads = self.heads(inputs)
        boxes = self.net.box_coder.decode_single(heads["bbox_regression"][0], self.anchors)
        return boxes[None], heads["cls_logits"].softmax(-1)[..., 1:].transpose(1, 2)


def _add_nms(graph, threshold, centres):
    """ONNX's own kernel, which is the fastest NMS that these nets can have there."""
    constants = {"most": np.int64([200]), "overlap": np.float32([0.6])}
    constants |= {"least": np.float32([threshold]), "class": np.int64(1), "anchor": np.int64(2)}
    graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in constants.items())
    node, limits = onnx.helper.make_node, ["most", "overlap", "least"]
    steps = [
        node("NonMaxSuppression", ["boxes", "scores", *limits], ["kept"], center_point_box=centres),
        node("GatherND", ["scores", "kept"], ["kept_scores"]),
        node("Gather", ["kept", "class"], ["kept_labels"], axis=1),
        node("Gather", ["kept", "anchor"], ["kept_anchors"], axis=1),
        node("Gather", ["boxes", "kept_anchors"], ["kept_boxes"], axis=1),
    ]
    graph.node.extend(steps)
    del graph.output[:]
    names = "kept_scores", "kept_labels", "kept_boxes"
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))


def _export(kind, path):
    torch.manual_seed(0)
    with torch.no_grad():
        net, images, file = kind(), torch.tensor(photo()[None]), io.BytesIO()
        threshold = threshold_for(net(images)[1].numpy())
        names = {"input_names": ["images"], "output_names": ["boxes", "scores"]}
        torch.onnx.export(net, (images,), file, opset_version=18, dynamo=False, **names)
    model = onnx.load_from_string(file.getvalue())
    _add_nms(model.graph, threshold, int(net.centres))
    onnx.save(model, path)


def export(folder):
    kinds = {"YOLO11n": Yolo, "SSDLite320": SsdLite}
    outcomes = {name: attempt(_export, x, folder / f"{name}.onnx") for name, x in kinds.items()}
    return {name: reason for name, reason in outcomes.items() if reason}


def train_step(grid, boxes, labels):
    images = list(torch.rand(len(boxes), 3, *grid[2]))
    objects = objects_by_image(in_pixels(boxes, grid), labels)
    truth = [{"boxes": own, "labels": names} for own, names in objects]

    def contender(compiled):
        net = detection.ssd300_vgg16(weights_backbone=None, num_classes=CLASSES + 1)
        net.to(memory_format=torch.channels_last).train()
        net.backbone.features[:10].requires_grad_(False)  # the two blocks that ours freezes too
        if compiled:
            net.backbone.compile()
            net.head.compile()
        optimizer = torch.optim.AdamW(net.parameters(), lr=1e-6, fused=True)

        def step():
            optimizer.zero_grad()
            loss = sum(net(images, truth).values())
            loss.backward()
            optimizer.step()
            return loss.detach()

        return Contender(step)

    return {"torchvision, eager": contender(False), "torchvision, compiled": contender(True)}
