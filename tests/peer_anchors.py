"""Records another library's anchors, for the recipes to be tested against.

Run it with a Python that has the library: `python tests/peer_anchors.py torchvision`.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

STORE = Path(__file__).parent / "stored" / "peer_anchors.json"
IMAGE, STRIDES, RATIOS = (200, 328), (8, 16, 32, 64, 128), [0.5, 1.0, 2.0]
MAPS = [(-(-IMAGE[0] // stride), -(-IMAGE[1] // stride)) for stride in STRIDES]
EVERY = 131
YX = [1, 0, 3, 2]


def torchvision():
    import torch
    from torchvision.models.detection import image_list, retinanet

    images = image_list.ImageList(torch.empty(1, 3, *IMAGE), [IMAGE])
    return retinanet._default_anchorgen()(images, [torch.empty(1, 1, *x) for x in MAPS])[0][:, YX]


def keras_hub():
    from keras_hub.layers import AnchorGenerator

    levels = AnchorGenerator("yxyx", 3, 7, 3, RATIOS, 4)(np.zeros((*IMAGE, 3)))
    return np.concatenate(list(levels.values()))


def tf_models_official():
    from official.vision.ops.anchor import Anchor

    levels = Anchor(3, 7, 3, RATIOS, 4, IMAGE).multilevel_boxes
    return np.concatenate([np.reshape(x, (-1, 4)) for x in levels.values()])


def detectron2():
    import torch
    from detectron2.modeling.anchor_generator import DefaultAnchorGenerator

    sizes = [[4 * stride * 2 ** (k / 3) for k in range(3)] for stride in STRIDES]
    generator = DefaultAnchorGenerator(
        sizes=sizes, aspect_ratios=[RATIOS], strides=STRIDES, offset=0.0
    )
    return torch.cat([x.tensor for x in generator([torch.empty(1, 1, *x) for x in MAPS])])[:, YX]


def mmdet():
    from mmdet.models.task_modules import AnchorGenerator

    generator = AnchorGenerator(STRIDES, RATIOS, octave_base_scale=4, scales_per_octave=3)
    return np.concatenate(generator.grid_priors(MAPS, device="cpu"))[:, YX]


if __name__ == "__main__":
    name = sys.argv[1]
    boxes = np.asarray(globals()[name](), float)
    stored = json.loads(STORE.read_text()) if STORE.exists() else {}
    stored[name] = {"version": version(name), "count": len(boxes)}
    stored[name]["boxes"] = boxes[::-EVERY].round(3).tolist()
    lines = (f"{json.dumps(key)}: {json.dumps(stored[key])}" for key in sorted(stored))
    STORE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
