"""Reads files within a size limit, and writes them whole or not at all."""

import gzip
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Stored: TypeAlias = dict[str, Any]

MAX_FILE_BYTES = 16 * 2**20
"""For one image's annotations, a list of names, or an anchor file."""

_SCRATCH = ".partial-"
# `Path` turns "gs://x" into "gs:/x". One letter before the colon is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def local_path(path: PathLike) -> Path:
    """Refuses a URL, which `Path` would take for a folder such as `gs:`."""
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"{path} is a URL, and only local paths are supported. Use a local copy, or mount it."
        )
    return Path(path)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """The file's contents, unpacked if its name ends in `.gz`."""
    if local_path(path).stat().st_size <= limit:
        if path.suffix != ".gz":
            return path.read_bytes()
        try:
            with gzip.open(path) as file:
                size = file.seek(limit + 1)  # counts without keeping
                file.rewind()
                if size <= limit:
                    return file.read()
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path}: not a whole gzip file ({error}).") from None
    raise ValueError(f"{path}: larger than the limit of {limit // 2**20:,} MB.")


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: Path) -> list[str]:
    """The stripped lines of a text file."""
    return [line.strip() for line in read_text(path).splitlines()]


def upgraded(
    content: Stored, current_version: int, steps: Mapping[int, Callable[[Stored], Stored]]
) -> Stored:
    """Brings what an older release stored up to `current_version`, one version at a time.

    Args:
        content: With its "format_version".
        current_version: The version that this release writes.
        steps: `steps[k]` turns content of version k into that of k + 1. It need not set the number.

    >>> upgraded({"format_version": 1}, 2, {1: lambda old: old | {"head": "ssd"}})
    {'format_version': 2, 'head': 'ssd'}
    """
    found = content["format_version"]
    if type(found) is not int or not 1 <= found <= current_version:
        raise ValueError(
            f"Its format version is {found!r}, and this release reads version {current_version}"
            f"{' and older' if current_version > 1 else ''}. Upgrade tf_anchors."
        )
    for version in range(found, current_version):
        content = steps[version](content) | {"format_version": version + 1}
    return content


def check_free(path: PathLike, overwrite: bool) -> None:
    """Refuses a URL, and a path that exists unless asked to overwrite it."""
    if local_path(path).exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite.")


@contextmanager
def staged(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, and moves it to `path` if all goes well.

    Raises:
        OSError: The write failed. What was at `path` is still there.
    """
    check_free(path, overwrite)
    target = Path(path).resolve()
    with _naming(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=target.parent)
    with scratch as folder:
        draft = Path(folder) / target.name
        with _naming(path):
            yield draft
        check_free(path, overwrite)
        with _naming(path):
            _replace(target, draft)


@contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    """Reports a failed write under the user's path, and not under the temporary one."""
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        # TensorFlow's file errors are not OSErrors, but they name the file.
        if not isinstance(error, OSError) and _SCRATCH not in str(error):
            raise
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"Cannot write {path}: {cause}. Nothing there was changed.") from error


def _replace(target: Path, draft: Path) -> None:
    if not (draft.is_dir() and target.is_dir()):
        draft.replace(target)
        return
    # No call swaps two folders, so the old one steps aside, and comes back if the new one fails.
    old = draft.with_name(f"{draft.name}.old")
    try:
        target.rename(old)
        draft.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
