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
