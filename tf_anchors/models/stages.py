"""Finds the layers and the stages of any Keras backbone."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras

Layer: TypeAlias = keras.layers.Layer


def all_layers(layer: Layer) -> list[Layer]:
    """The layer, and then each layer of the models in it."""
    inner = layer.layers if isinstance(layer, keras.Model) else []
    return [layer, *(x for child in inner for x in all_layers(child))]


def stages_of(backbone: Layer, img_shape: tuple[int, int]) -> list[list[Layer]]:
    """The layers that have weights, in runs of one output size. A subclassed model has one each."""
    if not hasattr(backbone, "outputs"):
        return [[layer] for layer in getattr(backbone, "layers", [backbone]) if layer.weights]
    stages: dict[int, list[Layer]] = {}
    height = max(img_shape)

    def note(layer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal height
        if hasattr(layer, "outputs"):
            _replay(layer, args[0], note)
            return layer(*args, **kwargs)
        outputs = layer(*args, **kwargs)
        shape = keras.tree.flatten(outputs)[0].shape
        # A layer on a pooled map, as in squeeze-and-excitation, stays in the stage around it.
        if getattr(layer, "weights", None):
            height = min(height, shape[1]) if len(shape) == 4 and shape[1] > 1 else height
            stages.setdefault(height, []).append(layer)
        return outputs

    _replay(backbone, keras.Input((*img_shape, 3)), note)
    return list(stages.values())


def _replay(model: keras.Model, inputs: Any, call: Callable[..., Any]) -> None:
    """Has `call` apply each layer of a functional or sequential model, in order."""
    if isinstance(model, keras.Sequential):
        model = keras.Model(model.inputs[0], model.outputs[0])
    fresh = [keras.Input(x.shape[1:], dtype=x.dtype) for x in keras.tree.flatten(inputs)]
    fresh = keras.tree.pack_sequence_as(model.input, fresh)
    keras.models.clone_model(model, fresh, clone_function=lambda x: x, call_function=call)
