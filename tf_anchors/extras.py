"""Imports the packages that only some features need."""

import importlib
from typing import Any


def optional(module: str, extra: str) -> Any:
    """Imports `module`, or raises an ImportError that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}, from the '{extra}' extra. "
            f'In the project\'s folder, run: pip install ".[{extra}]"'
        ) from error


def check_backend(backend: str) -> None:
    """Refuses a Keras backend other than TensorFlow."""
    if backend != "tensorflow":
        raise ImportError(
            f"Keras is set to its {backend} backend, and these nets are made of TensorFlow's ops. "
            "Set KERAS_BACKEND=tensorflow."
        )
