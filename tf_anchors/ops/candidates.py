"""Lists the best (anchor, class) candidates without scoring them all."""

import tensorflow as tf

from tf_anchors.graph import outside_xla, shape_of, true_positions
from tf_anchors.ops.ranking import take
from tf_anchors.ops.scoring import Candidates, Scoring, above

_EVERY = 13  # anchors per sampled one; a prime, so that the sample meets every anchor shape
_AIM = 11  # candidates per sampled one; below `_EVERY`, since too few cost more than too many
_SLACK = 1 - 1e-5  # more than the rounding between a margin and a score


class Shortlist:
    """The candidates of `[B, N, C]` logits that score above `floor`.

    A sample of the anchors suggests the score that a given number of candidates reach, and the
    margins say which anchors might reach it. A poor suggestion gives too few or too many, but
    they are always the true best.
    """

    def __init__(self, logits: tf.Tensor, floor: tf.Tensor, scoring: Scoring) -> None:
        self.logits, self.floor, self.scoring = logits, outside_xla(floor), scoring
        self.margins = scoring.margins(logits)

    def best(self, most: tf.Tensor, images: tf.Tensor) -> tuple[Candidates, tf.Tensor]:
        """Up to that many candidates of each image for which `[B]` `images` is true.

        Returns:
            The candidates, and `[B]` bool: whether the image has no others.
        """
        batch, count, classes = shape_of(self.logits)
        level = tf.maximum(self._suggested_score(most) * _SLACK, self.floor)  # [B]
        least_margin = tf.math.log(level * _SLACK) - tf.math.log1p(level * -_SLACK)
        # A NaN margin is not too low: the anchor's other classes may be sound.
        too_low = self.margins < tf.where(images, least_margin, float("inf"))[:, None]
        rows = true_positions(~tf.reshape(too_low, [-1]))  # [R], numbered across the batch
        image = tf.truncatediv(rows, count)

        scores, labels = self.scoring(tf.gather(tf.reshape(self.logits, [-1, classes]), rows))
        columns = shape_of(scores)[1]
        cells = true_positions(tf.reshape(scores > tf.gather(level, image)[:, None], [-1]))
        # The cells are in order of image, so each image's are one run.
        image_of_cell = tf.gather(image, tf.truncatediv(cells, columns))
        ends = tf.searchsorted(image_of_cell, tf.range(batch + 1))
        complete = (level <= self.floor) & (ends[1:] - ends[:-1] <= most)

        scores = tf.gather(tf.reshape(scores, [-1]), cells)
        scores, places = _best_of_runs(scores, ends, tf.minimum(most, count * classes))
        cells = _padded_gather(cells, places)
        row = tf.truncatediv(cells, columns)
        labels = cells - row * columns + 1 if labels is None else _padded_gather(labels, row)
        return Candidates(scores, _padded_gather(rows - image * count, row), labels), complete

    def _suggested_score(self, most: tf.Tensor) -> tf.Tensor:
        """`[B]`: a score that about `most` anchors reach, or 0 if there are not that many."""
        sample = self.margins[:, ::_EVERY]
        sample = tf.where(tf.math.is_nan(sample), float("-inf"), sample)
        rank, sampled = most // _AIM + 1, tf.shape(sample)[1]
        # Margins rank anchors nearly as scores do, so only twice the wanted few are scored.
        likely = tf.math.top_k(sample, tf.minimum(2 * rank, sampled)).indices * _EVERY
        best = above(tf.reduce_max(self.scoring(take(self.logits, likely))[0], axis=-1), 0.0)
        ranked = tf.math.top_k(tf.pad(best, [[0, 0], [0, 1]]), tf.minimum(rank, sampled + 1))
        return ranked.values[:, -1]


def _best_of_runs(scores: tf.Tensor, ends: tf.Tensor, most: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Sorts each of the B runs of `scores` between `[B + 1]` `ends`, and keeps at most `most`.

    Returns:
        The scores `[B, T]`, zero padded, and their places in the list, at most one past its end.
    """
    starts, width = ends[:-1, None], tf.maximum(tf.reduce_max(ends[1:] - ends[:-1]), 1)
    places = starts + tf.range(width)
    table = _padded_gather(scores, tf.where(places < ends[1:, None], places, ends[-1]))
    top = tf.math.top_k(table, tf.minimum(width, most))
    return top.values, tf.minimum(starts + top.indices, ends[-1])


def _padded_gather(values: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`values[places]`, with 0 one past the end."""
    return tf.gather(tf.pad(values, [[0, 1]]), places)
