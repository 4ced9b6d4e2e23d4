"""Greedy non-maximum suppression with fixed shapes, in ops that XLA, LiteRT and ONNX all have.

Greedy suppression settles each candidate from the better ones alone. So it can take them a tile
at a time, best first, and stop as soon as K survive. A few tiles mostly do.

The best T candidates lie in the T anchors with the best scores, since a candidate of any other
anchor has T better ones. So a round ranks the anchors by their best untried score, and then scores,
decodes and compares those T alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_anchors.compiling import stored
from tf_anchors.graph import TensorLike, shape_of, under_xla
from tf_anchors.matching.geometry import iou_table
from tf_anchors.ops.ranking import take
from tf_anchors.ops.scoring import (
    Candidates,
    ClassScores,
    Decoder,
    Survivors,
    above,
    enough_candidates,
)

# A round compares T x (K + T) pairs. XLA does that in one pass, and LiteRT and ONNX in twenty.
LARGEST_XLA_TILE = 400
_LARGEST_TILE = 160
_ROUNDING = 0.999  # two ways of working out one score differ by less


class Progress(NamedTuple):
    """How far each image has got. Candidates are tried in order, so the last one marks that."""

    untried: tf.Tensor  # [B, N + T]: each anchor's best untried score, or 0
    last_score: tf.Tensor  # [B, 1]: 0 once none is left
    last_place: tf.Tensor  # [B, 1]: anchor * classes + column


class Queue:
    """Hands out the candidates that score above `floor`, a tile at a time.

    Args:
        best: `[B, N]`, each anchor's best score.
        scores_of: Scores `[B, R]` anchors in full.
        floor: A scalar.
        keep: K, which sets the size of a tile.
    """

    def __init__(
        self,
        best: tf.Tensor,
        scores_of: Callable[[tf.Tensor], ClassScores],
        floor: tf.Tensor | float,
        keep: int,
    ) -> None:
        self.scores_of, self.floor = scores_of, floor
        largest = LARGEST_XLA_TILE if under_xla() else _LARGEST_TILE
        self.size = min(enough_candidates(keep), largest)
        self.batch, self.count = shape_of(best)
        self.start = Progress(
            _padded(above(best, floor), self.size),  # so that there are always T anchors
            tf.fill([self.batch, 1], float("inf")),
            tf.zeros([self.batch, 1], tf.int32),
        )

    def next_tile(self, progress: Progress) -> tuple[Candidates, Progress]:
        """The best T untried candidates of each image, and the progress once they are tried."""
        best, rows = tf.math.top_k(progress.untried, self.size)
        anchors = self._anchors(rows)
        scores, labels = self.scores_of(anchors)
        if scores.shape[-1] != 1:
            return self._best_of_rows(rows, _lowest(best), progress)
        # With one candidate an anchor, these rows are the tile.
        tile = Candidates(best, anchors, tf.ones_like(rows) if labels is None else labels)
        untried = _put(progress.untried, rows, tf.zeros_like(best))
        return tile, progress._replace(untried=untried, last_score=_lowest(best))

    def _best_of_rows(
        self, rows: tf.Tensor, least: tf.Tensor, progress: Progress
    ) -> tuple[Candidates, Progress]:
        """The tile from T rows, each of which has an untried score of `least` or more."""
        rows = _ascending(rows)  # `top_k` gives a tie to the first, which must be the lowest anchor
        scores, _ = self.scores_of(self._anchors(rows))
        classes = shape_of(scores)[-1]
        floor = tf.where(rows < self.count, self.floor, float("inf"))
        flat = [self.batch, self.size * classes]
        scores = tf.reshape(above(scores, floor[..., None]), flat)
        places = tf.reshape(rows[..., None] * classes + tf.range(classes), flat)

        def after(last_score: tf.Tensor, last_place: tf.Tensor) -> tf.Tensor:
            later = (scores < last_score) | (tf.equal(scores, last_score) & (places > last_place))
            return tf.where(later, scores, 0.0)

        # Nothing under `least` can be among the best T, and `top_k` passes over zeros quickly.
        untried = above(after(progress.last_score, progress.last_place), least * _ROUNDING)
        best, chosen = tf.math.top_k(untried, self.size)
        chosen = take(places, chosen)
        anchors = chosen // classes
        tile = Candidates(best, self._anchors(anchors), chosen - anchors * classes + 1)

        last = _lowest(best), chosen[:, -1:]
        left = tf.reduce_max(tf.reshape(after(*last), [self.batch, self.size, classes]), axis=-1)
        return tile, Progress(_put(progress.untried, rows, left), *last)

    def _anchors(self, rows: tf.Tensor) -> tf.Tensor:
        """The rows, with the last anchor standing in for those of the padding."""
        return tf.minimum(rows, self.count - 1)


def suppress_in_tiles(
    queue: Queue,
    decode: Decoder,
    threshold: TensorLike,
    *,
    keep: int,
    by_class: bool,
    limit: int | None = None,
) -> Survivors:
    """The best `keep` survivors among each image's candidates, or among its best `limit`."""

    def one_round(tried: tf.Tensor, progress: Progress, kept: Survivors) -> tuple:
        candidates, progress = queue.next_tile(progress)
        boxes, scores = decode(candidates)
        if limit is not None:
            scores = tf.where(tried + tf.range(queue.size) < limit, scores, 0.0)
        tile = Survivors(boxes, scores, candidates.labels)

        def clear_of_kept() -> tf.Tensor:
            return _unbeaten(scores, kept.scores, _rivalry(kept, tile, threshold, by_class))

        # The first round can skip that, but tf2onnx converts such a branch only once a process.
        if under_xla():
            scores = tf.cond(tried > 0, clear_of_kept, lambda: scores)
        else:
            scores = clear_of_kept()
        tile = suppress_tile(tile._replace(scores=scores), threshold, by_class=by_class)
        return tried + queue.size, progress, best_of_both(kept, tile, keep)

    def unfinished(tried: tf.Tensor, progress: Progress, kept: Survivors) -> tf.Tensor:
        wanting = tf.reduce_max(tf.where(kept.scores[:, -1:] > 0, 0.0, progress.last_score)) > 0
        return wanting if limit is None else wanting & (tried < limit)

    start = tf.constant(0), queue.start, Survivors.none(queue.batch, keep)

    def in_same_shapes(*state: Any) -> tuple:
        return tf.nest.map_structure(
            lambda new, old: tf.ensure_shape(new, old.shape), one_round(*state), start
        )

    return tf.while_loop(unfinished, in_same_shapes, start)[2]


