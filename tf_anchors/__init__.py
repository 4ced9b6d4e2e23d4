"""SSD and Faster R-CNN anchors, targets, loss and detection as TensorFlow ops.

Boxes are float32 `(ymin, xmin, ymax, xmax)`, normalised by the image. Shapes are (height, width).
In docstrings, B is the batch, H and W are cells, A anchors per cell, N anchors, M objects,
C classes and K detections.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names load on first use, so that the oracle and `tf-anchors --help` do not import TensorFlow.
if TYPE_CHECKING:
    from tf_anchors.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from tf_anchors import reference` asks here first, and must find nothing.
        if not importlib.util.find_spec(f"{__name__}.{name}"):
            api = importlib.import_module("tf_anchors.api")
            if name == "__all__" or name in api.__all__:
                globals()[name] = getattr(api, name)
                return globals()[name]
        raise AttributeError(f"module 'tf_anchors' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
