"""Refuses to write where that would destroy a command's input, or files that are not its own."""

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from tf_anchors.files import PathLike, check_free, local_path

_OF_A_SAVED_MODEL = (
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-?????-of-?????",
    "*.DS_Store",
)


def check_output(path: PathLike, overwrite: bool, inputs: Iterable[PathLike]) -> None:
    """Refuses a file's path if it is an input by any name, or a folder, or exists unasked."""
    path = local_path(path)
    if path.is_dir():
        raise FileExistsError(f"{path} is a folder. Name a file.")
    if path.exists() and any(Path(x).exists() and path.samefile(x) for x in inputs):
        raise FileExistsError(f"{path} is an input of this command. Choose another name.")
    check_free(path, overwrite)


def check_saved_model_output(path: Path, overwrite: bool) -> None:
    """Refuses all but a new name, an empty folder, or one that holds a SavedModel and no more."""
    if not path.exists():
        return
    if not path.is_dir():
        raise FileExistsError(
            f"{path} is a file, and a SavedModel is a folder. Choose another name or --format."
        )
    for entry in path.rglob("*"):
        name = entry.relative_to(path).as_posix()
        ours = name in ("assets", "variables") if entry.is_dir() else _is_ours(name)
        if not ours:
            raise FileExistsError(
                f"{path} holds other files than a SavedModel's, such as {name}. "
                "Choose another name, or move them out."
            )
        check_free(path, overwrite)


def _is_ours(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _OF_A_SAVED_MODEL)
