import struct
import zlib

import numpy as np
import pytest
from layouts import encoded, put

from tf_anchors.data.images import check_image, image_size, load_image

GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
# What each EXIF orientation asks a viewer to do.
UPRIGHT = {
    1: GREY,
    2: GREY[:, ::-1],
    3: GREY[::-1, ::-1],
    4: GREY[::-1],
    5: GREY.T,
    6: np.rot90(GREY, -1),
    7: GREY[::-1, ::-1].T,
    8: np.rot90(GREY),
}


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize(
    "options",
    [{"format": "PNG"}, {"format": "TIFF"}, {"format": "TIFF", "compression": "tiff_lzw"}],
    ids=["PNG", "TIFF", "compressed TIFF"],
)
def test_an_image_is_turned_once(tmp_path, orientation, options):
    path = put(tmp_path / "a", encoded(GREY, orientation=orientation, **options))
    expected = UPRIGHT[orientation]
    np.testing.assert_array_equal(load_image(path)[..., 0], expected)
    assert image_size(path) == check_image(path, None) == expected.shape
    if orientation > 4:
        np.testing.assert_array_equal(load_image(path, GREY.shape)[..., 0], GREY)
        assert check_image(path, GREY.shape) == GREY.shape


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("uint16", white) for white in (255, 1023, 4095, 16383, 65535)),
        *(("int32", white) for white in (255, 65535)),
        *(("float32", white) for white in (1, 255, 4095)),
    ],
)
def test_deep_pixels_are_scaled_by_the_first_white_that_holds_them(tmp_path, dtype, white):
    dim = GREY[:5]  # up to 159, so that stretching to the brightest pixel would show
    values = dim * (white / 255)
    values = (values if dtype == "float32" else values.round()).astype(dtype)
    path = put(tmp_path / "a.tif", encoded(values, "TIFF", orientation=3))
    np.testing.assert_array_equal(load_image(path), np.dstack([dim[::-1, ::-1]] * 3))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ((-1, 1), "float32"),
        ((0, 1.5), "float32"),
        ((np.nan,) * 2, "float32"),
        ((0, 70000), "int32"),
    ],
)
@pytest.mark.parametrize("use", [load_image, lambda path: check_image(path, None)])
def test_other_ranges_are_refused_and_given(tmp_path, values, dtype, use):
    path = put(tmp_path / "a.tif", encoded(np.array([values], dtype), "TIFF"))
    with pytest.raises(ValueError, match=f"a.tif.*from {values[0]} to {values[1]}"):
        use(path)


def colour_png(value):
    """One pixel with 16 bits a channel, which Pillow cannot write."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(struct.pack(">B3H", 0, value, value, value))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x))
        for x in (header, data, b"IEND")
    )


def test_colour_of_12_bits_is_refused_and_of_16_is_scaled(tmp_path):
    assert load_image(put(tmp_path / "a.png", colour_png(200 * 257))).tolist() == [[[200] * 3]]
    with pytest.raises(ValueError, match="below 4096"):
        load_image(put(tmp_path / "b.png", colour_png(4095)))


def test_the_quick_check_finds_a_cut_jpeg(tmp_path):
    data = encoded(np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8), "JPEG")
    assert check_image(put(tmp_path / "a.jpg", data), None) == (64, 80)
    with pytest.raises(ValueError, match="b.jpg: cannot read"):
        check_image(put(tmp_path / "b.jpg", data[:-200]), None)
