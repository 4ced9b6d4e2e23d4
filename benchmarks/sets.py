"""The labelled sets on which accuracy is measured."""

import os
from pathlib import Path

DATA = Path(os.environ.get("TF_ANCHORS_DATA", Path(__file__).parents[2] / "shared" / "data"))

# Each folder's training split. All are scored on "test".
TRAINING_SPLITS = {"raccoon": "train", "cards": "train", "bccd": "trainval"}
