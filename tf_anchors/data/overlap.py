"""Finds the images that two splits share."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tf_anchors.data.images import Embedded
from tf_anchors.data.records import Record


def apart_from(records: Sequence[Record], others: Sequence[Record]) -> list[Record]:
    """The records whose image is none of the others', nor an exact copy of one."""
    keys = {x.key for x in others}
    records = [x for x in records if x.key not in keys]
    # Only files of equal length can be copies, so few have to be read.
    lengths, other_lengths = list(map(_length, records)), list(map(_length, others))
    shared = set(lengths) & set(other_lengths) - {0}
    counts = Counter(
        x.checksum() for x, n in zip(others, other_lengths, strict=True) if n in shared
    )
    # A picture must tell one image from the rest. A blank frame or a placeholder does not.
    telling = {checksum for checksum, count in counts.items() if count == 1 < len(others)}
    return [
        record
        for record, length in zip(records, lengths, strict=True)
        if length not in shared or record.checksum() not in telling
    ]


def _length(record: Record) -> int:
    if isinstance(record.image, Embedded):
        return record.image.length
    return (
        record.image.stat().st_size
        if isinstance(record.image, Path) and record.image.exists()
        else 0
    )
