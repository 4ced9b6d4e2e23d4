"""One way to run a net, a SavedModel, a LiteRT file or an ONNX file on an image."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tf_anchors.extras import optional
from tf_anchors.files import MAX_FILE_BYTES, PathLike, check_version
from tf_anchors.ops.detection import Detections

EXPORT_VERSION = 1
METADATA = "tf_anchors.json"
"""The name under which LiteRT and ONNX files keep the format version and the class names."""

_SIDE_EFFECTS = re.compile(
    "PyFunc|File|Print|Dataset|Reader|Writer|Save|Checkpoint|Summary|Table|Debug|Rpc|Send|Recv"
    "|Remote|Collective|ImmutableConst|Xla|Abort"
)


@dataclass(frozen=True)
class Runner:
    """Call it on one uint8 `[H, W, 3]` image, for `Detections` as arrays without padding."""

    run: Callable[[np.ndarray], Mapping[str, Any]]
    class_names: Sequence[str]
    score_threshold: float | None = None
    """The one that is built in, if known: no score at or under it comes out."""

    def __call__(self, image: np.ndarray) -> Detections:
        outputs = self.run(image[None])
        boxes, scores, labels, count = (np.asarray(outputs[name])[0] for name in Detections._fields)
        scores, labels = scores.astype(np.float32), labels.astype(np.int32)
        return Detections(boxes[:count], scores[:count], labels[:count], count)


Model = Any


def as_runner(model: Any, **options: Any) -> Runner:
    """Wraps an `SSDNet`, with `options` for its `detect`, or loads an exported model's path."""
    if isinstance(model, Runner):
        return model
    if isinstance(model, str | os.PathLike):
        return load_detector(model)
    spec = tf.TensorSpec([1, None, None, 3], tf.uint8)
    run = tf.function(lambda x: model.detect(x, **options)._asdict(), [spec], autograph=False)
    return Runner(run, model.class_names, options.get("score_threshold", 0.01))


def load_detector(path: PathLike) -> Runner:
    """Loads a model that `export` wrote, in the runtime that its contents call for."""
    path = Path(path)
    if path.is_dir():
        load = _saved_model
    else:
        with path.open("rb") as file:
            load = _litert if file.read(8)[4:] == b"TFL3" else _onnx
    try:
        run, text = load(path)
        metadata = json.loads(text)
        check_version(metadata["format_version"], EXPORT_VERSION)
        return Runner(run, metadata["class_names"])
    except ImportError:
        raise
    except Exception as error:  # each runtime has its own, with no common base
        raise ValueError(f"{path}: not a model from tf-anchors export. {error}") from error


def _saved_model(path: Path) -> tuple[Callable[..., Any], bytes]:
    _refuse_side_effects(path)
    loaded = tf.saved_model.load(str(path))
    return lambda x: loaded.signatures["serving_default"](images=x), loaded.metadata.numpy()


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


def _litert(path: Path) -> tuple[Callable[..., Any], bytes]:
    with zipfile.ZipFile(path) as archive, archive.open(METADATA) as file:
        text = file.read(MAX_FILE_BYTES)
    runtime = optional("ai_edge_litert.interpreter", "export")
    runner = runtime.Interpreter(str(path), num_threads=_cores()).get_signature_runner()
    return lambda x: runner(images=x), text


def _onnx(path: Path) -> tuple[Callable[..., Any], bytes]:
    runtime = optional("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = _cores()
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = list(Detections._fields)

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, {"images": images}), strict=True))

    return run, session.get_modelmeta().custom_metadata_map[METADATA]


def _cores() -> int:
    return min(os.cpu_count() or 1, 8)
