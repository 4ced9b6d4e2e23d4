"""Reads files within a size limit, and writes them whole or not at all."""

import gzip
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 16 * 2**20
"""For one image's annotations, a list of names, or an anchor file."""


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """The file's contents, unpacked if its name ends in `.gz`."""
    if path.stat().st_size <= limit:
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


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: Path) -> list[str]:
    """The stripped lines of a text file."""
    return [line.strip() for line in read_text(path).splitlines()]


def check_version(found: object, readable: int) -> None:
    """Refuses a format version that this release does not know."""
    if found != readable:
        raise ValueError(
            f"Its format version is {found!r}, and this release reads version {readable}. "
            "Upgrade tf_anchors."
        )


def check_free(path: PathLike, overwrite: bool) -> None:
    """Refuses a path that exists, unless asked to overwrite it."""
    if Path(path).exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite.")


@contextmanager
def staged(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, and moves it to `path` if all goes well."""
    check_free(path, overwrite)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        draft = Path(folder) / target.name
        yield draft
        check_free(path, overwrite)
        if draft.is_dir() and target.is_dir():
            target.rename(draft.with_name(f"{target.name}.old"))
        draft.replace(target)