def suppress_tile(tile: Survivors, threshold: TensorLike, *, by_class: bool) -> Survivors:
    """Zeroes the scores of those of `[B, T]` candidates, best first, that the others suppress."""
    # The sign keeps converters from storing `bar` in the model as a large constant.
    rank = stored(tf.range(shape_of(tile.scores)[1], dtype=tf.float32) * tf.sign(tile.scores))
    # Only a better candidate suppresses: for any other the bar is 2 or more.
    bar = tf.maximum(2 * (rank + 1)[..., None] - 2 * rank[:, None], threshold)
    return tile._replace(scores=_greedy(tile.scores, _rivalry(tile, tile, bar, by_class)))


def _rivalry(a: Survivors, b: Survivors, bar: TensorLike, by_class: bool) -> tf.Tensor:
    """Above 0 at `[image, i, j]` if `a[i]` and `b[j]` are rivals with an IoU above `bar`."""
    overlap = iou_table(a.boxes, b.boxes)
    if by_class:
        # Floats stand in for masks, which LiteRT runs slowly: no IoU passes a bar of 2.
        a_class, b_class = (2 * tf.cast(x.labels, tf.float32) for x in (a, b))
        bar = tf.maximum(bar, tf.math.squared_difference(a_class[..., None], b_class[:, None]))
    return tf.nn.relu(overlap - bar)


def _greedy(scores: tf.Tensor, beats: tf.Tensor) -> tf.Tensor:
    """Zeroes the suppressed `[B, T]` scores. `beats[b, i, j] > 0` where `i` would suppress `j`.

    A pass drops whatever the last pass's survivors beat. The best candidate is right from the start
    and each pass puts at least the next one right, so the passes settle on the greedy answer.
    """

    def one_pass(alive: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        left = tf.ensure_shape(_unbeaten(scores, alive, beats), scores.shape)
        return left, tf.reduce_max(tf.abs(left - alive)) > 0

    return tf.while_loop(lambda _, changed: changed, one_pass, (scores, tf.constant(True)))[0]


def _unbeaten(scores: tf.Tensor, rivals: tf.Tensor, beats: tf.Tensor) -> tf.Tensor:
    """Zeroes the `[B, T]` scores that one of the rivals with a `[B, R]` score above 0 `beats`."""
    # Under XLA a product takes a third of the time of a maximum over the rivals.
    return tf.where(tf.matmul(tf.sign(rivals)[:, None], beats)[:, 0] > 0, 0.0, scores)


def best_of_both(kept: Survivors, tile: Survivors, keep: int) -> Survivors:
    """Ties go to `kept`, so its padding stays the padding and no suppressed box gets in."""
    boxes, scores, labels = (tf.concat(pair, axis=1) for pair in zip(kept, tile, strict=True))
    scores, order = tf.math.top_k(scores, keep)
    return Survivors(take(boxes, order), scores, take(labels, order))


def _put(values: tf.Tensor, columns: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
    """`values`, with `values[b, columns[b, r]] = updates[b, r]`."""
    batch, width = shape_of(values)
    places = tf.reshape(columns + tf.range(batch)[:, None] * width, [-1, 1])
    flat = tf.tensor_scatter_nd_update(tf.reshape(values, [-1]), places, tf.reshape(updates, [-1]))
    return tf.reshape(flat, [batch, width])


def _padded(values: tf.Tensor, columns: int, value: float = 0.0) -> tf.Tensor:
    return tf.pad(values, [[0, 0], [0, columns]], constant_values=value)


# XLA turns `top_k` into a slow sort of the whole row if it keeps the whole row, or if its result is
# sliced. These two functions steer clear of that.


def _ascending(rows: tf.Tensor) -> tf.Tensor:
    keys = _padded(-tf.cast(rows, tf.float32), 1, float("-inf"))
    return take(rows, tf.math.top_k(keys, rows.shape[1]).indices)


def _lowest(scores: tf.Tensor) -> tf.Tensor:
    return tf.reduce_min(scores, axis=1, keepdims=True)
