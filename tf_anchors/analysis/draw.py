"""Draws boxes into a photo at its own resolution. It imports no TensorFlow."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_anchors.analysis.figures import font_families
from tf_anchors.evaluation.verdicts import FALSE_ALARM, HIT, Scored, judge
from tf_anchors.extras import optional
from tf_anchors.files import PathLike, staged
from tf_anchors.serving.runners import Found

_GREEN, _RED, _YELLOW = "#35d04a", "#ff5a52", "#ffd60a"
_COLOURS = ("#3ec6ff", _YELLOW, _GREEN, "#ff7ad9", "#ff9f2e", "#b79cff", _RED, "#2ee6c5", "#ffffff")
_FEW = 12  # up to this many boxes, a tag may be wider than its box
_TAGGED_SHARE = 0.1  # of the picture, at most
_MOST_IN_LEGEND, _LONGEST_NAME = 12, 40


class _Mark(NamedTuple):
    box: np.ndarray  # normalised
    colour: str
    tags: tuple[str, ...]  # the first that fits is shown


def draw_detections(image: np.ndarray, found: Found, class_names: Sequence[str]) -> np.ndarray:
    """A copy of a uint8 `[H, W, 3]` image, with a colour for each class.

    The best boxes get tags first, and no tag covers another. If some box is left without its
    class's name, a legend gives the colours.
    """
    boxes, scores, labels = (np.asarray(x)[: int(found.count)] for x in found[:3])
    names = [class_names[label - 1] for label in labels]
    colours = [_COLOURS[(label - 1) % len(_COLOURS)] for label in labels]
    marks = [
        _Mark(box, colour, (f"{_shown(name)} {score:.2f}", f"{score:.2f}"))
        for box, score, name, colour in zip(boxes, scores, names, colours, strict=True)
    ]
    canvas = _Canvas(image, len(marks))
    if not canvas.draw(marks):
        counts = Counter(zip(names, colours, strict=True)).most_common(_MOST_IN_LEGEND)
        canvas = _Canvas(image, len(marks))
        canvas.draw(marks, {f"{_shown(name)}: {count}": colour for (name, colour), count in counts})
    return np.asarray(canvas.picture)


def draw_mistakes(
    image: np.ndarray,
    scored: Scored,
    size: tuple[float, ...],
    class_names: Sequence[str],
    threshold: float,
) -> np.ndarray:
    """A copy of an image with its misses, false alarms and hits. `scored` has pixels at `size`."""
    detections, objects = judge([scored])
    scale, names = np.tile(size, 2), ["", *map(_shown, class_names)]
    missed = np.flatnonzero(objects.counted & (objects.hit_score <= threshold))
    wrong, right = (
        np.flatnonzero((detections.outcome == outcome) & (detections.scores > threshold))
        for outcome in (FALSE_ALARM, HIT)
    )
    marks = [_Mark(scored.boxes[k] / scale, _YELLOW, (names[scored.labels[k]],)) for k in missed]
    for k in wrong:
        score = f"{scored.scores[k]:.2f}"
        tags = f"{names[scored.found_labels[k]]} {score}", score
        marks.append(_Mark(scored.found_boxes[k] / scale, _RED, tags))
    canvas = _Canvas(image, len(marks))
    marks += [_Mark(scored.found_boxes[k] / scale, _GREEN, ()) for k in right]
    legend = {
        f"missed: {len(missed)}": _YELLOW,
        f"false alarms: {len(wrong)}": _RED,
        f"found: {len(right)}": _GREEN,
    }
    canvas.draw(marks, legend)
    return np.asarray(canvas.picture)


def save_image(image: np.ndarray, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes uint8 `[H, W, 3]` as PNG."""
    with staged(path, overwrite=overwrite) as draft:
        optional("PIL.Image", "images").fromarray(image).save(draft, "PNG", compress_level=1)


class _Canvas:
    """A picture, with lines and text that suit its size and how many boxes it is to hold."""

    def __init__(self, image: np.ndarray, boxes: int) -> None:
        self.picture = optional("PIL.Image", "images").fromarray(np.array(image))
        self.pen = optional("PIL.ImageDraw", "images").Draw(self.picture)
        self.height, self.width = image.shape[:2]
        self.crowded = boxes > _FEW
        side = (self.height * self.width) ** 0.5
        self.line = max(1, round(side / (500 if self.crowded else 250)))
        self.text_size = max(9, round(side / (65 if self.crowded else 40)))
        self.tags = np.zeros((0, 4))  # left, top, right, bottom

    def draw(self, marks: Sequence[_Mark], legend: Mapping[str, str] | None = None) -> bool:
        """Draws marks, the first on top, and returns whether each got its first tag."""
        scale = np.tile([self.height, self.width], 2)
        corners = [(mark.box * scale).round().clip(0, scale - 1).tolist() for mark in marks]
        for mark, (top, left, bottom, right) in reversed(list(zip(marks, corners, strict=True))):
            self.pen.rectangle((left, top, right, bottom), outline=mark.colour, width=self.line)
        row_height = round(self.text_size * 1.25)
        for row, (text, colour) in enumerate((legend or {}).items()):
            self._tag(text, colour, 0, row * row_height, self.width)

        named = 0
        for mark, (top, left, _, right) in zip(marks, corners, strict=True):
            room = 1.2 * (right - left) if self.crowded else self.width
            for choice, text in enumerate(mark.tags):
                if any(
                    self._tag(text, mark.colour, left, y, room) for y in (top - row_height, top)
                ):
                    named += choice == 0
                    break
        return named == len(marks)

    def _tag(self, text: str, colour: str, left: float, top: float, room: float) -> bool:
        """Writes on a patch of colour, if there is room and no other tag is there."""
        font, margin = _font(self.text_size, _is_cjk(text)), self.text_size // 6
        width, height = round(font.getlength(text)) + 2 * margin, round(self.text_size * 1.25)
        left = max(0, min(left, self.width - width))
        top = min(top, self.height - height)
        patch = np.array([left, top, left + width, top + height])
        covers = ((patch[:2] < self.tags[:, 2:]) & (patch[2:] > self.tags[:, :2])).all(axis=1).any()
        used = (self.tags[:, 2:] - self.tags[:, :2]).prod(axis=1).sum() / (self.height * self.width)
        if width > room or top < 0 or covers or used > _TAGGED_SHARE:
            return False
        self.tags = np.vstack([self.tags, patch])
        self.pen.rectangle((left, top, left + width - 1, top + height - 1), fill=colour)
        self.pen.text((left + margin, top + height / 2), text, "black", font, anchor="lm")
        return True


def _shown(name: str) -> str:
    """A class name on one line of bounded length."""
    return " ".join(name.split())[:_LONGEST_NAME]


def _is_cjk(text: str) -> bool:
    return any(unicodedata.east_asian_width(letter) in "WF" for letter in text)


@functools.lru_cache(maxsize=16)
def _font(size: int, cjk: bool) -> Any:
    """Matplotlib finds the file, since Pillow's own font has only Latin letters."""
    family = font_families()[-1 if cjk else 0]
    path = optional("matplotlib.font_manager", "plot").findfont(family)
    return optional("PIL.ImageFont", "images").truetype(str(path), size)
