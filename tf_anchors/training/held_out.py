"""The images that a run holds out for validation, where the data has no such split."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from tf_anchors.data.records import Dataset
from tf_anchors.files import PathLike, read_lines, staged

LISTING = "held_out.txt"


def hold_out(data: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset | None]:
    """The records to train on and those to validate on. Records of one image stay together."""
    keys = list(dict.fromkeys(record.key for record in data.records))
    count = min(round(fraction * len(keys)), len(keys) - 1)
    chosen = {keys[k] for k in np.random.default_rng(seed).permutation(len(keys))[:count]}
    held = [record for record in data.records if record.key in chosen]
    if all((record.difficult | record.crowd).all() for record in held):
        return data, None
    rest = [record for record in data.records if record.key not in chosen]
    return replace(data, records=rest), replace(data, records=held, split="val")


def write_listing(folder: Path, data: Dataset, held: Dataset | None) -> None:
    """Lists the held-out images, by their paths below the folder that holds all of `data`."""
    if held is None:
        (folder / LISTING).unlink(missing_ok=True)
        return
    names = _short_names(data)
    with staged(folder / LISTING, overwrite=True) as draft:
        draft.write_text("".join(f"{names[x.key]}\n" for x in held.records), encoding="utf-8")


def held_out(model_path: PathLike, data: Dataset) -> Dataset | None:
    """The records of `data` that the model's run lists, if it lists some and all are there."""
    listing = Path(model_path).with_name(LISTING)
    if not listing.is_file():
        return None
    listed, names = set(read_lines(listing)), _short_names(data)
    held = [record for record in data.records if names[record.key] in listed]
    if {names[record.key] for record in held} != listed:
        return None
    return replace(data, records=held, split="val")


def _short_names(data: Dataset) -> dict[str, str]:
    """By key. They stay the same when the data moves."""
    keys = [record.key for record in data.records]
    start = os.path.commonprefix(keys).rfind(os.sep) + 1
    return {key: key[start:].replace(os.sep, "/").strip() for key in keys}
