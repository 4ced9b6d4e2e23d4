"""Opens images as people see them: upright, in 8-bit RGB."""

import base64
import io
import re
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
_TIFF_WIDTH, _TIFF_HEIGHT, _ORIENTATION = 0x0100, 0x0101, 0x0112
# Pillow's `Transpose` for each orientation, and the way back for those that swap the sides.
_UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_UPRIGHT |= {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_TURN_BACK = {5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}
WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)


class Embedded(NamedTuple):
    """An encoded image that lies inside a larger file, such as a TFRecord."""

    path: Path
    start: int
    length: int
    base64: bool = False

    def __str__(self) -> str:
        return f"{self.path}, image at byte {self.start}"

    def read_bytes(self) -> bytes:
        """The encoded image."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.length)
        return base64.b64decode(data) if self.base64 else data


@contextmanager
def _opened(source: PathLike | Embedded) -> Iterator[Any]:
    pillow = optional("PIL.Image", "images")
    place = source if isinstance(source, Embedded) else local_path(source)
    warnings.simplefilter("ignore", pillow.DecompressionBombWarning)  # MAX_PIXELS applies
    try:
        # Given a name, Pillow maps an uncompressed TIFF with its turned sides, which garbles it.
        file = io.BytesIO(place.read_bytes()) if isinstance(place, Embedded) else place.open("rb")
        with file, pillow.open(file, formats=_FORMATS) as image:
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
        return _shape(image, None)


def load_image(source: PathLike | Embedded, size: tuple[float, float] | None = None) -> np.ndarray:
    """Decodes an image to uint8 `[H, W, 3]`, turned as its EXIF tag says.

    Grey images of more than 8 bits are scaled. White is the first of 1 (for floats), 255, 1023,
    4095, 16383 and 65535 that no pixel exceeds.

    Args:
        source: A file, of any format, whatever its name says.
        size: The (height, width) that its annotations state. If that is the shape of the stored
            pixels and not of the turned image, the boxes were drawn on those, and it is not turned.
    """
    with _opened(source) as image:
        turn, as_stored = _orientation(image), _drawn_as_stored(image, size)
        pixels = _in_8_bits(image)
        if image.format == "TIFF":  # which Pillow turns as it decodes
            method = _TURN_BACK[turn] if as_stored else None
        else:
            method = None if as_stored else _UPRIGHT.get(turn)
        if method:
            pixels = pixels.transpose(optional("PIL.Image", "images").Transpose[method])
        return np.asarray(pixels if pixels.mode == "RGB" else pixels.convert("RGB"))


def check_image(source: PathLike | Embedded, size: tuple[float, float] | None) -> tuple[int, int]:
    """Raises whatever `load_image` would, and returns the (height, width) that it would give."""
    with _opened(source) as image:
        shape = _shape(image, size)
        image.draft("L", (1, 1))  # a JPEG is still read to its end, but into 1/64 of the pixels
        _in_8_bits(image)
        return shape


def _orientation(image: Any) -> int:
    """The EXIF tag. A PNG's own `getexif` would decode the whole image to look behind it."""
    return optional("PIL.Image", "images").Image.getexif(image).get(_ORIENTATION, 1)


def _stored_shape(image: Any) -> tuple[int, int]:
    if image.format == "TIFF":  # whose `size` is turned already
        return image.tag_v2[_TIFF_HEIGHT], image.tag_v2[_TIFF_WIDTH]
    return image.height, image.width


def _drawn_as_stored(image: Any, size: tuple[float, float] | None) -> bool:
    """Whether the image's tag swaps its sides, and the stated size does not."""
    if size is None or size[0] == size[1] or _orientation(image) not in _TURN_BACK:
        return False
    return same_shape(size, _stored_shape(image))


def _shape(image: Any, size: tuple[float, float] | None) -> tuple[int, int]:
    height, width = _stored_shape(image)
    swapped = _orientation(image) in _TURN_BACK and not _drawn_as_stored(image, size)
    return (width, height) if swapped else (height, width)


def _in_8_bits(image: Any) -> Any:
    """Decodes the image. Pillow's `convert` would clip deep pixels, and not scale them."""
    deep = re.search(";16[BLN]", str(image.tile[:1]))  # the raw mode, which is gone once decoded
    image.load()
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        scaled = values * (255 / _white(values, floats=image.mode == "F"))
        return optional("PIL.Image", "images").fromarray(scaled.round().astype(np.uint8))
    # Of 16-bit colour, Pillow keeps only the high bytes. 12 bits would leave 16 shades of black.
    if deep and 0 < (high := int(np.asarray(image)[..., :3].max())) < 16:
        raise ValueError(
            f"its 16-bit colour values are all below {(high + 1) * 256}. Scale them to 8 or 16 bits"
        )
    return image


def _white(values: np.ndarray, floats: bool) -> int:
    low, high = float(values.min()), float(values.max())
    # Floats a little past 1 would all turn black on a scale of 255.
    if not (low >= 0 and high <= WHITES[-1]) or (floats and 1 < high < 16):
        raise ValueError(f"its values run from {low:g} to {high:g}. Scale them to 0..255")
    return next(white for white in (1,) * floats + WHITES if high <= white)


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
