"""The accuracy controls: torchvision's SSDLite320 and SSD300, trained from ImageNet weights.

Runs in the peers' environment. The recipe is that of torchvision's reference script: SGD with
momentum, a warm-up and a cosine decay, IoU crops and flips. A short run gives the seconds per step,
from which follows the number of steps in a time budget.
"""

import argparse
import contextlib
import io
import math
import statistics
import time

import torch
from huggingface_hub import hf_hub_download
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from torchvision import models, tv_tensors
from torchvision.models.detection import anchor_utils, ssd, ssdlite
from torchvision.transforms import v2

from benchmarks.sets import DATA, TRAINING_SPLITS
from tf_anchors.data.read import read_dataset

MOBILENET, VGG = "timm/mobilenetv3_large_100.ra_in1k", "timm/vgg16.tv_in1k"
BATCH = 8
NORM = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def timm_order(tensors):
    """timm's tensor names, in the order in which torchvision lists the same net's."""

    def unit(conv, norm):
        return [f"{conv}.weight", *(f"{norm}.{x}" for x in NORM)]

    def excite(block):
        return [f"{block}.se.conv_{x}.{y}" for x in ("reduce", "expand") for y in NORM[:2]]

    blocks = sorted({name[: len("blocks.0.0")] for name in tensors if name.startswith("blocks")})
    names = unit("conv_stem", "bn1")
    names += unit("blocks.0.0.conv_dw", "blocks.0.0.bn1")
    names += unit("blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for block in blocks[1:-1]:
        names += unit(f"{block}.conv_pw", f"{block}.bn1") + unit(f"{block}.conv_dw", f"{block}.bn2")
        names += [name for name in excite(block) if name in tensors]
        names += unit(f"{block}.conv_pwl", f"{block}.bn3")
    return names + unit(f"{blocks[-1]}.conv", f"{blocks[-1]}.bn1")


def imagenet_backbone():
    """MobileNetV3-large's feature layers, with the BatchNorm epsilon that timm trained with."""
    tensors = load_file(hf_hub_download(MOBILENET, "model.safetensors"))
    net = models.mobilenet_v3_large(norm_layer=lambda n: torch.nn.BatchNorm2d(n, 1e-5, 0.03))
    pairs = zip(net.features.state_dict(), timm_order(tensors), strict=True)
    net.features.load_state_dict({ours: tensors[theirs] for ours, theirs in pairs})
    return net


def build_ssdlite(classes):
    """What `ssdlite320_mobilenet_v3_large` builds when it is given ImageNet weights."""

    def norm(channels):
        return torch.nn.BatchNorm2d(channels, eps=0.001, momentum=0.03)

    backbone = ssdlite._mobilenet_extractor(imagenet_backbone(), 6, norm)
    anchors = anchor_utils.DefaultBoxGenerator([[2, 3]] * 6, min_ratio=0.2, max_ratio=0.95)
    channels = [672, 960, 512, 256, 256, 128]
    head = ssdlite.SSDLiteHead(channels, anchors.num_anchors_per_location(), classes, norm)
    limits = {"detections_per_img": 300, "topk_candidates": 300}
    limits |= {"score_thresh": 0.001, "nms_thresh": 0.55}
    return ssd.SSD(backbone, anchors, (320, 320), classes, head=head, **limits)


def build_ssd300(classes):
    """`ssd300_vgg16` with the weights and the two frozen stages that ours starts from."""
    net = ssd.ssd300_vgg16(
        num_classes=classes,
        weights_backbone=None,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    vgg, tensors = models.vgg16(), load_file(hf_hub_download(VGG, "model.safetensors"))
    vgg.load_state_dict(vgg.state_dict() | {k: x for k, x in tensors.items() if "features" in k})
    net.backbone = ssd._vgg_extractor(vgg, highres=False, trainable_layers=3)
    return net


NETS = {"ssdlite": build_ssdlite, "ssd300": build_ssd300}


def channels_last(net):
    """torch's fastest layout on a CPU."""
    net.backbone.register_forward_pre_hook(
        lambda _, x: x[0].contiguous(memory_format=torch.channels_last)
    )
    return net.to(memory_format=torch.channels_last)


def example(record):
    image = tv_tensors.Image(torch.tensor(record.load()).permute(2, 0, 1))
    size = tuple(image.shape[1:])
    corners = torch.tensor(record.pixel_boxes(size)[:, [1, 0, 3, 2]], dtype=torch.float32)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)
    return image, {"boxes": boxes, "labels": torch.tensor(record.labels).long()}


def batches(examples, size):
    augment = v2.Compose(
        [
            v2.RandomIoUCrop(),
            v2.Resize(size),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, scale=True),
            v2.ToPureTensor(),
        ]
    )
    while True:
        for chosen in torch.randperm(len(examples)).split(BATCH):
            if len(chosen) == BATCH:
                yield zip(*(augment(*examples[k]) for k in chosen), strict=True)


