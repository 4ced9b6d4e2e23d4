"""Damaged and oversized files end in a result or a clear error."""

import gzip
import random
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from layouts import WRITERS, encoded, put
from scenes import ssd300_grid

from tf_anchors import generate_shapes, load_anchors, read_dataset, save_anchors

pytestmark = pytest.mark.slow

SCRAPS = [b"", b"0", b"-1", b"1e999", b"nan", b"null", b"[]", b"{}", b'"x"', b"true", b"\xff", b"<"]
SCRAPS += [b"\n", b"9" * 400, b"[[1]]", b"0.5"]


def damaged(data, rng):
    """Replaces a number or a random stretch with a scrap."""
    numbers = [x.span() for x in re.finditer(rb"[\d.]+|\[[^][]*\]|\"\w+\"", data)]
    start = rng.randrange(len(data) + 1)
    start, end = rng.choice(numbers) if numbers and rng.random() < 0.7 else (start, start + 5)
    return data[:start] + rng.choice(SCRAPS) + data[end:]


def fuzz(paths, read, rounds):
    rng, refused = random.Random(0), 0
    for _ in range(rounds):
        path = rng.choice(paths)
        clean = path.read_bytes()
        path.write_bytes(damaged(clean, rng))
        try:
            read()
        except ValueError as error:
            assert str(path.parents[1]) in str(error)
            refused += 1
        path.write_bytes(clean)
    assert 0 < refused < rounds


@pytest.mark.parametrize("write", WRITERS[:-1])
def test_damaged_annotations(tmp_path, write):
    root = write(generate_shapes(2, size=(20, 30)), tmp_path / "data")

    def read():
        for record in read_dataset(root).records:
            assert ((record.boxes >= 0) & (record.boxes <= 1)).all() and (record.labels > 0).all()

    fuzz(
        [x for x in sorted(root.rglob("*.*")) if x.suffix != ".png"],
        read,
        40 if write is WRITERS[-2] else 150,
    )


def test_damaged_anchor_files(tmp_path):
    path = tmp_path / "anchors.json"
    save_anchors(ssd300_grid(), path)
    fuzz([path], lambda: load_anchors(path), 300)


def png_that_claims(height, width):
    data = encoded(np.zeros((1, 1, 3), np.uint8))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


CAPPED = """
import resource, sys
from tf_anchors import load_anchors, load_image, read_dataset
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
for path in sys.argv[1:]:
    read = load_image if path.endswith("png") else load_anchors if "grid" in path else read_dataset
    try:
        read(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's memory cap")
def test_files_past_a_limit_are_refused_within_512_mb(tmp_path):
    entities = "".join(f'<!ENTITY e{k + 1} "{f"&e{k};" * 10}">' for k in range(12))
    bomb = f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><annotation>&e12;</annotation>'
    grid = '{"format_version": 1, "img_shape": [9, 9], "feat_shapes": [[90000, 90000]], "levels": '
    files = {
        "wide.png": (png_that_claims(11_000, 11_000), "120,000,000 pixels"),
        "huge.png": (png_that_claims(90_000, 90_000), "120,000,000 pixels"),
        "bomb.xml": (bomb, "DOCTYPE"),
        "long.xml": (b" " * (16 * 2**20 + 1), "limit of 16 MB"),
        "deep.xml": ("<annotation>" + "<a>" * 200_000, "not well-formed"),
        "bomb.json.gz": (gzip.compress(b" " * 2**24) * 65, "limit of 1,024 MB"),
        "deep.json": ("[" * 200_000, "not valid"),
        "grid.json": (grid + '[{"sizes": [[1, 1]], "stride": 1}]}', "limit is 20,000,000"),
    }
    paths = [put(tmp_path / name, content) for name, (content, _) in files.items()]
    command = [sys.executable, "-c", CAPPED, *paths]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.splitlines()
    for line, (name, (_, message)) in zip(lines, files.items(), strict=True):
        assert name in line and message in line
