"""Stores timm's outputs for made-up weights. Run it with a Python that has timm."""

import json
import zlib
from pathlib import Path

import numpy as np

STORE = Path(__file__).parent / "stored/timm_mobilenet.json"
IMAGES = np.random.RandomState(0).standard_normal((1, 70, 96, 3)).astype(np.float32)
EVERY = 97


def made_up(name, shape):
    z = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 4:
        return np.float32(z / np.sqrt(np.prod(shape[1:])))
    return np.float32(np.exp(0.2 * z) if name.endswith(("weight", "var")) else 0.2 * z)


def store():
    import timm
    import torch

    model = timm.create_model("mobilenetv4_conv_small").eval()
    used = ("conv_stem", "bn1", "blocks.0", "blocks.1", "blocks.2", "blocks.3")
    state = model.state_dict().items()
    shapes = {name: list(x.shape) for name, x in state if x.ndim and name.startswith(used)}
    weights = {name: torch.tensor(made_up(name, shape)) for name, shape in shapes.items()}
    model.load_state_dict(weights, strict=False)
    x, outputs = model.bn1(model.conv_stem(torch.tensor(IMAGES).permute(0, 3, 1, 2))), []
    for stage in model.blocks[:4]:
        x = stage(x)
        outputs.append(x.permute(0, 2, 3, 1).flatten()[::EVERY].double().round(decimals=6).tolist())
    STORE.write_text(json.dumps({"shapes": shapes, "outputs": outputs[1:]}) + "\n")


if __name__ == "__main__":
    store()
