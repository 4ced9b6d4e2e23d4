"""Measures the values inside a float32 LiteRT model, to choose their ranges in eight bits."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tf_anchors.serving.flatbuffer import Graph, pack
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
    graph: Graph, tensors: Sequence[int], images: Iterable[np.ndarray]
) -> dict[int, Statistics]:
    """Runs the model on uint8 `[H, W, 3]` images, and watches the tensors of those indices."""
    # Only an output's memory outlasts a run.
    outputs = list(graph.graph.outputs)
    graph.graph.outputs = outputs + [x for x in tensors if not graph.is_constant(x)]
    interpreter = Interpreter(model_content=pack(graph.model), num_threads=cores())
    graph.graph.outputs = outputs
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
