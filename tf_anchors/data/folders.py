"""Lists the files under a folder."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from tf_anchors.data.images import IMAGE_SUFFIXES
from tf_anchors.files import local_path

Listing: TypeAlias = dict[Path, list[str]]
"""Folders, and the names of the files in each."""

_SKIPPED = (".", "__MACOSX", "__pycache__", "site-packages", "node_modules")


def walk(root: Path) -> Listing:
    """All files in order of name, but for hidden ones. Each link is followed once, and last."""
    listing, followed, tops = {}, set(), [root]
    for top in tops:
        for folder, folders, names in os.walk(top):
            folders[:] = sorted(x for x in folders if not x.startswith(_SKIPPED))
            here = Path(folder)
            listing[here] = sorted(x for x in names if not x.startswith("."))
            for link in (here / x for x in folders if (here / x).is_symlink()):
                leads_up = here.resolve().is_relative_to(link.resolve())
                if not leads_up and (where := here.resolve() / link.name) not in followed:
                    followed.add(where)
                    tops.append(link)
    return listing


def without_aliases(paths: Iterable[Path]) -> list[Path]:
    """The first path to each file, where links give several."""
    paths = list(paths)
    real_folder = {x: os.path.realpath(x) for x in {path.parent for path in paths}}
    located = {path: f"{real_folder[path.parent]}{os.sep}{path.name}" for path in paths}
    listed, first = set(located.values()), dict[str, Path]()
    for path, location in located.items():
        # Two links to a file elsewhere stay two files: caches keep equal contents once.
        target = os.path.realpath(path) if path.is_symlink() else location
        first.setdefault(target if target in listed else location, path)
    return list(first.values())


def is_image(name: str) -> bool:
    """Whether a file's suffix is that of an image."""
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def find_images(paths: Sequence[str]) -> list[Path]:
    """The given files, whatever their names, and the images under the given folders."""
    found = []
    for path in map(local_path, paths):
        inside = [folder / x for folder, names in walk(path).items() for x in names if is_image(x)]
        if path.is_dir() and not inside:
            raise ValueError(f"{path} holds no images.")
        found += without_aliases(inside) or [path]
    return list(dict.fromkeys(found))
