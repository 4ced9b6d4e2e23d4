"""A training run's folder. It replaces nothing there that the run did not write."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_anchors.extras import optional
from tf_anchors.files import staged
from tf_anchors.models.detector import Detector
from tf_anchors.models.loader import load_model
from tf_anchors.serving.runners import RUN_MODEL
from tf_anchors.training import checkpoints
from tf_anchors.training.held_out import LISTING
from tf_anchors.training.run_file import RunFile, read_run_file

CURVES = "curves.png"
_MAY_CHANGE = ("epochs", "learning_rate", "patience", "init")  # `--init` may move, not change


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The lock ends with the process, however that ends."""
    filelock = optional("filelock", "train")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(
            f"Another run is using {folder}. Wait for it, or choose another folder."
        ) from None
    with lock:
        yield


def started_run(folder: Path) -> RunFile | None:
    """The folder's `run.json`, if there is a checkpoint to resume from."""
    stored = read_run_file(folder)
    return stored if checkpoints.has_checkpoint(folder / "checkpoints") else None


class Run:
    """Opens a locked folder, and restores its checkpoint if it has one.

    Args:
        folder: New, or from a run that agrees with `wanted`.
        wanted: This run's settings, net and data.
        state: The variables to keep, by name, with the number of steps done as `"step"`.
        net: What the weights among them belong to.
    """

    def __init__(
        self, folder: Path, wanted: RunFile, state: checkpoints.State, net: Detector
    ) -> None:
        self.folder, self.model_path, self._state = folder, folder / RUN_MODEL, state
        self.file = RunFile(**json.loads(json.dumps(asdict(wanted))))
        stored = read_run_file(folder)
        if stored is None:
            for name in (RUN_MODEL, CURVES, LISTING, "checkpoints"):
                if (folder / name).exists():
                    raise FileExistsError(
                        f"{folder} holds a {name} from elsewhere. Choose another folder."
                    )
        elif checkpoints.has_checkpoint(folder / "checkpoints"):
            self._resume(stored, net)
        else:
            self._check_model(stored.model_checksums or [])
            if len(stored.history) > 1:
                raise ValueError(f"{folder / 'checkpoints'}: the checkpoint is missing.")
            self.file.model_checksums = stored.model_checksums or []
        self.file.write(folder)
        optional("tensorboard", "train")
        self._writer = tf.summary.create_file_writer(str(folder / "logs"))

    def _resume(self, stored: RunFile, net: Detector) -> None:
        for part in ("start", "net", "settings", "data"):
            old, new = getattr(stored, part), getattr(self.file, part)
            for name in (x for x in new if x in old and x not in _MAY_CHANGE):
                if old[name] != new[name]:
                    raise ValueError(
                        f"{self.folder} holds a run with {name} = {old[name]}, not {new[name]}. "
                        "Resume it as it was started, or choose another folder."
                    )
        checkpoints.restore_checkpoint(self.folder / "checkpoints", self._state)
        checksums = stored.model_checksums
        if checksums is None:
            checksums = [_checksum(self.model_path)] if self._model_equals(net) else []
        self._check_model(checksums)
        step = int(self._state["step"])
        history = [figures for figures in stored.history if figures["step"] <= step]
        kept = stored.kept_epoch if self.model_path.exists() else None
        self.file = replace(self.file, history=history, kept_epoch=kept, model_checksums=checksums)
        self.file.start = self.file.start or stored.start
        self.file.best_threshold = stored.best_threshold

    def _model_equals(self, net: Detector) -> bool:
        try:
            theirs = load_model(self.model_path).get_weights()
        except (OSError, ValueError):
            return False
        ours = net.get_weights()
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))

    def _check_model(self, checksums: list[str]) -> None:
        if self.model_path.exists() and _checksum(self.model_path) not in checksums:
            raise FileExistsError(
                f"{self.model_path} is not the model that this run last wrote. "
                "Move it elsewhere, and run again."
            )

    def keep(self, net: Detector, epoch: int) -> None:
        """Writes `model.keras`. `run.json` names it first, so no kill makes it look foreign."""
        self._check_model(self.file.model_checksums or [])
        current = [_checksum(self.model_path)] if self.model_path.exists() else []
        with staged(self.model_path, overwrite=True) as draft:
            net.save(draft)
            self.file.kept_epoch, self.file.model_checksums = epoch, [*current, _checksum(draft)]
            self.file.best_threshold = net.best_threshold
            self.file.write(self.folder)

    def log(self, figures: dict[str, float]) -> None:
        """Adds an epoch's figures to `run.json`, and writes them for TensorBoard."""
        self.file.history.append(figures)
        self.file.write(self.folder)
        with self._writer.as_default(int(figures["step"])):
            for name in figures.keys() - {"epoch", "step"}:
                tf.summary.scalar(name, figures[name])
        self._writer.flush()

    def save(self, step: int) -> None:
        """Writes a checkpoint."""
        values = {name: variable.numpy() for name, variable in self._state.items()}
        values["step"] = np.int64(step)
        checkpoints.write_checkpoint(self.folder / "checkpoints", values)


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
