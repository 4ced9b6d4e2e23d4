"""Exact greedy non-maximum suppression of all classes at once, in order of falling score.

Where shapes may depend on values, TensorFlow's kernel is the fastest way, and it is used here.
XLA, LiteRT and ONNX get the form in `tiles.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.compiling import compiled, fused, worth_compiling
from tf_anchors.graph import (
    TensorLike,
    outside_xla,
    repeat_while,
    shape_of,
    true_positions,
    under_xla,
)
from tf_anchors.ops.candidates import Screen, best_candidates, screen_anchors
from tf_anchors.ops.ranking import take_padded
from tf_anchors.ops.scoring import Candidates, Decoder, Scoring, Survivors, enough_candidates
from tf_anchors.ops.tiles import (
    LARGEST_XLA_TILE,
    Queue,
    best_of_both,
    suppress_in_tiles,
    suppress_tile,
)

MAX_DETECTIONS = 100_000
"""The most boxes that an image can be asked for. Results are padded to that size."""

_GROWTH = 4


class Detections(NamedTuple):
    """Each image's detections by falling score, padded with zeros."""

    boxes: tf.Tensor
    """`[B, K, 4]` float32, normalised and clipped to the image."""
    scores: tf.Tensor
    """`[B, K]` float32."""
    labels: tf.Tensor
    """`[B, K]` int32, from 1."""
    count: tf.Tensor
    """`[B]` int32: how many of the K are real."""


@dataclass(frozen=True)
class Suppression:
    """The settings that shape the graph."""

    scoring: Scoring
    keep: int
    portable: bool
    limit: int | None = None  # how many of an image's best candidates take part

    def __call__(
        self, logits: tf.Tensor, decode: Decoder, floor: tf.Tensor, overlap: tf.Tensor
    ) -> Detections:
        """Suppresses the candidates of `[B, N, C]` logits that score above `floor`."""
        if logits.shape[1] == 0:  # XLA cannot gather from nothing
            found = Survivors.none(shape_of(logits)[0], self.keep)
        elif self.portable or under_xla():
            queue = Queue(*self.scoring.by_anchor(logits), floor, self.keep)
            by_class = not self.scoring.class_agnostic and logits.shape[-1] != 1
            found = suppress_in_tiles(
                queue, decode, overlap, keep=self.keep, by_class=by_class, limit=self.limit
            )
        else:
            found = self._in_attempts(logits, decode, floor, outside_xla(overlap))
        real, shape = found.scores > 0, [logits.shape[0], self.keep]
        boxes = tf.where(real[..., None], tf.clip_by_value(found.boxes, 0, 1), 0.0)
        return Detections(
            tf.ensure_shape(boxes, [*shape, 4]),
            tf.ensure_shape(found.scores, shape),
            tf.ensure_shape(tf.where(real, found.labels, 0), shape),
            tf.reduce_sum(tf.cast(real, tf.int32), axis=1),
        )

    def _in_attempts(
        self, logits: tf.Tensor, decode: Decoder, floor: tf.Tensor, overlap: tf.Tensor
    ) -> Survivors:
        """Suppresses the best few candidates, and more for an image that has fewer than K left."""
        scoring, limit, few = self.scoring, self.limit, enough_candidates(self.keep)
        first_screen = fused(screen_anchors, logits, floor, most=few, scoring=scoring)

        def attempt(most: tf.Tensor, screen: Screen, suppress: Callable) -> tuple:
            """Which images need more candidates, and the survivors so far."""
            best, all_fit = best_candidates(logits, screen, most, scoring)
            complete = all_fit & (screen.level <= floor)
            if limit is not None:
                best = Candidates(*(field[:, :limit] for field in best))
                complete |= tf.math.count_nonzero(best.scores, axis=1, dtype=tf.int32) >= limit
            found = suppress(best, decode, overlap)
            return ~complete & (found.scores[:, -1] <= 0), found

        def retry(most: tf.Tensor, short: tf.Tensor, old: Survivors) -> tuple:
            most *= _GROWTH
            screen = screen_anchors(logits, floor, first_screen.margins, most=most, scoring=scoring)
            screen = screen._replace(passing=screen.passing & short[:, None])
            still, new = attempt(most, screen, self._by_kernel)
            masks = short[:, None, None], short[:, None], short[:, None]
            return most, short & still, Survivors(*map(tf.where, masks, new, old))

        # Compiled, one tile takes less time than sorting its boxes into classes for the kernel.
        tiled = worth_compiling(logits) and few <= LARGEST_XLA_TILE
        suppress = self._as_one_tile if tiled else self._by_kernel
        first = tf.constant(few), *attempt(tf.constant(few), first_screen, suppress)
        return repeat_while(lambda _, short, __: tf.reduce_any(short), retry, first)[2]

    def _by_kernel(self, best: Candidates, decode: Decoder, overlap: tf.Tensor) -> Survivors:
        boxes, scores = decode(best)
        apart = None if self.scoring.class_agnostic else best.labels
        scores, places = suppress_sorted(scores, boxes, apart, overlap, self.keep)
        return Survivors(take_padded(boxes, places), scores, take_padded(best.labels, places))

    def _as_one_tile(self, best: Candidates, decode: Decoder, overlap: tf.Tensor) -> Survivors:
        """Pads the first attempt's candidates to one size, and has XLA compare all their pairs."""

        def suppress(best: Candidates) -> Survivors:
            tile = Survivors(*decode(best), best.labels)
            tile = suppress_tile(tile, overlap, by_class=not self.scoring.class_agnostic)
            nothing = Survivors.none(shape_of(tile.scores)[0], self.keep)
            return best_of_both(nothing, tile, self.keep)

        missing = enough_candidates(self.keep) - tf.shape(best.scores)[1]
        return compiled(suppress)(Candidates(*(tf.pad(x, [[0, 0], [0, missing]]) for x in best)))


