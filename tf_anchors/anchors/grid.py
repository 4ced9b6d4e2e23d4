"""Tiles anchor levels over feature maps."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_anchors.anchors.levels import AnchorLevel, faster_rcnn_level
from tf_anchors.graph import Size, TensorLike, as_tensor, op, require, run_as_graph, shape_of

MAX_ANCHORS = 20_000_000
"""The most anchors in one grid. A feature pyramid on an 8K frame has 6 million."""

_Levels = tuple[AnchorLevel, ...]
_BORDER_SLACK = 1e-3  # pixels; more than a fractional stride's rounding error
_SYMBOLIC = (
    "A Keras tensor of unknown height or width has no grid yet. "
    "Give the model's input a size, or build the grid inside a layer's call."
)


class Lattice(NamedTuple):
    """A grid described by its S anchor shapes, without listing its boxes.

    The first axis of a `[2, S]` field is (y, x). Lengths are normalised by the image.
    """

    size: tf.Tensor  # [2, S]
    step: tf.Tensor  # [2, S] between neighbouring centres
    origin: tf.Tensor  # [2, S] centre of cell (0, 0)
    cells: tf.Tensor  # [2, S] float rows and columns
    first: tf.Tensor  # [S] flat index of the shape's anchor in cell (0, 0)
    pitch: tf.Tensor  # [2, S] how far the flat index moves per row and per column


class AnchorGrid:
    """Every anchor of an image, flattened as level, row, column, anchor. Anchors are not clipped.

    With static shapes, each property is one constant in the graph. With tensor shapes it is
    built from ops at run time, so one trace serves every image size.

    Args:
        levels: One `AnchorLevel` per feature map.
        feat_shapes: For each map, its `(H, W)` or `(H, W, A)`, as ints or tensors. Or a layer's
            output on it, `[B, H, W, D]` or `[B, H, W, A, C]`, as a tensor, a Keras tensor or an
            array. Or the shape of that output.
        img_shape: The image's (height, width) in pixels, as ints or tensors.

    >>> grid = AnchorGrid([AnchorLevel([(8, 16)], stride=8)], [(1, 2)], (8, 16))
    >>> grid.pixel_boxes.numpy().tolist()
    [[0.0, -4.0, 8.0, 12.0], [0.0, 4.0, 8.0, 20.0]]
    """

    @op
    def __init__(
        self, levels: Sequence[AnchorLevel], feat_shapes: TensorLike, img_shape: TensorLike
    ) -> None:
        self.levels = tuple(levels)
        if not self.levels or not all(isinstance(x, AnchorLevel) for x in self.levels):
            raise ValueError(f"levels must be a list of one or more AnchorLevel, not {levels!r}.")
        if isinstance(feat_shapes, Mapping) or _is_layer(feat_shapes):
            raise ValueError(
                "feat_shapes must be a list with one shape or layer output per level, in the "
                f"levels' order, not one {type(feat_shapes).__name__}."
            )
        shapes = _items(feat_shapes)
        if len(shapes) != len(self.levels):
            raise ValueError(
                f"There are {len(self.levels)} levels but {len(shapes)} feature shapes. "
                "Give one shape per level."
            )
        self.feat_shapes = [_map_shape(*pair) for pair in zip(shapes, self.levels, strict=True)]
        self.img_shape = image_sides(img_shape)
        known = all(isinstance(size, int) for size in itertools.chain(*self.feat_shapes))
        self._static = known and all(isinstance(size, int) for size in self.img_shape)
        self._count = sum(self.level_counts) if known else None
        if self._count is not None and self._count > MAX_ANCHORS:
            raise ValueError(
                f"This grid has {self._count:,} anchors and the limit is {MAX_ANCHORS:,}. "
                "Use a smaller image or larger strides."
            )
        self._constants: dict[Callable[..., Any], Any] = {}

    @property
    def level_counts(self) -> list[Size]:
        """The number of anchors on each level."""
        pairs = zip(self.feat_shapes, self.levels, strict=True)
        return [height * width * len(level.sizes) for (height, width), level in pairs]

    @property
    def boxes(self) -> tf.Tensor:
        """`[N, 4]` float32 `(ymin, xmin, ymax, xmax)`, normalised by the image."""
        return self._per_anchor(_normalised_boxes, 4)

    @property
    def pixel_boxes(self) -> tf.Tensor:
        """`[N, 4]`, the same boxes in pixels."""
        return self._per_anchor(_tile, 4)

    @property
    def inside(self) -> tf.Tensor:
        """`[N]` bool: the anchors that do not cross the image's border."""
        return self._per_anchor(_inside)

    @property
    def lattice(self) -> Lattice:
        """The grid shape by shape, from which matching works out where to look."""
        return self._build(_lattice)

    @property
    def centres(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """For each level, the normalised `y` and `x` of its cells, each `[H, W]`."""
        pairs = zip(self._build(_centres), self.feat_shapes, strict=True)
        return [(tf.reshape(y, shape), tf.reshape(x, shape)) for (y, x), shape in pairs]

    def _per_anchor(self, function: Callable[..., tf.Tensor], *columns: int) -> tf.Tensor:
        result = self._build(function)
        if not tf.executing_eagerly():
            result.set_shape([self._count, *columns])
        return result

    @op
    def _build(self, function: Callable[..., Any]) -> Any:
        def run() -> Any:
            sizes = tf.convert_to_tensor([self.img_shape, *self.feat_shapes], tf.int32)
            return run_as_graph(_checked, sizes, build=function, levels=self.levels)

        if not (self._static and tf.compat.v1.executing_eagerly_outside_functions()):
            return run()
        if function not in self._constants:
            with tf.init_scope():
                self._constants[function] = run()
        if tf.executing_eagerly():
            return self._constants[function]
        return tf.nest.map_structure(lambda x: tf.constant(x.numpy()), self._constants[function])


def generate_anchors(
    base_size: float = 16,
    ratios: Sequence[float] = (0.5, 1, 2),
    scales: Sequence[float] = (8, 16, 32),
) -> tf.Tensor:
    """py-faster-rcnn's anchors for one cell, in its own form. See `faster_rcnn_level`.

    Returns:
        `[A, 4]` float32 inclusive pixel boxes `(xmin, ymin, xmax, ymax)`.

    >>> generate_anchors()[0].numpy().tolist()
    [-84.0, -40.0, 99.0, 55.0]
    """
    half = (tf.constant(faster_rcnn_level(base_size, ratios, scales).sizes)[:, ::-1] - 1) / 2
    return (base_size - 1) / 2 + tf.concat([-half, half], axis=1)


def image_sides(img_shape: TensorLike) -> tuple[Size, Size]:
    """An image's checked (height, width): ints where known, else int32 scalars."""
    sides = _sizes("img_shape", img_shape)
    if len(sides) != 2:
        raise ValueError(f"img_shape must be (height, width), not {img_shape!r}.")
    return sides


def _sizes(name: str, shape: TensorLike) -> tuple[Size, ...]:
    sizes: list[Size] = []
    for size in _items(shape):
        known = tf.get_static_value(size) if tf.is_tensor(size) else size
        if isinstance(size, keras.KerasTensor):
            raise ValueError(_SYMBOLIC)
        if known is None and size is not None:
            sizes.append(as_tensor(size, tf.int32))
        elif known is None or not 1 <= known < 2**31 or known != int(known):
            raise ValueError(
                f"{name} must hold positive whole numbers, but holds {known}. "
                "For a size that is known only at run time, pass tf.shape(...)."
            )
        else:
            sizes.append(int(known))
    return tuple(sizes)


def _items(values: TensorLike) -> list[Any]:
    if not tf.is_tensor(values):
        return list(values)
    known = tf.get_static_value(values)
    return tf.unstack(values) if known is None else list(known)


def _is_layer(value: TensorLike) -> bool:
    """Whether it is a layer's output. No shape, and no table of shapes, has this many axes."""
    shape = getattr(value, "shape", ())
    return tf.TensorShape(shape).rank in (4, 5)


def _map_shape(given: TensorLike, level: AnchorLevel) -> tuple[Size, ...]:
    """A map's checked (H, W), from any of the forms that `feat_shapes` holds."""
    if _is_layer(given):
        if isinstance(given, keras.KerasTensor) and None in given.shape[1:3]:
            raise ValueError(_SYMBOLIC)
        shape = shape_of(given) if tf.is_tensor(given) else list(given.shape)
    elif len(getattr(given, "shape", ())) > 1:
        raise ValueError(f"A layer must be [B, H, W, D] or [B, H, W, A, C], not {given.shape}.")
    else:
        shape = _items(given)
    if len(shape) not in (2, 3, 4, 5):
        raise ValueError(
            f"A feature shape must be (H, W), (H, W, A) or a layer's whole shape, not {given!r}."
        )
    sizes = _sizes("A feature shape", shape if len(shape) < 4 else shape[1:-1])
    if len(sizes) == 3 and isinstance(sizes[2], int) and sizes[2] != len(level.sizes):
        raise ValueError(
            f"A head predicts {sizes[2]} anchors per cell, but its level has {len(level.sizes)}."
        )
    return sizes[:2]


def _checked(sizes: tf.Tensor, *, build: Callable[..., Any], levels: _Levels) -> Any:
    """Calls `build` with the maps `[L, 2]`, their strides `[L, 2]` and the image size `[2]`."""
    lengths = tf.cast(tf.reshape(sizes, [len(levels) + 1, 2]), tf.float32)
    count = tf.reduce_sum(tf.reduce_prod(lengths[1:], 1) * [len(x.sizes) for x in levels])
    sizes = require(
        sizes,
        (tf.reduce_min(sizes) > 0) & (count <= MAX_ANCHORS),
        f"Sizes must be positive and give at most {MAX_ANCHORS:,} anchors, "
        "but the image is {} and the grid has {}.",
        sizes[0],
        count,
    )
    image = lengths[0]
    strides = given = _pairs([level.stride or 0 for level in levels])
    if not given.all():
        strides = tf.where(given > 0, given, image / lengths[1:])
    return build(levels, sizes[1:], strides, image)


def _pairs(values: Sequence[Any]) -> np.ndarray:
    return np.array([np.broadcast_to(value, 2) for value in values], np.float32)


def _axes(levels: _Levels, maps: tf.Tensor, strides: tf.Tensor) -> list[list[tf.Tensor]]:
    """For each level, the pixel centres of its rows `[H]` and of its columns `[W]`."""
    offsets = _pairs([level.offset for level in levels]).reshape(-1, 1)
    cells = tf.range(tf.cast(tf.reduce_max(maps), tf.float32))
    centres = tf.unstack((cells + offsets) * tf.reshape(strides, [-1, 1]), 2 * len(levels))
    counts = tf.unstack(tf.reshape(maps, [-1]), 2 * len(levels))
    axes = [line[:count] for line, count in zip(centres, counts, strict=True)]
    return [axes[k : k + 2] for k in range(0, len(axes), 2)]


def _mesh(rows: tf.Tensor, columns: tf.Tensor) -> list[tf.Tensor]:
    """Each cell's row value and column value, row by row: two of `[H * W]`."""
    return [tf.reshape(plane, [-1]) for plane in tf.meshgrid(rows, columns, indexing="ij")]


def _centres(levels: _Levels, maps: tf.Tensor, strides: tf.Tensor, image: tf.Tensor) -> Any:
    return [_mesh(y / image[0], x / image[1]) for y, x in _axes(levels, maps, strides)]


def _tile(
    levels: _Levels, maps: tf.Tensor, strides: tf.Tensor, _image: tf.Tensor, unit: Any = (1.0, 1.0)
) -> tf.Tensor:
    """All boxes, in multiples of `unit` pixels.

    A cell's A boxes are one row of 4A numbers: a line that holds its y corners and zeros, plus
    a line that holds its x corners and zeros. Copying whole lines is about twice as fast as a
    broadcast over a last axis of 4, and levels of equal A need no concatenation.
    """
    parts = []
    pairs = zip(levels, _axes(levels, maps, strides), strict=True)
    for per_cell, run in itertools.groupby(pairs, lambda pair: len(pair[0].sizes)):
        tables, cells, start = [], [], 0
        for level, axes in run:
            half = np.array(level.sizes, np.float32) / 2
            corners = np.hstack([-half, half]).ravel()  # [4A]
            numbers = []
            for axis, centres in enumerate(axes):
                mask = np.array(np.arange(4 * per_cell) % 2 == axis, np.float32)
                tables.append((centres[:, None] * mask + corners * mask) / unit[axis])
                stop = start + tf.size(centres)
                numbers.append(tf.range(start, stop))
                start = stop
            cells.append(_mesh(*numbers))
        table = tf.concat(tables, 0)
        y, x = (tf.gather(table, tf.concat(lines, 0)) for lines in zip(*cells, strict=True))
        parts.append(tf.reshape(y + x, [-1, 4]))
    return tf.concat(parts, 0)


def _normalised_boxes(
    levels: _Levels, maps: tf.Tensor, strides: tf.Tensor, image: tf.Tensor
) -> tf.Tensor:
    return _tile(levels, maps, strides, image, unit=tf.unstack(image, 2))


def _inside(levels: _Levels, maps: tf.Tensor, strides: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
    ymin, xmin, ymax, xmax = tf.unstack(_tile(levels, maps, strides, image), 4, axis=1)
    overhang = tf.maximum(-tf.minimum(ymin, xmin), tf.maximum(ymax - image[0], xmax - image[1]))
    return overhang <= _BORDER_SLACK


def _lattice(levels: _Levels, maps: tf.Tensor, strides: tf.Tensor, image: tf.Tensor) -> Lattice:
    per_cell = np.array([len(level.sizes) for level in levels], np.int32)
    level_of = np.repeat(np.arange(len(levels)), per_cell)  # [S]

    def per_shape(per_level: TensorLike) -> tf.Tensor:
        return tf.transpose(tf.gather(per_level, level_of))

    starts = tf.cumsum(tf.reduce_prod(maps, 1) * per_cell, exclusive=True)
    step = strides / image
    return Lattice(
        size=np.array(np.concatenate([x.sizes for x in levels]).T, np.float32) / image[:, None],
        step=per_shape(step),
        origin=per_shape(step * _pairs([level.offset for level in levels])),
        cells=tf.cast(per_shape(maps), tf.float32),
        first=per_shape(starts) + np.concatenate([np.arange(count) for count in per_cell]),
        pitch=per_shape(tf.stack([maps[:, 1] * per_cell, per_cell], axis=1)),
    )
