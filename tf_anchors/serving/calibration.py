"""Measures the values inside a float32 LiteRT model, to choose their ranges in eight bits."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tf_anchors.serving.runners import cores


class Statistics(NamedTuple):
    """Of one tensor over all images, by channel."""

    lows: np.ndarray
    highs: np.ndarray
    means: np.ndarray

    def scale_and_zero(self) -> tuple[float, int]:
        """The step and the zero point of an int8 range that holds the values, and zero."""
        low, high = min(0.0, float(self.lows.min())), max(1e-3, float(self.highs.max()))
        scale = (high - low) / 255
        return scale, round(-128 - low / scale)


def measure(
    content: bytes, tensors: Sequence[int], images: Iterable[np.ndarray]
) -> dict[int, Statistics]:
    """Runs the model on uint8 `[H, W, 3]` images, and watches the tensors of those indices."""
    interpreter = Interpreter(
        model_content=content,
        num_threads=cores(),
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    run = interpreter.get_signature_runner()
    seen: dict[int, list[tuple[np.ndarray, ...]]] = {index: [] for index in tensors}
    for image in images:
        run(images=image[None])
        for index, rows in seen.items():
            values = np.atleast_1d(interpreter.get_tensor(index))
            values = values.reshape(-1, values.shape[-1])
            rows.append((values.min(axis=0), values.max(axis=0), values.mean(axis=0)))
    statistics = {}
    for index, rows in seen.items():
        lows, highs, means = np.stack(rows, axis=1)
        statistics[index] = Statistics(lows.min(axis=0), highs.max(axis=0), means.mean(axis=0))
    return statistics