def train(net, examples, rate, steps):
    """Returns the median seconds of a step, with its input."""
    optimizer = torch.optim.SGD(net.parameters(), rate, momentum=0.9, weight_decay=4e-5)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda k: min(1, 20 * (k + 1) / steps) * (1 + math.cos(math.pi * k / steps)) / 2
    )
    stream, times = batches(examples, net.transform.fixed_size), []
    net.train()
    for _ in range(steps):
        start = time.perf_counter()
        images, objects = next(stream)
        optimizer.zero_grad()
        sum(net(list(images), list(objects)).values()).backward()
        optimizer.step()
        schedule.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def coco_rows(image_id, objects):
    for k, (left, top, right, bottom) in enumerate(objects["boxes"].tolist()):
        width, height = right - left, bottom - top
        row = {"image_id": image_id, "category_id": int(objects["labels"][k]), "iscrowd": 0}
        row |= {"bbox": [left, top, width, height], "area": width * height}
        yield row | ({"score": float(objects["scores"][k])} if "scores" in objects else {})


def score(net, examples, classes):
    """COCO's AP, AP50 and AP75, by pycocotools."""
    labelled, found, size = [], [], net.transform.fixed_size
    net.eval()
    for k, (image, objects) in enumerate(examples):
        with torch.inference_mode():
            (detections,) = net([v2.functional.resize(image, size) / 255])
        height, width = image.shape[1:]
        boxes = detections["boxes"] * torch.tensor([width / size[1], height / size[0]] * 2)
        found += coco_rows(k, detections | {"boxes": boxes})
        labelled += coco_rows(k, objects)
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": k} for k in range(len(examples))],
        "categories": [{"id": k} for k in range(1, classes)],
        "annotations": [row | {"id": k} for k, row in enumerate(labelled, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[:3]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=list(TRAINING_SPLITS))
    parser.add_argument("--net", choices=list(NETS), default="ssdlite")
    parser.add_argument("--rate", type=float, default=0.01, help="the peak learning rate")
    parser.add_argument("--steps", type=int, required=True, help=f"of {BATCH} images each")
    args = parser.parse_args()
    print("| Set | Rate | Steps | AP | AP50 | AP75 | Seconds per step |\n" + "|---" * 7 + "|")
    for name in args.sets:
        torch.manual_seed(0)
        seen = read_dataset(DATA / name, TRAINING_SPLITS[name])
        unseen = read_dataset(DATA / name, "test").with_classes(seen.class_names)
        classes = len(seen.class_names) + 1
        net = channels_last(NETS[args.net](classes))
        seconds = train(net, list(map(example, seen.records)), args.rate, args.steps)
        scores = score(net, list(map(example, unseen.records)), classes)
        figures = " | ".join(f"{x:.3f}" for x in (*scores, seconds))
        print(f"| {name} | {args.rate:g} | {args.steps} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
