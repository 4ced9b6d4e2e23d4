"""Opens images as people see them: upright, in 8-bit RGB."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_anchors.extras import optional
from tf_anchors.files import PathLike, local_path

MAX_PIXELS = 120_000_000
"""Above a 108-megapixel phone photo. Larger images are refused before they are decoded."""

IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"]
_ORIENTATION = 0x0112


class Embedded(NamedTuple):
    """An encoded image that lies inside a larger file, such as a TFRecord."""

    path: Path
    start: int
    length: int

    def __str__(self) -> str:
        return f"{self.path}, image at byte {self.start}"

    def read_bytes(self) -> bytes:
        """The encoded image."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


@contextmanager
def _opened(source: PathLike | Embedded) -> Iterator[Any]:
    pillow = optional("PIL.Image", "images")
    file = io.BytesIO(source.read_bytes()) if isinstance(source, Embedded) else local_path(source)
    warnings.simplefilter("ignore", pillow.DecompressionBombWarning)  # MAX_PIXELS applies
    try:
        with pillow.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            yield image
    except pillow.DecompressionBombError:
        raise ValueError(f"{source}: more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except pillow.UnidentifiedImageError:
        raise ValueError(f"{source}: not an image in any of {', '.join(_FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{source}: cannot read this image ({error}).") from None


def image_size(source: PathLike | Embedded) -> tuple[int, int]:
    """The upright (height, width), from the header."""
    with _opened(source) as image:
        sideways = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        return image.size if sideways else image.size[::-1]


def load_image(source: PathLike | Embedded, size: tuple[float, float] | None = None) -> np.ndarray:
    """Decodes an image to uint8 `[H, W, 3]`, turned as its EXIF tag says.

    Args:
        source: A file, of any format, whatever its name says.
        size: The (height, width) that its annotations state. If that is the shape of the stored
            pixels and not of the turned image, the boxes were drawn on those, and it is not turned.
    """
    with _opened(source) as image:
        turn = image.getexif().get(_ORIENTATION, 1)
        as_stored = size is not None and size[0] != size[1] and same_shape(size, image.size[::-1])
        if turn != 1 and not (turn in (5, 6, 7, 8) and as_stored):
            image = optional("PIL.ImageOps", "images").exif_transpose(image)
        if image.mode.startswith("I;16"):  # which convert() would clip, not scale
            return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=-1)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


class ImageFiles(Sequence[np.ndarray]):
    """A list of images that decodes each only when it is asked for."""

    def __init__(self, paths: Sequence[PathLike]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        return load_image(self._paths[index])


def same_shape(a: tuple[float, ...], b: tuple[float, ...]) -> bool:
    """Whether two (height, width) differ only in scale, to within 2%."""
    return abs(a[0] * b[1] / (a[1] * b[0]) - 1) < 0.02
