"""A run's latest checkpoint: every variable by name, in one file that is replaced whole."""

import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_anchors.files import staged

State: TypeAlias = Mapping[str, tf.Variable]

_LATEST = "latest.npz"
_VERSION_1_INDEX = "checkpoint"  # that version's runs hold TensorFlow checkpoints


def has_checkpoint(folder: Path) -> bool:
    """Whether training has written to this folder of checkpoints."""
    return (folder / _LATEST).exists() or (folder / _VERSION_1_INDEX).exists()


def write_checkpoint(folder: Path, values: Mapping[str, np.ndarray]) -> None:
    """Replaces the checkpoint. A kill or a full disk leaves the last one."""
    with staged(folder / _LATEST, overwrite=True) as draft:
        np.savez(draft, allow_pickle=False, **values)
    for replaced in (*folder.glob(_VERSION_1_INDEX), *folder.glob("ckpt-*")):
        replaced.unlink()


def restore_checkpoint(folder: Path, state: State) -> None:
    """Sets every variable of `state`."""
    try:
        if not (folder / _LATEST).exists():
            return _restore_version_1(folder, state)
        with np.load(folder / _LATEST) as stored:
            for name, variable in state.items():
                variable.assign(stored[name])
    except (
        tf.errors.OpError,
        zipfile.BadZipFile,
        AssertionError,
        EOFError,
        LookupError,
        ValueError,
    ) as error:
        raise ValueError(f"{folder}: the checkpoint is damaged ({error}).") from None


def _restore_version_1(folder: Path, state: State) -> None:
    with tempfile.TemporaryDirectory() as plain:  # TensorFlow takes a "[" in a path for a pattern
        shutil.copytree(folder, plain, dirs_exist_ok=True)
        latest = tf.train.latest_checkpoint(plain)
        if latest is None:
            raise ValueError("its latest files are missing")
        tf.train.Checkpoint(state=dict(state)).restore(latest).assert_consumed()
