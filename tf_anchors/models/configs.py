"""The parts of a detector as plain JSON values, and back."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.files import Stored
from tf_anchors.matching.atss import match_atss
from tf_anchors.matching.iou import match_iou
from tf_anchors.models.stages import all_layers
from tf_anchors.ops.losses import multibox_loss, rpn_loss
from tf_anchors.ops.quality import quality_loss

_Net = TypeVar("_Net", bound=keras.Model)
_OURS = (match_atss, match_iou, multibox_loss, quality_loss, rpn_loss)
_FUNCTIONS: dict[str, Callable[..., Any]] = {function.__name__: function for function in _OURS}


def _from_version_1(config: Stored) -> Stored:
    """Version 1 held only an `SSDNet`, in float32 and with SSD's own matcher and loss."""
    matcher, loss = function_config(match_iou), function_config(multibox_loss)
    new = {"dtype": "float32", "best_threshold": None, "frozen": []}
    return config | new | {"matcher": matcher, "loss": loss}


UPGRADES = {1: _from_version_1}


def design_config(
    class_names: Sequence[str], img_shape: Sequence[int], levels: Sequence[AnchorLevel]
) -> Stored:
    """The classes, the input size and the anchors."""
    return {
        "class_names": list(class_names),
        "img_shape": list(img_shape),
        "levels": [json.loads(level.to_json()) for level in levels],
    }


def function_config(function: Callable[..., Any]) -> Stored:
    """One of our functions, or a `functools.partial` of one. Any other keeps only its name."""
    inner, options = getattr(function, "func", function), getattr(function, "keywords", {})
    name = getattr(inner, "__name__", type(inner).__name__)
    plain = all(isinstance(value, str | int | float | None) for value in options.values())
    if _FUNCTIONS.get(name) is inner and plain and not getattr(function, "args", ()):
        return {"name": name, "options": dict(options)}
    return {"name": name, "options": None}


def function_from(config: Stored, attribute: str) -> Callable[..., Any]:
    """The inverse of `function_config`. A function that was not kept says so when it is called."""
    name, options = config["name"], config["options"]
    if options is not None:
        return functools.partial(_FUNCTIONS[name], **options) if options else _FUNCTIONS[name]

    def missing(*_: Any) -> Any:
        raise ValueError(
            f"This model was trained with {name}, and a model's file holds no code. "
            f"To train it further, set net.{attribute} again."
        )

    missing.__name__ = name
    return missing


def with_policy(config: Any, policy: str) -> Any:
    """The configuration with this dtype policy in every layer."""
    if isinstance(config, list | tuple):
        return type(config)(with_policy(x, policy) for x in config)
    if not isinstance(config, dict):
        return config
    if str(config.get("class_name")).endswith("DTypePolicy"):
        return keras.dtype_policies.serialize(keras.dtype_policies.get(policy))
    return {key: with_policy(value, policy) for key, value in config.items()}


def rebuilt(net: _Net, config: Stored) -> _Net:
    """A new net from `net`'s changed configuration. Its code is loaded, and so trusted."""
    classes = {type(layer).__name__: type(layer) for layer in all_layers(net)}
    stored = {"class_name": "Rebuilt", "config": config}
    new = keras.saving.deserialize_keras_object(
        stored, custom_objects=classes | {"Rebuilt": type(net)}, safe_mode=False
    )
    new.matcher, new.loss_function = net.matcher, net.loss_function
    return new