def checked_count(name: str, count: int) -> int:
    """A number of boxes to return, as an int."""
    if not 1 <= count <= MAX_DETECTIONS:
        raise ValueError(f"{name} ({count}) must lie in 1 to {MAX_DETECTIONS:,}.")
    return int(count)


def suppress_sorted(
    scores: tf.Tensor, boxes: tf.Tensor, labels: tf.Tensor | None, threshold: TensorLike, keep: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Runs TensorFlow's kernel on `[B, T]` falling scores and `[B, T, 4]` boxes.

    The kernel's time grows with images x classes x boxes, however few are candidates. So each
    label that occurs in an image becomes an image of its own, with only its own boxes.
    Without `[B, T]` labels, all of an image's boxes compete.

    Returns:
        The best K survivors' scores `[B, K]`, zero padded, and their places `[B, K]`, at most T.
    """
    batch, width = shape_of(scores)
    places = true_positions(tf.reshape(scores > 0, [-1]))
    groups = tf.truncatediv(places, width)
    if labels is not None:
        groups += batch * tf.gather(tf.reshape(labels, [-1]), places)
        order = tf.argsort(groups, stable=True)
        places, groups = tf.gather(places, order), tf.gather(groups, order)
    sizes = tf.unique_with_counts(groups).count  # [G]
    starts, longest = tf.cumsum(sizes, exclusive=True), tf.maximum(tf.reduce_max(sizes), 1)
    members = tf.minimum(starts[:, None] + tf.range(longest), tf.size(places) - 1)  # [G, L]
    # The kernel breaks ties in no stated order, so it gets ranks for scores: 1 for the last.
    ranks = tf.cast(sizes[:, None] - tf.range(longest), tf.float32)
    most = tf.minimum(longest, keep)
    kept = tf.image.combined_non_max_suppression(
        tf.gather(tf.reshape(boxes, [-1, 1, 4]), tf.gather(places, members)),
        ranks[..., None],
        most,
        most,
        threshold,
        score_threshold=0.5,
        clip_boxes=False,
    ).nmsed_scores
    cells = tf.where(kept > 0)
    alive = tf.gather(starts + sizes, cells[:, 0]) - tf.cast(tf.gather_nd(kept, cells), tf.int32)
    alive = tf.gather(places, alive)
    left = tf.scatter_nd(
        alive[:, None], tf.gather(tf.reshape(scores, [-1]), alive), [batch * width]
    )
    best = tf.math.top_k(tf.pad(tf.reshape(left, [batch, width]), [[0, 0], [0, keep]]), keep)
    return best.values, tf.minimum(best.indices, width)
