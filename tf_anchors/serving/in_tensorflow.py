"""Runs the models that need TensorFlow: nets and SavedModels."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tf_anchors.graph import failed_checks_as_value_errors
from tf_anchors.models.detector import Detector

_SIDE_EFFECTS = re.compile(
    "PyFunc|File|Print|Dataset|Reader|Writer|Save|Checkpoint|Summary|Table|Debug|Rpc|Send|Recv"
    "|Remote|Collective|ImmutableConst|Xla|Abort"
)


def run_net(net: Detector, **options: Any) -> Callable[[np.ndarray], dict[str, tf.Tensor]]:
    """The net's `detect` as one graph for all image sizes. It follows changes to the weights."""
    spec = tf.TensorSpec([1, None, None, 3], tf.uint8)
    return tf.function(lambda x: net.detect(x, **options)._asdict(), [spec], autograph=False)


def open_saved_model(path: Path) -> tuple[Callable[[np.ndarray], Any], bytes]:
    """Its default signature, and its metadata."""
    _refuse_side_effects(path)
    loaded = tf.saved_model.load(str(path))

    def run(images: np.ndarray) -> dict[str, tf.Tensor]:
        with failed_checks_as_value_errors():  # such as of an image too small for the net
            return loaded.signatures["serving_default"](images=images)

    return run, loaded.metadata.numpy()


def _refuse_side_effects(path: Path) -> None:
    """A SavedModel is a program. Ours only compute, so one that could do more is not loaded."""
    (graph,) = SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs
    functions = graph.graph_def.library.function
    # Every SavedModel has a function that saves it, which is harmless as long as nothing calls it.
    called = {*graph.object_graph_def.concrete_functions}
    for node in (node for function in functions for node in function.node_def):
        called.add(node.op)
        for value in node.attr.values():
            called.update(x.name for x in (value.func, *value.list.func))
    ops = {x.op for f in functions if f.signature.name in called for x in f.node_def}
    if not graph.object_graph_def.nodes:
        raise ValueError("It is a TF1 SavedModel.")
    ops -= {function.signature.name for function in functions}
    if unsafe := sorted(filter(_SIDE_EFFECTS.search, ops)):
        raise ValueError(f"It holds ops that reach outside the model: {', '.join(unsafe)}.")
