"""A training run's folder: its settings, checkpoints and logs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_anchors.extras import optional
from tf_anchors.files import read_text, staged

RUN_VERSION = 1


class Run:
    """Opens a run's folder, and restores its latest checkpoint if it has one.

    Args:
        folder: New, or from a run with the same `identity`.
        identity: What must not change when a run resumes, as plain JSON values.
        state: The variables to keep, by name.
        chief: Whether this worker keeps the folder. The others never touch it.
    """

    def __init__(
        self, folder: Path, identity: dict[str, Any], state: dict[str, tf.Variable], chief: bool
    ) -> None:
        self.model_path, self.chief = folder / "model.keras", chief
        self.state = state | {"step": tf.Variable(0, dtype=tf.int64)}
        optional("tensorboard", "train")
        if not chief:
            return
        checkpoint = tf.train.Checkpoint(state=dict(self.state))
        # It names a checkpoint as the latest only once that is whole, so a kill loses nothing.
        self._manager = tf.train.CheckpointManager(checkpoint, folder / "checkpoints", 1)
        self._claim(folder, {"format_version": RUN_VERSION, **identity})
        if latest := self._manager.latest_checkpoint:
            try:
                checkpoint.restore(latest).assert_consumed()
            except (tf.errors.OpError, AssertionError, IndexError) as error:
                raise ValueError(f"{latest}: this checkpoint is damaged ({error}).") from None
        self._writer = tf.summary.create_file_writer(str(folder / "logs"))

    def _claim(self, folder: Path, identity: dict[str, Any]) -> None:
        path, identity = folder / "run.json", json.loads(json.dumps(identity))
        started = (folder / "checkpoints" / "checkpoint").exists()
        if started and not self._manager.latest_checkpoint:
            raise ValueError(f"{folder / 'checkpoints'}: the latest checkpoint is missing.")
        if started and path.exists():
            stored = json.loads(read_text(path))
            for name, value in identity.items():
                if stored.get(name) != value:
                    raise ValueError(
                        f"{folder} holds a run with {name} = {stored.get(name)}, not {value}. "
                        "Resume it with the same settings, or choose another folder."
                    )
        elif started or self.model_path.exists():
            raise FileExistsError(f"{folder} holds a model from elsewhere. Choose another folder.")
        else:
            with staged(path, overwrite=True) as draft:
                draft.write_text(json.dumps(identity, indent=2) + "\n")

    @property
    def step(self) -> int:
        """The number of steps behind the latest checkpoint."""
        return int(self.state["step"])

    def save(self, step: int) -> None:
        """Writes a checkpoint, unless a variable is not finite."""
        for name, variable in self.state.items():
            if not np.isfinite(variable.numpy()).all():
                raise self.diverged(name, step)
        self.state["step"].assign(step)
        if self.chief:
            self._manager.save(step)

    def diverged(self, what: str, step: int) -> FloatingPointError:
        """The error for a value that is not finite."""
        kept = f"The checkpoint of step {self.step} is kept." if self.step else "Nothing is saved."
        return FloatingPointError(
            f"{what} is not finite at step {step}. {kept} Run again with a lower learning rate."
        )

    def log(self, step: int, figures: dict[str, float]) -> None:
        """Writes scalars for TensorBoard."""
        if self.chief:
            with self._writer.as_default(step):
                for name, value in figures.items():
                    tf.summary.scalar(name, value)
            self._writer.flush()
