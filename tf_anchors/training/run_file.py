"""`run.json`: what a run was started with, and what each epoch gave."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tf_anchors.files import Stored, read_text, staged, upgraded
from tf_anchors.training.settings import TrainSettings

RUN_VERSION = 2
NAME = "run.json"


@dataclass
class RunFile:
    """All values are plain JSON ones."""

    settings: dict[str, Any]
    """The fields of `Plan`."""
    net: dict[str, Any]
    """`Detector.identity`."""
    data: dict[str, Any]
    """Checksums of the annotations and of the images."""
    start: dict[str, Any] = field(default_factory=dict)
    """How the caller made the starting net."""
    history: list[dict[str, float]] = field(default_factory=list)
    """Each epoch's figures."""
    kept_epoch: int | None = None
    """The one that `model.keras` holds."""
    best_threshold: float | None = None
    """That model's."""
    model_checksums: list[str] | None = field(default_factory=list)
    """Of `model.keras`, before and after it was last written. None in a run of version 1."""

    def write(self, folder: Path) -> None:
        """Replaces the folder's file."""
        text = json.dumps({"format_version": RUN_VERSION, **asdict(self)}, indent=2)
        with staged(folder / NAME, overwrite=True) as draft:
            draft.write_text(text + "\n")


def read_run_file(folder: Path) -> RunFile | None:
    """The folder's file, of any version, or None if it has none."""
    path = folder / NAME
    if not path.exists():
        return None
    try:
        stored = upgraded(json.loads(read_text(path)), RUN_VERSION, {1: _from_version_1})
        del stored["format_version"]
        run = RunFile(**stored)
        TrainSettings(**run.settings)
        run.net, run.data, run.start = dict(run.net), dict(run.data), dict(run.start)
        run.history = [dict(figures, step=figures["step"]) for figures in run.history]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"It has no {error}." if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is damaged, or not from a run of ours. {cause} Choose another folder."
        ) from None
    return run


def _from_version_1(stored: Stored) -> Stored:
    """Version 1 trained an `SSDNet` in one way, and stored neither its length nor its rate."""
    names = ("batch_size", "weight_decay", "freeze", "plain_epochs", "precision", "seed")
    settings = {name: stored[name] for name in names}
    settings |= {"epochs": 10, "learning_rate": 3e-4, "backbone_rate": 1.0, "val_fraction": 0.0}
    settings |= {"optimizer": "adamw", "augmentation": "ssd", "schedule": "cosine"}
    net = {k: x for k, x in stored.items() if k not in (*names, "data", "format_version")}
    return {
        "settings": settings,
        "net": net,
        "data": {"annotations": stored["data"]},
        "model_checksums": None,
    }
